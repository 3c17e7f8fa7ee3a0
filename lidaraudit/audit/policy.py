"""Which findings count: a team's severities, per-path ignores and baseline.

They apply to the scan alone. Failed batches are not findings, and the replay's own findings say that it did not see
the epochs that training will, so nothing here can turn either into a pass.
"""

import json
import os
from collections import Counter
from collections.abc import Iterable
from dataclasses import asdict, dataclass, fields, replace
from fnmatch import fnmatchcase
from pathlib import Path, PurePosixPath

from lidaraudit.audit.job import Job
from lidaraudit.checks.registry import all_checks, find_check
from lidaraudit.errors import AuditError
from lidaraudit.results.audit import Audit, BaselineKey, BaselineUse
from lidaraudit.results.findings import Finding
from lidaraudit.spt.dataset.layout import absolute
from lidaraudit.storage import write_whole

_EVERY_CHECK = "*"

VERSION = 1
MAX_FILE_BYTES = 256_000_000
_MARK = "lidaraudit_baseline"
_KEY_FIELDS = tuple(field.name for field in fields(BaselineKey))


@dataclass(frozen=True, order=True)
class Accepted:
    key: BaselineKey
    note: str
    """The message when it was accepted, for whoever reviews the file. It is never compared."""


class Policy:
    """Made before the scan, so that a misspelt name or a bad baseline costs no time."""

    def __init__(self, job: Job, *, update_baseline: bool) -> None:
        self._severities = job.settings.severities
        self._ignores = job.settings.per_path_ignores
        for name in (*self._severities, *(name for names in self._ignores.values() for name in names)):
            if name != _EVERY_CHECK or name in self._severities:
                find_check(name)
        self._file: Path | None = job.settings.baseline
        self._update = update_baseline
        if update_baseline and self._file is None:
            raise AuditError("--update-baseline needs a file to write. Name it with --baseline.")
        is_new = update_baseline and self._file is not None and not self._file.exists()
        self._entries = read_baseline(self._file) if self._file and not is_new else []
        self._home = absolute(job.settings_file.parent if job.settings_file else Path())
        paths = [absolute(path) for path in job.settings.paths]
        inputs = [path if len(paths) == 1 and path.is_dir() else path.parent for path in paths]
        self._anchors = set(inputs) if job.dataset.root is None else {absolute(job.dataset.root)}

    def judge(self, audit: Audit) -> Audit:
        """The audit with its scan's findings sorted into those that count and those that do not. Its own all count."""
        replayed = audit.findings
        scanned = audit.scan.findings if audit.scan else ()
        # Where both report one fault, the scan's words are kept and the replay's force.
        binding = {(finding.check, finding.path) for finding in replayed}
        shared = [each for each in scanned if (each.check, each.path) in binding and each.severity == "error"]
        told = {(finding.check, finding.path) for finding in shared}
        counted = shared + [each for each in replayed if (each.check, each.path) not in told]
        ignored: list[Finding] = []
        negotiable: list[Finding] = []
        for finding in scanned:
            if (finding.check, finding.path) not in told:
                rated = replace(finding, severity=self._severities.get(finding.check, finding.severity))
                (ignored if self._is_ignored(finding) else negotiable).append(rated)
        baseline = None
        if self._file and audit.scan:
            negotiable, baseline = self._apply_baseline(self._file, negotiable, audit)
        return replace(audit, findings=worst_first(counted + negotiable), ignored=tuple(ignored), baseline=baseline)

    def _apply_baseline(self, file: Path, findings: list[Finding], audit: Audit) -> tuple[list[Finding], BaselineUse]:
        # A check that did not run, or a scan cut short, says nothing about an entry: it is neither stale nor dropped.
        complete = audit.scan is not None and not audit.scan.stopped
        unheard = {check.name for check in all_checks()} - set(audit.checks)
        unheard |= {skipped.check for skipped in audit.scan.skipped} if audit.scan else set()
        keys = [self._key(finding) for finding in findings]
        entries, updated = self._entries, self._update and complete
        if updated:
            fresh = set(keys)
            entries = [entry for entry in entries if entry.key.check in unheard and entry.key not in fresh]
            entries += [Accepted(key, finding.message) for key, finding in zip(keys, findings, strict=True)]
            write_baseline(file, entries)
        unused = Counter(entry.key for entry in entries)
        accepted: list[Finding] = []
        new: list[Finding] = []
        for key, finding in zip(keys, findings, strict=True):
            (accepted if unused[key] > 0 else new).append(finding)
            unused[key] -= 1
        stale = sorted(key for key in unused.elements() if complete and key.check not in unheard)
        return new, BaselineUse(file, tuple(accepted), tuple(stale), updated)

    def _key(self, finding: Finding) -> BaselineKey:
        return BaselineKey(self._in_dataset(finding.path).as_posix(), finding.check, finding.severity, finding.place)

    def _in_dataset(self, path: Path) -> Path:
        """The path below the dataset's folder. A file outside it, such as the config, goes by its name."""
        if path == Path():  # The dataset as a whole, when it has no root folder.
            return path
        whole = absolute(path)
        anchor = next((folder for folder in (*reversed(whole.parents), whole) if folder in self._anchors), whole.parent)
        return whole.relative_to(anchor)

    def _is_ignored(self, finding: Finding) -> bool:
        patterns = [glob for glob, names in self._ignores.items() if {finding.check, _EVERY_CHECK} & set(names)]
        if not patterns:
            return False
        whole = absolute(finding.path)
        spellings = (self._in_dataset(finding.path), Path(whole.name), Path(os.path.relpath(whole, self._home)), whole)
        return any(_matches(path.as_posix(), pattern) for pattern in patterns for path in spellings)


def _matches(path: str, pattern: str) -> bool:
    """A pattern names files, or a folder and all that is in it. A name with brackets may be given as it is."""
    pattern = str(PurePosixPath(pattern))
    if path.startswith("/") != pattern.startswith("/"):
        return False
    globs = {pattern, pattern.replace("**/", "")}
    return path == pattern or any(fnmatchcase(path, glob) or fnmatchcase(path, f"{glob}/*") for glob in globs)


def worst_first(findings: Iterable[Finding]) -> tuple[Finding, ...]:
    return tuple(sorted(findings, key=lambda finding: (finding.severity != "error", finding.check, finding.path)))


def read_baseline(file: Path) -> list[Accepted]:
    try:
        if file.stat().st_size > MAX_FILE_BYTES or not file.is_file():
            raise AuditError(f"{file} is not a baseline: that is a JSON file of at most {MAX_FILE_BYTES:,} bytes.")
        document = json.loads(file.read_bytes())
    except FileNotFoundError:
        raise AuditError(f"The baseline {file} does not exist. Write it with --update-baseline.") from None
    except OSError as error:
        raise AuditError(f"Cannot read {file}: {error.strerror}.") from None
    except (ValueError, RecursionError) as error:
        raise AuditError(f"The baseline {file} is not valid JSON: {error}.") from None
    if not isinstance(document, dict) or _MARK not in document or not isinstance(document.get("findings"), list):
        raise AuditError(f"{file} is not a lidaraudit baseline.")
    if document[_MARK] != VERSION:
        raise AuditError(f"The baseline {file} has format {document[_MARK]!r}; this lidaraudit reads format {VERSION}.")
    accepted = []
    for number, entry in enumerate(document["findings"], 1):
        if not isinstance(entry, dict) or not all(isinstance(entry.get(name), str) for name in _KEY_FIELDS):
            raise AuditError(f"Finding {number} of the baseline {file} must have text for {', '.join(_KEY_FIELDS)}.")
        accepted.append(Accepted(BaselineKey(*(entry[name] for name in _KEY_FIELDS)), str(entry.get("note", ""))))
    return accepted


def write_baseline(file: Path, accepted: Iterable[Accepted]) -> None:
    """Sorted, so that a diff shows only what changed."""
    document = {_MARK: VERSION, "findings": [{**asdict(each.key), "note": each.note} for each in sorted(accepted)]}
    write_whole(file, f"{json.dumps(document, indent=2)}\n".encode(), signature=_MARK.encode())

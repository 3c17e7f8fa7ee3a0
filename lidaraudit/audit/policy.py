"""Decides which findings count, by a team's severities, per-path ignores and baseline.

These apply to the scan alone, and can never make a bad replay pass. Failed batches are not findings, and the replay's
own findings always count, because they mean that it did not run the epochs that training will.
"""

import json
import os
from collections import Counter
from collections.abc import Iterable
from dataclasses import asdict, fields, replace
from fnmatch import fnmatchcase
from pathlib import Path, PurePosixPath

from lidaraudit.audit.job import Job
from lidaraudit.checks.registry import all_checks, find_check
from lidaraudit.errors import AuditError
from lidaraudit.results.audit import Audit, BaselineKey, BaselineUse
from lidaraudit.results.findings import Finding
from lidaraudit.spt.dataset.layout import absolute
from lidaraudit.storage import read_json, write_whole

_EVERY_CHECK = "*"
VERSION = 1
MAX_FILE_BYTES = 256_000_000
_MARK = "lidaraudit_baseline"
_KEY_FIELDS = tuple(field.name for field in fields(BaselineKey))
_Entry = tuple[BaselineKey, str]
"""An accepted finding, with its message at the time. The message is for people, and is never compared."""


class Policy:
    """Applies a job's rules to findings. Make it before the scan, so that a bad name or baseline fails at once."""

    def __init__(self, job: Job, *, update_baseline: bool = False) -> None:
        self._severities, self._ignores = job.settings.severities, job.settings.per_path_ignores
        for name in (*self._severities, *(name for names in self._ignores.values() for name in names)):
            if name != _EVERY_CHECK or name in self._severities:
                find_check(name)
        self._file, self._update = job.settings.baseline, update_baseline
        if update_baseline and self._file is None:
            raise AuditError("--update-baseline needs a file to write. Name it with --baseline.")
        is_new = update_baseline and self._file is not None and not self._file.exists()
        self._entries = _read_baseline(self._file) if self._file and not is_new else []
        self._home = absolute(job.settings_file.parent if job.settings_file else Path())
        paths = [absolute(path) for path in job.settings.paths]
        inputs = [path if len(paths) == 1 and path.is_dir() else path.parent for path in paths]
        self._roots = set(inputs) if job.dataset.root is None else {absolute(job.dataset.root)}

    def judge(self, audit: Audit) -> Audit:
        """Sort the findings of the audit's scan into counted, ignored and accepted. Its other findings all count."""
        scanned = audit.scan.findings if audit.scan else ()
        # A fault that the replay found too always counts, and is reported in the scan's words.
        replayed = {_fault(finding) for finding in audit.findings}
        counted = [each for each in scanned if _fault(each) in replayed and each.severity == "error"]
        shared = set(map(_fault, counted))
        counted += [each for each in audit.findings if _fault(each) not in shared]
        ignored: list[Finding] = []
        others: list[Finding] = []
        for finding in scanned:
            if _fault(finding) not in shared:
                rated = replace(finding, severity=self._severities.get(finding.check, finding.severity))
                (ignored if self._is_ignored(finding) else others).append(rated)
        others, baseline = self._apply_baseline(others, audit)
        return replace(audit, findings=worst_first(counted + others), ignored=tuple(ignored), baseline=baseline)

    def _apply_baseline(self, findings: list[Finding], audit: Audit) -> tuple[list[Finding], BaselineUse | None]:
        """The findings that the baseline does not accept, and a record of how it was used."""
        if not (self._file and (scan := audit.scan)):
            return findings, None
        # A check that did not run, or a scan cut short, says nothing about an entry: it is neither stale nor dropped.
        not_run = {check.name for check in all_checks()} - set(audit.checks)
        not_run |= {skipped.check for skipped in scan.skipped}
        keys = [BaselineKey(self._in_dataset(f.path).as_posix(), f.check, f.severity, f.place) for f in findings]
        entries, updated = self._entries, self._update and not scan.stopped
        if updated:
            fresh = set(keys)
            entries = [(key, note) for key, note in entries if key.check in not_run and key not in fresh]
            entries += [(key, finding.message) for key, finding in zip(keys, findings, strict=True)]
            _write_baseline(self._file, entries)
        unused = Counter(key for key, _ in entries)
        accepted: list[Finding] = []
        new: list[Finding] = []
        for key, finding in zip(keys, findings, strict=True):
            (accepted if unused[key] > 0 else new).append(finding)
            unused[key] -= 1
        stale = sorted(key for key in unused.elements() if not scan.stopped and key.check not in not_run)
        return new, BaselineUse(self._file, tuple(accepted), tuple(stale), updated)

    def _in_dataset(self, path: Path) -> Path:
        """The path below the dataset's folder. A file outside it, such as the config, goes by its name."""
        if path == Path():  # The dataset as a whole, when it has no root folder.
            return path
        whole = absolute(path)
        root = next((folder for folder in (*reversed(whole.parents), whole) if folder in self._roots), whole.parent)
        return whole.relative_to(root)

    def _is_ignored(self, finding: Finding) -> bool:
        patterns = [glob for glob, names in self._ignores.items() if {finding.check, _EVERY_CHECK} & set(names)]
        if not patterns:
            return False
        whole = absolute(finding.path)
        spellings = (self._in_dataset(finding.path), Path(whole.name), Path(os.path.relpath(whole, self._home)), whole)
        return any(_matches(path.as_posix(), pattern) for pattern in patterns for path in spellings)


def worst_first(findings: Iterable[Finding]) -> tuple[Finding, ...]:
    return tuple(sorted(findings, key=lambda finding: (finding.severity != "error", finding.check, finding.path)))


def _fault(finding: Finding) -> tuple[str, Path]:
    return finding.check, finding.path


def _matches(path: str, pattern: str) -> bool:
    """A pattern names files, or a folder and all that is in it. A name with brackets may be given as it is."""
    pattern = str(PurePosixPath(pattern))
    if path.startswith("/") != pattern.startswith("/"):
        return False
    globs = {pattern, pattern.replace("**/", "")}
    return path == pattern or any(fnmatchcase(path, glob) or fnmatchcase(path, f"{glob}/*") for glob in globs)


def _read_baseline(file: Path) -> list[_Entry]:
    document = read_json(file, "baseline", MAX_FILE_BYTES, "Write it with --update-baseline.")
    if not isinstance(document, dict) or _MARK not in document or not isinstance(document.get("findings"), list):
        raise AuditError(f"{file} is not a lidaraudit baseline.")
    if document[_MARK] != VERSION:
        raise AuditError(f"The baseline {file} has format {document[_MARK]!r}; this lidaraudit reads format {VERSION}.")
    entries = []
    for number, entry in enumerate(document["findings"], 1):
        if not isinstance(entry, dict) or not all(isinstance(entry.get(name), str) for name in _KEY_FIELDS):
            raise AuditError(f"Finding {number} of the baseline {file} must have text for {', '.join(_KEY_FIELDS)}.")
        entries.append((BaselineKey(*(entry[name] for name in _KEY_FIELDS)), str(entry.get("note", ""))))
    return entries


def _write_baseline(file: Path, entries: Iterable[_Entry]) -> None:
    """The entries are sorted, so that a diff shows only what changed."""
    document = {_MARK: VERSION, "findings": [{**asdict(key), "note": note} for key, note in sorted(entries)]}
    write_whole(file, f"{json.dumps(document, indent=2)}\n".encode(), signature=_MARK.encode())

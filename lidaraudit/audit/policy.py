"""Which findings count: a team's severities, per-path ignores and baseline.

They apply to the scan alone. Failed batches are not findings, and the replay's own findings say that it did not see
the epochs that training will, so nothing here can turn either into a pass.
"""

import os
from collections import Counter
from collections.abc import Iterable
from dataclasses import replace
from fnmatch import fnmatchcase
from pathlib import Path, PurePosixPath

from lidaraudit.audit.baseline import Accepted, read_baseline, write_baseline
from lidaraudit.audit.job import Job
from lidaraudit.checks.registry import all_checks, find_check
from lidaraudit.dataset.layout import absolute
from lidaraudit.errors import AuditError
from lidaraudit.findings import Finding
from lidaraudit.results.audit import Audit, BaselineKey, BaselineUse

_EVERY_CHECK = "*"


class Policy:
    """Made before the scan, so that a misspelt name or a bad baseline costs no time."""

    def __init__(self, job: Job, *, update_baseline: bool) -> None:
        self._severities = job.settings.get("severities", {})
        self._ignores = job.settings.get("per_path_ignores", {})
        for name in (*self._severities, *(name for names in self._ignores.values() for name in names)):
            if name != _EVERY_CHECK or name in self._severities:
                find_check(name)
        self._file: Path | None = job.settings.get("baseline")
        self._update = update_baseline
        if update_baseline and self._file is None:
            raise AuditError("--update-baseline needs a file to write. Name it with --baseline.")
        is_new = update_baseline and self._file is not None and not self._file.exists()
        self._entries = read_baseline(self._file) if self._file and not is_new else []
        self._home = absolute(job.settings_file.parent if job.settings_file else Path())
        paths = [absolute(path) for path in job.settings["paths"]]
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

"""Everything that one command found, and the verdict that follows from it."""

from dataclasses import dataclass
from enum import IntEnum
from pathlib import Path

from lidaraudit.findings import Finding, Severity
from lidaraudit.results.repair import FixResult, RetileResult
from lidaraudit.results.replay import ReplayResult, Reproduction
from lidaraudit.results.risk import RiskResult
from lidaraudit.results.scan import ScanResult


class Status(IntEnum):
    """The exit status."""

    PASSED = 0
    FAILED = 1
    ERROR = 2
    INTERRUPTED = 130


@dataclass(frozen=True, order=True)
class BaselineKey:
    """What makes a finding the same one in a later run. Messages are left out: their figures drift."""

    path: str
    """Below the dataset's folder, so that the dataset and the checkout can both move."""
    check: str
    severity: Severity
    place: str


@dataclass(frozen=True)
class BaselineUse:
    file: Path
    accepted: tuple[Finding, ...]
    stale: tuple[BaselineKey, ...]
    updated: bool


@dataclass(frozen=True)
class Audit:
    command: str
    findings: tuple[Finding, ...] = ()
    """Those that count: after severities, ignores and the baseline. Errors come first."""
    fail_on: Severity = "error"
    scan: ScanResult | None = None
    checks: tuple[str, ...] = ()
    """The scan's checks that were switched on. `scan.skipped` has those that could not run."""
    replay: ReplayResult | None = None
    risk: RiskResult | None = None
    reproduction: Reproduction | None = None
    repair: FixResult | None = None
    retiling: RetileResult | None = None
    ignored: tuple[Finding, ...] = ()
    """Set aside by per-path ignores."""
    baseline: BaselineUse | None = None
    not_checked: tuple[str, ...] = ()
    """Sentences that say what the run left out."""
    settings_file: Path | None = None
    error: str = ""
    """Why the job could not be finished. What was found before that is still here."""
    interrupted: bool = False
    case_flags: tuple[str, ...] = ()
    """What `reproduce` needs to run this replay's cases."""

    def fails_on(self, finding: Finding) -> bool:
        return finding.severity in ("error", self.fail_on)

    @property
    def too_risky(self) -> bool:
        """A forecast that could not decide is a warning."""
        verdict = self.risk.verdict if self.risk else "below"
        return verdict == "above" or (verdict == "undecided" and self.fail_on == "warning")

    @property
    def status(self) -> Status:
        if self.interrupted:
            return Status.INTERRUPTED
        if self.error:
            return Status.ERROR
        failed = (
            any(map(self.fails_on, self.findings))
            or (self.replay is not None and self.replay.failures > 0)
            or self.too_risky
            or (self.reproduction is not None and self.reproduction.failure is not None)
        )
        return Status.FAILED if failed else Status.PASSED

    @property
    def passed(self) -> bool:
        return self.status is Status.PASSED

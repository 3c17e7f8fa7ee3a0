"""The result of a command, and the verdict that follows from it."""

from dataclasses import dataclass, replace
from enum import Enum
from itertools import chain
from pathlib import Path

from lidaraudit.errors import Status
from lidaraudit.results.findings import Finding, Unknown
from lidaraudit.results.lock import InitResult
from lidaraudit.results.partition import PartitionResult, TuningResult
from lidaraudit.results.repair import FixResult, RetileResult
from lidaraudit.results.replay import ReplayResult, Reproduction
from lidaraudit.results.risk import RiskResult
from lidaraudit.results.scan import ScanResult
from lidaraudit.settings.values import Severity


class Verdict(str, Enum):
    """The word that a report starts with."""

    PASS = "PASS"
    FAIL = "FAIL"
    INCOMPLETE = "INCOMPLETE"
    ERROR = "ERROR"
    INTERRUPTED = "INTERRUPTED"


_STATUS = {
    Verdict.PASS: Status.PASSED,
    Verdict.FAIL: Status.FAILED,
    Verdict.INCOMPLETE: Status.ERROR,
    Verdict.ERROR: Status.ERROR,
    Verdict.INTERRUPTED: Status.INTERRUPTED,
}


@dataclass(frozen=True, order=True)
class BaselineKey:
    """Identifies a finding across runs. The message is left out, since its figures may change."""

    path: str
    """Below the dataset's folder, so that the dataset and the checkout can both move."""
    check: str
    severity: Severity
    place: str


@dataclass(frozen=True)
class BaselineUse:
    """What the baseline file did in one run."""

    file: Path
    accepted: tuple[Finding, ...]
    stale: tuple[BaselineKey, ...]
    updated: bool


@dataclass(frozen=True)
class Audit:
    """Everything that one command found. Every function of the API returns one."""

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
    init: InitResult | None = None
    partition: PartitionResult | None = None
    tuning: TuningResult | None = None
    ignored: tuple[Finding, ...] = ()
    """Set aside by per-path ignores."""
    baseline: BaselineUse | None = None
    not_checked: tuple[str, ...] = ()
    """Sentences that say what the run left out, where that cannot change the verdict."""
    input_unknowns: tuple[Unknown, ...] = ()
    """What the data and the config leave open. `incomplete` has these and those of each result."""
    rerun: tuple[str, ...] = ()
    """The command to run again once an unknown is settled."""
    spt_flags: tuple[str, ...] = ("--spt", "CHECKOUT", "--python", "INTERPRETER")
    """What a command needs to run the user's own code."""
    settings_file: Path | None = None
    lock_file: Path | None = None
    error: str = ""
    """Why the job could not be finished. What was found before that is still here."""
    interrupted: bool = False
    case_flags: tuple[str, ...] = ()
    """What `reproduce` needs to run this replay's cases."""

    def leaving_out(self, *sentences: str) -> "Audit":
        """A copy with these sentences added to `not_checked`."""
        return replace(self, not_checked=tuple(dict.fromkeys((*self.not_checked, *sentences))))

    def fails_on(self, finding: Finding) -> bool:
        return finding.severity in ("error", self.fail_on)

    @property
    def too_risky(self) -> bool:
        return self.risk is not None and self.risk.verdict == "above"

    @property
    def incomplete(self) -> tuple[Unknown, ...]:
        """All that is unknown and could change the verdict."""
        own = [result.unknowns for result in (self.scan, self.replay, self.risk, self.reproduction) if result]
        return tuple(dict.fromkeys(chain(self.input_unknowns, *own)))

    @property
    def verdict(self) -> Verdict:
        """Every command's verdict is decided here."""
        if self.interrupted:
            return Verdict.INTERRUPTED
        if self.error:
            return Verdict.ERROR
        failed = (
            any(map(self.fails_on, self.findings))
            or (self.replay is not None and self.replay.failures > 0)
            or self.too_risky
            or (self.reproduction is not None and self.reproduction.failure is not None)
            or (self.retiling is not None and not self.retiling.kept)
        )
        return Verdict.FAIL if failed else Verdict.INCOMPLETE if self.incomplete else Verdict.PASS

    @property
    def status(self) -> Status:
        return _STATUS[self.verdict]

    @property
    def passed(self) -> bool:
        return self.status is Status.PASSED

"""How a forecast is made. Its batches follow `ReplayOptions`."""

from dataclasses import dataclass

from lidaraudit.errors import AuditError
from lidaraudit.results.risk import MAX_EFFORT


@dataclass(frozen=True)
class RiskOptions:
    max_risk: float = 0.01
    """The chance of a crash over the whole run that is still acceptable."""
    precision: float = 0.03
    """The standard error to aim for, as a share of the estimate."""
    effort: float = 1.0
    """Scales the most work that is spent on that, and on deciding against `max_risk`."""
    remedies: bool = True

    def __post_init__(self) -> None:
        if not 0 < self.effort <= MAX_EFFORT:
            raise AuditError(f"effort is {self.effort:g}; it must be above 0 and at most {MAX_EFFORT:,}.")

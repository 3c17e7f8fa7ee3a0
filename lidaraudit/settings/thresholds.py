"""The limits behind the checks' warnings."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, fields
from typing import Any

from lidaraudit.errors import AuditError
from lidaraudit.settings.values import hyphenated
from lidaraudit.wording import unknown_name

_RETIRED = ("sparse-share",)  # settings files that have them still load


@dataclass(frozen=True)
class Thresholds:
    """The limits that users can set with `--threshold`. Each is a judgement, and a check's docstring names it."""

    min_points: int = 150_000
    max_points: int = 2_000_000
    island_share: float = 0.1
    """A group cut off from the rest is an island when it has at most this share of the points."""
    ground_deviation: float = 5.0
    """Metres by which the terrain may leave its best plane."""
    partition_margin: float = 1.0
    """A sub-tile is partitioned when it is within this factor of being small, sparse or odd."""
    merged_share: float = 0.01
    """The least share of the points that very fine voxels must merge."""
    void_share: float = 0.95
    intensity_factor: float = 2.0
    """How many times `max_intensity` counts as far beyond it."""
    saturated_share: float = 0.01
    """The share of points that may lie that far beyond it."""
    duplicate_share: float = 0.2
    min_first_shrink: float = 3.0
    """The least ratio of level 0's nodes to level 1's."""
    max_first_shrink: float = 500.0
    min_shrink: float = 1.5
    """The least ratio of nodes between a higher level and the next."""
    max_shrink: float = 50.0
    overlap_share: float = 0.05
    """The share of a tile's ground that may also be in another split."""
    rare_class_share: float = 1e-4

    def __post_init__(self) -> None:
        for field in fields(self):
            value, most = getattr(self, field.name), 1 if field.name.endswith("_share") else math.inf
            if isinstance(value, bool) or not isinstance(value, int | float) or not 0 <= value <= most:
                wanted = "from 0 to 1" if most == 1 else "of 0 or more"
                raise AuditError(f"The threshold {field.name} must be a number {wanted}, not {value!r}.")
        for low, high in ((f"min_{name}", f"max_{name}") for name in ("points", "first_shrink", "shrink")):
            if getattr(self, low) > getattr(self, high):
                raise AuditError(f"{low} ({getattr(self, low):,}) is above {high} ({getattr(self, high):,}).")

    @staticmethod
    def of(given: "Thresholds | Mapping[str, float]") -> "Thresholds":
        """Read a table of thresholds, whose names have hyphens."""
        if isinstance(given, Thresholds):
            return given
        defaults = {hyphenated(each.name): each.default for each in fields(Thresholds)}
        values: dict[str, Any] = {}
        for name, value in given.items():
            if name in _RETIRED:
                continue
            if name not in defaults:
                raise AuditError(unknown_name("threshold", name, defaults))
            whole = isinstance(defaults[name], int) and float(value).is_integer()
            values[name.replace("-", "_")] = int(value) if whole else value
        return Thresholds(**values)

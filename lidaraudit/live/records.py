"""The guard's plain records as our result types."""

from collections.abc import Mapping
from typing import Any

from lidaraudit.results.replay import Centre, Failure, StepCounts

Record = Mapping[str, Any]

STAGES = {"train": ("train",), "val": ("validate", "sanity_check"), "test": ("test", "predict")}
"""Lightning's stages for each split. A replay uses the first."""

UNINSPECTED = "The {} chain's output is no hierarchy, so it was checked for exceptions alone."


def failure_of(record: Record) -> Failure | None:
    if record["outcome"] == "ok":
        return None
    return Failure(record["outcome"], record["level"], record["step"], record["exception"], record["raised_in"])


def steps_of(record: Record) -> tuple[StepCounts, ...]:
    return tuple(StepCounts(step["step"], tuple(step["nodes"]), tuple(step["edges"])) for step in record["steps"])


def centres_of(record: Record) -> tuple[Centre, ...]:
    return tuple(Centre(centre["cloud"], tuple(centre["world"])) for centre in record["centres"])

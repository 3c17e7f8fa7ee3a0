"""How one failed batch is told, in a replay and in a reproduction alike."""

from collections.abc import Sequence

from lidaraudit.report.document import Table
from lidaraudit.results.replay import Failure, StepCounts

SPLIT_NAMES = {"train": "training", "val": "validation", "test": "test"}


def fault(failure: Failure) -> str:
    """Such as "level 3 has no edges"."""
    level = "the batch" if failure.level is None else f"level {failure.level}"
    if failure.outcome == "edgeless":
        return f"{level} has no edges"
    return f"{failure.key} is broken at {level}" if failure.key else f"{level} is broken"


def origin(failure: Failure) -> str:
    return f"after {failure.step}" if failure.step else "in the clouds as stored"


def consequence(failure: Failure) -> str:
    if failure.silent:
        return "raises nothing, and goes on silently without attention at that level"
    if not failure.exception:
        return "raises nothing, and passes the bad values on"
    return f"raises {failure.exception}" + (f" (in {failure.raised_in})" if failure.raised_in else "")


def step_table(steps: Sequence[StepCounts]) -> Table:
    """Nodes and edges at each level after each step. "none" is a missing edge list, on which SPT raises."""
    levels = max((len(step.nodes) for step in steps), default=1)
    head = ["After", "Points"]
    for level in range(1, levels):
        head += [f"L{level} nodes", "edges"]
    rows = []
    for step in steps:
        row = [step.step, f"{step.nodes[0]:,}"]
        for nodes, edges in zip(step.nodes[1:], step.edges[1:], strict=True):
            row += [f"{nodes:,}", "none" if edges is None else f"{edges:,}"]
        rows.append(row + [""] * (len(head) - len(row)))
    return Table(head, rows)

"""`scan`, `replay`, `replay --full` and the guard find the same faults, in the same cloud and at the same level.

The guard runs around a chain of this file's own, whose two steps read what SPT's steps of the same names read. It sees
a fault in two ways: from the shapes of a level's links and edges, or because the chain raises.
"""

import re
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import h5py
import numpy as np
import pytest
import torch

from lidaraudit import api
from lidaraudit.api import Verdict
from lidaraudit.guard import Guard, Tracked
from tests.checks.making import edited, rewrite, step
from tests.guard.rig import blamed, records, toy
from tests.replay.support import write_config

NAMES = ["good", "suspect"]
FEATURES = ["intensity", "linearity"]
GROUP_PREFIXES = {"spt2.0": "partition_", "spt3": "level_"}


def without(*keys):
    return lambda group: [group.pop(key) for key in keys]


def with_edges(count):
    def change(group):
        rewrite(group, "edge_index", lambda edges: edges[:, :count])
        rewrite(group, "edge_attr", lambda features: features[:count])

    return change


def with_edge_to(past_last_node):
    def change(group):
        edges = group["edge_index"][()].astype(np.int64)
        edges[:, 0] = 0, len(group["pos"]) - 1 + past_last_node
        rewrite(group, "edge_index", lambda _: edges)

    return change


def with_linearity(value):
    return lambda group: rewrite(group, "linearity", lambda values: np.full_like(values, value))


@dataclass(frozen=True)
class Fault:
    level: int
    change: Callable[[h5py.Group], object]
    check: str
    """The scan's name for it."""
    guard_gives_level: bool = False
    """Otherwise the guard has only the chain's exception, which names no level."""


FAULTS = {
    "no edge list": Fault(2, without("edge_index", "edge_attr"), "edgeless-level", guard_gives_level=True),
    "an empty edge list": Fault(3, with_edges(0), "edgeless-level", guard_gives_level=True),
    "no super_index": Fault(1, without("super_index"), "broken-hierarchy", guard_gives_level=True),
    "an edge out of range": Fault(2, with_edge_to(past_last_node=1), "bad-edges"),
    "a missing point feature": Fault(0, without("intensity"), "missing-key"),
    "a missing segment feature": Fault(1, without("normal"), "missing-key"),
}
NAN = Fault(0, with_linearity(np.nan), "non-finite")
NEAR_MISSES = [
    (3, with_edges(1)),
    (2, with_edge_to(past_last_node=0)),
    (0, without("planarity")),
    (0, with_linearity(np.finfo(np.float16).max)),
]


class StoredClouds(toy.Clouds):
    """Loads every numeric array, where the toy checkout's dataset loads four keys."""

    def __getitem__(self, item):
        with h5py.File(self.processed_paths[item]) as file:
            levels = [SimpleNamespace(**{"edge_index": None, **tensors(file[name])}) for name in sorted(file)]
        return toy.Hierarchy(levels, [self.names[item]])


def tensors(group):
    arrays = {key: value[()] for key, value in group.items() if isinstance(value, h5py.Dataset)}
    numbers = {key: array for key, array in arrays.items() if array.dtype.kind in "iuf"}
    return {key: torch.tensor(array.astype(int if "index" in key else float)) for key, array in numbers.items()}


class OnTheFlyHorizontalEdgeFeatures:
    def __call__(self, batch):
        for level in batch.levels[1:]:
            source, target = level.edge_index[0], level.edge_index[1]
            direction = level.pos[target] - level.pos[source]
            level.edge_attr = torch.cat([level.edge_attr, direction * level.normal[source]], dim=1)
        return batch


class NAGAddKeysTo:
    def __call__(self, batch):
        batch[0].x = torch.column_stack([getattr(batch[0], key) for key in FEATURES])
        return batch


@pytest.fixture(params=GROUP_PREFIXES)
def plant(request):
    """Writes the two clouds in one layout, each with the given changes to its levels."""

    def write(suspect, good=()):
        for name, source, changes in (("good", "town_a", good), ("suspect", "town_b", suspect)):
            with edited(f"data/{name}.h5", f"{request.param}/{source}") as file:
                for level, change in changes:
                    change(file[f"{GROUP_PREFIXES[request.param]}{level}"])

    return write


def audits():
    """Each cloud is alone in its batch, so that the other cannot hide its fault."""
    chain = [step("NAGCast"), step("OnTheFlyHorizontalEdgeFeatures"), step("NAGAddKeysTo", level=0, keys=FEATURES)]
    config = write_config(chain, batch_size=1)
    replay = partial(api.replay, "data", config=config, epochs=1, max_cases=0)
    return {"scan": api.scan("data", config=config), "replay": replay(), "replay --full": replay(full=True)}


def found_by(audit):
    """Every cloud and level that an audit blames, in a finding or for a failed batch."""
    findings = {(each.path.stem, int(level)) for each in audit.findings for level in re.findall(r"\d+", each.place)}
    causes = audit.replay.causes if audit.replay else ()
    return findings | {(cause.cloud.stem, cause.failure.level) for cause in causes}


def found_by_guard():
    dataset = Tracked(StoredClouds(Path("data"), NAMES))
    chain = toy.Compose([OnTheFlyHorizontalEdgeFeatures(), NAGAddKeysTo()])
    guard = Guard(tries=1, max_cases=0, seed=0, out="guard")
    guarded = guard.wrap(chain, dataset=dataset)
    for item in range(len(dataset)):
        guarded(dataset[item])
    assert guard.metrics()["guard/rank0/train/batches"] == len(NAMES)
    return {(blamed(record), record["level"]) for record in records()}


def assert_the_commands_find(fault):
    results = audits()
    assert {tool: audit.verdict for tool, audit in results.items()} == dict.fromkeys(results, Verdict.FAIL)
    expected = {("suspect", fault.level)}
    assert {tool: found_by(audit) for tool, audit in results.items()} == dict.fromkeys(results, expected)
    assert [finding.check for finding in results["scan"].findings] == [fault.check]
    assert {finding.check for audit in results.values() for finding in audit.findings} == {fault.check}


@pytest.mark.parametrize("fault", FAULTS.values(), ids=FAULTS)
def test_every_tool_finds_the_fault(plant, fault):
    plant(suspect=[(fault.level, fault.change)])
    assert_the_commands_find(fault)
    assert found_by_guard() == {("suspect", fault.level if fault.guard_gives_level else None)}


def test_every_tool_but_the_guard_finds_nan(plant):
    """The tools disagree here. The guard reads no value, since that would stall the GPU, and NaN raises nothing."""
    plant(suspect=[(NAN.level, NAN.change)])
    assert_the_commands_find(NAN)
    assert found_by_guard() == set()


def test_every_tool_passes_clouds_that_just_miss_the_faults(plant):
    plant(suspect=NEAR_MISSES, good=NEAR_MISSES)  # a key that only one cloud lacked would be a fault
    for tool, audit in audits().items():
        assert (audit.verdict, audit.findings) == (Verdict.PASS, ()), tool
        assert tool == "scan" or audit.replay.train.outcomes["ok"] == len(NAMES)
    assert found_by_guard() == set()

"""CUDA gives the CPU's results. These tests use a real device where there is one."""

import pytest
import torch
from torch.testing import assert_close

from lidaraudit import guard
from tests.cuda.jobs import JOBS, on_cpu, outcome
from tests.replay.support import FEATURES, city, clouds, prepared_split, step, stock_chain
from tests.replay.test_same_batches import CHAINS, each_layout
from tests.transforms.rig import CASES, cloud, replay, run_batches

pytestmark = pytest.mark.usefixtures("cuda")


@pytest.mark.parametrize(
    ("job", "part", "found"),
    [
        ("replay", "replay", "cases"),
        ("full", "replay", "full_batches"),
        ("risk", "risk", "remedies"),
        ("gate", "risk", "clouds"),
        ("fix", "fix", "pruned"),
        ("reproduce", "reproduce", "failure"),
    ],
)
def test_a_command_gives_the_report_of_the_cpu(job, part, found):
    expected = on_cpu(job)
    assert expected[part][found]
    assert outcome(JOBS[job]("cuda")) == expected


def test_auto_takes_the_gpu():
    assert JOBS["full"]("auto").replay.device == "cuda:0"


@each_layout
@pytest.mark.parametrize("name", [*CHAINS, "shortcut"])
def test_cuda_gives_the_verdicts_of_the_cpu(layout, name):
    paths = [city(layout, "city.h5", top_edges=0.03)] if name == "shortcut" else clouds(layout, "sliver", "lake")
    stages = [prepared_split(paths, CHAINS.get(name, stock_chain(r=90)), device=device) for device in ("cpu", "cuda")]
    on_cpu, on_cuda = (prepared.engine.failures(prepared.schedule.specs(0, 600)) for prepared in stages)
    assert on_cpu
    assert on_cuda == on_cpu


def test_peak_memory_is_given_on_cuda_alone():
    peaks = [replay([cloud("sliver")], [FEATURES], device=name).replay.peak_device_bytes for name in ("cpu", "cuda")]
    assert peaks[0] is None
    assert peaks[1] > 0


def test_cuda_gives_the_same_values():
    chain = [*CASES["spt3-birds"]["chain"], step("OnTheFlyInstanceGraph", adjacency_mode="available")]
    chain[3] = step("SampleRadiusSubgraphs", r=30, k=2, disjoint=True)
    host, device = (next(run_batches([cloud("sliver_panoptic")], chain, 9, device=name)) for name in ("cpu", "cuda"))
    for key in ("pos", "edge_index", "edge_attr", "node_size", "obj_pos"):
        assert_close(device[1][key].cpu(), host[1][key], atol=1e-3, rtol=1e-3)


def test_cuda_is_seeded_and_restored():
    device, before = torch.device("cuda"), torch.cuda.get_rng_state()
    values = []
    for _ in range(2):
        with guard.seeded(1, device):
            values.append(torch.rand((), device=device).item())
    assert values[0] == values[1]
    assert torch.equal(before, torch.cuda.get_rng_state())

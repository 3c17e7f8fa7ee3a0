import numpy as np
import pytest

from lidaraudit import api
from lidaraudit.formats.hdf5 import read_cloud
from tests.paths import SYNTHETIC
from tests.transforms.rig import CASES, FEATURES, LOOPS, cloud, prepared_split, replay, run_batches, step


def case_of(name):
    return [SYNTHETIC / file for file in CASES[name]["batch"]], CASES[name]["chain"]


@pytest.mark.parametrize("name", ["spt2-healthy-batch", "spt3-healthy-batch", "spt3-edge-sampling-and-cap"])
def test_sizes_are_those_of_the_real_tensors(name):
    paths, chain = case_of(name)
    chain = [*chain, step("NAGRestrictSize", num_edges=900)]
    sizes = replay(paths, chain, len(paths), epochs=9, batching="sequential").replay.sizes["train"]
    batches = list(run_batches(paths, chain, 9))
    assert sizes.batches == len(batches) == 9
    for spreads, key, levels in ((sizes.nodes, "pos", range(4)), (sizes.edges, "edge_attr", range(1, 4))):
        for level in levels:
            counts, spread = [len(batch[level][key]) for batch in batches], spreads[level]
            assert (spread.median, spread.largest) == (np.median(counts), max(counts))
            assert spread.p99 == pytest.approx(np.percentile(counts, 99))


def test_whole_tiles_are_all_measured_and_the_largest_is_named():
    paths = [cloud(name) for name in ("sliver", "town_a", "lake")]
    sizes = replay(paths, [FEATURES, LOOPS], 1, epochs=1).replay.sizes["train"]
    town = read_cloud(paths[1])
    assert (sizes.batches, sizes.largest_clouds, sizes.nodes[0].largest) == (3, (paths[1],), town.counts[0])
    assert sizes.edges[2].largest == 2 * town.array(2, "edge_index").shape[1] + town.counts[2]


def test_batches_that_never_reach_the_model_have_no_size():
    assert replay(*case_of("spt3-no-crop")).replay.sizes == {}


@pytest.mark.parametrize(
    "name",
    ["spt2-lake-in-batch", "spt2-k-hop", "spt2-no-crop", "spt3-joined-crops", "spt3-nearest-cap", "spt3-node-cap"],
)
def test_the_budget_holds_every_batch_to_the_point(name):
    paths, chain = case_of(name)
    prepared, _ = prepared_split(paths, chain)
    *_, end = prepared.engine.states(prepared.schedule.specs(0, 600))
    points = end.counts(0)[end.errors.kind < 0]
    largest, middle = int(points.max()), int(points.median())

    def findings(limit):
        return replay(paths, chain, len(paths), epochs=600, batching="sequential", max_batch_points=limit).findings

    assert not findings(largest)
    for limit in (largest - 1, middle):
        (finding,) = findings(limit)
        assert (finding.check, finding.severity) == ("batch-too-large", "error")
        assert f"by {int((points > limit).sum()):,} of" in finding.message
        assert f"largest has {largest:,}" in finding.message


@pytest.mark.parametrize("every", [False, True])
def test_fail_fast_stops_at_a_batch_over_the_budget(every):
    paths = [cloud(name) for name in ("sliver", "town_a", "town_b")]
    limit = read_cloud(paths[0]).counts[0]
    audit = replay(paths, [FEATURES], 1, batching="sequential", max_batch_points=limit, fail_fast=True, full=every)
    assert (audit.status, audit.replay.stopped, audit.replay.train.batches) == (1, "fail-fast", 2)
    assert "by 1 of" in audit.findings[0].message
    assert "No batch failed" not in api.render(audit, "text")


def test_a_nano_model_is_held_to_its_superpoints():
    nodes, nano = read_cloud(cloud("sliver")).counts[1], {"nano": True}
    verdicts = [replay([cloud("sliver")], [], datamodule=nano, max_batch_points=n).passed for n in (nodes, nodes - 1)]
    assert verdicts == [True, False]

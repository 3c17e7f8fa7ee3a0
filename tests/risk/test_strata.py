"""Each kind of stratum against plain replay, and the verdicts that they make possible."""

import itertools
import math
from dataclasses import replace

import numpy as np
import pytest

from lidaraudit.formats.cloud import Children, pointers_for
from lidaraudit.formats.hdf5 import read_cloud, write_cloud
from lidaraudit.progress import quiet
from lidaraudit.risk import bound
from lidaraudit.risk.bound import calculate_bound
from lidaraudit.risk.importance_sampling import (
    BatchWideCropStratum,
    CoveringCropStratum,
    DisjointCropStratum,
    JoinedCropStratum,
    WholeCloudStratum,
    centre_weight_ratios,
)
from lidaraudit.risk.strata import StratumSample
from lidaraudit.risk.trials import FixedCentres, TrialCosts
from lidaraudit.skeleton.ragged import Workspace
from lidaraudit.skeleton.shortcut import ChainShape
from tests.replay.support import FEATURES, SEGMENTS, VOXELS, city, clouds, step, stock_chain
from tests.risk.support import all_strays, constructed, forecast_of, huddle, prepared_run, with_pairs, with_strays

EPOCHS, TRIALS = 4000, 2000
EDGE_DRAWS = [step("SampleEdges", n_min=1, n_max=2), step("NAGRestrictSize", num_nodes=50_000, num_edges=3)]


def hops(count, k=2, **crop):
    return [
        VOXELS,
        step("SampleKHopSubgraphs", **{"hops": count, "k": k, "disjoint": True, **crop}),
        SEGMENTS,
        FEATURES,
    ]


def lattice(path, generation, side, strays=0, spacing=10.0):
    """Each node is joined to the eight around it. The strays come last, and stand alone."""
    xy = np.array([*itertools.product(range(side), repeat=2), *((-30 * (n + 1), 0) for n in range(strays))])
    adjacent = abs(xy[:, None] - xy).max(2) == 1
    return constructed(path, generation, xy * spacing, np.argwhere(np.triu(adjacent)))


def with_heavy_end(path, nodes):
    """The last nodes get nearly all of the voxels, so that `by_size` favours them."""
    cloud = read_cloud(path)
    sizes = np.where(np.arange(cloud.counts[1]) < cloud.counts[1] - nodes, 1, 20_000)
    parent = np.repeat(np.arange(len(sizes)), sizes)
    cloud.levels[0] |= {"pos": cloud.pos(1)[parent], "super_index": parent}
    cloud.levels[1]["sub"] = Children(pointers_for(sizes), (np.arange(len(parent)),))
    path.unlink()
    write_cloud(replace(cloud, counts={**cloud.counts, 0: len(parent)}), path)
    return path


def heavy_strays(generation):
    return [with_heavy_end(with_strays(f"{n}.h5", generation, nodes, 4), 2) for n, nodes in enumerate((8, 12, 20))]


def one_heavy_stray(generation):
    return [with_heavy_end(with_strays(f"{nodes}.h5", generation, nodes, 1), 1) for nodes in (5, 9, 13)]


def heavy_middle(generation):
    """Only a crop on the last node covers the cloud."""
    xy = [*((x, y) for x in (-40, 40) for y in range(4)), (0, 0)]
    return [with_heavy_end(constructed("a.h5", generation, xy, [*itertools.combinations(range(9), 2)]), 1)]


def lattices(generation):
    return [lattice(f"{side}.h5", generation, side, strays=14) for side in (4, 5, 7)]


def pairs(generation):
    return [with_pairs(f"{count}.h5", generation, 20, count) for count in (2, 3, 5)]


def sparse_tiles(generation):
    return clouds({2: "spt2.0", 3: "spt3"}[generation], "lake", "sliver")


def unthinned(**crop):
    return [stock_chain(**crop)[1], FEATURES]


CASES = {
    "by size": (heavy_strays, (3,), unthinned(k=3, by_size=True), {}, DisjointCropStratum),
    "one centre by size": (one_heavy_stray, (2,), unthinned(k=1, by_size=True), {}, DisjointCropStratum),
    "by size, covering": (heavy_middle, (3,), [VOXELS, *unthinned(by_size=True)], {}, CoveringCropStratum),
    "by class": (sparse_tiles, (2,), stock_chain(r=15, k=1, by_size=True, by_class=True), {}, DisjointCropStratum),
    "pooled by size": (
        heavy_strays,
        (3,),
        unthinned(by_size=True, use_batch=False),
        {"drop_last": True},
        BatchWideCropStratum,
    ),
    "pooled in order": (
        lattices,
        (3,),
        stock_chain(r=25, use_batch=False),
        {"batching": "sequential"},
        BatchWideCropStratum,
    ),
    "pooled in buckets": (
        lattices,
        (2,),
        hops(2, use_batch=False),
        {"batching": "bucket", "drop_last": True},
        BatchWideCropStratum,
    ),
    "pooled and joined": (lattices, (3,), stock_chain(r=25, use_batch=False, disjoint=False), {}, BatchWideCropStratum),
    "hops": (lattices, (3,), hops(2), {}, DisjointCropStratum),
    "joined hops": (lattices, (2, 3), hops(1, k=3, disjoint=False), {}, JoinedCropStratum),
    "joined by size": (heavy_strays, (2,), unthinned(by_size=True, disjoint=False), {}, JoinedCropStratum),
    "hops at level 2": (lattices, (2,), hops(2, i_level=2)[1:], {}, DisjointCropStratum),
    "radius at level 2": (sparse_tiles, (3,), stock_chain(r=20, i_level=2)[1:], {}, DisjointCropStratum),
    "edge draws": (lattices, (3,), [*stock_chain(r=25)[:-1], *EDGE_DRAWS, FEATURES], {}, DisjointCropStratum),
    "no crop": (pairs, (3,), [SEGMENTS, FEATURES], {}, WholeCloudStratum),
    "copies": (pairs, (2,), stock_chain(r=-1), {}, WholeCloudStratum),
}


@pytest.mark.parametrize(("case", "generation"), [(name, each) for name, case in CASES.items() for each in case[1]])
def test_the_strata_agree_with_plain_replay(monkeypatch, case, generation):
    """Failures are common here, so that replay can count them. Importance sampling is kept on all the same."""
    monkeypatch.setattr(bound, "_MOST_BATCH_BOUND", math.inf)
    paths, _, chain, options, expected = CASES[case]
    prepared = prepared_run(paths(generation), chain, 2, **options).by_split["train"]
    found, mean, variance = calculate_bound(prepared, 0, 0.1, quiet), 0, 0
    assert expected in map(type, found.strata)
    for number, stratum in enumerate(found.strata):
        sample = StratumSample(stratum, [number])
        sample.extend(prepared.engine, TrialCosts(prepared), TRIALS)
        weights = np.array([each.weight for each in sample.failures])
        mean += weights.sum() / TRIALS
        variance += ((weights**2).sum() - weights.sum() ** 2 / TRIALS) / TRIALS**2
    seen = len(prepared.engine.failures(prepared.schedule.specs(0, EPOCHS))) / EPOCHS
    error = math.sqrt(variance + seen / EPOCHS)
    assert abs(mean - seen) < 4 * error < 0.45 * seen
    assert seen <= found.bound


@pytest.mark.parametrize("use_batch", [True, False])
def test_the_ratio_of_weighted_centres_is_how_often_the_engine_draws_them(use_batch):
    paths = [with_heavy_end(constructed(f"{nodes}.h5", 2, huddle(nodes), []), 1) for nodes in (2, 3)]
    chain = unthinned(k=3, by_size=True, use_batch=use_batch)
    prepared = prepared_run(paths, chain, 2, batching="sequential").by_split["train"]
    engine, shape = prepared.engine, ChainShape.of(prepared.engine.chain)
    trials = prepared.schedule.specs(0, 20_000).to(engine.skeletons.device)
    _, centres = shape.crop.draw(shape.up_to_crop(engine.start(trials, Workspace())))
    drawn = centres.slot, centres.node - engine.skeletons.levels[1].start[centres.cloud]
    choices, counts = np.unique(np.hstack([each.view(-1, 3).cpu() for each in drawn]), axis=0, return_counts=True)
    ratios, _ = centre_weight_ratios(
        engine, shape, np.tile([0, 1], (len(choices), 1)), FixedCentres(*np.hsplit(choices, 2))
    )
    expected = ratios * len(trials) / len(choices)
    assert ratios.max() > 1.4 * ratios.min()
    assert ratios.mean() == pytest.approx(1)
    assert (abs(counts - expected) < 4 * np.sqrt(expected)).all()


@pytest.mark.parametrize(("generation", "chain"), [(2, stock_chain(k=5, by_size=True)), (3, hops(3, k=5))])
def test_a_rare_crash_that_is_too_likely_is_above(generation, chain):
    """Every superpoint has one voxel, so the weights are equal."""
    risk = forecast_of(prepared_run([lattice("a.h5", generation, 9, strays=13)], chain), precision=0.2, effort=0.01)
    assert risk.verdict == "above"
    assert risk.per_epoch.low < 1.2 * all_strays(94, 13, 5) < 1.5 * risk.per_epoch.high


@pytest.mark.parametrize(
    "chain",
    [
        stock_chain(k=4, by_size=True, by_class=True),
        stock_chain(k=4, use_batch=False),
        stock_chain(k=4, disjoint=False),
        stock_chain(k=4, i_level=2)[1:],
        [*stock_chain(k=4)[:-1], *EDGE_DRAWS, FEATURES],
    ],
)
def test_healthy_towns_are_below(chain):
    run = prepared_run([city("spt3", f"{n}.h5", side=2) for n in range(3)], chain, 2)
    assert forecast_of(run, effort=0.02).verdict == "below"


@pytest.mark.parametrize("generation", [2, 3])
@pytest.mark.parametrize("disjoint", [True, False])
def test_healthy_clouds_are_below_with_k_hop_crops(generation, disjoint):
    paths = [lattice(f"{n}.h5", generation, 18, strays=1) for n in range(2)]
    assert forecast_of(prepared_run(paths, hops(6, k=4, disjoint=disjoint), 2), effort=0.02).verdict == "below"


@pytest.mark.parametrize("generation", [2, 3])
def test_a_k_hop_crop_of_a_cloud_without_edges_is_above(generation):
    paths = [constructed("bare.h5", generation, huddle(30) * 30, []), lattice("a.h5", generation, 12)]
    risk = forecast_of(prepared_run(paths, hops(3)), effort=0.01)
    assert (risk.verdict, risk.calculated) == ("above", None)
    assert "Expected Data object to have edges" in risk.causes[0].failure.exception


@pytest.mark.parametrize(
    "draws",
    [[*EDGE_DRAWS, SEGMENTS], [SEGMENTS, step("SampleEdges", n_min=0, n_max=2)]],
    ids=["first", "may keep none"],
)
def test_edge_draws_that_can_empty_a_level_get_no_bound(draws):
    run = prepared_run(clouds("spt2.0", "town_a"), [*stock_chain()[:2], *draws, FEATURES])
    assert calculate_bound(run.by_split["train"], 0, 0.1, quiet).bound == math.inf


def test_a_bound_that_ran_out_of_work_is_lowered_further():
    run = prepared_run([lattice("a.h5", 2, 30)], hops(3, k=4))
    first = calculate_bound(run.by_split["train"], 1e-6, 0.005, quiet)
    risk = forecast_of(run, effort=0.005)
    assert first.cut_short
    assert (risk.verdict, risk.calculated < first.bound / 100) == ("below", True)

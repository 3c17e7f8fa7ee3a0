"""The forecast against chances that are known in closed form."""

import math
from dataclasses import replace

import pytest

from lidaraudit.risk import estimate
from lidaraudit.risk.bound import calculate_bound
from tests.replay.support import FEATURES, VOXELS, step, stock_chain
from tests.risk.support import (
    all_strays,
    cliques,
    constructed,
    forecast_of,
    huddle,
    no_pair_left,
    prepared_run,
    with_pairs,
    with_strays,
)


def assert_near(chance, truth, error=0.15):
    assert chance.estimate == pytest.approx(truth, rel=error)
    assert truth / 2 < chance.low < chance.estimate < chance.high < 4 * truth


def reseeded(run, seed):
    train = run.by_split["train"]
    return replace(run, by_split={"train": replace(train, schedule=replace(train.schedule, seed=seed))})


def thinned_pairs(generation, pairs, **weights):
    """The first draw keeps 140 of 200, and the second makes a crash of what would be silent."""
    crop = step("SampleRadiusSubgraphs", r=50, k=1, disjoint=True)
    chain = [VOXELS, crop, step("SampleSegments", ratio=[0.01, 0, 0.3], **weights), FEATURES]
    # SPT 3 would break on a crop that covers its whole batch.
    paths = [with_pairs(f"{copy}.h5", generation, 200, pairs) for copy in range(generation - 1)]
    return prepared_run(paths, chain, len(paths)), no_pair_left(200, pairs, 140)


@pytest.mark.parametrize("generation", [2, 3])
@pytest.mark.parametrize(("nodes", "strays"), [(70, 17), (70, 5), (1500, 60)])  # 1e-3 down to 8e-8
def test_every_crop_on_a_stray(generation, nodes, strays):
    run = prepared_run([with_strays("a.h5", generation, nodes, strays)], stock_chain(k=5))
    assert_near(forecast_of(run, precision=0.1, effort=0.3).per_epoch, all_strays(nodes, strays, 5))


@pytest.mark.parametrize(("generation", "pairs", "by_size"), [(2, 9, True), (3, 9, False), (3, 21, True)])
def test_draws_that_take_every_edge(generation, pairs, by_size):
    run, truth = thinned_pairs(generation, pairs, by_size=by_size)
    assert pairs < 21 or truth == pytest.approx(1e-7, rel=0.01)
    assert_near(forecast_of(run, precision=0.1).per_epoch, truth, error=0.3)


@pytest.mark.parametrize(
    ("options", "processes", "alone"),
    [
        ({}, 1, 1 / 9),
        ({"batching": "sequential"}, 1, 1),
        ({"batching": "bucket"}, 1, 1),  # it is the largest
        ({}, 2, 2 / 9),
    ],
)
def test_a_cloud_that_fails_only_when_alone_in_a_last_batch(options, processes, alone):
    far_apart = [*huddle(32), *huddle(32) + 500]  # so that no crop covers it
    paths = [*(constructed(f"{n}.h5", 3, far_apart, cliques(64)) for n in range(8)), with_strays("z.h5", 3, 70, 8)]
    run = prepared_run(paths, stock_chain(k=5), 4, {"devices": processes}, **options)
    risk = forecast_of(run, precision=0.1, effort=0.3)
    assert_near(risk.per_epoch, alone * all_strays(70, 8, 5))
    assert risk.clouds[0].path.name == "z.h5"


def test_an_epoch_with_two_crashes_counts_once():
    paths = [with_strays(f"{n}.h5", 2, 60, 15) for n in range(4)]
    chance = forecast_of(prepared_run(paths, stock_chain(k=1))).per_epoch
    assert chance.estimate == pytest.approx(1 - 0.75**4, abs=0.04)
    assert chance.low < 1 - 0.75**4 < chance.high


def test_one_cloud_that_always_fails_crashes_every_epoch():
    paths = [constructed("bare.h5", 2, huddle(30), []), *(with_strays(f"{n}.h5", 2, 60, 0) for n in range(5))]
    risk = forecast_of(prepared_run(paths, stock_chain(k=1)))
    assert (risk.per_epoch.estimate, risk.median_epoch, risk.clouds[0].share) == (1, 1, 1)


def test_the_run_and_the_median_follow_from_the_epoch():
    risk = forecast_of(prepared_run([with_strays("a.h5", 2, 60, 3)], stock_chain(k=2)), epochs=100)
    chance = risk.per_epoch.estimate
    assert risk.per_run.estimate == pytest.approx(1 - (1 - chance) ** 100)
    assert (1 - chance) ** risk.median_epoch <= 0.5 < (1 - chance) ** (risk.median_epoch - 1)


@pytest.fixture
def one_bound(monkeypatch):
    """The calculated bound does not depend on the seed, so the first one serves every later forecast."""
    bounds = []

    def remembered(*arguments):
        if not bounds:
            bounds.append(calculate_bound(*arguments))
        return bounds[0]

    monkeypatch.setattr(estimate, "calculate_bound", remembered)


@pytest.mark.parametrize("case", ["strays", "pairs"])
def test_the_interval_covers_the_truth_for_90_seeds_in_100(one_bound, case):
    if case == "pairs":
        run, truth = thinned_pairs(2, 14)
    else:
        run, truth = prepared_run([with_strays("a.h5", 3, 70, 7)], stock_chain(k=5)), all_strays(70, 7, 5)
    chances = [forecast_of(reseeded(run, seed), max_risk="100%", effort=0.004).per_epoch for seed in range(100)]
    assert sum(each.low <= truth <= each.high for each in chances) >= 90
    estimates = [each.estimate for each in chances]
    spread = math.sqrt(sum((each - truth) ** 2 for each in estimates)) / len(estimates)
    assert abs(sum(estimates) / len(estimates) - truth) < 4 * spread < 0.3 * truth

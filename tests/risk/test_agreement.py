"""The forecast and the calculated bound against plain replay, where both can be had."""

import math

import numpy as np
import pytest

from lidaraudit.progress import quiet
from lidaraudit.risk.bound import calculate_bound
from lidaraudit.risk.thinning import thinning_of
from lidaraudit.risk.trials import FixedCentres, run_batches
from tests.replay.support import FEATURES, SEGMENTS, VOXELS, city, clouds, step, stock_chain
from tests.risk.support import forecast_of, plainly, prepared_run

CAP = step("NAGRestrictSize", level="1+", num_nodes=40)
HOPS = step("SampleKHopSubgraphs", hops=6, k=3, disjoint=True)

CASES = {
    "lake": (["lake"], 1, stock_chain(), {}),
    "short last batch": (["lake", "sliver", "birds"], 2, stock_chain(r=30), {}),
    "sequential": (["sliver", "lake", "birds"], 2, stock_chain(r=30), {"batching": "sequential"}),
    "buckets": (["sliver", "lake", "birds"], 2, stock_chain(r=30), {"batching": "bucket", "bucket_batches": 1}),
    "drop last": (["sliver", "lake", "birds"], 2, stock_chain(r=25), {"drop_last": True}),
    "uneven crops": (["sliver", "lake"], 2, stock_chain(r=25, k=3), {}),
    "small crops": (["town_a"], 1, stock_chain(r=16, k=3), {}),
    "nearly covered": (["islet"], 1, stock_chain(), {}),
    "joined crops": (["sliver", "lake"], 2, stock_chain(r=30, disjoint=False), {}),
    "batch-wide centres": (["sliver", "lake"], 2, stock_chain(r=30, use_batch=False), {}),
    "weighted centres": (["lake"], 1, stock_chain(by_size=True), {}),
    "node cap": (["sliver", "lake"], 2, [*stock_chain()[:-1], CAP, FEATURES], {}),
    "k-hop": (["sliver"], 1, [VOXELS, HOPS, SEGMENTS, FEATURES], {}),
    "no crop": (["sliver"], 1, [step("SampleSegments", ratio=0.4, by_class=True), FEATURES], {}),
}
EPOCHS = 2500


@pytest.mark.parametrize("layout", ["spt2.0", "spt3"])
@pytest.mark.parametrize("case", CASES)
def test_the_forecast_agrees_with_plain_replay(layout, case):
    names, batch_size, chain, options = CASES[case]
    run = prepared_run(clouds(layout, *names), chain, batch_size, **options)
    risk = forecast_of(run, precision=0.1, max_risk="100%", effort=0.05)
    for chance, seen in zip((risk.per_epoch, risk.silent), plainly(run, EPOCHS), strict=True):
        assert chance.low - 4 * math.sqrt(chance.low / EPOCHS) <= seen
        assert seen <= chance.high + 4 * math.sqrt(chance.high / EPOCHS)
        assert seen <= (risk.calculated or 1)


@pytest.mark.parametrize(
    ("layout", "name", "crop"),
    [
        ("spt2.0", "birds", {"r": 30}),
        ("spt3", "birds", {"r": 30, "cylindrical": True}),
        ("spt3", "town_a", {"r": 40, "k_max": 150}),
        ("spt3", "sliver", {"r": 150}),
    ],
)
@pytest.mark.parametrize("effort", [0.01, 0.2])
def test_each_cell_bounds_every_centre_in_it(layout, name, crop, effort):
    """With one draw, so that the bound is tight enough to be caught out."""
    chain = [VOXELS, stock_chain(k=1, **crop)[1], step("SampleSegments", ratio=[0, 0, 0.5]), FEATURES]
    prepared = prepared_run(clouds(layout, name), chain).by_split["train"]
    cells, random, repeats = calculate_bound(prepared, 0, effort, quiet).cells, np.random.default_rng(0), 4
    bound = np.repeat(np.maximum(cells["crop_bound"] * thinning_of(prepared).factor, cells["covers"]), cells["count"])
    nodes = np.repeat(np.arange(len(bound)), repeats)[:, None]
    failures = run_batches(prepared.engine, random, np.zeros_like(nodes), FixedCentres(np.zeros(1, np.int64), nodes))
    failed = np.bincount([each.spec // repeats for each in failures], minlength=len(bound))
    assert failed.any()
    for most in (0.01, 0.1, 0.5):
        allowed = repeats * bound[bound < most].sum()
        assert failed[bound < most].sum() <= allowed + 3 * math.sqrt(allowed)


@pytest.mark.parametrize("layout", ["spt2.0", "spt3"])
@pytest.mark.parametrize("chain", [stock_chain(k=4), [SEGMENTS, FEATURES]])
def test_calculation_alone_clears_a_healthy_dataset(layout, chain):
    risk = forecast_of(prepared_run([city(layout, f"{n}.h5", side=2) for n in range(5)], chain, 4))
    assert risk.verdict == "below"
    assert 0 < risk.calculated * 800 < 0.01


def test_a_healthy_dataset_needs_no_memory_for_a_whole_batch():
    run = prepared_run(
        [city("spt3", f"{n}.h5", side=2) for n in range(4)], stock_chain(r=70, k=16), 4, memory=2_000_000
    )
    assert forecast_of(run).verdict == "below"


def test_a_small_dataset_with_a_few_strays_is_decided():
    run = prepared_run(clouds("spt2.0", "town_a", "town_b", "birds", "sliver"), stock_chain(), 4)
    risk = forecast_of(run)
    assert risk.calculated * 800 > 0.01
    assert risk.verdict == "below"


def test_the_seed_alone_decides_the_forecast():
    def figures(**options):
        run = prepared_run(clouds("spt3", "lake", "sliver", "birds"), stock_chain(), 2, **options)
        risk = forecast_of(run, effort=0.02)
        return risk.per_epoch, risk.silent, risk.calculated, risk.clouds

    assert figures() == figures(memory=3_000_000) != figures(seed=1)

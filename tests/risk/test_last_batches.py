"""The forecast for other sizes of the last batch."""

from dataclasses import replace

import pytest

from lidaraudit.results.risk import Chance
from tests.replay.support import FEATURES, VOXELS, clouds, stock_chain
from tests.risk.support import all_strays, cliques, constructed, forecast_of, huddle, prepared_run, with_strays


def asked(run, sizes, effort=0.01, **options):
    return forecast_of(run, last_batches=sizes, effort=effort, **options)


def healthy(generation, count):
    far_apart = [*huddle(32), *huddle(32) + 500]  # so that no crop covers it
    return [constructed(f"{n}.h5", generation, far_apart, cliques(64)) for n in range(count)]


def test_a_cloud_that_would_fail_alone_is_blamed():
    run = prepared_run(clouds("spt2.0", "town_a", "town_b", "birds", "sliver", "lake", "islet"), stock_chain(k=4), 4)
    risk = asked(run, [4, 3, 1])
    other = risk.other_last_batch
    assert (risk.verdict, risk.last_batch) == ("below", 2)
    assert (other.size, other.cloud.name, other.per_run.against(0.01)) == (1, "lake.h5", "above")
    assert replace(risk, other_last_batch=None, seconds=0) == replace(asked(run, ()), seconds=0)


@pytest.mark.parametrize(("options", "processes"), [({"batching": "sequential"}, 1), ({}, 2)])
def test_its_risk_is_that_of_one_shuffled_batch_for_each_process(options, processes):
    paths = [*healthy(3, 7), with_strays("z.h5", 3, 70, 16)]
    other = asked(prepared_run(paths, stock_chain(k=5), 4, {"devices": processes}, **options), [2, 1]).other_last_batch
    truth = Chance(processes / 8 * all_strays(70, 16, 5)).repeated(800).estimate
    assert (other.size, other.cloud.name) == (1, "z.h5")
    assert other.per_run.estimate == pytest.approx(truth, rel=0.25)


def test_the_full_batches_count_too():
    """A batch has one crop, so a last batch is as likely to fail as the one full batch. Only both pass the limit."""
    run = prepared_run([*healthy(2, 1), with_strays("z.h5", 2, 101, 1)], stock_chain(k=1), 2)
    risk = asked(run, [1], epochs=40, max_risk=0.26, precision=0.1, effort=0.05)
    assert risk.verdict == "below"
    assert risk.other_last_batch.per_run.estimate == pytest.approx(Chance(1 / 101).repeated(40).estimate, rel=0.2)


@pytest.mark.parametrize("layout", ["spt2.0", "spt3"])
@pytest.mark.parametrize("count", [6, 8])
def test_healthy_towns_pass_with_any_last_batch(tmp_path, layout, count):
    paths = [tmp_path / f"{n}.h5" for n in range(count)]
    for n, path in enumerate(paths):
        path.symlink_to(clouds(layout, "town_a", "town_b")[n % 2])
    risk = asked(prepared_run(paths, stock_chain(k=4), 4), [1, 2, 3, 4], effort=1)
    assert (risk.verdict, risk.other_last_batch) == ("below", None)


def test_a_cloud_that_spt_3_would_cover_alone_is_found_though_no_counted_batch_is_at_risk():
    run = prepared_run([*healthy(3, 3), with_strays("z.h5", 3, 64, 0)], stock_chain(k=4), 4)
    risk = asked(run, [2, 1])
    assert (risk.verdict, risk.other_last_batch.size, risk.other_last_batch.cloud.name) == ("below", 1, "z.h5")


@pytest.mark.parametrize(("options", "size"), [({}, 1), ({"batching": "sequential"}, 1), ({"drop_last": True}, None)])
def test_a_chain_that_draws_nothing(options, size):
    run = prepared_run([*healthy(2, 1), constructed("z.h5", 2, huddle(9), [])], [VOXELS, FEATURES], 2, **options)
    risk = asked(run, [3, 1])
    assert (risk.verdict, risk.other_last_batch and risk.other_last_batch.size) == ("below", size)


def test_ctrl_c_keeps_the_run_as_counted():
    run, calls = prepared_run([*healthy(2, 3), with_strays("z.h5", 2, 70, 16)], stock_chain(k=4), 4), []
    counted = asked(run, (), progress=lambda *call: calls.append(call))

    def progress(*_):
        if not calls:
            raise KeyboardInterrupt
        calls.pop()

    risk = asked(run, [1], progress=progress)
    assert (risk.interrupted, risk.per_run, risk.other_last_batch) == (True, counted.per_run, None)

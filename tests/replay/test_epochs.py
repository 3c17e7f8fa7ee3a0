"""Epochs as training makes them."""

from collections import Counter

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils.data import BatchSampler, DistributedSampler

from lidaraudit import api
from lidaraudit.errors import AuditError
from lidaraudit.replay.epochs import Schedule
from tests.replay.support import clouds, stock_chain, write_config

quick = settings(max_examples=150, deadline=None, derandomize=True, database=None)
schedules = st.builds(
    Schedule,
    split=st.just("train"),
    sizes=st.lists(st.integers(1, 50), min_size=1, max_size=40).map(tuple),
    batch_size=st.integers(1, 7),
    processes=st.integers(1, 5),
    seed=st.integers(0, 2**64),
    batching=st.sampled_from(["shuffle", "sequential", "bucket"]),
    drop_last=st.booleans(),
    bucket=st.integers(1, 4),
    pool=st.integers(1, 12),
).filter(lambda schedule: schedule.steps)
REPORTED = clouds("spt2.0", "town_a", "town_b", "birds", "sliver", "lake")


def batches_of(schedule, epoch):
    return [[cloud for cloud in row if cloud >= 0] for row in schedule.specs(epoch, epoch + 1).clouds.tolist()]


@quick
@given(schedules, st.integers(0, 1000))
def test_every_cloud_is_used_once_an_epoch(schedule, epoch):
    batches, count = batches_of(schedule, epoch), len(schedule.sizes)
    padding = -count % schedule.processes
    dropped = schedule.drop_last * schedule.processes * ((count + padding) // schedule.processes % schedule.batch_size)
    uses = Counter(cloud for batch in batches for cloud in batch)
    assert uses.total() == count + padding - dropped
    assert uses.total() - len(uses) <= padding
    assert len(uses) >= count - dropped
    lengths = Counter({schedule.batch_size: len(batches) - schedule.processes})
    assert Counter(map(len, batches)) == lengths + Counter({schedule.last_batch: schedule.processes})


@quick
@given(schedules)
def test_an_epoch_does_not_depend_on_those_made_with_it(schedule):
    together, alone = schedule.specs(0, 4)[3 * schedule.per_epoch :], schedule.specs(3, 4)
    assert together.clouds.equal(alone.clouds)
    assert together.streams.equal(alone.streams)


@quick
@given(st.integers(1, 30), st.integers(1, 6), st.integers(1, 5))
def test_processes_are_dealt_clouds_as_by_torch(count, batch_size, processes):
    batches = batches_of(Schedule("train", (1,) * count, batch_size, processes), 0)
    for rank in range(processes):
        sampler = DistributedSampler(range(count), processes, rank, shuffle=False)
        assert batches[rank::processes] == list(BatchSampler(sampler, batch_size, drop_last=False))


def test_buckets_put_clouds_of_one_size_together():
    sizes = (1, 9, 5) * 4
    schedule = Schedule("train", sizes, 4, batching="bucket", bucket=3, pool=3)
    epochs = [[{sizes[cloud] for cloud in batch} for batch in batches_of(schedule, epoch)] for epoch in range(20)]
    assert all(sorted(map(tuple, epoch)) == [(1,), (5,), (9,)] for epoch in epochs)
    assert {min(epoch[0]) for epoch in epochs} == {1, 5, 9}


def test_the_reported_dataset_fails_at_spts_rate_and_lake_is_blamed():
    result = api.replay(REPORTED, config=write_config(stock_chain(), 4), epochs=12_000, max_cases=0).replay
    rate, error = 66 / 4000 / 5, (66**0.5 / 4000 / 5, (66 / 4000 / 5 / 12_000) ** 0.5)
    assert abs(result.crashed_epochs / 12_000 - rate) < 4 * (error[0] ** 2 + error[1] ** 2) ** 0.5
    assert (result.train.clouds, result.last_batch) == (5, 1)
    assert result.clouds[0].path.name == result.causes[0].cloud.name == "lake.h5"


@pytest.mark.parametrize("change", [{"drop_last": True}, {"batching": "bucket"}])
def test_batching_that_never_leaves_lake_alone_removes_the_crash(change):
    config = write_config(stock_chain(), 4)
    assert api.replay(REPORTED, config=config, epochs=2000, max_cases=0).replay.train.crashes
    assert not api.replay(REPORTED, config=config, epochs=2000, **change).replay.train.crashes


def test_each_process_has_its_own_last_batch():
    config = write_config(stock_chain(), 2, trainer={"devices": 2, "max_epochs": 10})
    result = api.replay(REPORTED, config=config).replay
    assert (result.processes, result.last_batch, result.train.batches) == (2, 1, 40)


def test_dropping_the_only_batch_is_not_a_pass():
    with pytest.raises(AuditError, match="leaves no batch"):
        api.replay(REPORTED, config=write_config(stock_chain(), 8), drop_last=True)

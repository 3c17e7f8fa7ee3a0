"""Chains that are refused, and those that fail for their parameters alone."""

import shutil
from pathlib import Path

import h5py
import numpy as np
import pytest

from lidaraudit import api
from lidaraudit.errors import AuditError
from tests.replay.support import FEATURES, SEGMENTS, VOXELS, clouds, replayed, step, stock_chain, write_config

TOWN = clouds("spt2.0", "town_a")
CROP = stock_chain()[1]


@pytest.mark.parametrize(
    ("first", "name", "cause"),
    [
        (step("MyNoise"), "MyNoise", "no transform MyNoise"),
        (step("SampleSegments", fancy=1), "SampleSegments.fancy", "no parameter fancy"),
        (step("SampleRadiusSubgraphs", r=60, cylindrical=True), "cylindrical", "no parameter cylindrical in SPT 2"),
        (step("NAGSelectByKey", key="is_wet"), "NAGSelectByKey", "another key than is_val"),
        (step("RandomRotate", degrees=3), "RandomRotate", "no model of it"),
        (step("RandomAnisotropicScale"), "RandomAnisotropicScale", "moves the nodes before SampleRadiusSubgraphs"),
        (step("NAGJitterKey", key="pos"), "NAGJitterKey", "moves the nodes before SampleRadiusSubgraphs"),
        (step("SampleRadiusSubgraphs", i_level=0), "SampleRadiusSubgraphs", "crops voxels"),
        (step("SampleSubNodes", mask=[0, 1, 2]), "SampleSubNodes", "its mask"),
    ],
)
def test_a_step_with_no_model_stops_the_run_unless_it_is_harmless(first, name, cause):
    with pytest.raises(AuditError, match=f"{cause}.*--spt.*--harmless"):
        replayed(TOWN, [first, *stock_chain()])
    result = replayed(TOWN, [first, *stock_chain()], harmless=[name])
    assert result.train.batches == 10
    assert any(name in sentence for sentence in result.not_checked)


def test_steps_that_move_nothing_may_come_before_the_crop():
    idle = [step("NAGJitterKey", key="pos", sigma=0), step("NAGJitterKey", key="intensity")]
    assert replayed(TOWN, [step("NAGCast"), *idle, *stock_chain()]).train.outcomes["ok"] == 10


def test_a_modelled_step_runs_even_when_called_harmless():
    assert replayed(TOWN, stock_chain(r=1), harmless=["SampleRadiusSubgraphs"]).failures == 10


@pytest.mark.parametrize(
    "wrong",
    [
        step("SampleSegments", ratio=1),
        step("SampleSegments", by_size="false"),
        step("SampleRadiusSubgraphs", r="far"),
        step("SampleRadiusSubgraphs", k=1.5),
        step("SampleRadiusSubgraphs", k=10**9),
        step("NAGRestrictSize", level="top", num_nodes=5),
        step("SampleSubNodes", n_max=None),
    ],
)
def test_a_bad_parameter_is_named(wrong):
    with pytest.raises(AuditError, match=f"config.yaml.*{wrong['transform']} has {next(iter(wrong['params']))}="):
        replayed(TOWN, [wrong])


def test_a_transform_before_batching_is_refused():
    config = write_config(stock_chain(), train_transform=[step("SampleSegments")])
    with pytest.raises(AuditError, match="train_transform"):
        api.replay(TOWN, config=config)


@pytest.mark.parametrize(
    ("layout", "chain", "exception"),
    [
        ("spt3", [CROP, FEATURES, step("SampleEdges", n_min=[1, 1, 1], n_max=[2, 2, 2])], "TypeError"),
        ("spt3", [step("SampleRadiusSubgraphs", i_level=7)], "ValueError"),
        ("spt2.0", [step("SampleSegments", ratio=[0.2, 0.2])], "IndexError"),
        ("spt2.0", [step("SampleSubNodes", n_min=64)], "AssertionError"),
    ],
)
def test_parameters_that_spt_raises_on_break_every_batch(layout, chain, exception):
    result = replayed(clouds(layout, "town_a"), chain)
    assert result.train.outcomes["broken"] == 10
    assert result.causes[0].failure.exception.startswith(exception)
    assert result.causes[0].failure.raised_in == chain[-1]["transform"]


def test_nano_keeps_the_links_that_sampling_voxels_loses():
    paths, whole = clouds("spt3", "sliver"), stock_chain(r=300)[1]
    assert replayed(paths, [VOXELS, whole, SEGMENTS, FEATURES]).train.outcomes["broken"] == 10
    nano = write_config([step("SampleSubNodes", high=0), whole, SEGMENTS, FEATURES], nano=True)
    assert api.replay(paths, config=nano).replay.train.outcomes["ok"] == 10


def test_a_crop_that_covers_its_cloud_is_blamed_for_the_lost_link():
    failure = replayed(clouds("spt3", "sliver"), stock_chain(r=300)).causes[0].failure
    assert (failure.step, failure.raised_in, failure.level) == ("SampleRadiusSubgraphs", "SampleSegments", 1)


def test_the_cloud_with_too_few_nodes_is_blamed_for_too_many_centres():
    result = replayed(clouds("spt2.0", "town_a", "sliver"), stock_chain(r=2, k=600), epochs=2, max_cases=0)
    assert result.causes[0].cloud.name == "sliver.h5"


def tree(**splits):
    for split, names in splits.items():
        folder = Path("data/processed", split, "abc")
        folder.mkdir(parents=True)
        for path in clouds("spt2.0", *names):
            shutil.copy(path, folder)
    return Path("data")


@pytest.mark.parametrize(("emptied", "crashes"), [(True, 0), (False, 1)])
def test_validation_runs_once_and_tells_an_empty_edge_list_from_none(emptied, crashes):
    data = tree(train=["town_a"], val=["town_b", "sliver"])
    with h5py.File(data / "processed/val/abc/sliver.h5", "r+") as file:
        del file["partition_3/edge_index"], file["partition_3/edge_attr"]
        if emptied:
            file["partition_3/edge_index"], file["partition_3/edge_attr"] = np.zeros((2, 0), int), np.zeros((0, 7))
    audit = api.replay(data, config=write_config(stock_chain(), on_device_val_transform=[FEATURES]))
    val = audit.replay.evaluation["val"]
    assert (val.batches, val.failures, val.crashes, audit.replay.train.failures) == (2, 1, crashes, 0)
    assert audit.replay.causes[0].cloud.name == "sliver.h5"
    assert not audit.passed


def test_trainval_trains_on_both_splits():
    data = tree(train=["town_a"], val=["town_b", "sliver"])
    assert api.replay(data, config=write_config(stock_chain(), 2, trainval=True)).replay.train.clouds == 3


def test_fail_fast_stops_at_the_first_failure():
    chain = stock_chain(r=14, k=1)
    first = min(cause.first_epoch for cause in replayed(TOWN, chain, epochs=500, max_cases=0).causes)
    result = replayed(TOWN, chain, epochs=500, fail_fast=True)
    assert (result.stopped, result.train.batches, result.failures) == ("fail-fast", first + 1, 1)

"""SPT's own datamodule and chain, where the environment names a checkout."""

import os

import pytest

from lidaraudit import api
from tests.paths import SYNTHETIC


@pytest.mark.real_workers
@pytest.mark.parametrize(("generation", "folder"), [(2, "spt2.0"), (3, "spt3")])
def test_small_crops_fail_and_each_case_fails_again(generation, folder):
    checkout, python = os.environ.get(f"LIDARAUDIT_SPT{generation}"), os.environ.get("LIDARAUDIT_SPT_PYTHON")
    if not (checkout and python):
        pytest.skip(f"needs LIDARAUDIT_SPT{generation} and LIDARAUDIT_SPT_PYTHON")
    overrides = ["experiment=semantic/dales", "datamodule.sample_graph_k=1", "datamodule.sample_graph_r=10"]
    own = {"spt": checkout, "python": python, "device": "cpu"}
    cloud = SYNTHETIC / folder / "town_a.h5"
    result = api.replay(cloud, config=checkout, overrides=overrides, epochs=40, out="cases", max_cases=3, **own).replay
    assert result.train.crashes > 0
    assert result.train.outcomes["ok"] > 0
    for case in result.cases:
        again = api.reproduce(case.folder, **own).reproduction
        assert (again.failure, again.steps) == (case.failure, case.steps)

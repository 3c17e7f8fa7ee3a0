"""SPT's own loader and chain on repaired clouds, where the environment names a checkout."""

import os

import pytest

from lidaraudit import api
from tests.paths import SYNTHETIC


@pytest.mark.parametrize(("generation", "folder"), [(2, "spt2.0"), (3, "spt3")])
@pytest.mark.parametrize("drop_level", [None, 3])
def test_spt_runs_its_chain_on_repaired_clouds(generation, folder, drop_level):
    checkout, python = os.environ.get(f"LIDARAUDIT_SPT{generation}"), os.environ.get("LIDARAUDIT_SPT_PYTHON")
    if not (checkout and python):
        pytest.skip(f"needs LIDARAUDIT_SPT{generation} and LIDARAUDIT_SPT_PYTHON")
    overrides = ["experiment=semantic/dales", "datamodule.sample_graph_k=2", "datamodule.dataloader.batch_size=1"]
    config = {"config": checkout, "overrides": overrides, "device": "cpu"}
    audit = api.fix(SYNTHETIC / folder / "lake.h5", out="out", drop_level=drop_level, effort=0.1, **config)
    assert audit.repair.pruned
    tally = api.replay("out", epochs=100, spt=checkout, python=python, **config).replay.train
    assert tally.outcomes["ok"] == tally.batches == 100

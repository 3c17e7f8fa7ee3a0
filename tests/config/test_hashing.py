"""The names of hash folders, against those that real SPT gave."""

import json
from dataclasses import replace

import pytest

from lidaraudit.spt.config.load import load_config
from lidaraudit.spt.config.training import Step
from lidaraudit.spt.dataset.hashes import spt_hashes
from lidaraudit.spt.transforms import signature_of
from lidaraudit.spt.transforms.base import TRANSFORMS
from tests.paths import ROOT, SAMPLE

# Each chain was built by SPT eb959b6, 3.0.0, 2.2.0, bb31689 and 2.0.0. Its hashes are from those that could build it.
# A step is [name, params] or [name, params, lparams], and a chain lists its steps by position.
RECORDED = json.loads((ROOT / "tests" / "data" / "spt_hashes.json").read_text(encoding="utf-8"))
STEPS = [Step(name, params, tuple(*lparams)) for name, params, *lparams in RECORDED["steps"]]
VOXELS = Step("GridSampling3D", {"size": 0.1})
SAMPLE_HASH = "fca201804adbf783ddfa87cd3bb7d2f0"


@pytest.mark.parametrize(("name", "chain", "hashes"), RECORDED["chains"], ids=[case[0] for case in RECORDED["chains"]])
def test_hashes_are_those_of_real_spt(name, chain, hashes):
    assert spt_hashes([STEPS[position] for position in chain]) == tuple(hashes), name


def test_every_stock_transform_is_recorded_or_left_out_on_purpose():
    recorded = {STEPS[position].name for _, chain, hashes in RECORDED["chains"] if hashes for position in chain}
    left_out = {name for name, kind in TRANSFORMS.items() if not kind.hash_is_known}
    assert set(TRANSFORMS) - recorded == left_out >= {"PretrainedCNN", "RandomAnisotropicScale"}


def test_the_sample_has_the_hash_of_spt_2_0():
    assert spt_hashes(load_config(SAMPLE / "config.yaml").pre_transform)[-1] == SAMPLE_HASH


@pytest.mark.parametrize(
    "override",
    [
        "voxel=2",
        "knn_r=10.0",
        "graph_gap=[5,30,31]",
        "ground_threshold=4",
        "num_classes=8",
        "partition_hf=[planarity,linearity,scattering,elevation]",
        "point_hf=[rgb]",
    ],
)
def test_a_preprocessing_setting_changes_the_hash_of_the_sample(override):
    hashes = spt_hashes(load_config(SAMPLE / "config.yaml", [f"datamodule.{override}"]).pre_transform)
    assert hashes
    assert SAMPLE_HASH not in hashes


def test_no_steps_have_no_hash():
    assert spt_hashes([]) == ()


@pytest.mark.parametrize(
    "step",
    [
        Step("MyOwn"),
        Step("NormalizeScale"),
        Step("KNN", {"my_own": 1}),
        Step("GroundElevation", {"my_own": 1}),
        Step("DataTo", {"device": "???"}),
        Step("DataTo", {"device": 0}),
        Step("AddKeysTo", lparams=(["rgb", "???"],)),
        Step("AddKeysTo", {"keys": {"rgb", "elevation"}}),
        Step("AddKeysTo", {"to": "<a b>"}),
        Step("KNN", {"k": {"_target_": "my.Number"}}),
        Step("PretrainedCNN", {"first_stage": None, "ckpt_path": "a.ckpt", "partition_hf": ["rgb"]}),
        # Only SPT 3's text is known for this one, and half an answer would be a false alarm.
        Step("SelectColumns", {"key": "x", "idx": list(range(40))}),
    ],
    ids=lambda step: step.name,
)
def test_one_unknown_step_leaves_the_hash_unknown(step):
    assert spt_hashes([VOXELS])
    assert spt_hashes([VOXELS, step]) == ()


def test_odd_values_raise_nothing():
    endless = []
    endless.append(endless)
    values = [None, True, -1, 10**5000, float("nan"), "", "\ud800", b"", [], [[]], [None, "a"], {}, object(), endless]
    for step in {step.name: step for step in reversed(STEPS)}.values():
        for name in {*(signature_of(step.name, 2) or ()), *(signature_of(step.name, 3) or ())}:
            for value in values:
                hashes = spt_hashes([replace(step, params={**step.params, name: value})])
                assert all(len(text) == 32 for text in hashes)

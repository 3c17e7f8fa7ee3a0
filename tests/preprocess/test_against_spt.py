"""Agreement with what SPT's own preprocessing did."""

import json
from functools import cache

import laspy
import numpy as np
import pytest

from lidaraudit.formats.hdf5 import read_cloud
from lidaraudit.spt.config.load import load_config
from lidaraudit.spt.preprocess.from_config import recipe_for
from lidaraudit.spt.preprocess.oracle import cloud_oracle
from lidaraudit.spt.preprocess.preprocessor import Preprocessor
from lidaraudit.spt.preprocess.work import read_parts
from tests.paths import REFERENCE, SAMPLE, needs_reference
from tests.preprocess.recipes import dales, preprocessor


@cache
def _tile(name):
    tile = laspy.read(REFERENCE / "real" / "raw" / name)
    return tile.xyz, tile.xyz[:, :2] - tile.xyz[:, :2].min(axis=0), np.asarray(tile.classification)


def _run(case, label_ids):
    pairs = (override.removeprefix("datamodule.").split("=") for override in case["overrides"][2:])
    settings = {key: json.loads(value) for key, value in pairs}
    knn = {"k": settings.pop("knn", 25), "r_max": settings.pop("knn_r", 10)}
    recipe = dales(int(case["spt"][3]), label_ids=label_ids, KNN=knn).with_settings(**settings)
    xyz, xy, classes = _tile(case["tile"])
    xy = xy - case["window"][:2]
    kept = np.flatnonzero(((xy >= 0) & (xy < case["window"][2:])).all(axis=1))[:: case["every"]]
    return preprocessor(xyz[kept], recipe, classes=classes[kept]).run(recipe)


@needs_reference
def test_recorded_windows_of_real_tiles():
    recorded = json.loads((REFERENCE / "preprocessing.json").read_text())
    missed, false, errors = [], [], []
    for case in recorded["cases"]:
        made, wanted = _run(case, recorded["label_map"]), case["result"]
        if "raises" in wanted:
            same = made.failure and made.failure.step == wanted["step"] and wanted["raises"] in made.failure.raises
            missed += [] if same else [case["name"]]
        elif made.failure:
            false.append(case["name"])
        else:
            sizes = np.divide([*made.nodes, *made.edges], wanted["nodes"] + wanted["edges"]) - 1
            errors.append([*sizes, *np.subtract([level.miou for level in made.oracle], wanted["oracle_miou"])])
    medians = np.median(np.abs(errors), axis=0)
    print(f"missed {missed}, false {false}, median errors {medians}, worst {np.abs(errors).max(axis=0)}")
    assert len(missed) <= 3 and len(false) <= 1
    assert (medians[:7] < 0.05).all() and (medians[7:] < 0.02).all()


@pytest.mark.parametrize("name", ["lake", "sliver"])
def test_the_sample_gives_the_clouds_that_spt_stored(name):
    recipe = recipe_for(load_config(SAMPLE / "config.yaml"), 2)
    stored = read_cloud(next(SAMPLE.glob(f"processed/train/*/{name}.h5")))
    made = Preprocessor(next(read_parts(SAMPLE / "raw" / "train" / f"{name}.laz", recipe, [0]))).run(recipe)
    assert made.nodes == pytest.approx(list(stored.counts.values()), rel=0.1)
    assert made.edges == pytest.approx([stored.edge_count(level) for level in (1, 2, 3)], rel=0.15)
    assert [each.miou for each in made.oracle] == pytest.approx([each.miou for each in cloud_oracle(stored)], abs=0.03)
    assert made.offset == pytest.approx(stored.offset, abs=1e-6)

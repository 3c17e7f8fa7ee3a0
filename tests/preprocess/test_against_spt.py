"""Agreement with what SPT's own preprocessing did."""

import json
from collections import Counter
from functools import cache

import laspy
import numpy as np
import pytest

from lidaraudit.formats.hdf5 import read_cloud
from lidaraudit.spt.config.load import load_config
from lidaraudit.spt.config.training import Tiling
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
            scores = zip(made.oracle, wanted["oracle_miou"], strict=True)
            errors.append([*sizes, *((ours.miou or 0) - (theirs or 0) for ours, theirs in scores)])
    medians = np.median(np.abs(errors), axis=0)
    print(f"missed {missed}, false {false}, median errors {medians}, worst {np.abs(errors).max(axis=0)}")
    assert len(missed) <= 3 and len(false) <= 1
    assert (medians[:7] < 0.05).all() and (medians[7:] < 0.02).all()


@needs_reference
@pytest.mark.parametrize(
    ("fault", "causes"),
    [
        ("one-roof", {"single-thread": 1}),
        ("thin-village", {"no-candidates": 1}),
        ("sparse-but-fine", {None: 1}),
        ("ply-tiny-subtile", {"no-candidates": 6, "few-ground-points": 1, None: 2}),
    ],
)
def test_recorded_faults(fault, causes):
    (tile,) = (REFERENCE / "faults" / fault / "data").rglob("*.[lp][al][zy]")
    recipe = dales(tiling=Tiling(xy=(3, 3)) if tile.suffix == ".ply" else None)
    made = [Preprocessor(each).run(recipe) for each in read_parts(tile, recipe, range(sum(causes.values())))]
    assert Counter(each.failure and each.failure.cause for each in made) == causes


@pytest.mark.parametrize(("name", "threads"), [("town_c", 1), ("sliver", 2)])
def test_the_sample_gives_the_voxels_and_superpoints_that_spt_stored(name, threads):
    """`threads` is how many SPT had when it made that cloud."""
    recipe = recipe_for(load_config(SAMPLE / "config.yaml"), 2).with_settings(pcp_threads=[threads] * 3)
    stored = read_cloud(next(SAMPLE.glob(f"processed/*/*/{name}.h5")))
    made = Preprocessor(next(read_parts(next(SAMPLE.glob(f"raw/*/{name}.laz")), recipe, [0]))).run(recipe)
    assert np.array_equal(made.voxels + made.offset, stored.pos(0) + stored.offset)
    for level in range(1, 4 if threads == 1 else 2):  # imitated threads agree exactly only at the first level
        assert (made.nodes[level], made.edges[level - 1]) == (stored.counts[level], stored.edge_count(level))
    assert name == "sliver" or made.oracle == cloud_oracle(stored)  # sliver was stored with another label map

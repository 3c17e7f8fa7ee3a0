"""SPT's DALES recipe with changes, and scenes to run it on."""

import json
from dataclasses import replace
from pathlib import Path

import numpy as np

from lidaraudit.spt.config.training import Step, Tiling, TrainingConfig
from lidaraudit.spt.preprocess.from_config import recipe_for
from lidaraudit.spt.preprocess.points import points_from_arrays
from lidaraudit.spt.preprocess.preprocessor import Preprocessor
from tests.paths import ROOT

DALES = [Step(*step) for step in json.loads((ROOT / "tests/data/spt_hashes.json").read_text())["steps"][:14]]
_ONLY_IN_SPT_3 = {"GridSampling3D": "chunk_size", "GroundElevation": "xy_grid", "CutPursuitPartition": "edge_reduce"}


def config(generation=3, tiling=None, steps=DALES, **changes):
    """`changes` has parameters by the name of their step."""
    written = []
    for step in steps:
        lacking = _ONLY_IN_SPT_3.get(step.name) if generation == 2 else None
        params = {name: value for name, value in step.params.items() if name != lacking}
        written.append(replace(step, params=params | changes.get(step.name, {})))
    return TrainingConfig(Path("dales.yaml"), pre_transform=tuple(written), num_classes=8, tiling=tiling or Tiling())


def dales(generation=3, tiling=None, label_ids=range(9), **changes):
    return recipe_for(config(generation, tiling, **changes), generation, label_ids=label_ids)


def hills(count, side, seed=0):
    """Rough ground with tall scrub in patches, in metres."""
    random = np.random.default_rng(seed)
    x, y = random.uniform(0, side, (2, count))
    scrub = np.sin(x * 15 / side) * np.sin(y * 15 / side) > 0.3
    return np.stack([x, y, np.sin(x / 5) + random.uniform(0, 1, count) * np.where(scrub, 3, 0.02)], axis=1)


def preprocessor(xyz, recipe, **columns):
    return Preprocessor(points_from_arrays(xyz, recipe, **columns))

"""Small configs and datasets for the replay's tests."""

import json
from dataclasses import replace
from pathlib import Path

import numpy as np

from lidaraudit import api
from lidaraudit.formats.cloud import concatenate, keeping_edges
from lidaraudit.formats.hdf5 import read_cloud, write_cloud
from lidaraudit.replay.inputs import open_run
from lidaraudit.replay.prepare import prepare_run
from lidaraudit.settings.options import Settings
from lidaraudit.spt.config.load import load_config
from lidaraudit.spt.dataset.discover import discover
from tests.paths import SYNTHETIC


def step(name, **params):
    return {"transform": name, "params": params}


VOXELS = step("SampleSubNodes", n_min=32, n_max=128)
SEGMENTS = step("SampleSegments", ratio=0.2, by_size=True)
FEATURES = step("OnTheFlyHorizontalEdgeFeatures")


def stock_chain(r=50, k=2, **crop):
    return [VOXELS, step("SampleRadiusSubgraphs", **{"r": r, "k": k, "disjoint": True, **crop}), SEGMENTS, FEATURES]


def clouds(layout, *names):
    return [SYNTHETIC / layout / f"{name}.h5" for name in names]


def write_config(chain, batch_size=1, trainer=None, **datamodule):
    datamodule = {"dataloader": {"batch_size": batch_size}, "on_device_train_transform": chain, **datamodule}
    path = Path("config.yaml")
    path.write_text(json.dumps({"trainer": trainer or {"max_epochs": 10}, "datamodule": datamodule}))
    return path


def replayed(paths, chain, **options):
    """The clouds as one batch, in order."""
    return api.replay(paths, config=write_config(chain, len(paths)), batching="sequential", **options).replay


def prepared_split(paths, chain, **options):
    config, chosen = load_config(write_config(chain, len(paths))), Settings(batching="sequential", **options)
    with open_run(discover(paths, config=config), config, chosen) as inputs:
        return prepare_run(inputs).by_split["train"]


def city(layout, path, side=3, top_edges=1.0):
    """A cloud large enough for the shortcut, which keeps a share of its top-level edges."""
    town = read_cloud(clouds(layout, "town_a")[0])

    def moved(x, y):
        shift = np.float32([110 * x, 110 * y, 0])
        return replace(town, levels={at: keys | {"pos": keys["pos"] + shift} for at, keys in town.levels.items()})

    whole = concatenate([moved(x, y) for x in range(side) for y in range(side)])
    whole.levels[0]["pos_offset"] = town.offset
    top = whole.levels[whole.top]
    top |= keeping_edges(top, np.random.default_rng(0).random(top["edge_index"].shape[1]) < top_edges)
    write_cloud(whole, Path(path))
    return Path(path)

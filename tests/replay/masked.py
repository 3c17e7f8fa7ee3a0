"""Clouds that mark validation points with `is_val`. SPT 2.2 and SPT 3 each made one, and the rest change its mask."""

from dataclasses import replace
from pathlib import Path

import numpy as np

from lidaraudit.formats.hdf5 import read_cloud, write_cloud
from tests.paths import SYNTHETIC

FOLDER = SYNTHETIC.parent / "is_val"


def _mask(cloud, kind):
    (x, y, _), parent = cloud.pos(0).T, cloud.indices(0, "super_index")
    return {
        "rooms": cloud.array(0, "is_val"),
        "val": np.ones(len(x)),
        "train": np.zeros(len(x)),
        "one_voxel": np.arange(len(x)) == np.argmax(parent == np.bincount(parent).argmax()),
        "one_superpoint": parent == np.bincount(parent).argmax(),
        "speckled": np.arange(len(x)) % 4 > 0,
        "stripes": x % 20 > 7,
        "corner": (x > 30) | (y > 30),
        "island": (x > 55) & ((x < 92) | (y > 8)),
    }[kind]


def masked(generation, *kinds, folder="."):
    """Writes a cloud for each kind of mask, and gives their paths in order."""
    cloud, paths = read_cloud(FOLDER / f"spt{generation}.h5"), []
    Path(folder).mkdir(parents=True, exist_ok=True)
    for number, kind in enumerate(kinds):
        voxels = {key: value for key, value in cloud.levels[0].items() if key != "is_val"}
        if kind != "unmarked":
            voxels["is_val"] = _mask(cloud, kind).astype(np.uint8)
        paths.append(Path(folder, f"{number}-{kind}.h5"))
        write_cloud(replace(cloud, levels=cloud.levels | {0: voxels}), paths[-1])
    return paths

"""Tiles, clouds and configs with chosen faults, and a short way to scan them."""

import json
import shutil
import struct
from contextlib import contextmanager
from pathlib import Path

import h5py
import laspy
import numpy as np
import pyproj

from lidaraudit import api
from tests.paths import SYNTHETIC

ORIGIN = np.array([500_000.0, 4_500_000.0, 100.0])


def ground(width=100, depth=100, density=2.0, corner=(0, 0), seed=0):
    rng = np.random.default_rng(seed)
    count = int(width * depth * density)
    return np.c_[rng.uniform(0, (width, depth), (count, 2)) + corner, rng.normal(0, 0.02, count)]


def plus(xyz, *points):
    return np.vstack([xyz, *points])


def tile(name, xyz=None, *, crs=32631, origin=ORIGIN, scale=0.01, point_format=6, **fields):
    xyz = ground() if xyz is None else np.reshape(xyz, (-1, 3))
    header = laspy.LasHeader(version="1.4" if point_format >= 6 else "1.2", point_format=point_format)
    header.scales, header.offsets = np.broadcast_to(scale, 3).copy(), origin
    if crs:
        header.add_crs(pyproj.CRS(crs))
    las = laspy.LasData(header, laspy.ScaleAwarePointRecord.zeros(len(xyz), header=header))
    if len(xyz):
        las.x, las.y, las.z = (xyz + origin).T
        defaults = {"classification": 2, "intensity": np.arange(len(xyz)) % 1000, "return_number": 1}
        for field, values in (defaults | fields).items():
            las[field] = np.broadcast_to(values, len(xyz)).copy()
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    las.write(name)
    return Path(name)


def patch(path, offset, layout, *values):
    with Path(path).open("r+b") as file:
        file.seek(offset)
        file.write(struct.pack(layout, *values))


def cloud(name, source="spt3/town_a"):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    return Path(shutil.copyfile(SYNTHETIC / f"{source}.h5", name))


@contextmanager
def edited(name, source="spt3/town_a"):
    with h5py.File(cloud(name, source), "r+") as file:
        yield file


def rewrite(file, key, change):
    value = change(file[key][()])
    del file[key]
    file[key] = value


def step(name, **params):
    return {"transform": name, "params": params}


def config(*, fit=None, crop=None, then=(), **keys):
    """SPT's DALES settings, in short."""
    datamodule = {
        "dataloader": {"batch_size": 2},
        "num_classes": 7,
        "point_hf": ["intensity", "elevation"],
        "pre_transform": [
            step("GridSampling3D", size=0.1),
            step("KNN", k=25, r_max=10),
            step("GroundElevation", **(fit or {"z_threshold": 5, "scale": 20})),
            step("CutPursuitPartition", cutoff=[10, 30, 100]),
            step("RadiusHorizontalGraph", gap=[5, 30, 30]),
        ],
        "on_device_train_transform": [
            step("SampleRadiusSubgraphs", **(crop or {"r": 50})),
            step("OnTheFlyHorizontalEdgeFeatures"),
            *then,
        ],
    }
    Path("config.yaml").write_text(json.dumps({"datamodule": datamodule | keys}))
    return Path("config.yaml")


def scan(paths="data", **options):
    """With `tile-size` satisfied, as the test tiles are small."""
    thresholds = {"min_points": 0, **options.pop("thresholds", {})}
    return api.scan(paths, thresholds=thresholds, **{"workers": 1, **options}).scan


def fired(result):
    """The checks that each file failed, by its name without the suffix. A warning is marked with "?"."""
    names = {}
    for finding in result.findings:
        names.setdefault(finding.path.stem, []).append(finding.check + "?" * (finding.severity == "warning"))
    return {name: " ".join(checks) for name, checks in names.items()}


def about(result, name):
    (finding,) = (finding for finding in result.findings if finding.path.stem == name)
    return finding

"""PLY tiles, written by plyfile."""

from pathlib import Path

import numpy as np
from plyfile import PlyData, PlyElement

from tests.checks.making import ORIGIN, ground

ENCODINGS = ["<", ">", "ascii"]


def ply(name, xyz=None, *, encoding="<", kind="f8", origin=ORIGIN, element="vertex", before=(), after=(), **fields):
    xyz = (ground(20, 20) if xyz is None else np.reshape(xyz, (-1, 3))) + origin
    columns = dict(zip("xyz", xyz.T.astype(kind), strict=True))
    columns |= {field: np.resize(values, len(xyz)) for field, values in fields.items()}
    points = PlyElement.describe(np.rec.fromarrays(columns.values(), names=list(columns)), element)
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    text = encoding == "ascii"
    PlyData([*before, points, *after], text, "=" if text else encoding).write(str(name))
    return Path(name)


def faces(corners):
    """One face for each number of corners, with a value each side of its list."""
    rows = np.zeros(len(corners), [("flags", "u1"), ("vertex_indices", "O"), ("area", "f4")])
    for row, count in zip(rows, corners, strict=True):
        row["vertex_indices"] = np.arange(count)
    return PlyElement.describe(rows, "face", len_types={"vertex_indices": "u2"})


def replace_in(path, old, new, count=1):
    assert old in path.read_bytes()
    path.write_bytes(path.read_bytes().replace(old, new, count))
    return path

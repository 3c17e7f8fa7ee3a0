"""The measuring code needs nothing of a tile but the `TileReader` interface."""

from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path

import laspy
import numpy as np
import pytest

from lidaraudit.checks.context import CheckContext
from lidaraudit.checks.measure.tile import measure_tile
from lidaraudit.errors import UnreadableError
from lidaraudit.formats.tiles import READERS, Crs, TileChunk, TileReader, Unit, open_tile
from lidaraudit.settings.options import Settings
from lidaraudit.spt.config.load import load_config
from tests.checks.making import config, ground, plus, tile


class ArrayReader(TileReader):
    crs = Crs("EPSG:32631", Unit("metre", 1.0))
    dimensions = frozenset({"labels", "intensity", "rgb"})

    def __init__(self, las):
        self.count, self.scale, self.offset = len(las), las.header.scales, las.header.offsets
        self.xyz, self.rgb = np.array([las.X, las.Y, las.Z]), np.array([las.red, las.green, las.blue])
        self.classes, self.intensity = np.array(las.classification), np.array(las.intensity)

    def chunks(self):
        for rows in np.array_split(np.arange(self.count), 7):
            yield TileChunk(self.xyz[:, rows], self.classes[rows], self.intensity[rows], self.rgb[:, rows])


@pytest.mark.parametrize("point_format", [3, 7])
def test_another_reader_gives_the_same_facts_as_las(point_format):
    land = ground(200, 200)
    xyz = plus(land, land[:30_000], [50, 50, 90], [150, 150, -20])
    index = np.arange(len(xyz))
    path = tile("a.las", xyz, point_format=point_format, classification=index % 3, red=index % 300)
    chosen = config(xy_tiling=2, max_intensity=100, partition_hf=["rgb"])
    settings = CheckContext(load_config(chosen), Settings()).measuring
    with open_tile(path) as reader:
        from_las = measure_tile(reader, settings)
    from_arrays = measure_tile(ArrayReader(laspy.read(path)), settings)
    assert replace(from_arrays, format_name=f"Point format {point_format}") == from_las
    assert from_las.greatest == {"intensity": 999, "rgb": 299} and from_las.saturated and from_las.duplicates
    assert any(part.islands for part in from_las.parts) and any(part.failed_fit for part in from_las.parts)


def test_the_suffix_chooses_the_reader(monkeypatch):
    with open_tile(tile("a.las").rename("A.LAS")) as reader:
        assert (reader.count, reader.crs.name) == (20_000, "EPSG:32631")
    with pytest.raises(UnreadableError, match="suffix"):
        open_tile(Path("a.own"))
    monkeypatch.setitem(READERS, ".own", "contextlib:nullcontext")
    assert isinstance(open_tile(Path("a.own")), nullcontext)

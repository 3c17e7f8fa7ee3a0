import pytest

from lidaraudit.spt.config.training import Tiling
from lidaraudit.spt.dataset.files import parse_cloud_id, subtile_ids


@pytest.mark.parametrize(
    ("tiling", "ids"),
    [
        (Tiling(), ["a/b"]),
        (Tiling(xy=(1, 2)), ["a/b__TILE_1-1_OF_1-2", "a/b__TILE_1-2_OF_1-2"]),
        (Tiling(pc=2), ["a/b__TILE_1_OF_4", "a/b__TILE_2_OF_4", "a/b__TILE_3_OF_4", "a/b__TILE_4_OF_4"]),
    ],
)
def test_names_go_both_ways(tiling, ids):
    assert subtile_ids("a/b", tiling) == ids
    assert {parse_cloud_id(name) for name in ids} == {("a/b", tiling)}


@pytest.mark.parametrize("name", ["a__TILE_1_OF_3", "a__TILE_1_OF_2/b", "a__TILE_1-1_OF_2"])
def test_a_name_that_no_tiling_gives(name):
    assert parse_cloud_id(name) == (name, Tiling())

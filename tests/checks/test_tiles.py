"""Each test scans faulty tiles beside near misses, and lists every finding: one fault must give exactly one."""

import numpy as np
import pytest

from tests.checks.making import about, config, fired, ground, patch, plus, scan, tile
from tests.paths import REFERENCE, SAMPLE, SYNTHETIC, needs_reference

MAX_X, LEGACY_COUNT, FIRST_RETURNS, COUNT = 179, 107, 111, 247


def test_header_mismatch():
    xyz = plus(ground(), [100, 50, 0])
    patch(tile("data/narrow.las", xyz), MAX_X, "<d", 500_050)
    patch(tile("data/wide.laz", xyz), MAX_X, "<d", 500_200)
    patch(tile("data/nan.las", xyz), MAX_X, "<d", float("nan"))
    patch(tile("data/rounded.las", xyz), MAX_X, "<d", 500_100.009)
    patch(tile("data/returns.las", xyz, point_format=1), FIRST_RETURNS, "<I", 7)
    patch(tile("data/legacy.las", xyz), LEGACY_COUNT, "<I", 7)
    patch(tile("data/hidden.las", xyz), COUNT, "<Q", 15_000)
    patch(tile("data/packed.laz", xyz), COUNT, "<Q", 15_000)
    result = scan()
    assert fired(result) == dict.fromkeys(
        ["narrow", "wide", "nan", "returns", "legacy", "hidden", "packed"], "header-mismatch?"
    )
    assert "500050, but the points run from" in about(result, "narrow").message
    assert "at least 20,001" in about(result, "packed").message


def test_a_lying_header_hides_nothing():
    patch(tile("data/a.las", plus(ground(), [900, 50, 0])), MAX_X, "<d", 500_100)
    assert fired(scan(config=config(xy_tiling=[3, 1]))) == {"a": "empty-subtile header-mismatch?"}


def test_empty_tile():
    for count in range(4):
        tile(f"data/{count}.laz", np.eye(3)[:count], classification=99, intensity=0)
    found = fired(scan(config=config(ID2TRAINID=[0, 1, 2])))
    assert [found[name] for name in "012"] == ["empty-tile"] * 3
    assert "empty-tile" not in found["3"]


def test_empty_subtile_of_a_grid():
    xyz = ground(200, 200)
    ell = xyz[(xyz[:, :2] < 99).any(axis=1)]
    tile("data/full.las", xyz)
    tile("data/ell.las", ell)
    tile("data/edge.las", plus(ell, [150, 150, 0], [160, 150, 0], [201, 150, 0]))
    tile("data/three.las", plus(ell, [150, 150, 0], [160, 150, 0], [170, 160, 0]))
    tile("data/line.las", xyz * (0, 1, 1))
    result = scan(config=config(xy_tiling=2), select=["empty-subtile"])
    assert set(fired(result)) == {"ell", "edge", "line"}
    assert about(result, "ell").place.startswith("TILE_2-2_OF_2-2 at 5001")
    assert "TILE_2-2_OF_2-2 has 2" in about(result, "edge").message


def test_empty_subtile_of_halves():
    row = np.arange(12)[:, None] * [1, 0.5, 0]
    tile("data/twelve.las", np.arange(16)[:, None] * [1, 0.5, 0])
    tile("data/few.las", row[:10])
    tile("data/tied.las", plus(row, np.zeros((40, 3))))
    assert set(fired(scan(config=config(pc_tiling=2), select=["empty-subtile"]))) == {"few", "tied"}


def test_tile_size_is_one_finding_and_counts_subtiles():
    for name, width in ("small", 20), ("fine", 100), ("large", 300):
        tile(f"data/{name}.las", ground(width))
    options = {"select": ["tile-size"], "thresholds": {"min_points": 20_000, "max_points": 59_999}}
    assert (
        "Of 3 tiles in the dataset, 1 has fewer than 20,000 points and 1 more"
        in about(scan(**options), "small").message
    )
    assert "12 sub-tiles in the dataset, 12 have" in about(scan(config=config(xy_tiling=2), **options), "small").message
    assert not scan(thresholds={"min_points": 4000, "max_points": 60_000}).findings


def test_isolated_island():
    land = plus(ground(), [100, 50, 0])
    tile("data/far.las", plus(land, [150.1, 50, 0]))
    tile("data/near.las", plus(land, [149.9, 50, 0]))
    tile("data/chain.las", plus(land, [145, 50, 0], [190, 50, 0], [235, 50, 0]))
    tile("data/bird.las", plus(land, [50, 50, 51]))
    tile("data/mast.las", plus(land, [50, 50, 49]))
    tile("data/stray.las", plus(land, [-500_000, -4_500_000, 0]))
    tile("data/halves.las", plus(land, ground(corner=(300, 0))))
    result = scan(config=config())
    assert fired(result) == dict.fromkeys(["far", "bird", "stray"], "isolated-island?")
    assert about(result, "bird").place == "at 500050.00, 4500050.00, 151.00"
    assert set(fired(scan(config=config(crop={"r": 50, "cylindrical": True})))) == {"far", "stray"}
    assert set(fired(scan(config=config(crop={"r": 60})))) == {"stray"}


def test_the_synthetic_islands():
    result = scan(SYNTHETIC / "raw", config=SAMPLE / "config.yaml", ignore=["unknown-transform"])
    islands = dict.fromkeys(["birds", "islet"], "isolated-island?")
    assert fired(result) == {**islands, "lake": "sparse-tile isolated-island?"}  # it collapses on one thread


@pytest.mark.parametrize("name", ["threshold", "z_threshold"])
def test_ground_fit(name):
    tile("data/deep.las", plus(ground(), [50, 50, -5.2]))
    tile("data/shallow.las", plus(ground(), [50, 50, -4.9]))
    tile("data/three.las", plus(ground(), [50, 50, -9], [50.3, 50, -9], [50, 50.3, -9]))
    tile("data/one_voxel.las", plus([50, 50, -9], [50.02, 50, -9], [50, 50.02, -9], [50, 50, -9.02], ground()))
    result = scan(config=config(fit={name: 5}))
    assert fired(result) == {"deep": "ground-fit", "one_voxel": "ground-fit"}
    assert about(result, "deep").place == "at 500050.00, 4500050.00, 94.80"


def test_ground_fit_with_a_grid_or_no_fit():
    tile("data/pit.las", plus(ground(3, 3, corner=(40, 40)) - (0, 0, 9), ground()))
    assert fired(scan(config=config(fit={"z_threshold": 5, "xy_grid": 5}))) == {"pit": "ground-fit"}
    assert not scan(config=config(fit={"xy_grid": 5})).findings
    for fit in {"scale": 0}, {"model": "knn"}:
        result = scan(config=config(fit={"z_threshold": 5, "xy_grid": 5, **fit}))
        assert not result.findings and "ground-fit" in {skipped.check for skipped in result.skipped}


def test_spt_2_fits_the_ground_whatever_the_scale():
    tile("data/deep.las", plus(ground(), [50, 50, -9]))
    assert fired(scan(config=config(fit={"threshold": 5, "scale": 0}))) == {"deep": "ground-fit"}


@pytest.mark.parametrize(("crs", "factors"), [(2994, (1 / 0.3048,) * 3), ("EPSG:2991+6360", (1, 1, 1 / 0.3048))])
def test_the_ground_fit_is_judged_in_the_units_that_spt_reads(crs, factors):
    tile("data/ten_feet.las", plus(ground(), [50, 50, -3]) * factors, crs=crs)
    tile("data/three_feet.las", plus(ground(), [50, 50, -1]) * factors, crs=crs)
    found = fired(scan(config=config()))
    assert found == {"ten_feet": "ground-fit coordinate-units?", "three_feet": "coordinate-units?"}


@pytest.mark.parametrize("tiling", [1, 2, 3, 4])
def test_roofs_are_not_terrain_however_small_the_sub_tile(tiling):
    towns = [SYNTHETIC / "raw" / f"town_{name}.laz" for name in "ab"]
    assert not scan(towns, config=config(xy_tiling=tiling), select=["uneven-ground"]).findings


def test_a_far_flock_is_not_terrain():
    tile("data/flock.las", plus(ground(), ground(8, 8, corner=(300, 300)) + np.array([0, 0, 40])))
    assert fired(scan(config=config())) == {"flock": "isolated-island?"}


def test_uneven_ground():
    xyz = ground(200, 200)
    x, y, _ = xyz.T
    heights = {
        "hill": 30 * np.exp(-((x - 100) ** 2 + (y - 100) ** 2) / 3000),
        "valley": np.abs(x - 100) * 0.2,
        "slope": 0.3 * x + 0.1 * y,
        "rolling": 1.5 * np.sin(x / 20),
        "roofs": 20.0 * ((x % 50 < 25) & (y % 50 < 25)),
    }
    for name, height in heights.items():
        tile(f"data/{name}.las", xyz + height[:, None] * (0, 0, 1))
    small = ground(60, 60)
    tile("data/small.las", small + 10 * np.sin(small[:, :1] / 10) * (0, 0, 1))
    assert fired(scan(config=config())) == dict.fromkeys(["hill", "valley", "small"], "uneven-ground?")


def test_coordinate_units():
    degrees = {"xyz": ground() * (1e-5, 1e-5, 1), "origin": np.array([2.0, 48, 0]), "scale": (1e-7, 1e-7, 0.01)}
    tile("data/degrees.las", crs=4326, **degrees)
    tile("data/keys_in_degrees.las", crs=4326, point_format=1, **degrees)
    tile("data/bare_degrees.las", crs=None, **degrees)
    tile("data/feet.las", ground() / 0.3048, crs=2994)
    tile("data/keys_in_feet.las", ground() / 0.3048, crs=2903, point_format=1)
    tile("data/heights.las", crs="EPSG:2991+6360")
    tile("data/bare_feet.las", ground(400, 400) / 0.3048, crs=None)
    tile("data/bare_metres.las", crs=None)
    tile("data/room.las", ground(5, 5, 2000), crs=None, origin=np.zeros(3), scale=0.001)
    result = scan(config=config(), ignore=["mixed-crs"])
    assert fired(result) == {
        **dict.fromkeys(["degrees", "keys_in_degrees"], "coordinate-units"),
        **dict.fromkeys(["bare_degrees", "feet", "keys_in_feet", "heights", "bare_feet"], "coordinate-units?"),
    }
    assert any("3 files" in note and "degrees" in note for note in result.not_checked)


def test_labels():
    index = np.arange(20_000)
    tile("data/raw/train/beyond.las", classification=np.where(index == 19_999, 4, 2))
    tile("data/raw/train/last.las", classification=index % 2 + 2)
    tile("data/raw/train/flagged.las", point_format=1, withheld=True)
    tile("data/raw/train/void.las", classification=np.where(index < 900, 2, 0))
    tile("data/raw/train/enough.las", classification=np.where(index < 1100, 2, 0))
    tile("data/raw/test/unlabelled.las", ground(corner=(500, 0)), classification=0)
    expected = {"beyond": "unmapped-label", "void": "mostly-void?"}
    assert fired(scan(config=config(ID2TRAINID=[7, 7, 0, 1]))) == expected
    assert fired(scan(label_map=[2, 2, 0, 1])) == expected


def test_missing_dimension():
    shade = np.arange(20_000) % 256
    tile("data/grey.las")
    tile("data/colour.laz", point_format=7, red=shade, green=shade, blue=shade)
    tile("data/painted.laz", point_format=7, red=10, green=20, blue=30)
    tile("data/dark.laz", point_format=7, red=shade, intensity=0)
    assert fired(scan(config=config(partition_hf=["hsv"]))) == {
        "grey": "missing-dimension",
        "painted": "missing-dimension?",
        "dark": "missing-dimension?",
    }
    assert not scan(config=config(point_hf=["linearity"])).findings


def test_value_range():
    index = np.arange(20_000)
    tile("data/bright.las", intensity=index * 3)
    tile("data/glints.las", intensity=np.where(index < 100, 60_000, index % 9000))
    assert fired(scan(config=config(max_intensity=5000))) == {"bright": "value-range?"}
    for name, top in ("a", 65_535), ("b", 256), ("bytes", 255):
        tile(f"colours/{name}.laz", point_format=7, red=np.where(index % 2, top, 0))
    tile("colours/black.laz", point_format=7)
    assert fired(scan("colours")) == {"bytes": "value-range?"}


def test_duplicate_points():
    xyz = ground(200, 250)
    tile("data/doubled.las", plus(xyz, xyz[:26_000]))
    tile("data/heap.las", plus(xyz, xyz[[0] * 26_000]))
    tile("data/some.las", plus(xyz, xyz[:24_000]))
    tile("data/returns.las", plus(xyz, xyz + np.array([0, 0, 1])))
    assert fired(scan()) == {"doubled": "duplicate-points?", "heap": "duplicate-points?"}


@needs_reference
@pytest.mark.parametrize(
    ("fit", "crumb"), [({"threshold": 5}, {}), ({"z_threshold": 5, "xy_grid": 5}, {"ign_crumb": "ground-fit"})]
)
def test_the_measurements_flag_only_real_tiles_that_spt_fails_on(fit, crumb):
    result = scan(REFERENCE / "real" / "raw", config=config(fit=fit), workers=2)
    errors = {f.path.stem: f.check for f in result.findings if f.severity == "error"}
    assert errors == {"single_point": "empty-tile", **crumb}

"""`--spt`, which asks afresh and passes the raw tiles through the user's own reader."""

from pathlib import Path

import numpy as np
import pytest

from tests.lock.rig import CHECKOUT, DATA, DATASET, QUICK, cloud, edit, found, message, pasted, raw

END = "        return data\n"
EVERY_TILE = {f"{name}.laz" for name in ("town_a", "town_b", "v", "t")}


@pytest.fixture
def scan(run):
    return lambda *flags: run("scan", "--spt", CHECKOUT, *flags)


@pytest.mark.parametrize("command", [("scan",), ("gate", *QUICK), ("risk", *QUICK), ("fix", "--dry-run", *QUICK[:2])])
def test_every_command_asks_afresh_and_reads_the_tiles_that_lack_a_cloud(run, command):
    assert run(*command, "--spt", CHECKOUT).json["result"] == "PASS"
    assert not list(Path().glob("lidaraudit.*"))
    raw("town_b", 1, classification=65)
    cloud("town_b").unlink()
    result = run(*command, "--spt", CHECKOUT)
    assert found(result) == {("reader-failure", "town_b.laz")}
    assert "IndexError: index 65" in message(result, "reader-failure")
    assert "in read_single_raw_cloud: data.y = torch.tensor(ID2TRAINID[codes])" in message(result, "reader-failure")


def test_a_reader_that_crashes_on_one_tile_still_reads_the_others(scan):
    edit(DATASET, END, f"        if 'town_a' in path:\n            __import__('os').abort()\n{END}")
    result = scan()
    assert found(result) == {("reader-failure", "town_a.laz")}
    assert sum(each["points"] == 7200 for each in result.json["files"]) == 3


@pytest.mark.parametrize(("kind", "words"), [("uint8", "overflows"), ("int16", "refuses to count")])
def test_labels_that_spt_cannot_count(scan, init, kind, words):
    edit(DATASET, "ID2TRAINID[codes]", f"ID2TRAINID[codes].astype('{kind}')")
    assert words in message(scan(), "reader-labels")
    assert words in message(init(), "reader-labels")


def test_uint8_labels_pass_in_a_checkout_that_widens_them(scan):
    edit(DATASET, "ID2TRAINID[codes]", "ID2TRAINID[codes].astype('uint8')")
    (CHECKOUT / "src/utils.py").write_text(
        "def atomic_to_histogram(y, voxels, n_bins):\n    return y.bincount()[None]\n"
    )
    assert scan().status == 0


@pytest.mark.parametrize(("features", "severity"), [("[normal]", "error"), ("[linearity]", "warning")])
def test_nan_in_a_feature_is_an_error_where_the_config_uses_it(scan, features, severity):
    edit(DATASET, END, f"        data.normal = torch.ones(len(xyz), 3)\n        data.normal[:12] = np.nan\n{END}")
    result = scan(
        "--set", f"datamodule.partition_hf={features}", "--set", "++datamodule.pre_transform.6.params.overwrite=false"
    )
    assert {name for check, name in found(result, severity) if check == "reader-values"} == EVERY_TILE
    assert "in normal for 12 points" in message(result, "reader-values")


def test_a_feature_of_another_length_and_missing_labels(scan):
    edit(DATASET, END, f"        data.intensity, data.y = data.intensity[1:], None\n{END}")
    result = scan()
    assert "7,199 rows of intensity for 7,200 points" in message(result, "reader-values")
    assert {name for check, name in found(result) if check == "reader-labels"} == EVERY_TILE - {"t.laz"}


def test_a_cast_before_the_offset_shows(scan):
    assert not message(scan(), "coarse-positions")
    edit(DATASET, "np.array(las.xyz)", "np.array(las.xyz, 'f4')")
    assert "along Y come in steps of 0.5 m" in message(scan(), "coarse-positions")


def test_any_format_is_checked_through_the_reader(run, init):
    for name in EVERY_TILE:
        np.savetxt(DATA / "raw" / name.replace(".laz", ".txt"), [[0, 0, 0], [1, 1, len(name)]])
    edit(DATASET, '".laz"', '".txt"')
    edit(DATASET, "    las = laspy.read(path)\n", "    return np.loadtxt(path), np.full(2, 2), None\n")
    init()
    assert run("scan").status == 0
    cloud("v", "val").unlink()
    blind = run("scan")
    assert (blind.status, "Only your own reader knows" in blind.json["incomplete"][0]) == (2, True)
    assert ("empty-tile", "v.txt") in found(run(*pasted(blind)))


def test_a_tile_that_is_cut_short_is_found_although_the_reader_accepts_it(scan):
    file = DATA / "raw" / "v.laz"
    file.write_bytes(file.read_bytes()[:-500])
    assert found(scan()) == {("unreadable-file", "v.laz")}

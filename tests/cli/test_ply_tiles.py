"""The commands on datasets of PLY tiles."""

import shutil
from pathlib import Path

import laspy
import numpy as np
import pytest

from tests.audit.trees import NO_PARTITION, NOT_PARTITIONED, folder, judge, passes, put, tree, unknown
from tests.checks.making import about, config, fired, ground, plus, scan, tile
from tests.formats.ply_tiles import faces, ply, replace_in
from tests.paths import REFERENCE, needs_reference

LAND = ground()
INTENSITY = np.arange(1000, dtype="u2")


@pytest.mark.real_workers
def test_a_sub_tile_of_two_points(cli):
    xyz = plus(LAND[(LAND[:, :2] < 49).any(axis=1)], [70, 70, 0], [80, 80, 0])
    ply("data/raw/train/a.ply", xyz, kind="f4", origin=0, element="testing", intensity=INTENSITY)
    run = cli("scan", "data", "--config", config(xy_tiling=2))
    assert run.status == 1 and "TILE_2-2_OF_2-2 has 2." in " ".join(run.out.split())


@needs_reference
def test_the_reference_fault():
    result = scan(REFERENCE / "faults/ply-tiny-subtile/data", config=config(xy_tiling=3))
    (finding,) = (each for each in result.findings if each.severity == "error")
    assert finding.check == "empty-subtile" and finding.message.endswith("TILE_3-3_OF_3-3 has 2.")


def test_each_fault_of_a_tile():
    def make(name, xyz=LAND, **fields):
        return ply(f"data/{name}.ply", xyz, **{"scalar_Intensity": INTENSITY.astype("f4"), **fields})

    make("good", scalar_Label=np.float32([1, 2]))
    make("unlabelled")
    make("empty", [])
    make("single", kind="f4")
    make("widened", (LAND + 4_500_000).astype("f4"), origin=0)
    make("local", kind="f4", origin=0)
    make("unmapped", label=np.int32([1, 70_000]))
    make("gaps", label=np.float32([1, np.nan]))
    make("dark", scalar_Intensity=np.float32([1, 2, 3, np.inf]))
    make("bright", scalar_Intensity=np.float32([0.5, 60_000.5]))
    ply("data/bare.ply", LAND)
    replace_in(make("accent"), b"element", "comment relevé\nelement".encode())
    result = scan(config=config(max_intensity=1000, ID2TRAINID=[7, 0, 1]), ignore=["duplicate-points"])
    assert fired(result) == {
        "empty": "empty-tile",
        "single": "coarse-positions?",
        "widened": "coarse-positions?",
        "unmapped": "unmapped-label",
        "gaps": "non-finite-field",
        "dark": "non-finite-field",
        "bright": "value-range?",
        "bare": "missing-dimension",
        "accent": "non-ascii-header",
    }
    assert about(result, "single").message == "Positions along Y come in steps of 0.5 m; voxels are 0.1 m."
    assert about(result, "dark").message == "The intensity of 5,000 points is NaN or infinite."
    assert "with the fields x, y, z, has no intensity" in about(result, "bare").message


def test_a_tile_that_the_reader_has_coped_with():
    path = ply("data/raw/train/town_a.ply", LAND, label=np.float32([1, np.nan]))
    replace_in(path, b"element", "comment relevé\nelement".encode())
    checks = ["non-ascii-header", "non-finite-field"]
    assert fired(scan(select=checks)) == {"town_a": "non-ascii-header non-finite-field"}
    put(folder() / "town_a.h5")
    assert fired(scan(select=checks)) == {"town_a": "non-ascii-header? non-finite-field?"}


def test_a_ply_copy_of_a_las_tile_in_another_split():
    ply("data/raw/test/b.ply", laspy.read(tile("data/raw/train/a.laz")).xyz[::-1], origin=0, encoding=">")
    assert fired(scan()) == {"b": "split-overlap"}


@pytest.mark.parametrize(
    ("cloud", "read", "others"),
    [
        ("scans/scene0000_0{0}", "scans/scene0000_0{0}/scene0000_0{0}_vh_clean_2.ply", {"_2.": ["_2.labels.", "."]}),
        (
            "2013_05_28_drive_0000_sync/{0}_9",
            "data_3d_semantics/2013_05_28_drive_0000_sync/static/{0}_9.ply",
            {"static": ["dynamic"]},
        ),
    ],
    ids=["ScanNet", "KITTI-360"],
)
def test_only_the_tiles_of_a_stock_dataset_are_judged(cloud, read, others):
    def download(number):
        ply(f"data/raw/{read.format(number)}", LAND, after=[faces([3])], intensity=INTENSITY)
        for old, new in ((old, new) for old, news in others.items() for new in news):
            ply(f"data/raw/{read.format(number).replace(old, new)}", [])

    tree([])
    for number, (split, name) in enumerate([("train", ""), ("val", "v"), ("test", "t")]):
        download(number)
        path = put(folder(split) / f"{cloud.format(number)}.h5")
        if name:
            (folder(split) / f"{name}.h5").replace(path)
    result = judge("scan").scan
    assert len(result.files) == 6 and "do not seem to be tiles" in " ".join(result.not_checked)
    assert not {"stale-cloud", "empty-tile"} & {finding.check for finding in result.findings}
    assert passes(judge("replay"))
    download(3)
    reason = f"data/raw/{read.format(3)} has no cloud yet.{NOT_PARTITIONED}"
    assert unknown(judge("replay", "data", *NO_PARTITION)) == reason


def test_exports_beside_a_preprocessed_dataset_are_not_tiles():
    tree(["town_a"])
    ply("data/exports/prediction.ply", [])
    assert passes(judge("scan"))
    tile("data/raw/train/town_a.las"), ply("data/raw/train/town_a.ply", [])
    assert passes(judge("scan"))
    shutil.rmtree("data/processed")
    assert fired(scan())["town_a"] == "empty-tile"


def test_retile_says_that_it_leaves_ply_out(cli):
    ply("data/raw/train/a.ply")
    run = cli("retile", "data", "--out", "out")
    assert run.status == 2 and "cannot cut or write PLY" in run.err and not Path("out").exists()
    tile("data/raw/train/b.laz")
    run = cli("retile", "data", "--out", "out", "--min-points", 10, "--format", "json")
    assert run.status == 1 and [Path(each["path"]).name for each in run.json["findings"]] == ["a.ply"]
    assert [path.name for path in Path("out").rglob("*.*") if path.name != "retile.json"] == ["b.laz"]


def test_fix_copies_ply_tiles():
    tree(["town_a"])
    source = ply("data/raw/train/town_a.ply")
    assert passes(judge("fix", dry_run=False, out="out"))
    assert Path("out", source).read_bytes() == source.read_bytes()

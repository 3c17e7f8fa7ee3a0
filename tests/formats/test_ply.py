"""PLY tiles give the facts that the same points give as LAS, and damage gets its cause."""

from dataclasses import replace
from pathlib import Path

import laspy
import numpy as np
import pytest
from plyfile import PlyData, PlyElement

from lidaraudit.checks.context import CheckContext
from lidaraudit.checks.measure.tile import measure_tile
from lidaraudit.errors import UnreadableError
from lidaraudit.formats import ply_rows
from lidaraudit.formats.ply_fields import label_field, point_element
from lidaraudit.formats.tiles import open_tile
from lidaraudit.settings.options import Settings
from lidaraudit.spt.config.load import load_config
from tests.checks.making import ORIGIN, config, ground, plus, tile
from tests.formats.ply_tiles import ENCODINGS, faces, ply, replace_in

every_encoding = pytest.mark.parametrize("encoding", ENCODINGS)
FEW = ground(5, 5)


@pytest.fixture(autouse=True)
def _small_chunks(monkeypatch):
    for name, value in {"CHUNK_POINTS": 300, "_CHUNK_LINES": 300, "_CHUNK_BYTES": 10_001}.items():
        monkeypatch.setattr(ply_rows, name, value)


def facts(path, chosen=None):
    with open_tile(path) as reader:
        return measure_tile(reader, CheckContext(chosen and load_config(chosen), Settings()).measuring)


def cause(path):
    with pytest.raises(UnreadableError) as error:
        facts(path)
    return str(error.value)


@every_encoding
@pytest.mark.parametrize("stray", [[50, 50, 90], -ORIGIN], ids=["bird", "zero"])
def test_the_same_facts_as_las(encoding, stray):
    land = ground(60, 60, 0.5)
    index = np.arange(len(land) + 501)
    las = laspy.read(tile("a.las", plus(land, land[:500], stray), point_format=7, classification=index % 3, red=index))
    fields = {name: np.array(las[name]) for name in ("intensity", "classification", "red", "green", "blue")}
    chosen = config(xy_tiling=3, max_intensity=100, partition_hf=["rgb"])
    ours = facts(ply("a.ply", las.xyz, origin=0, encoding=encoding, **fields), chosen)
    theirs = facts(Path("a.las"), chosen)
    assert replace(ours, **{name: getattr(theirs, name) for name in ("crs", "format_name", "parts", "cover")}) == theirs
    assert ours.cover.cells == theirs.cover.cells
    assert ours.cover.footprint == pytest.approx(theirs.cover.footprint, rel=0, abs=1e-8)
    assert [part.points for part in ours.parts] == [part.points for part in theirs.parts]
    assert ours.duplicates >= 500 and ours.saturated and len(ours.classes) == 3


@pytest.mark.parametrize("seed", range(30))
def test_a_copy_in_any_order_has_the_fingerprint_of_las(seed):
    rng = np.random.default_rng(seed)
    scale = 10.0 ** rng.integers(-4, 1)
    origin = np.round(rng.uniform(-1, 1, 3) * 10.0 ** rng.integers(0, 7))
    xyz = laspy.read(
        tile("a.las", rng.random((800, 3)) * scale * 10 ** rng.uniform(2, 9), origin=origin, scale=scale)
    ).xyz
    assert facts(ply("a.ply", rng.permutation(xyz), origin=0)).fingerprint == facts(Path("a.las")).fingerprint
    single = [facts(ply("a.ply", rng.permutation(xyz), origin=0, kind="f4")) for _ in range(2)]
    assert single[0].fingerprint == single[1].fingerprint


def test_degrees_keep_their_digits():
    found = facts(ply("a.ply", ground(20, 20) * [1e-5, 1e-5, 10], origin=[2.35, 48.85, 30]))
    assert found.looks_like_degrees and found.duplicates == 0


@pytest.mark.parametrize(
    ("names", "wanted"),
    [
        ("intensity sem_class ins_class", "sem_class"),
        ("instance semantic visible", "semantic"),
        ("reflectance label class", "class"),
        ("scalar_Classification scalar_Label", "scalar_Label"),
        ("Classification ClassFlags", "Classification"),
        ("nx instance alpha", None),
    ],
)
def test_the_label_field(names, wanted):
    assert label_field(["x", "y", "z", *names.split()]) == wanted


def test_the_element_of_the_points():
    camera = PlyElement.describe(np.zeros(1, [(axis, "f4") for axis in "xyz"]), "camera")
    path = ply("a.ply", FEW, element="testing", before=[camera])
    assert point_element(PlyData.read(path)).name == "testing" and facts(path).points == len(FEW)
    assert facts(replace_in(ply("b.ply", FEW, element="cloud"), b"double x", b"double X")).points == len(FEW)
    assert "no element has the fields x, y and z" in cause(replace_in(ply("c.ply"), b"double z", b"double h"))


@every_encoding
def test_labels_of_any_kind(encoding):
    def classes(values, kind):
        return facts(ply("a.ply", FEW, encoding=encoding, label=np.array(values, kind))).classes

    assert classes([-1, 2_000_000_000], "i4") == {-1: 25, 2_000_000_000: 25}
    assert classes([-1, 2, 2.9, 300, 1e38], "f4") == {-1: 10, 2: 20, 300: 10, 2**62: 10}
    found = facts(ply("a.ply", FEW, encoding=encoding))
    assert (found.classes, found.dimensions) == ({}, frozenset())


def test_too_many_labels_are_refused():
    assert "more than 4,096 distinct" in cause(ply("a.ply", ground(50, 50), label=np.arange(5000, dtype="u2")))


@every_encoding
@pytest.mark.parametrize("corners", [[], [3] * 900, np.random.default_rng(0).choice([3, 3, 3, 4, 7], 200)], ids=len)
def test_faces_are_passed_over(encoding, corners):
    plain = facts(ply("a.ply", FEW))
    for side in ("before", "after"):
        path = ply("a.ply", FEW, encoding=encoding, **{side: [faces(corners)]})
        assert facts(path) == plain
    if len(corners):
        path.write_bytes(path.read_bytes()[:-70])
        assert f"claims {len(corners)} rows of face" in cause(path)


@every_encoding
@pytest.mark.parametrize("ending", [b"\r\n", b"\r"])
def test_line_endings(encoding, ending):
    plain = facts(path := ply("a.ply", encoding=encoding))
    assert facts(replace_in(path, b"\n", ending, -1 if encoding == "ascii" else 7)) == plain


@every_encoding
def test_counts_that_are_wrong(encoding):
    def claiming(count):
        return replace_in(ply("a.ply", FEW, encoding=encoding), b"vertex 50", b"vertex %d" % count)

    assert "claims 2,000,000,000 points, but it holds 50" in cause(claiming(2_000_000_000))
    assert "the limit is" in cause(claiming(10**30)) and "claims -1 rows" in cause(claiming(-1))
    surplus = "10 lines" if encoding == "ascii" else "240 bytes"
    assert facts(claiming(40)).header_faults == (f"the header counts 40 points, but the file holds {surplus} more",)
    assert facts(ply("a.ply", [], encoding=encoding)).points == 0


@every_encoding
def test_coordinates_that_are_not_finite(encoding):
    path = ply("a.ply", plus(ground(20, 20), [1, np.nan, 1], FEW, [np.inf, 0, 0], [0, 0, 1e30]), encoding=encoding)
    assert "of 3 points are NaN, infinite or out of all range: point 801 is at 500001, nan, 101" in cause(path)


@pytest.mark.parametrize("row", ["", "1 2 3", "1 2 3 4 5", "1,5 2 3 4", "1 2 3 2.5", "1 2 3 300", "# 1 2 3 4"])
def test_a_bad_row_of_text_is_named(row):
    lines = ply("a.ply", encoding="ascii", label=np.uint8(1)).read_text().splitlines()
    Path("a.ply").write_text("\n".join([*lines[:500], row, *lines[501:]]))
    assert (
        cause(Path("a.ply"))
        == f"line 501 is {row!r}, but the header asks for double x, double y, double z, uchar label"
    )


@pytest.mark.parametrize(
    ("old", "new", "words"),
    [
        (b"ply", b"LASF", "not a PLY file"),
        (b"ply", b"\xef\xbb\xbfply", "byte order mark"),
        (b"end_header", b"", "no end_header"),
        (b"double y", b"int64 y", "int64"),
        (b"double z\n", b"double z\nproperty double z\n", "same name"),
        (b"double z\n", b"double z\nproperty list uchar int seen\n", "the list seen"),
        (b"end_header\n", b"end_header\n" + b"1" * 20_000, "a line of more than"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_file_gets_its_cause(old, new, words):
    assert words in cause(replace_in(ply("a.ply", FEW, encoding="ascii"), old, new))


@pytest.mark.parametrize("encoding", ["<", ">"])
def test_a_file_that_is_cut_anywhere_is_refused(encoding):
    whole = ply("a.ply", FEW[:4], encoding=encoding, before=[faces([3, 4])]).read_bytes()
    for length in range(len(whole)):
        Path("a.ply").write_bytes(whole[:length])
        assert cause(Path("a.ply"))

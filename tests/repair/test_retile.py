import itertools
import json
import shutil
import struct
from pathlib import Path

import laspy
import numpy as np
import pyproj
import pytest

from lidaraudit import api
from tests.cli.running import damaged, spawn
from tests.paths import REFERENCE, SAMPLE, SYNTHETIC, needs_reference
from tests.repair.tiles import contents, names_in, records_of, square, tiles_in, write_tile


def kept(audit):
    return [piece for piece in audit.retiling.pieces if not piece.rejected]


def box(path):
    header = laspy.read(path).header
    return header.mins[:2], header.maxs[:2]


def awkward_points(random, count):
    spot = random.normal(0, 300, (count, 3))
    shapes = [
        square(count, seed=count),
        np.where(random.random((count, 1)) < 0.9, spot, random.uniform(-5e4, 5e4, (count, 3))),
        np.zeros((count, 3)),
        random.integers(0, 3, (count, 3)),
        np.arange(count)[:, None] * np.array([0, 7, 0]),
        random.integers(-(2**31), 2**31, (count, 3)),
    ]
    return shapes[random.integers(len(shapes))].astype(np.int64)


@pytest.mark.parametrize("seed", range(6))
def test_the_output_holds_exactly_the_inputs_points_within_the_limits(seed):
    random = np.random.default_rng(seed)
    most = int(random.integers(40, 900))
    least = [0, most // 10, most // 2, most * 3 // 4, most - 1, most][seed]
    for form, suffix in itertools.product(range(11), ("las", "laz")):
        xyz = awkward_points(random, int(random.integers(0, 3000)))
        write_tile(f"in/{form}{suffix}.{suffix}", xyz, point_format=form, extra=random.random() < 0.5, seed=seed)
    before = contents("in")

    audit = api.retile("in", out="out", min_points=least, max_points=most, drop_islands=seed % 2 == 1)

    assert (audit.passed, contents("in")) == (True, before)
    assert tiles_in("out") == sorted(Path("out", piece.path) for piece in audit.retiling.pieces)
    for source in before:
        pieces = [piece for piece in audit.retiling.pieces if piece.source == source]
        assert records_of("out" / piece.path for piece in pieces) == records_of([source]), source
        assert seed % 2 or sum(piece.points for piece in pieces if piece.rejected) < max(least, 1)
    for piece in audit.retiling.pieces:
        assert laspy.read("out" / piece.path).header.point_count == piece.points
        assert (piece.path.parts[0] == "rejected") == bool(piece.rejected)
        assert piece.rejected or least <= piece.points <= most


def test_a_tile_of_many_chunks_is_cut_exactly_among_coincident_points():
    xyz = np.random.default_rng(0).integers(0, 2, (1_500_000, 3))
    source = write_tile("in/big.las", xyz, point_format=1)
    audit = api.retile("in", out="out", min_points=100_000, max_points=100_000)
    assert [piece.points for piece in audit.retiling.pieces] == [100_000] * 15
    assert records_of(tiles_in("out")) == records_of([source])


def test_tiles_are_compact_and_do_not_overlap():
    random = np.random.default_rng(0)
    write_tile("in/even.las", square(40_000) * [3, 1, 1])
    write_tile("in/spot.las", np.vstack([square(15_000), random.normal(7000, 400, (25_000, 3)).astype(int)]))
    audit = api.retile("in", out="out", min_points=200, max_points=3000)
    for _, pieces in itertools.groupby(kept(audit), lambda piece: piece.source):
        boxes = [box("out" / piece.path) for piece in pieces]
        assert 14 <= len(boxes) <= 32
        assert max((high - low).max() / (high - low).min() for low, high in boxes) < 4
        for (low, high), (other_low, other_high) in itertools.combinations(boxes, 2):
            assert (np.minimum(high, other_high) <= np.maximum(low, other_low)).any()


def test_a_cut_follows_the_gap_between_two_patches():
    write_tile("in/a.las", np.vstack([square(6000), square(4000) + np.array([500_000, 0, 0])]))
    audit = api.retile("in", out="out", min_points=1000, max_points=7000)
    assert [piece.points for piece in kept(audit)] == [6000, 4000]


@pytest.mark.parametrize("suffix", ["las", "laz"])
def test_the_header_and_records_are_kept_and_copcs_are_not(suffix):
    wkt = laspy.vlrs.known.WktCoordinateSystemVlr(pyproj.CRS.from_epsg(2154).to_wkt())
    own, index = laspy.VLR("survey", 7, "flight", b"\0\1\xff"), laspy.VLR("LAStools", 30, "", b"LASX")
    notes = laspy.VLR("survey", 8, "notes", bytes(range(256)) * 300)
    tree = laspy.VLR("cope", 1000, "", bytes(32))
    source = write_tile(f"in/a.copc.{suffix}", square(5000), extra=True, vlrs=[wkt, own], evlrs=[tree, notes, index])
    source.write_bytes(source.read_bytes().replace(b"cope\0", b"copc\0"))

    api.retile("in", out="out", min_points=100, max_points=2000)

    assert [path.name for path in tiles_in("out")] == [f"a_{number}.{suffix}" for number in (1, 2, 3)]
    for path in tiles_in("out"):
        tile, old, new = laspy.read(path), source.read_bytes(), path.read_bytes()
        assert (new[:96], new[131:179]) == (old[:96], old[131:179])
        assert tile.header.parse_crs().to_epsg() == 2154
        assert tile.vlrs.get_by_id("survey")[0].record_data == own.record_data
        assert [each.record_data for each in tile.evlrs] == [notes.record_data]
        assert list(tile.point_format.extra_dimension_names) == ["height", "tag"]
    assert not api.scan("out", select=["header-mismatch", "unreadable-file"]).findings


def test_waveforms_go_with_every_piece():
    source = write_tile("in/a.las", square(300), point_format=4, version="1.3")
    waves = struct.pack("<H16sHQ32s", 0, b"LASF_Spec", 65535, 5, b"") + b"waves"
    data = bytearray(source.read_bytes())
    struct.pack_into("<Q", data, 227, len(data))
    source.write_bytes(data + waves)
    Path("in/a.prj").write_text("a CRS")
    api.retile("in", out="out", min_points=1, max_points=200)
    assert len(tiles_in("out")) == 2
    for path in tiles_in("out"):
        assert path.read_bytes()[laspy.read(path).header.start_of_waveform_data_packet_record :] == waves
        assert path.with_suffix(".prj").read_text() == "a CRS"


def test_split_folders_are_kept_and_names_never_collide():
    for name, count in {"train/a.las": 900, "train/A_1.laz": 400, "train/a.laz": 900, "val/é t/a.LAS": 50}.items():
        write_tile(f"data/raw/{name}", square(count))
    for old in ("a" * 32, "b" * 32):
        damaged(f"data/processed/train/{old}/a.h5")
    audit = api.retile("data", out="out", min_points=100, max_points=500)
    names = [path.relative_to("out").as_posix() for path in tiles_in("out")]
    assert {"raw/train/A_1.laz", "rejected/val/é t/a.LAS"} < set(names)
    assert len({name.lower()[:-4] for name in names}) == len(names) == 6
    assert Path("out/raw/train/A_1.laz").read_bytes() == Path("data/raw/train/A_1.laz").read_bytes()
    assert len(json.loads(Path("out/retile.json").read_text())["pieces"]) == len(audit.retiling.pieces)


def test_folders_that_are_not_a_tree_keep_their_names():
    for split in ("train", "val"):
        write_tile(f"in/{split}/a.las", square(200))
    api.retile(["in/train", "in/val/a.las"], out="out", min_points=1)
    assert tiles_in("out") == [Path("out/train/a.las"), Path("out/val/a.las")]


def test_islands_are_rejected_only_when_asked():
    limits = {"min_points": 1000, "max_points": 8000}
    paths = [SYNTHETIC / "raw" / name for name in ("birds.laz", "lake.laz")]
    assert not any(piece.rejected for piece in api.retile(paths, out="whole", **limits).retiling.pieces)
    audit = api.retile(paths, out="out", drop_islands=True, **limits)
    rejected = {piece.path.name: piece.points for piece in audit.retiling.pieces if piece.rejected}
    assert rejected == {"birds_islands.laz": 60, "lake_islands.laz": 540}
    assert not api.scan(["out" / piece.path for piece in kept(audit)], select=["isolated-island"]).findings
    wide = api.retile(paths, out="wide", drop_islands=True, island_radius=500, **limits)
    assert not any(piece.rejected for piece in wide.retiling.pieces)


def test_a_damaged_tile_is_reported_and_kept_aside():
    write_tile("in/good.laz", square(900))
    cut = write_tile("in/cut.las", square(900))
    cut.write_bytes(cut.read_bytes()[:-30])
    Path("in/gone.laz").symlink_to("nowhere")
    run = spawn("retile", "in", "--out", "out", "--min-points", 10, "--max-points", "5e2", "--format", "json")
    assert run.status == 1
    assert [each["path"] for each in run.json["findings"]] == ["in/cut.las", "in/gone.laz"]
    assert Path("out/rejected/cut.las").read_bytes() == cut.read_bytes()
    assert [each["path"] for each in run.json["retile"]["pieces"]] == ["rejected/cut.las", "good_1.laz", "good_2.laz"]


def test_points_beyond_the_headers_count_are_not_lost_in_silence():
    source = write_tile("in/a.las", square(900))
    source.write_bytes(source.read_bytes() + bytes(30 * 7))
    audit = api.retile("in", out="out", min_points=1, max_points=500)
    assert (audit.passed, "7 points more" in audit.findings[0].message) == (False, True)


@pytest.mark.parametrize(
    ("options", "complaint"),
    [
        ({"out": "in/new"}, "inside the input"),
        ({"out": "link/new"}, "inside the input"),
        ({"out": "used"}, "not an empty folder"),
        ({"out": "new", "min_points": 9, "max_points": 8}, "above"),
        ({"out": "new", "island_radius": 9}, "--drop-islands"),
        ({"out": "new", "min_points": 1, "max_points": 1}, "more than 100,000 tiles"),
    ],
)
def test_what_cannot_be_done_is_refused(options, complaint):
    write_tile("in/a.las", square(100_001))
    Path("link").symlink_to("in")
    damaged("used/notes.txt")
    with pytest.raises(api.AuditError, match=complaint):
        api.retile("in", **options)
    assert names_in() == ["in", "link", "used"]


def test_it_needs_few_open_files_and_no_torch():
    source = write_tile("in/a.laz", square(6000))
    prelude = "import resource, sys; resource.setrlimit(resource.RLIMIT_NOFILE, (40, 40)); sys.modules['torch'] = None"
    run = spawn("retile", "in", "--out", "out", "--min-points", 10, "--max-points", 30, prelude=prelude)
    assert (run.status, len(tiles_in("out")) >= 200) == (0, True)
    assert records_of(tiles_in("out")) == records_of([source])


def test_the_working_folder_can_be_the_output(monkeypatch):
    Path("out").mkdir()
    monkeypatch.chdir("out")
    api.retile(SAMPLE, out=".", min_points=1)
    assert names_in() == ["raw", "retile.json"]


@needs_reference
def test_public_files_keep_their_points():
    shutil.copytree(REFERENCE / "las", "in")
    audit = api.retile("in", out="out", min_points=1, max_points=400)
    damaged_files = {finding.path for finding in audit.findings if finding.check == "unreadable-file"}
    assert damaged_files == {finding.path for finding in api.scan("in", select=["unreadable-file"]).findings}
    for source, pieces in itertools.groupby(audit.retiling.pieces, lambda piece: piece.source):
        if source not in damaged_files:
            assert records_of("out" / piece.path for piece in pieces) == records_of([source]), source

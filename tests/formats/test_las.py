import csv
from pathlib import Path

import laspy
import numpy as np
import pytest

from lidaraudit.errors import UnreadableError
from lidaraudit.formats.las import open_las
from tests.checks.making import fired, ground, patch, scan, tile
from tests.paths import REFERENCE, needs_reference

KINDS = [("las", 1), ("las", 6), ("laz", 3), ("laz", 6)]


def read(path):
    with open_las(path) as opened:
        return np.concatenate([records.copy() for records in opened.records()])


@pytest.mark.parametrize("suffix", ["las", "laz"])
def test_chunks_are_the_records_of_every_point_format(suffix):
    for point_format in 0, 1, 2, 3, 6, 7, 8, 9, 10:
        path = tile(f"a.{suffix}", ground(density=21 if point_format == 6 else 0.1), point_format=point_format)
        assert read(path).tobytes() == laspy.read(path).points.array.tobytes()


def test_an_extra_dimension_named_red_is_not_colour():
    las = laspy.read(tile("a.las"))
    las.add_extra_dim(laspy.ExtraBytesParams("red", "u2"))
    las.write("a.las")
    assert not scan("a.las").findings


@needs_reference
def test_the_public_files_give_the_expected_counts_and_units():
    with (REFERENCE / "las" / "expected.tsv").open() as table:
        rows = list(csv.DictReader(table, delimiter="\t"))
    found = {file.path.name: file for file in scan(REFERENCE / "las").files}
    for row in rows:
        file = found[row["file"]]
        assert ("unreadable" if file.points is None else str(file.points)) == row["points"], row
        assert (file.units or "unknown") == row["units"].split(" (")[0], row


@pytest.mark.parametrize("suffix", ["las", "laz"])
@pytest.mark.parametrize(
    ("offset", "layout", "value", "cause"),
    [
        (0, "4s", b"PK", "not a LAS"),
        (96, "<I", 2**32 - 1, "puts the points at byte"),
        (100, "<I", 2**32 - 1, "VLRs"),
        (131, "<d", 0, "scales"),
        (155, "<d", float("inf"), "offsets"),
        (243, "<I", 2**32 - 1, "EVLRs"),
        (247, "<Q", 2**60, "header claims"),
        (247, "<Q", 20_001, "but it holds 20,000"),
    ],
)
def test_false_claims_are_refused_on_opening(suffix, offset, layout, value, cause):
    patch(path := tile(f"a.{suffix}"), offset, layout, value)
    with pytest.raises(UnreadableError, match=cause), open_las(path):
        pass


def test_a_file_cut_anywhere_is_unreadable():
    rng = np.random.default_rng(0)
    for suffix, point_format in KINDS:
        path = tile(f"a.{suffix}", ground(30, 30), point_format=point_format)
        content = path.read_bytes()
        for length in 0, 3, 200, len(content) - 30, len(content) - 28, *rng.integers(len(content) - 9, size=30):
            path.write_bytes(content[:length])
            with pytest.raises(UnreadableError):
                read(path)


@pytest.mark.real_workers
def test_mutants_give_findings_or_are_read_whole():
    rng = np.random.default_rng(0)
    Path("data").mkdir()
    for suffix, point_format in KINDS:
        content = tile(f"a.{suffix}", ground(30, 30), point_format=point_format).read_bytes()
        start = int.from_bytes(content[96:100], "little")
        for number in range(120):
            low, high = [(4, 375), (start - 60, start + 90), (len(content) - 30, len(content)), (0, len(content))][
                number % 4
            ]
            mutant = bytearray(content)
            for at in rng.integers(low, high, rng.integers(1, 4)):
                mutant[at] = rng.choice([0, 255, rng.integers(256)])
            Path("data", f"{suffix}{point_format}-{number}.{suffix}").write_bytes(mutant)
    result = scan(workers=2, ignore=["mixed-crs"])
    flagged = fired(result)
    sound = [file for file in result.files if file.path.stem not in flagged]
    assert len(result.files) == 480 and 100 < len(flagged) < 400
    assert {file.points for file in sound} == {1800}
    assert not [finding for finding in result.findings if "could not be checked" in finding.message]

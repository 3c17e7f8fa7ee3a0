"""Label maps and class names as users give them, and scenes in local coordinates."""

from pathlib import Path

import numpy as np
import pytest

from lidaraudit import api
from lidaraudit.api import AuditError, Verdict
from tests.checks.making import ground, tile


@pytest.fixture(autouse=True)
def _tile(_isolated):
    tile("data/a.las", classification=np.resize([1, 2, 2, 6], 20_000))


def unmapped(audit):
    return [each.message for each in audit.findings if each.check == "unmapped-label"]


@pytest.mark.parametrize(
    "label_map",
    ["2:0,6:1,*:void", " 6 : 1, 2:0, 1:VOID", "{1: -1, 2: 0, 6: 1}", {2: 0, 6: 1, "*": "void"}, "2,2,0,2,2,2,1"],
)
def test_every_form_of_a_map_names_the_classes_and_marks_void(label_map):
    audit = api.scan("data", label_map=label_map, class_names="Ground,Tall things")
    assert (audit.passed, unmapped(audit)) == (True, [])
    assert "2 Ground (50%), 1 void (25%), 6 Tall things (25%)" in api.render(audit)


def test_a_map_in_a_settings_file_and_in_a_printed_command():
    Path("own.toml").write_text('[label-map]\n2 = 0\n6 = 1\n"*" = "void"\n')
    assert api.scan("data", settings="own.toml").scan.class_names["tile"] == {1: "void", 2: "id 0", 6: "id 1"}
    assert api.scan("data", label_map={2: 0, "*": "void"}).rerun[3:5] == ("--label-map", "2:0,*:void")


def test_a_code_that_the_pairs_leave_out_is_unmapped():
    assert unmapped(api.scan("data", label_map="2:0,6:1")) == [
        "The tile has class code 1 (5,000 points), but the label map has no id for that."
    ]


@pytest.mark.parametrize("label_map", ["2:0,6", "2:0,2:1", "a:0", "2:-5", "2:0:1"])
def test_a_bad_map_is_refused(label_map):
    with pytest.raises(AuditError, match="label-map"):
        api.scan("data", label_map=label_map)


def test_a_gate_on_raw_tiles_is_incomplete_without_a_map():
    assert api.gate("data", scan_only=True).verdict is Verdict.INCOMPLETE
    assert api.gate("data", scan_only=True, label_map="2:0,*:void").passed
    assert api.gate("data", scan_only=True, ignore="unmapped-label").passed
    assert api.scan("data").passed


@pytest.mark.parametrize(("crs", "east", "overlaps"), [(None, 0, False), (32631, 0, True), (None, 500_000, True)])
def test_scenes_in_local_coordinates_share_no_ground_but_may_be_copies(crs, east, overlaps):
    for split, seed in [("train", 0), ("val", 1), ("test", 0)]:
        tile(f"rooms/raw/{split}/{split}.las", ground(20, 20, 20, seed=seed), crs=crs, origin=np.array([east, 0.0, 0]))
    found = {each.path.stem: each.severity for each in api.scan("rooms", select="split-overlap").findings}
    assert found == {"test": "error", **({"val": "warning"} if overlaps else {})}

"""What `init` writes, and what it reports."""

import json
import shutil
import sys
from pathlib import Path

import laspy
import numpy as np
import pytest

from lidaraudit import api
from lidaraudit.spt.lock import labels
from tests.audit.trees import HASH
from tests.checks.making import ORIGIN, ground
from tests.lock.rig import CHECKOUT, DATA, DATASET, MODULE, QUICK, cloud, edit, found, lock, message, pasted, raw

STORED = Path(__file__).with_name("format-1.lock")
TILES = '{"train": ["town_a", "town_b"], "val": ["v"], "test": ["t"]}'
MAP = {"2": 0, "3": 1, "4": 1, "5": 1, "6": 2, **dict.fromkeys(map(str, (0, 1, *range(7, 23))), "void"), "*": "raises"}


def test_init_then_gate_needs_no_arguments_and_changes_no_data(init, run, cli):
    before = sorted(DATA.rglob("*"))
    assert init("datamodule.trainval=true", "datamodule.dataloader.batch_size=2").status == 0
    stored = lock()
    assert (stored["lidaraudit_lock"], stored["data_folder"], stored["hash"]) == (1, DATA.as_posix(), HASH)
    assert [each["id"] for each in stored["splits"]["train"]] == ["town_a", "town_b", "v"]
    assert stored["splits"]["test"] == [{"id": "t", "raw": "raw/t.laz", "cloud": f"processed/test/{HASH}/t.h5"}]
    assert (stored["batches_per_epoch"], stored["stuff_classes"], stored["class_names"][1]) == (2, [0, 1], "Trees")
    assert (stored["label_map"], stored["reader"]["position_scale"]) == (MAP, [1, 1, 1])
    assert sorted(DATA.rglob("*")) == before

    gate = run("gate", *QUICK)
    assert (gate.json["result"], gate.json["replay"]["batches"], gate.json["lock"]) == ("PASS", 10, "lidaraudit.lock")
    text = cli("scan").out
    assert "2 Ground (100%)" in text
    assert "1 Trees (" in text
    assert run("risk", *QUICK).status == run("replay").status == run("fix", "--dry-run", *QUICK[:2]).status == 0
    assert run("retile", "--out", "cut", "--min-points", 1).status == 0


def test_init_again_writes_the_same_lock_and_keeps_the_users_settings(init):
    init("datamodule.trainval=true")
    first = Path("lidaraudit.lock").read_bytes()
    with Path("lidaraudit.toml").open("a", encoding="utf-8") as file:
        file.write("seed = 7  # ours\ncache = False\n")
    assert "It kept datamodule.trainval=true from the settings file" in init().json["verdict"]
    assert Path("lidaraudit.lock").read_bytes() == first
    init("datamodule.trainval=false")
    text = Path("lidaraudit.toml").read_text(encoding="utf-8")
    assert "seed = 7  # ours" in text
    assert ("trainval=false" in text, "trainval=true" in text) == (True, False)


@pytest.mark.parametrize(("name", "head"), [("lidaraudit.toml", ""), ("pyproject.toml", "[tool.lidaraudit]\n")])
def test_a_settings_file_that_the_user_wrote_is_left_and_they_get_the_lines_to_add(init, run, name, head):
    Path(name).write_text(f"{head}seed = 7\n")
    report = init("datamodule.trainval=true").json
    assert (report["result"], Path(name).read_text()) == ("INCOMPLETE", f"{head}seed = 7\n")
    lines = report["settle"][0]["action"].split("`")[1::2]
    Path(name).write_text(head + "\n".join(lines), encoding="utf-8")
    assert run("scan").status == 0


def test_a_file_with_the_locks_name_is_not_overwritten(init):
    Path("lidaraudit.lock").write_text("mine")
    assert (init().status, Path("lidaraudit.lock").read_text()) == (2, "mine")


@pytest.mark.parametrize(
    ("tiles", "words"),
    [
        ('{"train": ["town_a", "v"], "val": ["v"], "test": ["t"]}', "1 id in both train and val: v"),
        ('{"train": ["town_a", "t"], "val": ["v"], "test": ["t"]}', "1 id in both train and test: t"),
        ('{"train": ["town_a"], "val": [], "test": ["t"]}', "The val split is empty"),
        ('{"train": [], "val": ["v"], "test": ["t"]}', "SPT raises as it sets up the run: ValueError"),
    ],
)
def test_what_spt_would_refuse_fails_init_and_every_later_command(init, run, tiles, words):
    edit(DATASET, TILES, tiles)
    for result in (init(), run("scan"), run("risk", *QUICK)):
        assert result.status != 0
        assert "nothing to replay" in result.err or words in message(result, "dataset-class")


def test_a_listed_file_that_is_missing_fails_unless_spt_would_not_look_for_it(init, run):
    (DATA / "raw" / "v.laz").unlink()
    assert found(init()) == found(run("replay")) == {("missing-tile", "v.laz")}
    edit(
        DATASET, '    suffix = ".laz"', '    def download_dataset(self):\n        print("none")\n\n    suffix = ".laz"'
    )
    assert init().status == 0
    cloud("v", "val").unlink()
    assert found(run("scan")) == {("missing-tile", "v.laz")}


def test_the_class_and_the_config_must_agree_on_the_number_of_classes(init):
    assert "has 7 classes, but datamodule.num_classes is 8" in message(
        init("datamodule.num_classes=8"), "dataset-class"
    )


def test_the_label_map_tells_dropped_codes_and_the_scale_is_found(init):
    edit(DATASET, "np.full(23, 7)", "np.full(256, 7)")
    edit(
        DATASET,
        "        data = Data(",
        "        xyz, codes = 0.3048 * xyz[codes != 18], codes[codes != 18]\n        data = Data(",
    )
    raw("town_a", 0, point_format=1)  # its five bits cannot hold every code
    init()
    assert lock()["label_map"] == {"2": 0, "3": 1, "4": 1, "5": 1, "6": 2, "18": "dropped", "*": "void"}
    assert lock()["reader"] == {
        "codes_tried": 256,
        "label_type": "int64",
        "position_scale": [0.3048] * 3,
        "keys": ["intensity", "pos", "pos_offset", "y"],
    }


def test_a_ply_dataset_gets_its_label_map(init, run):
    from plyfile import PlyData, PlyElement

    for place, name in enumerate(["town_a", "town_b", "v", "t"]):
        xyz = ground(60, 60, corner=(100 * place, 0), seed=place) + ORIGIN
        rows = np.rec.fromarrays([*xyz.T, np.arange(len(xyz)) % 99.0, np.full(len(xyz), 30 if place else 2, "i4")])
        rows.dtype.names = ("x", "y", "z", "intensity", "sem_class")
        PlyData([PlyElement.describe(rows, "testing")], text=True).write(DATA / "raw" / f"{name}.ply")
    edit(DATASET, '".laz"', '".ply"')
    edit(DATASET, "laspy.read(path)", "__import__('plyfile').PlyData.read(path)['testing']")
    edit(
        DATASET,
        "np.array(las.xyz), np.array(las.classification)",
        "np.c_[las['x'], las['y'], las['z']], las['sem_class']",
    )
    init()
    assert lock()["label_map"] == {**MAP, "-1": "void"}
    assert found(run("scan")) == {("unmapped-label", f"{name}.ply") for name in ("town_b", "v", "t")}


def test_labels_from_another_field_give_no_map_so_a_gate_on_raw_tiles_asks_for_the_reader(init, run):
    edit(DATASET, "np.array(las.classification)", "np.array(las.user_data) + 2")
    init()
    assert lock()["label_map"] is None
    assert run("gate", *QUICK).status == 0  # SPT reads no tile that has its cloud
    cloud("town_b").unlink()
    gate = run("gate", "--scan-only")
    assert (gate.status, "No label map covers 1 raw tile" in gate.json["incomplete"][0]) == (2, True)
    assert run(*pasted(gate)).json["result"] == "PASS"


@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        ("{}['red']", "KeyError: 'red'"),
        ("__import__('ctypes').string_at(0)", "it crashed (Segmentation fault)"),
        ("__import__('time').sleep(99)", "it hung for"),
        ("__import__('sys').exit('no licence')", "SystemExit: no licence"),
    ],
)
def test_a_reader_that_fails_is_reported_with_its_traceback(init, monkeypatch, fault, cause):
    from lidaraudit.checks.measure import reader

    for module in (labels, reader):
        monkeypatch.setattr(module, "READ_SECONDS", 0.5 if "sleep" in fault else 60)
    edit(DATASET, "    las = laspy.read(path)\n", f"    las = {fault}\n")
    report = init()
    assert found(report) == {("reader-failure", "town_a.laz")}
    assert cause in message(report, "reader-failure")
    assert "src/datasets/survey.py, line 16, in read_points" in message(report, "reader-failure")


def test_a_failing_import_gives_the_users_traceback_and_writes_nothing(init):
    edit(DATASET, "import laspy", "import laspyy")
    report = init()
    assert report.status == 2
    assert "No module named 'laspyy'" in report.err
    assert "src/datasets/survey.py, line 3, in <module>: import laspyy" in report.err
    assert "survey.py, line 3" in report.json["error"]
    assert not list(Path().glob("lidaraudit.*"))


def test_a_missing_interpreter_is_named(run):
    assert (
        "--python is ./nothing, which is not a program" in run("init", "--spt", CHECKOUT, "--python", "./nothing").err
    )


def test_many_ids_do_not_take_quadratic_time(monkeypatch):
    """The stand-in builds its whole list for each id, so without a remedy this would pass the limit many times over."""
    monkeypatch.setattr("lidaraudit.spt.lock.ask.START_SECONDS", 20)
    edit(DATASET, '["town_a", "town_b"]', '[f"n{i}" for i in range(14_000)]')
    audit = api.init(spt=CHECKOUT, python=sys.executable)
    assert (len(audit.init.lock.splits["train"]), len(audit.findings)) == (14_000, 14_000)


def test_a_custom_sampler_leaves_the_batches_unknown(init, run):
    edit(MODULE, "shuffle=True", "sampler=[0, 0, 1]")
    init()
    replay = run("replay")
    assert (replay.status, "sampler" in replay.json["incomplete"][0]) == (2, True)
    assert run(*pasted(replay)).status == 0


def test_the_stored_lock_of_format_1_opens_whole(run):
    """Its sources are left out, so that the stand-in may change."""
    stored = json.loads(STORED.read_bytes())
    stored["sources"]["checkout"] = {}
    Path("lidaraudit.lock").write_text(json.dumps(stored))
    Path("lidaraudit.toml").touch()
    raw("town_b", 1, classification=65)
    gate = run("gate", *QUICK)
    assert found(gate) == {("unmapped-label", "town_b.laz")}
    assert (gate.json["replay"]["batches"], gate.json["scan"]["class_names"]["tile"]["2"]) == (10, "Ground")


@pytest.mark.parametrize(
    ("old", "new", "words"),
    [
        ('"lidaraudit_lock": 1', '"lidaraudit_lock": 2', "has format 2"),
        ('"hash"', '<<<<<<< HEAD\n"hash"', "is not valid JSON"),
        ('"drop_last": false', '"drop_last": "no"', "behaviour.drop_last"),
        ('"6": 2', '"six": 2', "is damaged"),
    ],
)
def test_a_damaged_lock_is_named(run, old, new, words):
    Path("lidaraudit.toml").touch()
    edit(shutil.copy(STORED, "lidaraudit.lock"), old, new)
    result = run("scan")
    assert (result.status, "lidaraudit.lock" in result.err, words in result.err) == (2, True, True)


@pytest.mark.parametrize(
    ("old", "new"),
    [
        (
            "data.y = torch.tensor(ID2TRAINID[codes])",
            "data.y = torch.load(path + '.pt') if __import__('os').path.exists(path + '.pt') else None",
        ),
        (
            "np.array(las.xyz), np.array(las.classification)",
            "las.xyz[las.classification != 7], las.user_data[las.classification != 7] + 2",
        ),
    ],
    ids=["from another file", "from another field, with a filter"],
)
def test_no_map_is_stored_for_labels_that_do_not_follow_from_the_codes(init, old, new):
    edit(DATASET, old, new)
    init()
    assert lock()["label_map"] is None


@pytest.mark.parametrize("oddity", ["undescribed bytes", "LAS 1.0"])
def test_odd_tiles_give_a_map_too(init, oddity):
    edit(DATASET, '".laz"', '".las"')
    las = laspy.read(raw("town_a", 0, point_format=1))
    if oddity == "undescribed bytes":
        las.add_extra_dims([laspy.ExtraBytesParams(name, "f8") for name in "ab"])
    las.write(file := DATA / "raw" / "town_a.las")
    content = bytearray(file.read_bytes().replace(b"LASF_Spec", b"elsewhere"))
    content[25] = 0 if oddity == "LAS 1.0" else content[25]
    file.write_bytes(content)
    init()
    assert lock()["label_map"] == MAP

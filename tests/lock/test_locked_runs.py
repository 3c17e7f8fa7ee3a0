"""Commands that go by a lock: the run that they judge, and when the lock is out of date."""

import shutil
import sqlite3
from pathlib import Path

import numpy as np
import pytest

from lidaraudit.spt import process
from tests.audit.trees import put, small
from tests.lock.rig import CHECKOUT, DATA, DATASET, MODULE, QUICK, cloud, edit, found, lock, message, pasted, raw


def test_a_label_map_in_python_is_checked(init, run):
    raw("town_b", 1, classification=np.resize([2, 65, 67], 7200))
    init()
    gate = run("gate", *QUICK)
    assert found(gate) == {("unmapped-label", "town_b.laz")}
    assert "codes 65 (2,400 points), 67 (2,400 points), on which your reader raises" in message(gate, "unmapped-label")


def test_a_flat_raw_folder_has_its_splits_and_unlisted_files_do_not_count(init, run):
    (DATA / "raw" / "old.laz").write_bytes(b"half a download")
    put(cloud("old"), "islet")
    init()
    gate = run("gate", *QUICK).json
    assert (gate["result"], "does not list were not read: 1, such as" in " ".join(gate["not_checked"])) == (
        "PASS",
        True,
    )
    shutil.copy(DATA / "raw" / "town_a.laz", DATA / "raw" / "t.laz")
    assert found(run("gate", *QUICK)) == {("split-overlap", "t.laz")}
    assert found(run("scan", DATA / "raw")) == {("split-overlap", "t.laz")}
    assert found(run("scan", DATA / "raw" / "old.laz")) == {("unreadable-file", "old.laz")}


def test_a_listed_cloud_that_is_not_made_yet_and_cannot_be_partitioned_leaves_the_run_incomplete(init, run):
    init("datamodule.pre_transform=null")
    cloud("v", "val").unlink()
    (reason,) = run("replay").json["incomplete"]
    assert "yet to make 1 cloud of this run" in reason and "No raw tile was partitioned" in reason


def test_listed_tiles_pass_the_gate_before_any_is_preprocessed(init, run):
    for place, name in enumerate(["town_a", "town_b", "v", "t"]):
        shutil.move(small("tile.laz", place), DATA / "raw" / f"{name}.laz")
    shutil.rmtree(DATA / "processed")
    init("datamodule.sample_segment_ratio=0")
    gate = run("gate", *QUICK).json
    assert (gate["result"], gate["replay"]["clouds"], gate["replay"]["partitioned_clouds"]) == ("PASS", 2, 4)
    assert "yet to make 4 clouds" in run("fix", "--dry-run").json["incomplete"][0]
    (DATA / "raw" / "v.laz").unlink()
    lacking = run("replay")
    assert found(lacking) == {("missing-tile", "v.laz")} and "yet to make 1 cloud" in lacking.json["incomplete"][0]


def test_it_runs_no_code_of_the_user_and_works_at_another_path(init, run, monkeypatch, tmp_path_factory):
    init()
    monkeypatch.setattr(process, "launch", None)
    moved = Path(shutil.copytree(".", tmp_path_factory.mktemp("ci") / "job"))
    shutil.rmtree(CHECKOUT)
    monkeypatch.chdir(moved)
    DATASET.write_bytes(DATASET.read_bytes().replace(b"\n", b"\r\n"))  # as git may check it out
    assert run("replay").json["result"] == "PASS"
    monkeypatch.chdir(CHECKOUT / "src")
    assert run("scan").status == 0
    monkeypatch.chdir(moved)

    shutil.move(DATA.parent, "mount")
    assert "If it is elsewhere, give its path" in run("scan").err
    assert run("replay", "mount").json["replay"]["batches"] == run("replay", "mount/survey").json["replay"]["batches"]
    shutil.move(CHECKOUT, "spt")
    assert "give its place with --config" in run("scan", "mount").err
    assert run("replay", "mount", "--config", "spt").json["result"] == "PASS"


def test_a_patched_selection_counts_once_the_lock_is_refreshed(init, run):
    """In SPT 3 a crop that covers its cloud loses the links between levels."""
    for split, name, source in [
        ("train", "town_a", "town_a"),
        ("train", "town_b", "town_b"),
        ("val", "v", "birds"),
        ("test", "t", "sliver"),
    ]:
        put(cloud(name, split), source, "spt3")
    edit(CHECKOUT / "src/data.py", "KEEPS_LINKS = True", "KEEPS_LINKS = False")
    init("datamodule.sample_graph_r=5000")
    assert run("replay").json["replay"]["outcomes"]["broken"] == 10
    declared = run("replay", "--keeps-links")
    assert (declared.status, declared.json["incomplete"]) == (
        2,
        ["Your SPT loses links between levels, and this run did not."],
    )

    edit(CHECKOUT / "src/data.py", "KEEPS_LINKS = False", "KEEPS_LINKS = True")
    stale = run("replay")
    assert (stale.json["result"], "src/data.py changed" in stale.json["incomplete"][0]) == ("INCOMPLETE", True)
    assert run(*pasted(stale)).status == 0
    assert run("replay").status == 0
    assert (
        run(
            "replay",
            DATA,
            "--no-settings",
            "--config",
            CHECKOUT,
            "--set",
            "datamodule.sample_graph_r=5000",
            "--keeps-links",
        ).status
        == 0
    )


def test_a_dropped_last_batch_is_found_by_trying(init, run):
    edit(DATASET, '"town_b"]', '"town_b", "lake"]')
    raw("lake", 5)
    put(cloud("lake"), "lake")
    init("datamodule.dataloader.batch_size=2", "trainer.max_epochs=800")
    assert run("replay").json["replay"]["crashes"] > 0
    edit(MODULE, "shuffle=True", "shuffle=True, drop_last=True")
    init()
    replay = run("replay").json
    assert (lock()["batches_per_epoch"], replay["replay"]["batches"], replay["result"]) == (1, 800, "PASS")


@pytest.mark.parametrize(
    ("override", "is_stale"),
    [
        ("datamodule.sample_graph_k=4", False),
        ("datamodule.dataloader.batch_size=2", False),
        ("trainer.max_epochs=3", False),
        ("datamodule.voxel=0.2", True),
        ("datamodule.xy_tiling=2", True),
        ("datamodule.trainval=true", True),
        ("+datamodule.fold=2", True),
        ("datamodule.data_dir=elsewhere", True),
    ],
)
def test_only_an_override_that_could_change_the_lock_needs_a_refresh(run, override, is_stale):
    run("init", "--spt", CHECKOUT)
    scan = run("scan", "--set", override, "--set", "trainer.max_epochs=2")
    assert scan.json["result"] == ("INCOMPLETE" if is_stale else "PASS")
    if is_stale:
        assert pasted(scan)[-2:] == ["--set", override]  # init would store the short run too
        run(*pasted(scan))
        assert "out of date" not in run("scan", "--set", override).out


def test_the_batch_size_counts_when_the_dataloader_depends_on_it(init, run):
    edit(MODULE, "shuffle=True", "shuffle=True, drop_last=self.hparams.dataloader.batch_size > 1")
    init()
    assert "batch_size changed" in run("replay", "--set", "datamodule.dataloader.batch_size=2").json["incomplete"][0]


@pytest.mark.parametrize(
    ("ids", "change"),
    [
        ("sorted(p.stem for p in Path('data/survey/raw').glob('town*'))", lambda _: raw("town_c")),
        ("Path('train.txt').read_text().split()", lambda _: (CHECKOUT / "train.txt").write_text("town_a")),
        ("[n for n in ('town_a', 'town_c') if os.path.exists(f'data/survey/raw/{n}.laz')]", lambda _: raw("town_c")),
        ("os.getenv('TRAIN_TILES', 'town_a').split()", lambda patch: patch.setenv("TRAIN_TILES", "town_b")),
    ],
    ids=["a folder", "a file", "a missing file", "a variable"],
)
def test_a_change_to_anything_that_the_class_looked_at_needs_a_refresh(init, run, monkeypatch, ids, change):
    (CHECKOUT / "train.txt").write_text("town_a town_b")
    edit(DATASET, "import laspy", "import os\nfrom pathlib import Path\nimport laspy")
    edit(DATASET, '["town_a", "town_b"]', ids)
    init()
    assert run("scan").status == 0
    change(monkeypatch)
    assert "out of date" in run("scan").json["incomplete"][0]


def test_mini_trains_on_the_clouds_that_its_class_names(init, run):
    init("datamodule.mini=true")
    assert (run("gate", *QUICK).json["result"], run("replay").json["replay"]["batches"]) == ("PASS", 5)


def test_inference_alone_needs_only_the_test_clouds(init, run):
    shutil.rmtree(DATA / "processed" / "train")
    (DATA / "raw" / "town_a.laz").write_bytes(b"")
    init("datamodule.prepare_only_test=true")
    gate = run("gate")
    assert (gate.json["result"], "No test batch failed (300 were replayed)" in gate.json["verdict"]) == ("PASS", True)
    assert "Use `lidaraudit gate`" in run("risk").err
    crop = "[{transform:SampleRadiusSubgraphs,params:{r:0.1}},{transform:OnTheFlyHorizontalEdgeFeatures}]"
    assert (
        "on 300 of 300 batches" in run("gate", "--set", f"datamodule.on_device_test_transform={crop}").json["verdict"]
    )


def test_inference_alone_needs_no_lock(run):
    options = ("--config", CHECKOUT, "--set", "datamodule.prepare_only_test=true")
    assert run("gate", cloud("t", "test").parent / "t.h5", *options).json["result"] == "PASS"
    shutil.rmtree(DATA / "raw")
    shutil.rmtree(DATA / "processed" / "train")
    assert run("gate", DATA, *options).json["result"] == "PASS"


def test_the_copy_that_fix_writes_is_judged_with_the_same_lock(init, run):
    init()
    assert run("fix", "--out", "repaired", *QUICK[:2]).status == 0
    gate = run("gate", "repaired", *QUICK)
    assert gate.json["result"] == "PASS"
    assert all(Path(each["path"]).parts[0] == "repaired" for each in gate.json["files"])


def test_another_config_is_judged_without_the_lock(init, run):
    from tests.paths import SAMPLE

    init()
    scan = run("scan", SAMPLE, "--config", SAMPLE / "config.yaml").json
    assert ("lock" in scan, "lidaraudit.lock was not used" in " ".join(scan["not_checked"])) == (False, True)


def test_a_change_to_the_dotenv_file_needs_a_refresh_but_its_absence_does_not(init, run):
    (dotenv := CHECKOUT / ".env").write_text("TRAIN_TILES=town_a\n")
    edit(DATASET, '["town_a", "town_b"]', "__import__('os').getenv('TRAIN_TILES', 'town_b').split()")
    init()
    assert run("scan").status == 0
    for content in ("TRAIN_TILES=town_b\n", ""):
        dotenv.write_text(content)
        assert "TRAIN_TILES changed" in run("scan").json["incomplete"][0]
    dotenv.unlink()
    assert run("scan").status == 0


def test_files_of_a_checkout_that_is_named_with_dots_or_a_link_move_with_it(run, monkeypatch):
    with sqlite3.connect(CHECKOUT / "tiles.gpkg") as index:
        index.execute("create table tiles as select 'town_a' as name")
    edit(DATASET, "import laspy", "import sqlite3\nfrom pathlib import Path\nimport laspy")
    query = "sqlite3.connect(Path(__file__).resolve().parents[2] / 'tiles.gpkg').execute('select * from tiles')"
    edit(DATASET, '["town_a", "town_b"]', f"[name for name, in {query}]")
    Path("link").symlink_to(CHECKOUT)
    for checkout in ("link", CHECKOUT / "src" / ".."):
        run("init", "--spt", checkout)
        assert ("tiles.gpkg" in lock()["sources"]["checkout"], lock()["sources"]["elsewhere"]) == (True, {})


def test_a_key_of_the_users_own_counts_whatever_its_name(init, run):
    edit(DATASET, "class Survey(BaseDataset):", "class Survey(BaseDataset):\n    load_region = None")
    init("+datamodule.load_region=north")
    assert "load_region changed" in run("scan", "--set", "+datamodule.load_region=south").json["incomplete"][0]


def test_a_tile_of_which_the_reader_keeps_nothing_is_empty(init, run):
    edit(
        DATASET, "        data = Data(", "        xyz, codes = xyz[codes != 7], codes[codes != 7]\n        data = Data("
    )
    raw("town_b", 1, classification=7)
    init()
    assert found(run("scan")) == {("empty-tile", "town_b.laz")}


def test_the_overrides_follow_the_checkout_to_another_place(run, monkeypatch):
    shutil.copytree(CHECKOUT, "copy")
    monkeypatch.chdir(CHECKOUT)
    run("init", "--spt", ".", "--set", "datamodule.trainval=true")
    for config in ("configs", "../copy"):
        assert run("replay", "--config", config).json["replay"]["batches"] == 15
    assert "in the order shuffle" in run("replay", "--batching", "sequential").json["incomplete"][0]


def test_a_feature_that_the_tiles_have_and_the_reader_leaves_out_is_missing(init, run):
    edit(DATASET, "        data.intensity = torch.linspace(0, 1, len(xyz))\n", "")
    cloud("town_b").unlink()
    init()
    assert "Your reader gives no intensity" in message(
        run("scan", "--select", "missing-dimension"), "missing-dimension"
    )


def test_a_raw_file_that_gives_several_clouds_is_read_while_any_is_missing(init, run):
    edit(CHECKOUT / "src/datasets/base.py", "partition('__TILE')[0]", "partition('-')[0]")
    edit(DATASET, '"town_b"]', '"town_b", "town_b-east"]')
    edit(DATASET, "np.array(las.classification)", "np.array(las.user_data) + 2")
    init()
    assert "No label map covers 1 raw tile" in run("gate", "--scan-only").json["incomplete"][0]

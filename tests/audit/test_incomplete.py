"""What is unknown about a run is never a pass. Each case has a near miss that passes."""

import json
import shutil
from functools import partial
from pathlib import Path
from xml.etree import ElementTree

import pytest

from lidaraudit import api
from lidaraudit.api import Verdict
from tests.audit.trees import (
    CONFIG,
    EFFORT,
    HASH,
    JUDGES,
    NO_PARTITION,
    NOT_PARTITIONED,
    QUICK,
    edited_config,
    errors,
    folder,
    judge,
    passes,
    raw,
    settling,
    tree,
    unknown,
)
from tests.cli.running import REPORTED
from tests.paths import SAMPLE

FOURS = "datamodule.dataloader.batch_size=4"
TRAINVAL = "datamodule.trainval=true"
QUARTERS = [f"__TILE_{x}-{y}_OF_2-2" for x in (1, 2) for y in (1, 2)]
SIX = ["lake", "town_a", "town_b", "town_a-2", "town_b-2", "town_a-3"]
QUICK_FLAGS = ["--effort", EFFORT, "--no-remedies"]
NO_PARTITION_FLAGS = [word for each in NO_PARTITION for word in ("--set", each)]
every_judge = pytest.mark.parametrize("command", JUDGES)


@every_judge
def test_a_healthy_tree_passes_with_no_flag(command):
    assert passes(judge(command, tree(), FOURS, epochs=50))


@every_judge
def test_a_cloud_that_may_have_left_the_list_is_not_counted_on(command):
    """Without any one town, `lake` is alone in the last batch of one epoch in five."""
    tree(SIX)
    enough_to_decide = {} if command == "replay" else {"effort": 0.1}
    reason = unknown(judge(command, "data", FOURS, epochs=3000, **enough_to_decide))
    assert "not be the 6 on disk" in reason and "held 1 cloud" in reason and "lake.h5" in reason


def test_a_confirmed_list_is_judged_as_it_is(cli):
    tree(SIX)
    command = settling(cli("risk", "data", "--config", CONFIG, *QUICK_FLAGS, "--format", "json").json)
    Path("clouds.txt").write_text("\n".join(SIX))
    assert cli(*command).status == 0
    Path("clouds.txt").write_text("\n".join(SIX[:5]))
    assert cli(*command).status == 1
    assert passes(judge("risk", sorted(folder().iterdir()), FOURS, epochs=800))
    assert passes(judge("risk", "data", FOURS, epochs=800, drop_last=True))


@pytest.mark.parametrize("command", ["scan", *JUDGES])
def test_clouds_of_other_settings_are_not_judged(command):
    audit = judge(command, tree(REPORTED), "datamodule.voxel=2")
    assert "SPT would preprocess again" in unknown(audit) and audit.replay is audit.risk is None


def test_the_config_picks_its_folder():
    coarse = "912db480d3fa618bbb7391f9ff3544c2"  # SPT 2.0's name for voxel=2
    tree(["town_a"]), tree(["town_a", "town_b"], coarse), tree(["town_a", "town_b", "islet"], "mine")
    overrides = ["datamodule.voxel=0.1", "datamodule.voxel=2", "datamodule.custom_hash=mine"]
    audits = [judge("replay", "data", each) for each in overrides]
    assert [audit.replay.train.clouds for audit in audits if passes(audit)] == [1, 2, 3]
    assert "hash folder other" in unknown(judge("replay", "data", "datamodule.custom_hash=other"))
    assert judge("replay", "data", "datamodule.voxel=2", hash="mine").replay.train.clouds == 3


def test_a_path_into_a_folder_of_other_settings_is_not_a_pass():
    tree()
    for paths in (folder(), list(folder().iterdir())):
        assert "preprocess again" in unknown(judge("replay", paths, "datamodule.voxel=2"))
        assert passes(judge("replay", paths))
        assert passes(judge("replay", paths, "datamodule.voxel=2", hash=HASH))


def test_a_hash_that_cannot_be_computed_must_be_named(cli):
    config = edited_config(lambda content: content["datamodule"]["pre_transform"].append({"transform": "Mine"}))
    report = cli("replay", tree(), "--config", config, "--epochs", 2, "--format", "json").json
    assert (report["status"], report["result"], report["replay"]["epochs"]) == (2, "INCOMPLETE", 2)
    assert cli(*settling(report)).status == 0
    tree(hash_name="older")
    assert "does not tell which hash folder" in unknown(judge("replay", config=config))


@every_judge
def test_the_sample_without_its_odd_cloud(command):
    shutil.copytree(SAMPLE, "data")
    (folder() / "lake.h5").unlink()
    reason = "data/raw/train/lake.laz has no cloud yet." + NOT_PARTITIONED * (command != "fix")
    assert unknown(judge(command, "data", FOURS, *NO_PARTITION)) == reason


@pytest.mark.parametrize("tile", ["train/new.laz", "val/new.LAZ", "test/town_a.laz", "new.ply", "train/b/town_a.laz"])
def test_a_raw_tile_with_no_cloud_is_found_from_any_path(tile):
    tree()
    for name in ("train/town_a.laz", "train/town_b.laz", "train/v.laz", "test/t.laz"):  # DALES keeps val in raw/train
        raw(name)
    assert passes(judge("replay", "data/processed"))
    raw(tile)
    assert f"{tile} has no cloud yet" in unknown(judge("replay", "data/processed", *NO_PARTITION))


@pytest.mark.parametrize(
    "names",
    [
        ["x/town_a", "x/town_b", "v", "t"],
        ["town_a/1", "town_b/1", "v/1", "t/1"],
        ["town_a.copc", "town_b_x", "v", "t"],
        "abcd",
    ],
)
def test_raw_tiles_may_be_named_otherwise_than_their_clouds(names):
    tree()
    for name in names:
        raw(f"{name}.laz")
    assert passes(judge("replay"))


@pytest.mark.parametrize(
    "names",
    [
        ["town_a.txt", "town_b.txt", "lake.txt"],
        ["2020/town_a.laz", "town_b.laz", "town_a/lake.laz"],
        ["town_a_done.laz", "town_b_done.laz", "lake_done.laz", "v_done.laz"],
    ],
)
def test_a_tile_with_no_cloud_is_not_taken_for_another(names):
    tree(), raw("README.md")
    for name in names:
        raw(f"train/{name}")
    reason = f"data/raw/train/{names[2]} has no cloud yet." + NOT_PARTITIONED * names[2].endswith(".laz")
    assert unknown(judge("replay", "data", *NO_PARTITION)) == reason


def test_a_list_of_training_clouds_does_not_rule_out_a_tile_of_any_split():
    tree(), raw("town_a.laz"), raw("lake.laz")
    Path("clouds.txt").write_text("town_a\ntown_b")
    assert "!lake" in judge("replay", clouds="clouds.txt").incomplete[0].remedy
    Path("clouds.txt").write_text("town_a\ntown_b\n! lake.laz")
    assert passes(judge("replay", clouds="clouds.txt"))


def test_under_trainval_the_list_has_the_validation_clouds():
    tree()
    Path("clouds.txt").write_text("town_a\ntown_b")
    assert "With trainval, SPT trains on v" in unknown(judge("gate", "data", TRAINVAL, clouds="clouds.txt"))
    Path("clouds.txt").write_text("town_a\ntown_b\nv")
    assert passes(judge("gate", "data", TRAINVAL, clouds="clouds.txt"))


def test_files_named_by_a_pattern_keep_their_splits_and_must_make_whole_tiles():
    tree(["town_a"], suffixes=QUARTERS)
    files = [*sorted(folder().iterdir()), *folder("val").iterdir()]
    audit = judge("replay", files, "datamodule.xy_tiling=2")
    assert (
        passes(audit) and [audit.replay.train.clouds, *(e.clouds for e in audit.replay.evaluation.values())] == [4] * 3
    )
    assert "town_a__TILE_1-1" in unknown(judge("replay", files[2:], "datamodule.xy_tiling=2"))


def test_a_tile_that_the_list_leaves_out_needs_no_cloud():
    tree(), raw("train/lake.laz")
    Path("clouds.txt").write_text("town_a\ntown_b")
    assert passes(judge("replay", clouds="clouds.txt"))


def test_a_tile_with_some_of_its_sub_tiles():
    assert passes(judge("gate", tree(["town_a"], suffixes=QUARTERS), "datamodule.xy_tiling=2"))
    for split in ("train", "val"):
        tree(["town_a"], suffixes=QUARTERS)
        for path in sorted(folder(split).iterdir())[2:]:
            path.unlink()
        assert "TILE_2-1_OF_2-2.h5" in unknown(judge("gate", "data", "datamodule.xy_tiling=2")), split


def test_clouds_of_another_tiling_are_not_enough():
    audit = judge("risk", tree(), "datamodule.xy_tiling=2")
    assert audit.verdict is Verdict.INCOMPLETE and "town_a__TILE_1-1_OF_2-2.h5" in audit.incomplete[0].reason


@pytest.mark.parametrize("path", ["data/processed/train", folder(), folder() / "town_a.h5", "data/processed/test"])
def test_the_other_splits_are_taken_from_the_tree(path):
    tree()
    assert set(judge("replay", path).replay.evaluation) == {"val", "test"}
    (folder("val") / "v.h5").write_bytes(b"half a download")
    assert [each.path.name for each in judge("gate", path).findings if each.check == "unreadable-file"] == ["v.h5"]


@every_judge
@pytest.mark.parametrize(
    ("split", "words", "without"),
    [("val", "no validation clouds", "trainer.limit_val_batches=0"), ("test", "no test clouds", "test=false")],
)
def test_a_tree_that_lacks_a_split(command, split, words, without):
    tree(["town_a"])
    shutil.rmtree(folder(split))
    assert words in unknown(judge(command))
    assert passes(judge(command, "data", without))


def test_val_on_test_needs_no_validation_folder():
    tree(), raw("val/unused.laz")
    shutil.rmtree(folder("val"))
    assert passes(judge("replay", "data", "datamodule.val_on_test=true"))


@pytest.mark.parametrize("command", ["replay", "risk"])
def test_a_chain_that_was_not_run(command):
    tree()
    mine = "+datamodule.val_transform=[{transform:Mine}]"
    assert "The val chain was not run" in unknown(judge(command, "data", mine))
    assert passes(judge(command, "data", mine, harmless=["Mine"]))
    assert "no on_device_test_transform" in unknown(judge(command, "data", "datamodule.on_device_test_transform=null"))


def test_an_undecided_forecast(cli):
    """The sample's risk is about the limit, and there is too little work to tell."""
    arguments = ["risk", SAMPLE, "--config", CONFIG, "--epochs", 3, "--max-risk", "1.22%", "--no-remedies"]
    report = cli(*arguments, "--effort", 0.01, "--format", "json").json
    assert (report["status"], report["risk"]["verdict"]) == (2, "undecided")
    assert "could not decide" in report["incomplete"][0] and settling(report)[-2:] == ["--effort", "1"]
    assert settling(report).count("--effort") == 1
    assert cli(*arguments, "--effort", 0.01, "--max-risk", "20%").status == 0


@every_judge
def test_a_run_without_end(command):
    tree(["town_a"])
    endless = {"config": CONFIG, "overrides": ["trainer.max_epochs=-1"], "epochs": 2}
    audit = getattr(api, command)("data", **endless, **QUICK[command])
    assert "how long training runs" in unknown(audit)
    assert audit.incomplete[0].flags == ("--set", "trainer.max_epochs=N")


def test_a_gate_does_not_take_its_own_epochs_for_the_run():
    tree(["town_a"])
    gate = partial(api.gate, "data", config=CONFIG, epochs=2, **QUICK["gate"])
    assert "how long" in unknown(gate(overrides=["trainer.max_epochs=null"]))
    audit = gate()
    assert passes(audit) and audit.risk.epochs == 800


def test_load_keys_that_only_training_can_resolve():
    audit = judge("scan", tree(["town_a"]), "+datamodule.point_load_keys=${hydra:job.name}")
    assert "datamodule.point_load_keys" in unknown(audit)


def test_a_gate_on_tiles_alone():
    raw("train/a.laz")
    assert passes(api.gate("data", config=CONFIG, scan_only=True))
    assert f"no preprocessed clouds.{NOT_PARTITIONED}" in unknown(
        api.gate("data", config=CONFIG, overrides=NO_PARTITION)
    )
    raw("train/b.ply")
    assert errors(api.gate("data", config=CONFIG, scan_only=True)) == {("unreadable-file", "b.ply")}


def test_a_failure_wins_and_the_unknown_is_still_told():
    tree(), raw("train/new.laz")
    (folder() / "town_a.h5").write_bytes(b"half a download")
    report = json.loads(api.render(judge("gate", "data", *NO_PARTITION), "json"))
    assert (report["status"], report["result"], len(report["incomplete"])) == (1, "FAIL", 1) and "error" not in report


def test_every_format_says_incomplete(cli):
    tree(["town_a"]), raw("train/ne w.laz")
    arguments = [
        "replay",
        "data",
        "--config",
        CONFIG,
        *NO_PARTITION_FLAGS,
        "--epochs",
        1,
        "--html",
        "page.html",
        "--format",
    ]
    text, data, junit, github = (cli(*arguments, style) for style in ("text", "json", "junit", "github"))
    reason = "data/raw/train/ne w.laz has no cloud yet." + NOT_PARTITIONED
    assert {run.status for run in (text, data, junit, github)} == {2}
    assert text.out.startswith(f"INCOMPLETE  {reason}") and "--epochs 1 --clouds clouds.txt" in text.out
    assert data.json["incomplete"] == [data.json["error"]] == [reason] and reason in data.err
    assert [each.get("type") for each in ElementTree.fromstring(junit.out).iter("error")] == ["incomplete"]
    assert github.out.startswith(f"::error title=lidaraudit replay%3A INCOMPLETE::{reason}")
    assert "<title>INCOMPLETE" in Path("page.html").read_text()


def test_the_printed_command_keeps_the_users_settings(cli):
    tree(["town_a"]), raw("train/new.laz")
    Path("lidaraudit.toml").write_text("max-risk = 0")
    Path("clouds.txt").write_text("town_a")
    flags = ["--max-risk", "100%", "--min-points", 5, "--label-map", "0,1", "--ignore", "unmapped-label", "--no-cache"]
    arguments = ["gate", "data", "--config", CONFIG, "--epochs", 1, "--no-settings", *QUICK_FLAGS]
    report = cli(*arguments, *flags, *NO_PARTITION_FLAGS, "--format", "json").json
    again = cli(*settling(report), "--format", "json").json
    assert (again["status"], again["settings"], again["risk"]["max_risk"]) == (0, None, 1)
    assert not any(each["check"] == "tile-size" for each in again["findings"])

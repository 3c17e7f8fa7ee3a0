"""`replay`, `risk` and `gate` partition the raw tiles that have no cloud."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

from lidaraudit import api
from lidaraudit.api import Verdict
from lidaraudit.formats.cloud import every_key
from lidaraudit.formats.hdf5 import read_cloud
from lidaraudit.spt.preprocess import work
from tests.audit import trees
from tests.audit.trees import CONFIG, edited_config, errors, folder, passes, put, raw, small, tree, unknown
from tests.checks.making import ORIGIN, tile
from tests.paths import SAMPLE

PAIRS = "datamodule.dataloader.batch_size=2"
TRAINING_ALONE = ("trainer.limit_val_batches=0", "test=false")


def judge(command, paths="data", *overrides, **options):
    """No segment is dropped, since the small tiles have few at their top level."""
    return trees.judge(command, paths, "datamodule.sample_segment_ratio=0", *overrides, **options)


@pytest.fixture
def partitions(monkeypatch):
    """The id of each sub-tile that is really partitioned."""
    made, partition = [], work._partition
    monkeypatch.setattr(work, "_partition", lambda *given: made.append(given[2].id) or partition(*given))
    return made


def raw_tree(*names):
    for place, name in enumerate(names or ("train/a", "train/b", "val/v", "test/t")):
        small(f"{name}.laz", place)
    return Path("data")


def crumb(name):
    return tile(f"data/raw/{name}", np.random.default_rng(0).uniform(0, (2, 2, 0.01), (40, 3)), origin=ORIGIN - 900)


def sizes(audit):
    return {split: tally.clouds for split, tally in audit.replay.tallies.items()}


def test_a_healthy_raw_tree_passes_and_is_partitioned_once(partitions):
    raw_tree()
    stages = []
    gate = judge("gate", "data", PAIRS, progress=lambda stage, *_: stages.append(stage))
    assert passes(gate) and sizes(gate) == {"train": 2, "val": 1, "test": 1}
    assert stages[0].startswith("Partitioning 4 raw tiles, which takes about")
    report = json.loads(api.render(gate, "json"))
    assert "equivalent partition" in report["verdict"] and report["risk"]["partitioned_clouds"] == 4
    assert passes(judge("risk", "data/raw/train")) and passes(judge("replay"))
    assert sorted(partitions) == ["a", "b", "t", "v"]
    assert "--full needs SPT's own clouds" in unknown(judge("replay", full=True))
    assert judge("fix", tree(), "datamodule.voxel=0.2").verdict is Verdict.INCOMPLETE and len(partitions) == 4


def test_the_lake_has_the_risk_of_its_stored_cloud_and_a_case_that_reproduces():
    lake = raw("train/lake.laz", "lake")
    stored = trees.judge("risk", SAMPLE / "processed/train" / folder().name / "lake.h5", *TRAINING_ALONE).risk
    gate = trees.judge("gate", lake, epochs=300, out="cases", geojson="centres.json", max_cases=1, cache=False)
    assert 0.5 < gate.risk.per_epoch.value / stored.per_epoch.value < 2
    assert gate.risk.clouds[0].path == gate.replay.causes[0].cloud == lake
    assert [each.check for each in gate.findings if each.severity == "error"] == ["sparse-tile"]  # on one thread
    assert str(lake) in Path("centres.json").read_text() and "partitions" not in api.render(gate, "json")
    (case,) = gate.replay.cases
    cloud = read_cloud(SAMPLE / "processed/train" / folder().name / "lake.h5", every_key)
    assert np.abs(cloud.pos(0) + cloud.offset - case.centres[0].world).sum(1).min() < 5
    shutil.rmtree("data")
    again = api.reproduce(case.folder)
    assert again.reproduction.failure == case.failure and again.reproduction.case.blamed == lake
    config = case.folder / "config.yaml"
    config.write_text(config.read_text().replace("r: 50", "r: 5000"))
    assert passes(api.reproduce(case.folder))


def test_remedies_that_need_stored_clouds_are_not_offered():
    audit = trees.judge("risk", small("train/a.laz"), "datamodule.sample_graph_r=2", remedies=True)
    assert {remedy.kind for remedy in audit.risk.remedies} == {"override"}


def test_stored_and_partitioned_clouds_share_batches():
    tree(), small("train/new.laz")
    audit = judge("gate", "data/processed", PAIRS)
    assert passes(audit) and (audit.replay.train.clouds, audit.replay.partitioned) == (3, 1)
    assert audit.replay.full_batches > 2 and "new.laz" in {each.path.name for each in audit.scan.files}
    crashing = judge("replay", "data", "datamodule.dataloader.batch_size=3", "datamodule.sample_graph_r=0.1", out="out")
    case = next(case for case in crashing.replay.cases if len(case.clouds) == 3)
    assert api.reproduce(case.folder).reproduction.failure == case.failure and (case.folder / "map.png").exists()
    assert not crashing.findings


def test_other_settings_are_judged_on_new_skeletons():
    tree(["town_a"])
    small("town_a.laz"), small("v.laz", 1)
    assert "preprocess again" in unknown(judge("replay", "data", "datamodule.voxel=0.5", "test=false"))
    small("t.laz", 2)
    fine, coarse = (judge("replay", "data", f"datamodule.voxel={size}") for size in (0.05, 0.5))
    assert passes(fine) and sizes(fine) == {"train": 1, "val": 1, "test": 1}  # the old clouds tell the splits
    assert coarse.replay.sizes["val"].nodes[0].largest < fine.replay.sizes["val"].nodes[0].largest


def test_only_the_missing_sub_tiles_are_partitioned(partitions):
    path = small("train/a.laz", wide=2)
    put(folder() / "a__TILE_1-1_OF_2-1.h5")
    settings = ("datamodule.xy_tiling=[2,1]", "datamodule.sample_graph_r=0.1", *TRAINING_ALONE)
    blamed = {cloud.path for cloud in judge("replay", "data", *settings).replay.clouds}
    assert blamed == {folder() / "a__TILE_1-1_OF_2-1.h5", path / "a__TILE_2-1_OF_2-1"}
    assert partitions == ["a__TILE_2-1_OF_2-1"]


def test_a_list_chooses_the_tiles(partitions):
    raw_tree("train/a", "train/b", "val/v")
    Path("clouds.txt").write_text("b\n!v")
    assert passes(judge("replay", "data", *TRAINING_ALONE, clouds="clouds.txt")) and partitions == ["b"]
    Path("clouds.txt").write_text("b\nc")
    assert errors(judge("replay", "data", *TRAINING_ALONE, clouds="clouds.txt")) == {("unreadable-file", "clouds.txt")}


def test_named_clouds_are_the_whole_training_set(partitions):
    tree(), small("other.laz")
    audit = judge("replay", folder() / "town_a.h5")
    assert "other.laz has no cloud yet" in unknown(audit) and audit.replay.train.clouds == 1 and not partitions


def test_a_flat_folder_is_training_data_and_a_tree_needs_its_splits():
    raw_tree("train/a")
    assert "no validation clouds" in unknown(judge("replay", "data", "test=false"))
    shutil.move("data/raw/train", "flat")
    assert sizes(audit := judge("replay", "flat")) == {"train": 1} and passes(audit)
    assert sizes(judge("replay", "flat", "+datamodule.prepare_only_test=true"))["test"] == 1


@pytest.mark.parametrize("command", ["replay", "risk", "gate"])
@pytest.mark.parametrize("others", [[], ["train/a"]])
def test_a_tile_that_cannot_be_preprocessed_is_one_error_that_nothing_accepts(command, others, partitions):
    crumb("train/crumb.laz")
    if others:
        raw_tree(*others)
    Path("all.toml").write_text('[per-path-ignores]\n"*" = ["*"]')
    audit = judge(command, "data", *TRAINING_ALONE, cache=False, settings="all.toml")
    assert errors(audit) == {("sparse-tile", "crumb.laz")} and len(audit.findings) == 1
    assert partitions.count("crumb") == 1 and bool(audit.replay or audit.risk) == bool(others)


def test_ctrl_c_reports_the_tiles_that_have_failed():
    def interrupt(stage, done, total):
        if done > 40:
            raise KeyboardInterrupt

    crumb("train/a.laz"), small("train/b.laz")
    audit = judge("gate", progress=interrupt)
    assert audit.verdict is Verdict.INTERRUPTED and [each.path.name for each in audit.findings] == ["a.laz"]


def test_a_damaged_tile_is_a_finding():
    tree(), small("train/cut.laz").write_bytes(b"half a download")
    assert errors(judge("risk")) == {("unreadable-file", "cut.laz")}


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (lambda keys: keys.pop("pre_transform"), "the config has none"),
        (lambda keys: keys["pre_transform"][2]["params"].update(mode="last"), "keeps a random point"),
        (lambda keys: keys.update(val_mixed_in_train=True), "only your reader gives is_val"),
        (
            lambda keys: (keys.pop("ID2TRAINID"), keys["on_device_train_transform"][2]["params"].update(by_class=True)),
            "no label map",
        ),
    ],
)
def test_tiles_that_cannot_be_partitioned_stay_unknown_with_the_reason(change, words, partitions):
    raw_tree("train/a")
    audit = judge("replay", config=edited_config(lambda content: change(content["datamodule"])))
    assert words in unknown(audit) and not partitions


def test_the_keys_of_the_config_are_checked_before_any_cloud_exists():
    path = small("train/a.laz")
    unloaded = "+datamodule.point_load_keys=[pos,y,super_index]"
    assert errors(judge("replay", path, unloaded)) == {("missing-key", CONFIG.name)}
    assert "give the clouds echo at level 0" in unknown(judge("risk", path, "datamodule.point_hf=[echo]"))
    Path("own.toml").write_text('ignore = ["missing-key"]')
    assert passes(judge("risk", path, "datamodule.point_hf=[echo]", settings="own.toml"))


def test_a_panoptic_run_fails_as_with_instances():
    """In SPT 3 a crop that covers its cloud loses the links, and merging instances then raises first."""
    path = small("train/a.laz")

    def raises(*keys):
        def change(content):
            content["datamodule"]["pre_transform"][5]["params"] = {"z_threshold": 5, "scale": 20}
            content["datamodule"]["pre_transform"][12]["params"]["edge_reduce"] = "mean"
            content["datamodule"].update(segment_load_keys=[*keys], sample_graph_r=5000, sample_graph_k=2)

        audit = trees.judge("replay", path, config=edited_config(change), out="out")
        failure = audit.replay.cases[0].failure
        assert (
            audit.replay.generation == 3 and api.reproduce(audit.replay.cases[0].folder).reproduction.failure == failure
        )
        return failure.exception

    keys = ["pos", "y", "sub", "super_index", "edge_index", "edge_attr"]
    assert "'shape'" in raises(*keys, "obj") and "'shape'" not in raises(*keys)

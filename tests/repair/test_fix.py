import json
import shlex
import shutil
from itertools import count
from pathlib import Path

import pytest
from hydra.core.override_parser.overrides_parser import OverridesParser

from lidaraudit import api
from lidaraudit.formats.hdf5 import read_cloud
from lidaraudit.risk.estimate import Estimator
from tests.cli.running import CONFIG, REPORTED, damaged, spawn
from tests.paths import SYNTHETIC
from tests.repair.tiles import contents, names_in
from tests.risk.conftest import large_first_pieces

__all__ = ["large_first_pieces"]

HASH = "fca201804adbf783ddfa87cd3bb7d2f0"
QUICK = {"config": CONFIG, "effort": 0.1, "max_risk": 0.2, "workers": 1}
ALONE = ["datamodule.dataloader.batch_size=1"]


def tree(layout="spt2.0", **splits):
    root = Path("data/lidar")
    for split, names in splits.items():
        (root / "processed" / split / HASH).mkdir(parents=True)
        for name in names:
            shutil.copy(SYNTHETIC / layout / f"{name}.h5", root / "processed" / split / HASH)
    (root / "raw" / "train").mkdir(parents=True)
    (root / "processed" / "pre_filter.pt").write_bytes(b"None")
    return root


def cloud(root, split, name):
    return Path(root, "processed", split, HASH, f"{name}.h5")


def points(path):
    return int(read_cloud(path).array(1, "y").sum())


@pytest.mark.parametrize("layout", ["spt2.0", "spt3"])
def test_the_reported_dataset_keeps_its_clouds_and_stops_failing(layout):
    root = tree(layout, train=REPORTED, test=["town_b"])
    before = contents(root)
    assert not api.replay(root, config=CONFIG, epochs=3000, fail_fast=True, max_cases=0).passed

    audit = api.fix(root, config=CONFIG, out="out", effort=0.1)

    assert (audit.passed, audit.repair.excluded, contents(root)) == (True, (), before)
    assert audit.risk.per_run.estimate < 0.01 < audit.repair.risk_before.low
    old, new = ([points(cloud(home, "train", name)) for name in REPORTED] for home in (root, "out/lidar"))
    assert sum(old) - sum(new) == sum(each.points for each in audit.repair.pruned) <= 0.02 * sum(old)
    assert api.replay("out/lidar", config=CONFIG, epochs=3000).passed


def test_the_copy_is_a_whole_tree_and_the_override_names_it():
    root = tree(train=["lake", "town_a"], val=["birds"], test=["town_b"])
    damaged(root / "processed" / "train" / ("f" * 32) / "old.h5")
    flags = ["--config", CONFIG, "--set", ALONE[0], "--hash", HASH, "--effort", 0.1]
    run = spawn("fix", root / "processed" / "train", *flags, "--out", "my copy, é")

    assert run.status == 0
    new = Path("my copy, é/lidar")
    (typed,) = shlex.split(next(line for line in run.out.splitlines() if "data_dir" in line))
    assert OverridesParser.create().parse_override(typed).value() == str(new.parent.absolute())
    for path in (cloud("", "train", "town_a"), cloud("", "val", "birds")):
        assert not (new / path).is_symlink()
        assert (new / path).read_bytes() == (root / path).read_bytes()
    for path in ("raw", "processed/pre_filter.pt", f"processed/test/{HASH}", cloud("", "train", "lake")):
        assert (new / path).resolve(strict=True).is_relative_to(new.resolve())
    assert (names_in(new / "processed" / "train"), "f" * 32 in run.out) == ([HASH], True)
    assert cloud(new, "train", "lake").stat().st_mtime == cloud(root, "train", "lake").stat().st_mtime
    (record,) = json.loads(Path("my copy, é/fix.json").read_text())["pruned"]
    lost = [read_cloud(cloud(home, "train", "lake")).indices(0, "y").sum(axis=0) for home in (root, new)]
    assert record["by_class"] == {str(label): count for label, count in enumerate(lost[0] - lost[1]) if count}


@pytest.mark.parametrize("drop_level", [None, 3])
def test_splits_that_link_to_the_training_folder_keep_every_point(drop_level):
    root = tree(train=["lake"])
    for split, other in (("val", "train"), ("test", "val")):
        (root / "processed" / split).mkdir()
        (root / "processed" / split / HASH).symlink_to((root / "processed" / other / HASH).absolute())
    (lost,) = api.fix(root, out="out", drop_level=drop_level, **QUICK).repair.pruned
    Path("out").rename("moved")
    copies = [cloud("moved/lidar", split, "lake") for split in ("train", "val", "test")]
    whole = points(cloud(root, "train", "lake"))
    assert list(map(points, copies)) == [whole - lost.points, whole, whole]
    assert {read_cloud(path).top for path in copies} == {2 if drop_level else 3}
    assert not api.scan("moved/lidar", select=["split-overlap", "collate-mismatch", "unreadable-file"]).findings


@pytest.mark.parametrize("switch", ["trainval=true", "train_on_val=true"])
def test_validation_clouds_that_are_trained_on_are_listed_and_not_pruned(switch):
    root = tree(train=["town_a"], val=["lake"])
    overrides = [*ALONE, f"++datamodule.{switch}", "datamodule.val_on_test=false"]
    audit = api.fix(root, out="out", overrides=overrides, **QUICK)
    assert (audit.status, audit.repair.pruned, points(cloud("out/lidar", "val", "lake"))) == (1, (), 4139)
    assert [(each.id, "never dropped" in each.reason) for each in audit.repair.excluded] == [("lake", True)]


def test_a_cloud_that_every_crop_covers_is_listed_for_exclusion():
    root = tree("spt3", train=["sliver"])
    audit = api.fix(root, out="out", overrides=["datamodule.sample_graph_r=300"], **QUICK)
    assert (audit.status, audit.repair.pruned) == (1, ())
    assert [(each.id, "cover" in each.reason) for each in audit.repair.excluded] == [("sliver", True)]
    assert "Exclude sliver" in api.render(audit)


def test_a_cloud_that_would_lose_too_much_is_listed_for_exclusion():
    audit = api.fix(SYNTHETIC / "spt2.0" / "lake.h5", dry_run=True, overrides=["datamodule.sample_graph_r=4"], **QUICK)
    assert (audit.status, audit.repair.pruned) == (1, ())
    assert "most to prune is 25%" in audit.repair.excluded[0].reason


def test_a_dry_run_says_what_the_real_one_does():
    paths = [SYNTHETIC / "spt2.1" / "lake.h5"]
    dry = api.fix(paths, out="out", dry_run=True, **QUICK)
    assert (names_in(), "Nothing was written" in api.render(dry)) == ([], True)
    real = api.fix(paths, out="out", **QUICK)
    assert (real.repair.pruned, real.repair.data_dir) == (dry.repair.pruned, None)
    assert dry.repair.pruned[0].points == points(paths[0]) - points(Path("out/lake.h5")) > 0
    assert api.risk("out", **QUICK).risk.per_epoch == real.risk.per_epoch == dry.risk.per_epoch


def test_healthy_clouds_are_unchanged_and_a_damaged_one_is_reported():
    Path("flat/north").mkdir(parents=True)
    shutil.copy(SYNTHETIC / "spt2.0" / "town_a.h5", "flat/north")
    damaged("flat/cut.h5")
    audit = api.fix("flat", out="out", **QUICK)
    assert (audit.status, audit.repair.pruned) == (1, ())
    assert [each.path for each in audit.findings] == [Path("flat/cut.h5")]
    for name in ("cut.h5", "north/town_a.h5"):
        assert Path("out", name).read_bytes() == Path("flat", name).read_bytes()


@pytest.mark.parametrize(
    ("options", "complaint"),
    [
        ({"out": "data/lidar/new"}, "inside the input"),
        ({"out": "data"}, "not an empty folder"),
        ({}, "--dry-run"),
        ({"out": "out", "drop_level": 1}, "from 2 up"),
        ({"out": "out", "drop_level": 4}, "end at level 3"),
        ({"out": "out", "drop_level": 3, "overrides": ["+model.net.down_dim=[64,64,64]"]}, "the model uses"),
    ],
)
def test_what_cannot_be_done_is_refused(options, complaint):
    root = tree(train=["lake"])
    with pytest.raises(api.AuditError, match=complaint):
        api.fix(root / "processed", **QUICK, **options)
    assert (names_in(), names_in("data")) == (["data"], ["lidar"])


def test_ctrl_c_while_two_prunings_are_compared_writes_nothing(monkeypatch):
    root, run = tree(train=REPORTED), Estimator.run
    estimates = count()

    def second_is_interrupted(estimator):
        if next(estimates) == 1:
            raise KeyboardInterrupt
        run(estimator)

    monkeypatch.setattr(Estimator, "run", second_is_interrupted)
    with pytest.raises(KeyboardInterrupt):
        api.fix(root, config=CONFIG, out="out", effort=0.1)

    assert not Path("out").exists()

"""`partition --tune`: the command that it prints must give the figures that it predicts."""

import pytest

from lidaraudit.spt.preprocess.tuning import samples, tuner
from tests.checks.making import tile
from tests.cli.running import CONFIG, damaged
from tests.cli.test_partition import scrub
from tests.paths import SYNTHETIC


@pytest.fixture
def tune(cli, monkeypatch):
    monkeypatch.setattr(tuner, "_CUTOFFS", (10,))  # a third of the work

    def run(*overrides):
        flags = (word for each in overrides for word in ("--set", f"datamodule.{each}"))
        return cli("partition", ".", "--config", CONFIG, *flags, "--tune", "--format", "json").json

    return run


@pytest.fixture
def pasted(cli):
    return lambda report: cli(*report["tuning"]["next_command"][1:], "--format", "json").json


def changed(report):
    return {each["name"] for each in report["tuning"]["changes"]}


def is_recommended(ratios):
    return 30 <= ratios[0] <= 50 and all(3 <= ratio <= 10 for ratio in ratios[1:])


def test_sparse_tiles_get_settings_that_work_and_tuning_again_does_no_harm(cli, monkeypatch, tune, pasted):
    scrub("a.laz", 3000, 180)
    report = tune("graph_gap=[1,2,3]")
    tuning, after = report["tuning"], pasted(report)
    assert (report["result"], tuning["current"]["failed"], after["result"]) == ("PASS", 1, "PASS")
    assert after["partition"]["totals"] == tuning["proposed"]
    assert is_recommended(tuning["proposed"]["ratios"])
    assert [word for word in tuning["next_command"] if "graph_gap" in word] == tuning["overrides"][-1:]
    monkeypatch.setattr(tuner, "_CUTOFFS", (5, 20))
    again = cli(*tuning["next_command"][1:], "--tune", "--format", "json").json["tuning"]
    assert sum(again["proposed"]["oracle_miou"]) >= sum(tuning["proposed"]["oracle_miou"])


def test_windows_predict_a_dataset_whose_sparsest_tile_is_unlike_them(monkeypatch, tune, pasted):
    for name, voxels in {"WINDOW": 4000, "SEARCHED": 4000, "CHECKED": 8000, "RISKY_CHECKED": 7000}.items():
        monkeypatch.setattr(samples, name, voxels)
    scrub("large.laz", 20_000, 75), scrub("sparse.laz", 3000, 400)
    report = tune()
    tuning, after = report["tuning"], pasted(report)
    assert (report["result"], after["result"], tuning["every_tile"]) == ("PASS", "PASS", False)
    assert {row["id"] for row in report["partition"]["tiles"] if "window" not in row} == {"sparse"}
    assert tuning["current"]["failed"] and is_recommended(tuning["proposed"]["ratios"])
    assert tuning["proposed"]["ratios"] == pytest.approx(after["partition"]["totals"]["ratios"], rel=0.15)


@pytest.mark.parametrize(
    ("override", "name", "words"),
    [("knn_r=1", "knn_r", "With knn_r=1"), ("voxel=12", "voxel", "voxel"), ("xy_tiling=4", "xy_tiling", "tiling")],
)
def test_a_setting_that_puts_the_ratios_out_of_reach_is_changed_too(tune, pasted, override, name, words):
    scrub("a.laz", 2600, 160)
    report = tune(override)
    assert name in changed(report)
    assert words in " ".join(report["tuning"]["notes"])
    assert is_recommended(pasted(report)["partition"]["totals"]["ratios"])


def test_a_small_tile_that_lowers_the_ratios_is_named(tune, pasted):
    scrub("a.laz", 3000, 30), scrub("crumb.laz", 600, 14)
    report = tune()
    assert (report["result"], pasted(report)["result"]) == ("PASS", "PASS")
    assert not is_recommended(report["tuning"]["proposed"]["ratios"])
    assert "since crumb would have too few superpoints" in report["tuning"]["notes"][0]


def test_files_that_no_setting_cures_fail_the_run_and_do_not_spoil_the_rest(tune):
    scrub("a.laz", 2600, 160), tile("dot.laz", [0, 0, 0]), tile("empty.laz", []), damaged("broken.laz")
    report = tune()
    assert (report["result"], {each["path"] for each in report["findings"]}) == (
        "FAIL",
        {"dot.laz", "empty.laz", "broken.laz"},
    )
    assert is_recommended(report["tuning"]["proposed"]["ratios"])


def test_there_may_be_nothing_to_tune(cli, tune):
    assert "--tune needs raw tiles" in cli("partition", SYNTHETIC / "spt3", "--config", CONFIG, "--tune").err
    damaged("broken.laz")
    assert ((report := tune())["result"], "tuning" in report) == ("FAIL", False)
    tile("dot.laz", [0, 0, 0])
    assert ((report := tune())["result"], report["tuning"]["overrides"]) == ("FAIL", [])

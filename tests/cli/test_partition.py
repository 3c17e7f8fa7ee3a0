"""`partition`: its figures, its verdicts and its reports."""

import json
import shutil
from dataclasses import replace
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pytest

from lidaraudit import api
from lidaraudit.formats.hdf5 import read_cloud
from tests.checks.making import tile
from tests.cli.running import CONFIG, damaged, spawn
from tests.paths import SYNTHETIC
from tests.preprocess.recipes import hills

SLIVER = SYNTHETIC / "raw" / "sliver.laz"


def scrub(name, count=3000, side=30, seed=0):
    xyz = hills(count, side, seed)
    return tile(name, xyz, classification=np.where(xyz[:, 2] - np.sin(xyz[:, 0] / 5) > 0.1, 5, 2))


@pytest.fixture
def run(cli):
    return lambda *arguments: cli("partition", *arguments, "--config", CONFIG, "--format", "json")


def test_a_raw_tile_has_the_figures_of_the_cloud_that_spt_made_of_it(cli, run):
    [raw] = run(SLIVER).json["partition"]["tiles"]
    [stored] = cli("partition", SYNTHETIC / "spt2.0" / "sliver.h5", "--format", "json").json["partition"]["tiles"]
    assert (raw["id"], raw["raises"], raw["stored"], stored["stored"]) == ("sliver", None, False, True)
    assert raw["nodes"][0] == stored["nodes"][0]
    for key in ("nodes", "edges", "ratios"):
        assert raw[key] == pytest.approx(stored[key], rel=0.12)


@pytest.mark.parametrize("layout", ["spt2.0", "spt2.1", "spt3"])
def test_the_oracle_of_a_stored_cloud_is_the_score_of_each_superpoints_commonest_class(layout):
    path = SYNTHETIC / layout / "sliver.h5"
    [cloud] = json.loads(api.render(api.partition(path), "json"))["partition"]["tiles"]
    for level, score in enumerate(cloud["oracle_miou"], 1):
        counts = read_cloud(path).array(level, "y")[:, :7].astype(int)
        confusion = np.array([counts[counts.argmax(axis=1) == label].sum(axis=0) for label in range(7)])
        union, present = confusion.sum(0) + confusion.sum(1) - confusion.diagonal(), confusion.sum(0) > 0
        assert score == pytest.approx((confusion.diagonal()[present] / union[present]).mean())
    assert len(cloud["oracle_miou"]) == 3


def test_every_failing_and_damaged_file_is_reported_in_one_run(cli, run):
    shutil.copy(SLIVER, "sliver.laz")
    scrub("sparse.laz", side=300), damaged("broken.laz"), damaged("cloud.h5")
    report = run(".")
    found = {(each["check"], Path(each["path"]).name) for each in report.json["findings"]}
    assert found == {("sparse-tile", "sparse.laz"), ("unreadable-file", "broken.laz"), ("unreadable-file", "cloud.h5")}
    rows = {row["id"]: row for row in report.json["partition"]["tiles"]}
    assert rows["sparse"]["raises"] == "RuntimeError: torch.cat(): expected a non-empty list of Tensors"
    assert (rows["sparse"]["step"], rows["sliver"]["raises"]) == ("RadiusHorizontalGraph", None)
    assert (report.status, report.json["incomplete"]) == (1, [])
    junit = ElementTree.fromstring(cli("partition", ".", "--config", CONFIG, "--format", "junit").out)
    assert junit.get("failures") == "3"
    assert [case.get("name") for case in junit.iterfind("*[@name='partition']/testcase")] == ["sliver.laz"]


@pytest.mark.parametrize(
    ("flags", "reason"),
    [
        (("--set", "datamodule.pre_transform.0.transform=MyDenoise"), "has no transform MyDenoise"),
        (("--memory", "100MB"), "the memory budget is 100 MB"),
    ],
)
def test_what_was_not_partitioned_is_incomplete(run, flags, reason):
    report = run(SLIVER, *flags)
    assert (report.json["result"], report.json["findings"]) == ("INCOMPLETE", [])
    assert reason in report.json["incomplete"][0]


def test_raw_tiles_need_a_config(cli):
    assert "needs the config" in cli("partition", SLIVER).err
    mixed = cli("partition", SLIVER, SYNTHETIC / "spt3" / "lake.h5", "--format", "json").json
    assert (mixed["result"], [row["id"] for row in mixed["partition"]["tiles"]]) == ("INCOMPLETE", ["lake"])


def test_an_interrupted_run_gives_what_was_done_and_the_next_resumes():
    for number in range(3):
        scrub(f"{number}.laz", seed=number)

    def stop(stage, done, total):
        if done > 3000:
            raise KeyboardInterrupt

    stopped = api.partition(".", config=CONFIG, progress=stop)
    assert (stopped.verdict, len(stopped.partition.tiles)) == (api.Verdict.INTERRUPTED, 1)
    assert "1 of 3 files were done" in api.render(stopped)
    assert [each.cached for each in api.partition(".", config=CONFIG).partition.tiles] == [True, True, False]
    assert not any(each.cached for each in api.partition(".", config=CONFIG, cache=False).partition.tiles)


def test_the_text_names_classes_and_stays_short():
    audit = api.partition(scrub("a.laz"), config=CONFIG, label_map="2:0,5:1", class_names="Soil,Scrub")
    many = replace(audit, partition=replace(audit.partition, tiles=audit.partition.tiles * 3000))
    text = api.render(many)
    assert all(words in text for words in ("0 Soil", "1 Scrub", "30 to 50", "3,000 tiles", "and 2,995 more"))
    assert text.count("\n") < 40


@pytest.mark.real_workers
def test_it_draws_the_superpoints_without_importing_torch():
    prelude = "import sys; sys.modules['torch'] = None"
    done = spawn("partition", SLIVER, "--config", CONFIG, "--html", "page.html", prelude=prelude)
    assert done.status == 0, done.err
    assert "Partitioning 1 raw tile, which takes about" in done.err
    assert Path("page.html").read_text(encoding="utf-8").count('src="data:image/png') == 3

"""`lidaraudit risk`, its reports and its remedies, and the gate's forecast."""

import json
import shlex
from pathlib import Path
from xml.etree import ElementTree

import pytest

from lidaraudit import api
from tests.cli.running import CONFIG, REPORTED, damaged
from tests.replay.support import FEATURES, VOXELS, clouds, step, stock_chain, write_config
from tests.risk.support import OFFSET, cliques, constructed, huddle, with_strays

QUICK = ("--effort", "0.1")
RUN = {"max_epochs": 800}


def healthy(path, generation=2):
    return constructed(path, generation, [*huddle(64), *huddle(64) + 500], cliques(128))


@pytest.fixture
def risky():
    """`bad` is alone in one epoch of three, and then both crops are on its strays once in 100."""
    healthy("data/a.h5")
    healthy("data/b.h5")
    with_strays("data/bad <&>.h5", 2, 95, 10)
    config = write_config(stock_chain(r="${datamodule.radius}", k="${datamodule.crops}"), 2, RUN, radius=50, crops=2)
    return "data", "--config", config


def test_json_ranks_the_clouds_and_each_remedy_does_what_it_says(cli, risky):
    run = cli("risk", *risky, *QUICK, "--format", "json")
    risk, truth = run.json["risk"], 10 * 9 / (95 * 94) / 3
    assert run.status == 1
    assert risk["per_epoch"] == pytest.approx(truth, rel=0.1)
    assert risk["per_run"] == pytest.approx(1 - (1 - truth) ** 800, abs=0.03)
    assert risk["median_epoch"] == pytest.approx(207, rel=0.1)
    assert (Path(risk["clouds"][0]["path"]).name, risk["clouds"][0]["share"]) == ("bad <&>.h5", pytest.approx(1))
    remedies = {remedy["name"]: remedy for remedy in risk["remedies"]}
    assert [(name, remedy["kind"]) for name, remedy in remedies.items()] == [
        ("drop-last", "source"),
        ("more-crops", "override"),
        ("radius", "override"),
        ("drop-level", "data"),
        ("prune", "data"),
        ("exclude", "data"),
    ]
    assert remedies["radius"]["per_run"] > 0.5
    assert all(remedies[name]["per_run_interval"][1] < 0.01 for name in ("drop-last", "prune", "exclude"))
    assert remedies["more-crops"]["change"] == "datamodule.crops=8"
    assert cli("risk", *risky, *QUICK, "--set", remedies["more-crops"]["change"]).status == 0
    assert cli("risk", *risky, *QUICK, "--drop-last").status == 0
    assert cli(*shlex.split(remedies["prune"]["change"])[1:]).status == 0
    assert cli("risk", "repaired", *risky[1:], *QUICK).status == 0


def test_the_printed_fix_runs_from_inside_the_data_and_beside_an_earlier_copy(cli, risky, monkeypatch):
    healthy("repaired/earlier.h5")
    config = risky[2].absolute()
    monkeypatch.chdir("data")
    remedies = cli("risk", ".", "--config", config, "--effort", "0.02", "--format", "json").json["risk"]["remedies"]
    (change,) = (each["change"] for each in remedies if each["name"] == "prune")
    assert cli(*shlex.split(change)[1:]).status == 0
    assert Path("../repaired-2/fix.json").is_file()


def test_the_map_and_the_geojson_hold_the_strays(cli, risky):
    run = cli("risk", *risky, *QUICK, "--no-remedies", "--html", "r.html", "--geojson", "r.geojson")
    features = json.loads(Path("r.geojson").read_text())["features"]
    assert [(each["properties"]["node"], each["geometry"]["coordinates"]) for each in features] == [
        (85 + stray, [OFFSET[0] + 200 * (stray + 1), *OFFSET[1:]]) for stray in range(10)
    ]
    assert {each["properties"]["chance"] for each in features} == {1}
    page = Path("r.html").read_text()
    assert page.count('<circle class="centre"') == 10
    assert "bad <&>" not in page
    assert "Remedies" not in run.out


def test_a_geojson_is_never_written_over_another_file(cli, risky):
    Path("mine.geojson").write_text("{}")
    run = cli("risk", *risky, *QUICK, "--no-remedies", "--geojson", "mine.geojson")
    assert (run.status, Path("mine.geojson").read_text()) == (2, "{}")


def test_a_healthy_dataset_gets_a_bound_and_never_zero(cli):
    arguments = healthy("a.h5"), "--config", write_config(stock_chain(), 1, RUN)
    risk = cli("risk", *arguments, "--format", "json").json["risk"]
    assert risk["is_bound"] and not risk["clouds"] and not risk["remedies"]
    assert 0 < risk["per_epoch"] == risk["per_epoch_interval"][1] < risk["per_run"] < 0.01
    run = cli("risk", *arguments)
    assert run.status == 0
    assert "at most" in run.out.splitlines()[0]


def test_a_lucky_replay_does_not_pass_the_gate(cli):
    inputs = *clouds("spt2.0", *REPORTED), "--config", CONFIG, "--select", "unreadable-file"
    arguments = "gate", *inputs, "--effort", "0.02", "--no-remedies", "--epochs", "1"
    report = cli(*arguments, "--format", "json").json
    assert (report["replay"]["outcomes"]["ok"], report["risk"]["epochs"], report["status"]) == (2, 800, 1)
    assert Path(report["risk"]["clouds"][0]["path"]).name == "lake.h5"
    assert cli(*arguments, "--max-risk", "99.9%").status == 0


def test_junit_and_github_carry_the_verdict(risky):
    audit = api.risk(risky[0], config=risky[2], effort=0.02, remedies=False)
    assert ElementTree.fromstring(api.render(audit, "junit")).get("failures") == "1"
    assert "::error file=data/bad" in api.render(audit, "github")


def test_a_forecast_that_straddles_the_limit_tries_harder_and_is_then_incomplete(risky):
    def run(max_risk, **options):
        return api.risk(risky[0], config=risky[2], effort=0.01, remedies=False, max_risk=max_risk, **options)

    clear = run(0.01).risk
    close = run(1 - (1 - 10 * 9 / (95 * 94) / 3) ** 800)
    assert (close.risk.verdict, close.verdict) == ("undecided", "INCOMPLETE")
    assert close.risk.trials > 2 * clear.trials
    assert "could not decide" in api.render(close)
    assert run(close.risk.max_risk, fail_on="warning").status == 2


@pytest.mark.parametrize("split", ["val", "test"])
def test_an_evaluation_batch_that_crashes_is_certain(split):
    healthy("data/processed/train/hash/a.h5")
    constructed(f"data/processed/{split}/hash/bare.h5", 2, huddle(9), [])
    chain = [VOXELS, FEATURES]  # the selection drops the empty edge list
    config = write_config(stock_chain(), 1, RUN, **{f"on_device_{split}_transform": chain})
    risk = api.risk("data", config=config).risk
    assert (risk.per_run.low, risk.per_epoch.estimate) == (1, split == "val")
    assert [(cloud.path.name, cloud.split) for cloud in risk.clouds] == [("bare.h5", split)]
    assert risk.remedies[-1].summary == "Exclude bare"
    assert risk.remedies[-1].per_run.high < 0.01


def test_spt_3_breaking_on_a_small_tile_has_remedies():
    chain = [VOXELS, step("SampleRadiusSubgraphs", r=300, disjoint=True), *stock_chain()[2:]]
    risk = api.risk(clouds("spt3", "town_a"), config=write_config(chain, 1, RUN), effort=0.02).risk
    remedies = {remedy.name: remedy for remedy in risk.remedies}
    assert (risk.per_epoch.estimate, risk.causes[0].failure.outcome) == (1, "broken")
    assert remedies["keep-links"].per_run.high < 0.01
    assert remedies["more-crops"].change.startswith("++datamodule.on_device_train_transform.1.params.k=")
    assert remedies["radius"].per_epoch.high < 0.05


@pytest.mark.parametrize("task", ["Bounding the risk", "Trying batches", "Measuring remedies"])
def test_ctrl_c_reports_what_is_known(risky, task):
    def progress(name, done, total):
        if name == task:
            raise KeyboardInterrupt

    audit = api.risk(risky[0], config=risky[2], effort=0.1, progress=progress)
    assert audit.status == 130
    assert audit.risk.per_epoch.low < 0.0034 < 1.1 * audit.risk.per_epoch.high
    assert "INTERRUPTED" in api.render(audit)


def test_a_damaged_cloud_is_a_finding_and_no_usable_cloud_is_an_error(cli):
    config = write_config(stock_chain(), 1, RUN)
    damaged("data/broken.h5")
    assert cli("risk", "data", "--config", config).status == 2
    healthy("data/a.h5")
    report = cli("risk", "data", "--config", config, "--format", "json").json
    assert (report["status"], report["findings"][0]["check"]) == (1, "unreadable-file")


@pytest.mark.parametrize(("flag", "value"), [("--max-risk", "5"), ("--max-risk", "nan"), ("--effort", "0")])
def test_a_bad_limit_is_refused(cli, risky, flag, value):
    run = cli("risk", *risky, flag, value)
    assert run.status == 2
    assert flag[2:] in run.err

"""The commands from end to end, on the reported dataset."""

import shlex
import shutil
from dataclasses import asdict
from pathlib import Path

import attrs
import click
import pytest

from lidaraudit.cli import lidaraudit
from lidaraudit.settings.options import Settings
from lidaraudit.settings.thresholds import Thresholds
from tests.cli.running import CONFIG, REPORTED, clouds, damaged
from tests.paths import ROOT, SYNTHETIC

TOWNS = ["town_a", "town_b"]
QUICK_FORECAST = ["--no-remedies", "--effort", 0.002]


def test_a_crash_is_found_and_the_printed_command_reproduces_it(cli):
    run = cli("replay", clouds("my data", *REPORTED), "--config", CONFIG, "--epochs", "1e3")
    assert run.status == 1
    assert run.out.startswith("FAIL  Training would crash about once in")
    assert "Look first at my data/lake.h5" in run.out
    assert "5 training clouds in batches of 4; the last batch holds 1" in run.out
    _, *arguments = shlex.split(next(line for line in run.out.splitlines() if "lidaraudit reproduce" in line))
    assert Path(arguments[1]).parent == Path("lidaraudit-cases")
    again = cli(*arguments, "--html", "case.html")
    assert again.status == 1
    assert all(fact in again.out for fact in ("fails again", "TypeError", "SampleRadiusSubgraphs", "L3 nodes"))
    assert "data:image/png" in Path("case.html").read_text(encoding="utf-8")


def test_the_gate_gives_one_report(cli):
    data = clouds("data", *REPORTED)
    run = cli("gate", data, "--config", CONFIG, "--out", "out", *QUICK_FORECAST, "--format", "json")
    report, replay = run.json, run.json["replay"]
    assert (run.status, report["schema"], len(report["files"])) == (1, 1, 5)
    assert {"check", "severity", "path", "message"} <= set(report["findings"][0])
    assert replay["batches"] == sum(replay["outcomes"].values()) == 1600
    assert replay["by_cloud"][0]["path"] == "data/lake.h5"
    assert Path(replay["cases"][0], "case.json").is_file()


def test_a_healthy_gate_replays_the_configs_epochs(cli):
    arguments = ["--config", CONFIG, "--set", "trainer.max_epochs=30", "--format", "json"]
    run = cli("gate", clouds("data", *TOWNS), *arguments)
    assert (run.status, run.json["replay"]["epochs"]) == (0, 30)
    assert not Path("lidaraudit-cases").exists()


def test_a_gate_with_nothing_to_replay_is_no_pass(cli):
    tile = SYNTHETIC / "raw" / "town_a.laz"
    run = cli("gate", tile, "--config", CONFIG, "--set", "datamodule.pre_transform=null", "--format", "json")
    assert (run.status, len(run.json["files"])) == (2, 1)
    assert "No raw tile was partitioned" in run.err and "--scan-only" in run.err
    run = cli("gate", tile, "--config", CONFIG, "--scan-only")
    assert run.status == 0
    assert "No batch was replayed" in run.out


@pytest.mark.parametrize("command", ["replay", "gate"])
def test_nothing_but_damaged_clouds_is_a_finding(cli, command):
    Path("lidaraudit.toml").write_text('ignore = ["unreadable-file"]\n[per-path-ignores]\n"*" = ["*"]')
    run = cli(command, damaged("data/a.h5").parent, "--config", CONFIG, "--format", "json")
    assert (run.status, [each["check"] for each in run.json["findings"]]) == (1, ["unreadable-file"])
    assert "No training batch was replayed." in run.json["verdict"]


@pytest.mark.parametrize("command", ["replay", "gate"])
def test_dropping_the_only_batch_is_no_pass(cli, command):
    assert cli(command, clouds("data", *TOWNS), "--config", CONFIG, "--drop-last").status == 2


def test_no_setting_accepts_a_failed_batch(cli):
    Path("lidaraudit.toml").write_text('baseline = "base.json"\n[per-path-ignores]\n"*" = ["*"]')
    arguments = ["--config", CONFIG, "--update-baseline", "--max-cases", 0, *QUICK_FORECAST, "--format", "json"]
    run = cli("gate", clouds("data", "lake"), *arguments)
    assert (run.status, run.json["findings"]) == (1, [])


@pytest.mark.parametrize(
    "settings",
    [
        "",
        'ignore = ["unreadable-file"]',
        'severities = { unreadable-file = "warning" }',
        'per-path-ignores = { "cut.h5" = ["*"] }',
    ],
)
def test_no_setting_accepts_a_cloud_that_the_replay_could_not_read(cli, settings):
    Path("lidaraudit.toml").write_text(f'baseline = "base.json"\n{settings}')
    damaged(clouds("data", *TOWNS) / "cut.h5")
    run = cli(
        "gate", "data", "--config", CONFIG, "--epochs", 5, "--update-baseline", *QUICK_FORECAST, "--format", "json"
    )
    assert run.status == 1
    assert [each["path"] for each in run.json["findings"] if each["severity"] == "error"] == ["data/cut.h5"]


def test_flags_win_over_the_settings_file(cli, monkeypatch):
    clouds("data", *REPORTED)
    shutil.copy(CONFIG, "train.yaml")
    Path("lidaraudit.toml").write_text('paths = "data"\nconfig = "train.yaml"\nepochs = 4\ndrop-last = True')
    Path("below").mkdir()
    monkeypatch.chdir("below")
    assert cli("replay", "--format", "json").json["replay"]["batches"] == 4
    assert cli("replay", "--epochs", 3, "--no-drop-last", "--format", "json").json["replay"]["batches"] == 6
    assert cli("replay", "--no-settings").status == 2


def test_batching_options_reach_the_replay(cli):
    arguments = ["--batching", "bucket", "--bucket-batches", 2, "--pool-buckets", 1, "--seed", 7, "--memory", "1GB"]
    run = cli("replay", clouds("data", *REPORTED), "--config", CONFIG, "--epochs", 3, *arguments, "--format", "json")
    assert (run.json["replay"]["batching"], run.json["replay"]["seed"]) == ("bucket", 7)


def test_the_help_and_the_docs_agree_with_the_code():
    defaults = {**attrs.asdict(Settings(), recurse=False), **asdict(Thresholds()), "max_risk": "1%", "effort": 1}
    del defaults["thresholds"]
    page = (ROOT / "docs" / "commands.md").read_text(encoding="utf-8")
    for name, command in lidaraudit.commands.items():
        assert f"`{name} " in page
        for option in (each for each in command.params if isinstance(each, click.Option)):
            assert any(spelling in page for spelling in (*option.opts, *option.secondary_opts)), option.name
            if not option.is_flag and defaults.get(option.name) not in (None, ()):
                assert f"[default: {defaults[option.name]}]" in option.help

"""`replay --spt`, on a toy checkout."""

import json
import shutil
from pathlib import Path

import pytest

from tests.cli.running import REPORTED, damaged


def test_the_users_own_transform_is_run_blamed_saved_and_reproduced(cli, replay, checkout):
    run = replay("datamodule.fault=raise")
    result = run.json["replay"]
    assert (run.status, result["batches"], result["last_batch"]) == (1, 36, 1)
    assert 0 < result["outcomes"]["broken"] == result["crashes"] < 12
    assert [Path(cloud["path"]).name for cloud in result["by_cloud"]] == ["lake.h5"]
    assert "lists" not in " ".join(run.json["not_checked"])
    (case,) = map(Path, result["cases"])
    saved = json.loads((case / "case.json").read_text())
    assert (saved["format"], saved["source"], saved["step"]) == (1, "spt", "Planted")
    assert "toy.py" in saved["traceback"]

    shared = replay("datamodule.fault=raise", flags=["--workers", 2]).json["replay"]
    assert {**shared, "seconds": 0} == {**result, "seconds": 0}

    shutil.rmtree(checkout / "data")
    again = cli("reproduce", case, "--spt", checkout, "--format", "json")
    assert again.status == 1
    assert again.json["reproduce"]["failure"] == again.json["reproduce"]["case"]["failure"]


def test_the_suggested_command_has_the_flags_that_it_needs(cli, checkout):
    run = cli("replay", checkout / "data", "--config", checkout, "--spt", checkout, "--fail-fast")
    assert f"reproduce lidaraudit-cases/case-001 --spt '{checkout.absolute()}' --python " in run.out


def test_a_healthy_chain_runs_with_eval_as_in_training_and_passes_only_on_the_listed_clouds(replay, checkout):
    config = checkout / "configs" / "train.yaml"
    config.write_text(config.read_text().replace("rate: 0.3", "rate: 0\n  own: ${eval:'__import__(\"os\").getpid()'}"))
    run = replay("datamodule.val=[never_preprocessed]", names=REPORTED[:4])
    assert (run.status, run.json["replay"]["outcomes"]) == (2, {"ok": 24, "edgeless": 0, "broken": 0})
    assert run.json["incomplete"] == ["The datamodule lists 5 train clouds, which are not the 4 that were replayed."]
    assert replay("datamodule.val=[never_preprocessed]").status == 0


def test_a_damaged_cloud_is_a_finding_and_fail_fast_stops_at_a_silent_batch(replay, checkout):
    damaged(checkout / "data" / "birds.h5")
    run = replay("datamodule.fault=empty", flags=["--fail-fast"])
    assert run.status == 1
    assert [(each["check"], Path(each["path"]).name) for each in run.json["findings"]] == [
        ("unreadable-file", "birds.h5")
    ]
    assert (run.json["replay"]["stopped"], run.json["replay"]["silent"]) == ("fail-fast", 1)


def test_a_cloud_that_the_users_dataset_cannot_load_breaks_its_batches(replay):
    run = replay("+datamodule.train_transform=[{transform:Planted,params:{fault:raise}}]", "datamodule.rate=0")
    (cause,) = run.json["replay"]["causes"]
    assert (Path(cause["cloud"]).name, cause["count"], cause["failure"]["raised_in"]) == ("lake.h5", 12, "the dataset")


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("datamodule.on_device_train_transform=[{transform:Misspelt}]", "could not build on_device_train_transform"),
        ("datamodule._target_=src.absent.DataModule", "cannot import src.absent.DataModule"),
        ("datamodule.fault=die", "lake.h5"),
    ],
)
def test_a_run_that_could_not_be_made_is_never_a_pass(replay, override, message):
    run = replay(override)
    assert run.status == 2
    assert message in run.err
    assert "Traceback" not in run.err


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--python", "python"], "--spt"),
        (["--spt", "nowhere"], "not a folder"),
        (["--spt", ".", "--python", "./nothing"], "not a program"),
        (["--spt", ".", "--python", "false"], "ended with status 1"),
        (["--spt", ".", "--device", "tpu"], "auto, cpu, cuda"),
    ],
)
def test_bad_flags_are_explained(cli, checkout, flags, message):
    run = cli("replay", checkout / "data", "--config", checkout, *flags)
    assert run.status == 2
    assert message in run.err


@pytest.mark.parametrize("key", ["spt", "python"])
def test_a_settings_file_cannot_ask_for_code_to_run(cli, checkout, key):
    Path("lidaraudit.toml").write_text(f'{key} = "."\n')
    run = cli("replay", checkout / "data", "--config", checkout)
    assert run.status == 2
    assert f"no setting called {key}" in run.err

"""The guard as a callback of a real Lightning trainer."""

import csv
import pickle
import shutil
from pathlib import Path

import pytest
import pytorch_lightning as pl

from tests.guard.forked import train
from tests.guard.rig import CHECKOUT, CLOUDS, GUARD_FILE, blamed, guard, records, toy

FEATURES = {"transform": "OnTheFlyHorizontalEdgeFeatures"}
EPOCHS = 12

pytestmark = pytest.mark.filterwarnings("ignore")


@pytest.fixture(autouse=True)
def _in_own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def planted(**params):
    return [{"transform": "Planted", "params": params}, FEATURES]


def fit(*callbacks, workers=0, epochs=EPOCHS, **changes):
    pl.seed_everything(1)
    settings = {
        "data_dir": str(CLOUDS),
        "train": ["birds", "lake", "sliver", "town_a", "town_b"],
        "val": ["islet"],
        "dataloader": {"batch_size": 2, "num_workers": workers, "persistent_workers": workers > 0},
        "on_device_train_transform": planted(rate=0.3, fault="raise"),
    }
    trainer = pl.Trainer(
        accelerator="cpu",
        max_epochs=epochs,
        callbacks=list(callbacks),
        logger=pl.loggers.CSVLogger(".", name="", version=""),
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    trainer.fit(toy.Model(), datamodule=toy.DataModule(**{**settings, **changes}))
    return trainer


def logged(name, folder="."):
    with Path(folder, "metrics.csv").open() as file:
        return [float(row[name]) for row in csv.DictReader(file) if row.get(name)]


@pytest.mark.parametrize("workers", [0, 2])
def test_a_run_that_crashed_finishes_and_names_the_cloud(workers):
    with pytest.raises(KeyError, match="planted"):
        fit(workers=workers)
    trainer = fit(guard.Guard(), workers=workers)
    assert trainer.global_step == 3 * EPOCHS
    assert {blamed(record) for record in records()} == {"lake"}
    first_tries = [record["epoch"] for record in records() if record["try"] == 0]
    assert logged("guard/rank0/train/crashes") == [first_tries.count(epoch) for epoch in range(EPOCHS)]
    assert sum(logged("guard/rank0/train/cloud/lake.h5")) == len(first_tries)
    assert set(logged("guard/rank0/train/error/broken-KeyError_rate")) == {1 / 3}


def test_the_rest_of_training_draws_what_it_would_without_any_chain():
    plain = fit(on_device_train_transform=[]).lightning_module
    guarded = fit(guard.Guard(tries=20)).lightning_module
    assert records()
    assert guarded.draws == plain.draws
    assert [batch.names for batch in guarded.seen] == [batch.names for batch in plain.seen]


def test_a_seeded_run_fails_on_the_same_batches_and_keeps_earlier_cases():
    fit(guard.Guard())
    first = records()
    fit(guard.Guard())
    assert [record["chain_seed"] for record in records()] == [record["chain_seed"] for record in first] * 2
    assert sorted(path.name for path in Path("guard").glob("case-*")) == ["case-rank0-001", "case-rank0-002"]


def test_validation_stops_the_run_instead_of_scoring_other_clouds():
    with pytest.raises(guard.GuardError, match=r"val batch 0 \(.*islet"):
        fit(guard.Guard(), on_device_val_transform=planted(cloud="islet"))


def test_fit_then_test_is_guarded_once_and_leaves_the_datamodule_as_it_was():
    callback = guard.Guard()
    trainer = fit(callback, epochs=2, on_device_test_transform=planted(cloud="islet", fault="empty"))
    datamodule = trainer.datamodule
    trainer.test(trainer.lightning_module, datamodule=datamodule, verbose=False)
    assert [record["try"] for record in records() if record["split"] == "test"] == [0, 1, 2]
    assert logged("guard/rank0/test/kept_edgeless") == [1]
    assert type(datamodule.train_dataset) is toy.Clouds
    assert datamodule.on_after_batch_transfer.__func__ is toy.DataModule.on_after_batch_transfer
    assert pickle.loads(pickle.dumps(callback)).tries == 3


def train_in_two_processes(strategy, *overrides):
    shutil.copytree(CHECKOUT, "spt")
    shutil.copy(GUARD_FILE, "spt/lidaraudit_guard.py")
    faulty = [f"datamodule.data_dir='{CLOUDS}'", "datamodule.fault=raise"]
    return train("spt", *faulty, f"trainer.strategy={strategy}", "trainer.devices=2", *overrides)


def test_two_processes_crash_without_the_hydra_override():
    status, output = train_in_two_processes("ddp_fork")
    assert status != 0
    assert "KeyError: 'planted'" in output


@pytest.mark.parametrize("strategy", ["ddp", "ddp_spawn"])
def test_two_processes_with_the_hydra_override(strategy):
    override = "+callbacks.guard._target_=lidaraudit_guard.Guard"
    status, output = train_in_two_processes(strategy, override, "datamodule.rate=0.6")
    assert status == 0, output
    found = records("spt/run/guard")
    assert {(record["rank"], blamed(record)) for record in found} == {(0, "lake"), (1, "lake")}
    for rank in (0, 1):
        assert logged(f"guard/rank{rank}/train/batches", "spt/run") == [2] * EPOCHS
        failures = sum(record["rank"] == rank and record["try"] == 0 for record in found)
        assert sum(logged(f"guard/rank{rank}/train/failures", "spt/run")) == failures

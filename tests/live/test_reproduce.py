"""`reproduce --spt`, and `guard --write`."""

import json
import shutil
from pathlib import Path

import pytest

from tests.guard.forked import train
from tests.guard.rig import CLOUDS, GUARD_FILE


@pytest.fixture
def stored():
    """A case that the guard of release 0.1.0 wrote. It must keep opening."""
    folder = Path(shutil.copytree(Path(__file__).parent / "guard-case-format-1", "case"))
    (folder / "clouds").mkdir()
    for cloud in json.loads((folder / "case.json").read_text())["clouds"]:
        shutil.copy(CLOUDS / Path(cloud["path"]).name, folder / cloud["file"])
    return folder


def edit(file, old, new):
    assert old in file.read_text()
    file.write_text(file.read_text().replace(old, new))


@pytest.mark.real_workers
def test_from_the_written_guard_to_a_reproduced_case(cli, checkout):
    written = cli("guard", "--write", checkout)
    assert written.status == 0
    # The fault is in a random transform of each cloud, in a loader's worker, so its seed must be replayed too.
    planted = "+datamodule.train_transform=[{transform:Planted,params:{rate:0.2}}]"
    overrides = [written.out.strip(), planted, "datamodule.rate=0", "datamodule.dataloader.num_workers=1"]
    status, output = train(checkout, *overrides, "datamodule.data_dir=data")
    assert status == 0, output
    run = cli("reproduce", checkout / "run/guard/case-rank0-001", "--spt", checkout, "--format", "json")
    result = run.json["reproduce"]
    assert (run.status, result["failure"]["level"], Path(result["case"]["blamed"]).name) == (1, 2, "lake.h5")
    assert (result["failure"], result["steps"]) == (result["case"]["failure"], result["case"]["steps"])


def test_a_stored_case_fails_until_it_is_mended(cli, checkout, stored):
    assert cli("reproduce", stored, "--spt", checkout).status == 1
    edit(stored / "config.yaml", "rate: 1", "rate: 0")
    assert cli("reproduce", stored, "--spt", checkout).status == 0


def test_without_spt_it_says_what_is_needed(cli, stored):
    run = cli("reproduce", stored)
    assert run.status == 2
    assert "--spt" in run.err


@pytest.mark.parametrize(
    ("file", "old", "new", "message"),
    [
        ("config.yaml", "rate: 1", 'rate: ${eval:\'open("ran", "w")\'}', "could not build|interpolation"),
        ("config.yaml", "src.toy.DataModule", "subprocess.Popen", "not in the checkout"),
        ("config.yaml", "src.toy.DataModule", "src.toy.Compose", "not a LightningDataModule"),
        ("case.json", '"chain_seed"', '"seed_of_chain"', "damaged: a seed"),
        ("case.json", '"stage": "train"', '"stage": "test"', "damaged: stage"),
        ("case.json", '"device": "cpu"', '"device": "cuda"', "seeded on cuda"),
        ("case.json", '"source": "guard"', '"source": "replay"', "Leave out --spt"),
    ],
)
def test_a_case_that_cannot_be_run_as_saved_is_refused(cli, checkout, stored, file, old, new, message):
    edit(stored / file, old, new)
    run = cli("reproduce", stored, "--spt", checkout, "--device", "cpu")
    assert run.status == 2
    assert any(part in run.err for part in message.split("|")), run.err
    assert not (checkout / "ran").exists()


def test_the_guard_is_written_over_itself_and_nothing_else(cli):
    assert cli("guard").out == "+callbacks.guard._target_=lidaraudit.guard.Guard\n"
    file = Path("spt", "lidaraudit_guard.py")
    assert [cli("guard", "--write", "spt").status for _ in range(2)] == [0, 0]
    assert file.read_bytes() == GUARD_FILE.read_bytes()
    file.write_text("mine")
    assert cli("guard", "--write", "spt").status == 2
    assert file.read_text() == "mine"

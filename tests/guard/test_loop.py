"""The guard around a transform in a plain loop."""

import hashlib
import json
import logging
import pickle
import random
from pathlib import Path

import numpy as np
import pytest
import torch

from tests.guard.rig import CLOUDS, blamed, guard, records, toy

NAMES = ["birds", "lake", "sliver", "town_a"]


@pytest.fixture
def dataset():
    return guard.Tracked(toy.Clouds(CLOUDS, NAMES))


@pytest.fixture
def watch(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return guard.Guard(seed=0, max_crash_rate=1)


def chain(*steps, **planted):
    return toy.Compose([*steps, toy.Planted(**planted), toy.OnTheFlyHorizontalEdgeFeatures()])


def draws():
    return torch.rand(()).item(), np.random.rand(), random.random()


@pytest.mark.parametrize(
    ("fault", "outcome", "level", "exception", "raised_in"),
    [
        ("drop", "edgeless", 2, "TypeError", "OnTheFlyHorizontalEdgeFeatures"),
        ("empty", "edgeless", 2, "", ""),
        ("orphan", "broken", 1, "MissingParents", "the model"),
        ("raise", "broken", None, "KeyError", "Planted"),
    ],
)
@pytest.mark.parametrize("tracked", [True, False])
def test_each_fault_is_told_apart_and_retried_on_untouched_input(
    watch, dataset, tracked, fault, outcome, level, exception, raised_in
):
    watch.tries = 30
    guarded = watch.wrap(chain(rate=0.5, fault=fault), dataset=dataset if tracked else None)
    for _ in range(10):
        batch = guarded(dataset[1])
        assert batch.names == ["lake"]
        assert batch[1].super_index is not None
        assert all(len(sources) for sources in batch.sources)
    found = {(r["outcome"], r["level"], r["step"], r["exception"].split(":")[0], r["raised_in"]) for r in records()}
    assert found == {(outcome, level, "Planted", exception, raised_in)}
    assert all(("Traceback" in record["traceback"]) == (fault in ("drop", "raise")) for record in records())


def test_a_recorded_seed_fails_again(watch, dataset):
    transform = chain(rate=0.2)
    guarded = watch.wrap(transform, dataset=dataset)
    for _ in range(40):
        guarded(dataset[1])
    assert len({record["chain_seed"] for record in records()}) == len(records()) > 3
    for record in records():
        with guard.seeded(record["chain_seed"]), pytest.raises(TypeError):
            transform(dataset[1])


def test_crops_differ_between_epochs_and_between_processes(dataset, monkeypatch):
    drawn = []

    def draw(batch):
        drawn.append(draws())
        return batch

    monkeypatch.setattr(torch.distributed, "is_initialized", lambda: True)
    for rank in (0, 1):
        monkeypatch.setattr(torch.distributed, "get_rank", lambda rank=rank: rank)
        watch = guard.Guard(seed=0)
        guarded = watch.wrap(toy.Compose([draw]), dataset=dataset)
        for _ in range(3):
            guarded(dataset[3])
            assert watch.metrics()[f"guard/rank{rank}/train/batches"] == 1
    assert len(set(drawn)) == 6


def test_seeding_leaves_every_generator_as_it_was():
    def run(interlude):
        with guard.seeded(5):
            first = draws()
            interlude()
            return first, draws()

    def failing_chain():
        with pytest.raises(KeyError), guard.seeded(6):
            raise KeyError(draws())

    assert run(failing_chain) == run(lambda: None)


def test_numba_is_seeded_and_restored():
    numba = pytest.importorskip("numba")
    shuffle = numba.njit(lambda: np.random.permutation(50))
    with guard.seeded(1):
        expected = [shuffle().tolist(), shuffle().tolist()]
    with guard.seeded(1):
        first = shuffle().tolist()
        with guard.seeded(2):
            other = shuffle().tolist()
        assert [first, shuffle().tolist()] == expected
    assert other not in expected


@pytest.mark.parametrize("items", [[1], [0, 1], [0, 1, 2], [0, 1, 2, 3]])
def test_a_cloud_that_always_fails_is_blamed_and_substituted(watch, dataset, items):
    batch = watch.wrap(chain(fault="raise"), toy.collate, dataset)([dataset[item] for item in items])
    assert "lake" not in batch.names
    assert [blamed(record) for record in records()[:3]] == ["lake"] * 3
    metrics = watch.metrics()
    assert metrics["guard/rank0/train/substituted"] == metrics["guard/rank0/train/error/broken-KeyError"] == 1
    assert [name for name in metrics if "/cloud/" in name and "_rate" not in name] == [
        "guard/rank0/train/cloud/lake.h5"
    ]


def test_the_cloud_that_the_crop_kept_is_blamed(watch, dataset):
    watch.wrap(chain(toy.Keep()), toy.collate, dataset)([dataset[1], dataset[2]])
    record, sliver = records()[0], dataset[2]
    assert (record["suspects"], blamed(record)) == ([1], "sliver")
    middle = sliver[1].pos[-2:].mean(dim=0) + sliver[0].pos_offset
    assert record["centres"] == [{"cloud": 1, "world": pytest.approx(middle.tolist())}]


@pytest.mark.parametrize("split", ["val", "test"])
def test_evaluation_is_never_substituted(watch, dataset, split):
    with pytest.raises(guard.GuardError, match=r"lake\.h5") as stopped:
        watch.wrap(chain(), dataset=dataset, split=split)(dataset[1])
    assert isinstance(stopped.value.__cause__, TypeError)
    assert [blamed(record) for record in records()] == ["lake"] * 3
    assert watch.wrap(chain(fault="empty"), dataset=dataset, split=split)(dataset[1]).names == ["lake"]
    assert watch.metrics(split)[f"guard/rank0/{split}/kept_edgeless"] == 1


@pytest.mark.parametrize(
    "error",
    [
        KeyboardInterrupt(),
        MemoryError(),
        torch.cuda.OutOfMemoryError("Tried to allocate 2 GiB"),
        RuntimeError("CUDA error: device-side assert triggered"),
        RuntimeError("cuDNN error: CUDNN_STATUS_EXECUTION_FAILED"),
        RuntimeError("DefaultCPUAllocator: can't allocate memory: you tried to allocate 9 bytes"),
    ],
    ids=repr,
)
def test_faults_of_the_machine_pass_straight_through(watch, dataset, error):
    transform = chain(fault=error)
    steps = transform.transforms
    with pytest.raises(type(error)) as raised:
        watch.wrap(transform, dataset=dataset)(dataset[1])
    assert raised.value is error
    assert records() == []
    assert transform.transforms is steps


def test_the_run_stops_when_crashes_pass_the_limit_but_not_for_silent_batches(watch, dataset):
    watch.max_crash_rate = 0.05
    for fault in ["empty"] * 10 + ["drop"] * 5:
        watch.wrap(chain(fault=fault), dataset=dataset)(dataset[1])
    with pytest.raises(guard.GuardError, match="6 of 16 batches"):
        watch.wrap(chain(), dataset=dataset)(dataset[1])


def test_each_kind_warns_once_and_gets_one_case(watch, dataset, caplog):
    with caplog.at_level(logging.WARNING, "lidaraudit.guard"):
        for fault in ("drop", "empty", "drop", "empty"):
            watch.wrap(chain(fault=fault), dataset=dataset)(dataset[1])
    assert ["lake.h5" in message for message in caplog.messages] == [True, True]
    folders = sorted(path for path in Path("guard").iterdir() if path.is_dir())
    assert [folder.name for folder in folders] == ["case-rank0-001", "case-rank0-002"]
    (cloud,) = json.loads((folders[1] / "case.json").read_text())["clouds"]
    assert cloud["sha256"] == hashlib.sha256((CLOUDS / "lake.h5").read_bytes()).hexdigest()
    assert (folders[0] / cloud["file"]).samefile(folders[1] / cloud["file"])
    assert not (folders[0] / cloud["file"]).samefile(CLOUDS / "lake.h5")


def test_a_folder_that_cannot_be_written_does_not_end_training(watch, dataset, caplog):
    Path("guard").write_text("a file")
    assert watch.wrap(chain(), dataset=dataset)(dataset[1]).names != ["lake"]
    assert "cannot write" in caplog.text


def test_output_that_cannot_be_checked_is_reported(watch, caplog):
    assert watch.wrap(torch.neg)(torch.ones(1)) == -1
    assert "levels go unchecked" in caplog.text


def test_a_wrapped_transform_keeps_its_steps_and_pickles(watch, dataset):
    guarded = watch.wrap(chain(), dataset=dataset)
    guarded.transforms = [toy.Keep(), *guarded.transforms]
    guarded(dataset[1])
    again = pickle.loads(pickle.dumps(guarded))
    assert [type(step) for step in again.transforms[:2]] == [toy.Keep, toy.Planted]
    assert len(again(dataset[0])[1].pos) == 2


@pytest.mark.parametrize("setting", [{"tries": 0}, {"substitutions": -1}, {"max_crash_rate": 5}, {"max_cases": -1}])
def test_bad_settings_are_refused(setting):
    with pytest.raises(ValueError, match=next(iter(setting))):
        guard.Guard(**setting)

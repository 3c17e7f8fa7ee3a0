"""Small datasets with planted faults, and single batches run on their real tensors."""

import json
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from lidaraudit import api
from lidaraudit.formats.hdf5 import read_cloud, write_cloud
from lidaraudit.replay.full import FullRun
from lidaraudit.replay.inputs import open_run
from lidaraudit.replay.prepare import prepare_run
from lidaraudit.results.replay import Failure
from lidaraudit.settings.options import Settings
from lidaraudit.spt.config.training import Step, TrainingConfig
from lidaraudit.spt.dataset.files import DataFile, Dataset
from lidaraudit.spt.tensors.batch import TensorBatch
from lidaraudit.spt.tensors.run import run_chain
from tests.paths import SYNTHETIC

CASES = {case["name"]: case for case in json.loads((SYNTHETIC / "outcomes.json").read_text())["cases"]}
FOLDERS = {2: SYNTHETIC / "spt2.0", 3: SYNTHETIC / "spt3"}
EDGE_FEATURES = "OnTheFlyHorizontalEdgeFeatures"


def step(name, **params):
    return {"transform": name, "params": params}


CAST, FEATURES, LOOPS = step("NAGCast"), step(EDGE_FEATURES), step("NAGAddSelfLoops")


def cloud(name, generation=3):
    return FOLDERS[generation] / f"{name}.h5"


def changed(source, target, change=lambda levels: None):
    """A copy of a cloud, after `change` has been at its levels."""
    content, target = read_cloud(source), Path(target)
    change(content.levels)
    target.parent.mkdir(parents=True, exist_ok=True)
    write_cloud(content, target)
    return target


def with_colours(levels):
    levels[0]["rgb"] = np.random.default_rng(0).integers(0, 256, levels[0]["pos"].shape, dtype=np.uint8)


def with_grey_green(levels):
    with_colours(levels)
    levels[0]["rgb"][:, 1] = 128


def prepared_split(paths, chain, device="cpu", **settings):
    steps = tuple(Step(each["transform"], each.get("params", {})) for each in chain)
    config = TrainingConfig(Path("config.yaml"), chains={"train": steps}, batch_size=len(paths), **settings)
    dataset = Dataset(clouds=tuple(DataFile(path, "train", path.stem) for path in paths), listed=True)
    options = Settings(batching="sequential", workers=1, device=device)
    with open_run(dataset, config, options) as inputs:
        return prepare_run(inputs).by_split["train"], config


@dataclass
class Outcome:
    batch: TensorBatch | None
    failure: Failure | None

    def __getitem__(self, level):
        assert self.failure is None
        return self.batch.levels[level]


def run_batches(paths, chain, count, **settings):
    """Those of the first `count` batches that the skeleton passes, each holding all the clouds in order."""
    prepared, config = prepared_split(paths, chain, **settings)
    full, specs = FullRun("train", prepared.sources, prepared.engine, config), prepared.schedule.specs(0, count)
    failed = {each.spec for each in prepared.engine.failures(specs)}
    for spec in (specs[at : at + 1] for at in range(count) if at not in failed):
        gathered = full.gather(spec)
        if gathered.tensor_failure:
            yield Outcome(None, gathered.tensor_failure.failure)
            continue
        sample, chosen, trace = gathered.sample
        batch = full.tensor_batch(sample, chosen, trace, spec)
        tensor_failure = run_chain(batch)
        yield Outcome(batch, tensor_failure and tensor_failure.failure)


def run_one(path, *chain, **settings):
    return next(run_batches([path], chain, 1, **settings))


def write_config(chain, batch_size=2, **datamodule):
    settings = {"dataloader": {"batch_size": batch_size}, "on_device_train_transform": chain, **datamodule}
    Path("config.yaml").write_text(json.dumps({"datamodule": settings}))
    return Path("config.yaml")


def replay(paths, chain, batch_size=2, datamodule=None, **options):
    config = write_config(chain, batch_size, **datamodule or {})
    return api.replay(paths, config=config, **{"epochs": 4, "workers": 1, "device": "cpu", **options})

"""Small datasets with planted faults, and single batches run on their real tensors."""

import json
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from lidaraudit import api
from lidaraudit.chain.values.batch import RealBatch
from lidaraudit.chain.values.run import run_chain
from lidaraudit.config.training import Step, TrainingConfig
from lidaraudit.dataset.files import DataFile, Dataset
from lidaraudit.formats.hdf5 import read_cloud, write_cloud
from lidaraudit.replay.full import FullRun
from lidaraudit.replay.options import ReplayOptions
from lidaraudit.replay.stage import prepare_stages
from lidaraudit.replay.store import SkeletonStore
from lidaraudit.results.replay import Failure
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


def stage_of(paths, chain, device="cpu", **settings):
    steps = tuple(Step(each["transform"], each.get("params", {})) for each in chain)
    config = TrainingConfig(Path("config.yaml"), chains={"train": steps}, batch_size=len(paths), **settings)
    dataset = Dataset(clouds=tuple(DataFile(path, "train", path.stem) for path in paths), listed=True)
    options = ReplayOptions(batching="sequential", workers=1, device=device)
    with SkeletonStore(dataset, config, options) as store:
        return prepare_stages(store, config, options).by_split["train"], config


@dataclass
class Outcome:
    batch: RealBatch | None
    failure: Failure | None

    def __getitem__(self, level):
        assert self.failure is None
        return self.batch.levels[level]


def run_batches(paths, chain, count, **settings):
    """Those of the first `count` batches that the skeleton passes, each holding all the clouds in order."""
    stage, config = stage_of(paths, chain, **settings)
    full, trials = FullRun("train", stage.paths, stage.engine, config), stage.schedule.trials(0, count)
    failed = {each.trial for each in stage.engine.failures(trials)}
    for trial in (trials[at : at + 1] for at in range(count) if at not in failed):
        gathered = full.gather(trial)
        if gathered.breakage:
            yield Outcome(None, gathered.breakage.failure)
            continue
        sample, chosen, trace = gathered.sample
        batch = full.real_batch(sample, chosen, trial)
        breakage = run_chain(batch, trace)
        yield Outcome(batch, breakage and breakage.failure)


def run_one(path, *chain, **settings):
    return next(run_batches([path], chain, 1, **settings))


def write_config(chain, batch_size=2, **datamodule):
    settings = {"dataloader": {"batch_size": batch_size}, "on_device_train_transform": chain, **datamodule}
    Path("config.yaml").write_text(json.dumps({"datamodule": settings}))
    return Path("config.yaml")


def replay(paths, chain, batch_size=2, datamodule=None, **options):
    config = write_config(chain, batch_size, **datamodule or {})
    return api.replay(paths, config=config, **{"epochs": 4, "workers": 1, "device": "cpu", **options})

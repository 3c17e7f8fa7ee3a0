"""Runs batches through the user's own datamodule, in their interpreter (Python 3.8 or later): `driver.py CHECKOUT`.

Each line of standard input is a JSON request, and gets one line of JSON in reply. There is no model and no training.
"""

from __future__ import annotations

import importlib.util
import json
import os
import sys
import traceback
from pathlib import Path
from typing import Any


class RefusalError(Exception):
    """An error whose message is all that the user needs, with no traceback or log."""


def load_guard() -> Any:
    """Import the guard by its path, since the rest of lidaraudit may not run in this interpreter."""
    spec: Any = importlib.util.spec_from_file_location("lidaraudit_guard", Path(__file__).parent.parent / "guard.py")
    sys.modules[spec.name] = module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


class RedirectedDataset:
    """The user's dataset, made to load the files of `clouds` with its own `__getitem__`."""

    def __init__(self, dataset: Any) -> None:
        self.dataset = dataset
        self.clouds: list[dict[str, Any]] = []
        self.listed = [os.path.realpath(path) for path in dataset.processed_paths]
        # Some datasets treat each cloud by its place in their list, so a file takes the place that has its name.
        self._places = {key: i for i, path in enumerate(self.listed) for key in (Path(path).name, path)}

    def __len__(self) -> int:
        return len(self.clouds)

    def __getitem__(self, item: int) -> Any:
        path = self.clouds[item]["path"]
        files = [self.clouds[item].get("file", path)] * max(len(self.listed), 1)
        type(self.dataset).processed_paths = property(lambda _: files)
        return self.dataset[self._places.get(os.path.realpath(path), self._places.get(Path(path).name, 0))]


class Driver:
    """Answers the requests. Each names one of the public methods, and `start` comes first."""

    def __init__(self, checkout: Path) -> None:
        self.checkout = checkout

    def start(self, config: dict[str, Any], trusted: bool, device: str, splits: list[str]) -> dict[str, Any]:
        """Build the datamodule, and describe it."""
        self.guard = load_guard()
        torch, pl = self.guard.torch, self.guard.pl
        if device == "auto":
            device = "cuda" if torch.cuda.is_available() else "cpu"
        self.device = torch.device(device)
        if self.device.type == "cuda" and (self.device.index or 0) >= torch.cuda.device_count():
            raise RefusalError(f"its torch finds no device {device}")
        self.datamodule = datamodule = self._datamodule(config, trusted)
        datamodule.trainer = pl.Trainer(accelerator="cpu", devices=1, logger=False, enable_checkpointing=False)
        datamodule.setup("fit")
        self.datasets = {}
        for split in splits:
            if not hasattr(getattr(datamodule, f"{split}_dataset", None), "processed_paths"):
                raise RefusalError(f"the datamodule has no {split}_dataset with processed_paths")
            self.datasets[split] = RedirectedDataset(getattr(datamodule, f"{split}_dataset"))
        listed = {split: dataset.listed for split, dataset in self.datasets.items()}
        about = {"versions": self.guard.versions(), "config": self.guard.config_text(datamodule)}
        return {"device": str(self.device), "listed": listed, **about}

    def _datamodule(self, config: dict[str, Any], trusted: bool) -> Any:
        """A `trusted` config is resolved as in training. A case's config may be a stranger's, so it runs no code."""
        import hydra
        from omegaconf import OmegaConf

        if trusted:
            OmegaConf.register_new_resolver("eval", eval, replace=True)
        settings = OmegaConf.create(config).datamodule
        target = settings.get("_target_")
        if not isinstance(target, str):
            raise RefusalError("the config names no datamodule class. Pass --set ++datamodule._target_=CLASS")
        package = target.partition(".")[0]
        if not trusted and package not in {path.stem for path in self.checkout.iterdir()}:
            raise RefusalError(f"the case's datamodule, {target}, is not in the checkout")
        try:
            kind = hydra.utils.get_class(target)
        except ImportError as error:
            raise RefusalError(f"cannot import {target}: {error.__cause__ or error}") from error
        if not issubclass(kind, self.guard.pl.LightningDataModule):
            raise RefusalError(f"{target} is not a LightningDataModule")
        # These would load every cloud at once, and hand the chain to the model.
        settings.merge_with({key: None for key in ("in_memory", "tta_runs") if key in settings})
        if trusted:
            datamodule = hydra.utils.instantiate(settings)
        else:
            datamodule = kind(**{key: value for key, value in settings.items() if key != "_target_"})
        for key in settings:
            name = key.replace("transforms", "transform")
            # SPT only logs a chain that it cannot build. Going on without it would pass every batch.
            if name.endswith("_transform") and getattr(datamodule, name, True) is None and settings[key]:
                raise RuntimeError(f"the datamodule could not build {key}")
        if hasattr(datamodule, "dataset_class"):  # the user's data is never downloaded or preprocessed
            datamodule.dataset_class._download = datamodule.dataset_class._process = lambda _: None
        return datamodule

    def batch(self, stage: str, epoch: int, clouds: list[dict[str, Any]], seed: int) -> dict[str, Any]:
        """Load the clouds, run the chain of Lightning's `stage` on them, and describe the outcome as the guard does."""
        guard, datamodule, trainer = self.guard, self.datamodule, self.datamodule.trainer
        trainer.state.stage = guard.pl.trainer.states.RunningStage(stage)
        trainer.fit_loop.epoch_progress.current.processed = epoch
        dataset = self.datasets[guard.SPLIT_OF_STAGE[stage]]
        dataset.clouds = clouds
        job = guard.datamodule_job(datamodule, datamodule.on_after_batch_transfer, self.device, stage)
        job.dataset = guard.Tracked(dataset)
        sources = [guard.Source(cloud["path"], i, cloud["load_seed"]) for i, cloud in enumerate(clouds)]
        loaded = []
        for source in sources:
            loading = guard.BatchJob(lambda source: job.dataset.load(source.item, source.seed), (), self.device, stage)
            attempt = loading.attempt(source, seed)
            if attempt.error:
                failure = {**attempt.failure(), "step": "the dataset", "raised_in": "the dataset"}
                record = loading.describe(attempt, failure, ())
                return {**record, "load_seeds": [each.seed for each in sources], "suspects": [source.item]}
            loaded.append(attempt.output)
        attempt = job.attempt(job.move(loaded), seed)
        if failure := attempt.failure():
            return job.describe(attempt, failure, sources)
        return {"outcome": "ok", "steps": attempt.counts(), "inspected": bool(attempt.steps[-1][1])}


def main(checkout: Path) -> None:
    # Whatever the user's code prints, or reads, must not reach the pipes.
    requests, replies = os.fdopen(os.dup(0)), os.fdopen(os.dup(1), "w")
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)
    sys.path[0] = os.environ["PROJECT_ROOT"] = str(checkout)  # as SPT's train.py sets them
    if (checkout / ".env").is_file():
        importlib.import_module("dotenv").load_dotenv(checkout / ".env")
    driver = Driver(checkout)
    for line in requests:
        request = json.loads(line)
        try:
            reply = getattr(driver, request.pop("call"))(**request)
        except Exception as error:
            cause = "".join(traceback.format_exception_only(type(error), error))
            reply = {"error": str(error)} if isinstance(error, RefusalError) else {"error": cause, "see_log": True}
        print(json.dumps(reply), file=replies, flush=True)


if __name__ == "__main__":
    main(Path(sys.argv[1]))

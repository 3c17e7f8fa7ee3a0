"""Runs batches through the user's own datamodule and transforms."""

from __future__ import annotations

import importlib
import os
from pathlib import Path
from typing import Any

from lidaraudit.spt.driver.building import RefusalError, build_datamodule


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


class BatchService:
    """Answers the requests that run batches. `start` comes first."""

    def __init__(self, checkout: Path) -> None:
        self.checkout = checkout

    def start(self, config: dict[str, Any], trusted: bool, device: str, splits: list[str]) -> dict[str, Any]:
        """Build the datamodule, and describe it."""
        self.guard: Any = importlib.import_module("lidaraudit.guard")
        torch = self.guard.torch
        if device == "auto":
            device = "cuda" if torch.cuda.is_available() else "cpu"
        self.device = torch.device(device)
        if self.device.type == "cuda" and (self.device.index or 0) >= torch.cuda.device_count():
            raise RefusalError(f"its torch finds no device {device}")
        self.datamodule = datamodule = build_datamodule(self.checkout, config, trusted=trusted)
        datamodule.setup("fit")
        self.datasets = {}
        for split in splits:
            if not hasattr(getattr(datamodule, f"{split}_dataset", None), "processed_paths"):
                raise RefusalError(f"the datamodule has no {split}_dataset with processed_paths")
            self.datasets[split] = RedirectedDataset(getattr(datamodule, f"{split}_dataset"))
        listed = {split: dataset.listed for split, dataset in self.datasets.items()}
        about = {"versions": self.guard.versions(), "config": self.guard.config_text(datamodule)}
        return {"device": str(self.device), "listed": listed, **about}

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

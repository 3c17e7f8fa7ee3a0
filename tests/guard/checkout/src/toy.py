"""A tiny stand-in with the seams of SPT: datasets of files, a chain in the batch hook, and faults to plant."""

import os
import random
from pathlib import Path
from types import SimpleNamespace

import h5py
import numpy as np
import pytorch_lightning as pl
import torch


class Hierarchy:
    def __init__(self, levels, names):
        self.levels, self.names, self.num_levels = levels, names, len(levels)

    def __getitem__(self, level):
        return self.levels[level]


def load(path):
    with h5py.File(path, "r") as file:
        groups = [file[f"partition_{i}"] for i in range(len(file))]
        keys = ("pos", "edge_index", "super_index", "pos_offset")
        levels = [{key: torch.tensor(g[key][()].astype(float)) if key in g else None for key in keys} for g in groups]
    return Hierarchy([SimpleNamespace(**level) for level in levels], [Path(path).stem])


def collate(clouds):
    """Like a careless user's, it hands a lone cloud on without copying it."""
    if len(clouds) == 1:
        return clouds[0]
    levels = [SimpleNamespace(**vars(level)) for level in clouds[0].levels]
    for i, level in enumerate(levels):
        level.pos = torch.cat([cloud[i].pos for cloud in clouds])
    return Hierarchy(levels, [name for cloud in clouds for name in cloud.names])


class Compose:
    def __init__(self, transforms):
        self.transforms = transforms

    def __call__(self, batch):
        for transform in self.transforms:
            batch = transform(batch)
        return batch


class Planted:
    """Damage some of the batches that hold one cloud."""

    def __init__(self, cloud="lake", rate=1.0, fault="drop"):
        self.cloud, self.rate, self.fault = cloud, rate, fault

    def __call__(self, batch):
        draw = (torch.rand(()).item() + np.random.rand() + random.random()) % 1
        if self.cloud in batch.names and draw < self.rate:
            if self.fault == "drop":
                batch[2].edge_index = None
            elif self.fault == "empty":
                batch[2].edge_index = batch[2].edge_index[:, :0]
            elif self.fault == "orphan":
                batch[1].super_index = None
            elif self.fault == "die":
                os._exit(9)
            else:
                batch[1].edge_index = None
                raise KeyError("planted") if self.fault == "raise" else self.fault
        return batch


class Keep:
    """Crop the batch to the last cloud's final superpoints."""

    def __call__(self, batch):
        batch[1].pos = batch[1].pos[-2:]
        return batch


class OnTheFlyHorizontalEdgeFeatures:
    def __call__(self, batch):
        batch.sources = [level.edge_index[0] for level in batch.levels[1:]]
        return batch


def build(steps):
    return Compose([globals()[step["transform"]](**step.get("params", {})) for step in steps])


class Clouds(torch.utils.data.Dataset):
    def __init__(self, root, names, transform=None):
        self.root, self.names, self.transform = root, names, transform
        self._process()

    @property
    def processed_paths(self):
        return [f"{self.root}/{name}.h5" for name in self.names]

    def _process(self):
        if not all(Path(path).exists() for path in self.processed_paths):
            raise RuntimeError("hours of preprocessing would start here")

    def __len__(self):
        return len(self.names)

    def __getitem__(self, item):
        cloud = load(self.processed_paths[item])
        return self.transform(cloud) if self.transform else cloud


class DataModule(pl.LightningDataModule):
    dataset_class = Clouds

    def __init__(self, **settings):
        super().__init__()
        self.save_hyperparameters(settings, logger=False)
        for name in ("train_transform", *(f"on_device_{split}_transform" for split in ("train", "val", "test"))):
            try:
                setattr(self, name, build(settings[name]))
            except (KeyError, TypeError):  # SPT, too, goes on without a chain that it cannot build.
                setattr(self, name, None)

    def setup(self, stage=None):
        self.train_dataset = Clouds(self.hparams.data_dir, self.hparams.train, self.train_transform)
        self.val_dataset = self.test_dataset = Clouds(self.hparams.data_dir, self.hparams.val)

    def train_dataloader(self):
        return torch.utils.data.DataLoader(self.train_dataset, collate_fn=list, shuffle=True, **self.hparams.dataloader)

    def val_dataloader(self):
        return torch.utils.data.DataLoader(self.val_dataset, collate_fn=list, **self.hparams.dataloader)

    test_dataloader = val_dataloader

    def on_after_batch_transfer(self, clouds, dataloader_idx):
        split = "train" if self.trainer.training else "test" if self.trainer.testing else "val"
        chain = getattr(self, f"on_device_{split}_transform")
        return chain(collate(clouds)) if chain else collate(clouds)


class Model(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(3, 1)
        self.seen, self.draws = [], []

    def training_step(self, batch, index):
        self.seen.append(batch)
        self.draws.append((torch.rand(()).item(), np.random.rand(), random.random()))
        return self.layer(batch[1].pos.float()).tanh().mean()

    def validation_step(self, batch, index):
        self.seen.append(batch)

    test_step = validation_step

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.01)

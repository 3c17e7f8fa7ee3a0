"""A dataset of 14,000 LAZ tiles, for SPT's own environment. It finds its files as SPT's DALES class does."""

import laspy
import numpy as np
import torch
from src.data import Data
from src.datamodules.dales import DALESDataModule
from src.datasets import DALES

IDS = [f"tile_{number}" for number in range(14_000)]
ID2TRAINID = np.minimum(np.arange(256), 8)


class Many(DALES):
    @property
    def all_base_cloud_ids(self) -> dict:
        return {"train": IDS[:12_000], "val": IDS[12_000:13_000], "test": IDS[13_000:]}

    def id_to_relative_raw_path(self, id: str) -> str:
        return super().id_to_relative_raw_path(id).replace(".ply", ".laz")

    def processed_to_raw_path(self, processed_path: str) -> str:
        return super().processed_to_raw_path(processed_path).replace(".ply", ".laz")

    def read_single_raw_cloud(self, raw_cloud_path: str) -> Data:
        las = laspy.read(raw_cloud_path)
        xyz = torch.tensor(las.xyz)
        return Data(pos=(xyz - xyz[0]).float(), pos_offset=xyz[0], y=torch.tensor(ID2TRAINID[las.classification]))


class ManyModule(DALESDataModule):
    _DATASET_CLASS = Many

"""A user's own dataset, with a flat raw folder and a label map in Python. The tests edit its lines."""

import laspy
import numpy as np
import torch

from src.data import Data
from src.datasets.base import BaseDataset

TILES = {"train": ["town_a", "town_b"], "val": ["v"], "test": ["t"]}
ID2TRAINID = np.full(23, 7)
ID2TRAINID[2], ID2TRAINID[3:6], ID2TRAINID[6] = 0, 1, 2


def read_points(path):
    las = laspy.read(path)
    return np.array(las.xyz), np.array(las.classification), las


class Survey(BaseDataset):
    suffix = ".laz"
    num_classes = 7
    class_names = ("Ground", "Trees", "Roofs", "Cars", "Poles", "Wires", "Fences", "Unknown")
    stuff_classes = (0, 1)

    @property
    def all_base_cloud_ids(self):
        return TILES

    def read_single_raw_cloud(self, path):
        xyz, codes, _source = read_points(path)
        data = Data(pos=torch.tensor(xyz - xyz[0]).float(), pos_offset=torch.tensor(xyz[0]))
        data.intensity = torch.linspace(0, 1, len(xyz))
        data.y = torch.tensor(ID2TRAINID[codes])
        return data


class MiniSurvey(Survey):
    @property
    def all_cloud_ids(self):
        return {split: ids[:1] for split, ids in super().all_cloud_ids.items()}

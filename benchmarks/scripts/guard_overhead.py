"""`guard_overhead.py GUARD_FILE DATA CASE [CHECKOUT]`: print a healthy batch's CPU seconds, and what the guard adds.

It runs in SPT's environment when a checkout is given, so it imports nothing of lidaraudit.
"""

import json
import runpy
import statistics
import sys
import time
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import h5py
import torch
import torch_geometric.transforms as pyg
from torch_geometric.data import Batch, Data

PAIRS = 100


class Files(list):
    def __init__(self, paths: list, load: Any) -> None:
        super().__init__(map(load, paths))
        self.processed_paths = paths


def spt_parts(checkout: str, steps: list) -> tuple:
    sys.path.insert(0, checkout)
    from omegaconf import OmegaConf
    from src.data import NAG, NAGBatch
    from src.transforms import instantiate_transforms

    return NAG.load, NAGBatch.from_nag_list, instantiate_transforms(OmegaConf.create(steps))


def pyg_parts(steps: list) -> tuple:
    """As many steps as SPT's chain has, each a PyG transform of every level."""

    def hierarchy(levels: Any) -> SimpleNamespace:
        return SimpleNamespace(_list=list(levels))

    def read(group: h5py.Group) -> Data:
        indices = {
            key: torch.tensor(group[key][()].astype(int)) for key in ("edge_index", "super_index") if key in group
        }
        return Data(pos=torch.tensor(group["pos"][()]), **indices)

    def load(path: str) -> SimpleNamespace:
        with h5py.File(path) as file:
            return hierarchy(map(read, file.values()))

    def collate(clouds: list) -> SimpleNamespace:
        return hierarchy(map(Batch.from_data_list, zip(*(cloud._list for cloud in clouds))))  # noqa: B905

    def each_level(transform: Any) -> Any:
        return lambda batch: hierarchy(map(transform, batch._list))

    kinds = [pyg.RandomJitter(0.05), pyg.RandomRotate(180, 2), pyg.RandomScale((0.8, 1.2)), pyg.NormalizeScale()]
    chain = [each_level(kinds[i % len(kinds)]) for i in range(len(steps))]
    return load, collate, pyg.Compose(chain)


def main(guard_file: str, data: str, name: str, checkout: str = "") -> None:
    torch.set_num_threads(1)
    guard = SimpleNamespace(**runpy.run_path(guard_file, run_name="__main__"))
    case = next(c for c in json.loads(Path(data, "outcomes.json").read_text())["cases"] if c["name"] == name)
    load, collate, chain = spt_parts(checkout, case["chain"]) if checkout else pyg_parts(case["chain"])
    files = Files([str(Path(data, file)) for file in case["batch"]], load)
    dataset, watch = guard.Tracked(files), guard.Guard(seed=0)
    guarded = watch.wrap(chain, collate, dataset)
    plain, added = [], []
    for batch in range(PAIRS):
        # Both sides draw the same crops, and take turns at going first.
        seed, seconds = guard.derive_seed(0, 0, "train", 0, 0, batch, 0), {}
        for side in ("plain", "guarded")[:: 1 if batch % 2 else -1]:
            with guard.seeded(seed):
                start = time.process_time()
                if side == "plain":
                    chain(collate(list(files)))
                else:
                    guarded([dataset[i] for i in range(len(files))])
                seconds[side] = time.process_time() - start
        plain.append(seconds["plain"])
        added.append(seconds["guarded"] - seconds["plain"])
    assert watch.metrics()["guard/rank0/train/failures"] == 0
    print(statistics.median(plain), statistics.median(added))


if __name__ == "__main__":
    main(*sys.argv[1:])

"""The real cloud behind one batch of the skeleton engine: the engine chooses, and this takes what it chose."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import torch

from lidaraudit.chain import draws
from lidaraudit.chain.actions import VOXELS
from lidaraudit.chain.batches import Batches
from lidaraudit.chain.edges import edges_of
from lidaraudit.chain.ragged import bounds, pick, smallest
from lidaraudit.config.training import TrainingConfig
from lidaraudit.formats.cloud import Cloud
from lidaraudit.formats.hdf5 import read_cloud
from lidaraudit.formats.subset import concatenate, keeping_edges, subset


@dataclass(frozen=True)
class Choice:
    """What a batch holds of one cloud in one crop."""

    slot: int
    group: int
    nodes: dict[int, np.ndarray]
    """By level from 1, numbered as in the file."""
    edges: dict[int, np.ndarray]
    """Pairs of places in `nodes`."""
    voxels: np.ndarray
    """How many each level-1 node keeps."""
    stream: torch.Tensor


def load_cloud(path: Path, config: TrainingConfig, bottom: int) -> Cloud:
    """The keys that training loads, and those without which there is no hierarchy to gather from."""

    def wanted(level: int, key: str) -> bool:
        loaded = config.segment_load_keys if level else config.point_load_keys
        needed = key in ("pos", "super_index") or (key == "sub" and level > 0)
        return level >= bottom and (loaded is None or key in loaded or needed)

    return read_cloud(path, wanted)


def choices(batch: Batches) -> list[Choice]:
    """For a `Batches` of one batch."""
    batch = batch.with_rows()
    parts = len(batch.parts.batch)
    starts = {level: bounds(rows.part, parts).tolist() for level, rows in batch.rows.items()}
    stored = {
        at: pick(batch.skeletons.levels[at]["stored"], rows.node).cpu().numpy() for at, rows in batch.rows.items()
    }
    edges = {level: edges_of(batch, level).cpu().numpy() for level in batch.rows}
    voxels, found = batch.voxels().cpu().numpy(), []
    for part, (slot, group) in enumerate(zip(batch.parts.slot.tolist(), batch.parts.group.tolist(), strict=True)):
        spans = {level: (starts[level][part], starts[level][part + 1]) for level in batch.levels}
        if spans[1][0] < spans[1][1]:
            nodes = {level: stored[level][slice(*span)].astype(np.int64) for level, span in spans.items()}
            own = {
                at: edges[at][:, slice(*np.searchsorted(edges[at][0], span))] - span[0] for at, span in spans.items()
            }
            stream = draws.branch(draws.branch(batch.streams.cpu(), -1 - VOXELS), slot)
            found.append(Choice(slot, group, nodes, own, voxels[slice(*spans[1])], stream))
    return found


def take(cloud: Cloud, choice: Choice, bottom: int) -> Cloud:
    """One choice as a cloud of its own, with SPT's `batch` key."""
    part = subset(cloud, choice.nodes | ({} if bottom else {0: _voxels(cloud, choice)}))
    for level, keys in part.levels.items():
        keys["batch"] = np.full(part.counts[level], choice.group)
        stored = part.array(level, "edge_index")
        if level and stored is not None and stored.shape[1] != choice.edges[level].shape[1]:
            codes = [source << 32 | target for source, target in (stored, choice.edges[level])]
            keys |= keeping_edges(keys, np.isin(*codes))
    return part


def _voxels(cloud: Cloud, choice: Choice) -> np.ndarray:
    """Crops that share a superpoint share its voxels too, as when SPT samples them before it crops."""
    children = cloud.children(1)
    assert children is not None
    children = children.take(choice.nodes[1])
    voxel = torch.from_numpy(children.values[0].astype(np.int64))
    keep = smallest(
        draws.keys(choice.stream, voxel), torch.from_numpy(children.owners), torch.from_numpy(choice.voxels)
    )
    return voxel[keep].numpy()


def join(parts: Sequence[Cloud], batch: Batches) -> Cloud:
    """The parts as one cloud, without the links and edge lists that SPT would have lost. `batch` is traced."""
    assert batch.listed is not None
    cloud = concatenate(parts)
    held = {"sub": batch.links.children, "super_index": batch.links.parent, "edge_index": batch.listed}
    for key, flags in held.items():
        for level, kept in enumerate(flags[0].tolist()):
            if not kept and level in cloud.levels:
                cloud.levels[level].pop(key, None)
    return replace(cloud, stored={level: frozenset(keys) for level, keys in cloud.levels.items()})

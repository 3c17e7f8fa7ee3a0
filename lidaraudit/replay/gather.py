"""The real cloud behind one batch of the skeleton engine: the engine chooses, and this takes what it chose."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import torch

from lidaraudit.chain import draws
from lidaraudit.chain.actions import VOXELS
from lidaraudit.chain.batches import Batches, Setting
from lidaraudit.chain.ragged import bounds, pick, smallest
from lidaraudit.chain.trace import edges_kept
from lidaraudit.config.keys import Keys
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
    """By level from 1, numbered and ordered as in the file."""
    rows: dict[int, np.ndarray]
    """The same nodes as rows of the skeleton."""
    voxels: np.ndarray
    """How many each level-1 node keeps."""
    stream: torch.Tensor


def load_cloud(path: Path, config: TrainingConfig, setting: Setting) -> Cloud:
    """The keys that training loads, and those without which there is no hierarchy to gather from."""
    keys = Keys(config, setting.rules.generation)
    bottom = setting.bottom

    def wanted(level: int, key: str) -> bool:
        needed = key in ("pos", "super_index") or (key == "sub" and level > 0)
        return level >= bottom and (needed or keys.loads(level, key))

    cloud = read_cloud(path, wanted)
    return replace(cloud, levels={level: own for level, own in cloud.levels.items() if level >= bottom})


def choices(batch: Batches) -> list[Choice]:
    """For a `Batches` of one batch."""
    batch = batch.with_rows()
    parts = len(batch.parts.batch)
    starts = {level: bounds(rows.part, parts).tolist() for level, rows in batch.rows.items()}
    stored = {
        at: pick(batch.skeletons.levels[at]["stored"], rows.node).cpu().numpy() for at, rows in batch.rows.items()
    }
    voxels, found = batch.voxels().cpu().numpy(), []
    for part, (slot, group) in enumerate(zip(batch.parts.slot.tolist(), batch.parts.group.tolist(), strict=True)):
        spans = {level: slice(starts[level][part], starts[level][part + 1]) for level in batch.levels}
        if spans[1].start < spans[1].stop:
            rows = {level: span.start + np.argsort(stored[level][span]) for level, span in spans.items()}
            nodes = {level: stored[level][own].astype(np.int64) for level, own in rows.items()}
            stream = draws.branch(draws.branch(batch.streams.cpu(), -1 - VOXELS), slot)
            found.append(Choice(slot, group, nodes, rows, voxels[rows[1]], stream))
    return found


def take(cloud: Cloud, choice: Choice) -> Cloud:
    """One choice as a cloud of its own, with every stored edge between its nodes, and with SPT's `batch` key."""
    has_voxels = 0 in cloud.levels
    whole = len(choice.nodes[1]) == cloud.counts[1] and (not has_voxels or choice.voxels.sum() == cloud.counts[0])
    part = cloud if whole else subset(cloud, choice.nodes | ({0: _voxels(cloud, choice)} if has_voxels else {}))
    levels = {at: keys | {"batch": np.full(part.counts[at], choice.group)} for at, keys in part.levels.items()}
    return replace(part, levels=levels)


def _voxels(cloud: Cloud, choice: Choice) -> np.ndarray:
    """Crops that share a superpoint share its voxels too, as when SPT samples them before it crops."""
    children = cloud.children(1)
    assert children is not None
    children = children.take(choice.nodes[1])
    voxel = torch.from_numpy(children.values[0].astype(np.int64))
    keep = smallest(
        draws.keys(choice.stream, voxel), torch.from_numpy(children.owners), torch.from_numpy(choice.voxels)
    )
    return voxel.numpy()[keep.numpy()]


def skeleton_rows(chosen: Sequence[Choice], level: int, device: torch.device) -> torch.Tensor:
    """For each node of the joined parts."""
    return torch.from_numpy(np.concatenate([choice.rows[level] for choice in chosen])).to(device)


def join(parts: Sequence[Cloud], chosen: Sequence[Choice], batch: Batches) -> Cloud:
    """The parts as one cloud, without the edges, edge lists and links that SPT would have lost. `batch` is traced."""
    assert batch.listed is not None
    cloud, device = concatenate(parts), batch.skeletons.device
    for level in batch.levels:
        if (edges := cloud.indices(level, "edge_index")) is not None:
            ends = skeleton_rows(chosen, level, device)[torch.from_numpy(edges).to(device)]
            cloud.levels[level] |= keeping_edges(cloud.levels[level], edges_kept(batch, level, ends).cpu().numpy())
    held = {"sub": batch.links.children, "super_index": batch.links.parent, "edge_index": batch.listed}
    for key, flags in held.items():
        for level, kept in enumerate(flags[0].tolist()):
            if not kept and level in cloud.levels:
                cloud.levels[level].pop(key, None)
    return replace(cloud, stored={level: frozenset(keys) for level, keys in cloud.levels.items()})

"""Gathers the real data behind a batch: the engine chooses the nodes, and this takes them from their clouds."""

from collections import OrderedDict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import torch

from lidaraudit.errors import UnreadableError
from lidaraudit.formats.cloud import Cloud, Ragged, concatenate, keeping_edges, subset
from lidaraudit.formats.faults import edge_faults, hierarchy_faults, non_finite_faults, row_faults
from lidaraudit.formats.source import CloudSource
from lidaraudit.replay.inputs import REMAKE
from lidaraudit.results.findings import Fault, Finding
from lidaraudit.skeleton import MASK, draws
from lidaraudit.skeleton.batches import Batches, CloudTraits
from lidaraudit.skeleton.build import SkeletonSummary
from lidaraudit.skeleton.chain import edges_kept
from lidaraudit.skeleton.draws import VOXELS
from lidaraudit.skeleton.ragged import bounds, pick, smallest
from lidaraudit.spt.config.training import TrainingConfig
from lidaraudit.spt.keys import LoadedKeys
from lidaraudit.storage import Stamp
from lidaraudit.wording import place_of


@dataclass(frozen=True)
class CloudSelection:
    """The nodes that a batch holds of one cloud, in one crop."""

    slot: int
    group: int
    nodes: dict[int, np.ndarray]
    """By level from 1, numbered and ordered as in the file."""
    rows: dict[int, np.ndarray]
    """The same nodes as rows of the skeleton."""
    voxels: np.ndarray
    """How many each level-1 node keeps."""
    stream: torch.Tensor
    side: bool | None = None
    """The value of `is_val` that its voxels have, once the chain has selected by that."""


def load_cloud(source: CloudSource, config: TrainingConfig, traits: CloudTraits) -> Cloud:
    """The keys that training loads, and those without which there is no hierarchy to gather from."""
    keys = LoadedKeys(config, traits.rules.generation)
    bottom = traits.bottom

    def wanted(level: int, key: str) -> bool:
        needed = key in ("pos", "super_index") or (key == "sub" and level > 0)
        return level >= bottom and (needed or keys.loads(level, key))

    cloud = source.read(wanted)
    return replace(cloud, levels={level: own for level, own in cloud.levels.items() if level >= bottom})


def selections_of(batch: Batches) -> list[CloudSelection]:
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
            found.append(CloudSelection(slot, group, nodes, rows, voxels[rows[1]], stream, batch.skeletons.side))
    return found


def take(cloud: Cloud, selection: CloudSelection) -> Cloud:
    """One choice as a cloud of its own, with every stored edge between its nodes, and with SPT's `batch` key."""
    has_voxels = 0 in cloud.levels
    whole = len(selection.nodes[1]) == cloud.counts[1] and (not has_voxels or selection.voxels.sum() == cloud.counts[0])
    part = cloud if whole else subset(cloud, selection.nodes | ({0: _voxels(cloud, selection)} if has_voxels else {}))
    levels = {at: keys | {"batch": np.full(part.counts[at], selection.group)} for at, keys in part.levels.items()}
    return replace(part, levels=levels)


def _voxels(cloud: Cloud, selection: CloudSelection) -> np.ndarray:
    """Crops that share a superpoint share its voxels too, as when SPT samples them before it crops."""
    children = cloud.children(1)
    assert children is not None
    children = children.take(selection.nodes[1])
    voxels, owners = children.values[0].astype(np.int64), children.owners
    if selection.side is not None:
        on_side = np.asarray(cloud.levels[0][MASK], bool)[voxels] == selection.side
        voxels, owners = voxels[on_side], owners[on_side]
    keys = draws.keys(selection.stream, torch.from_numpy(voxels))
    return voxels[smallest(keys, torch.from_numpy(owners), torch.from_numpy(selection.voxels)).numpy()]


def skeleton_rows(selections: Sequence[CloudSelection], level: int, device: torch.device) -> torch.Tensor:
    """For each node of the joined parts."""
    return torch.from_numpy(np.concatenate([selection.rows[level] for selection in selections])).to(device)


def join(parts: Sequence[Cloud], selections: Sequence[CloudSelection], batch: Batches) -> Cloud:
    """The parts as one cloud, without the edges, edge lists and links that SPT would have lost. `batch` is traced."""
    assert batch.listed is not None
    cloud, device = concatenate(parts), batch.skeletons.device
    for level in batch.levels:
        if (edges := cloud.indices(level, "edge_index")) is not None:
            ends = skeleton_rows(selections, level, device)[torch.from_numpy(edges).to(device)]
            cloud.levels[level] |= keeping_edges(cloud.levels[level], edges_kept(batch, level, ends).cpu().numpy())
    held = {"sub": batch.links.children, "super_index": batch.links.parent, "edge_index": batch.listed}
    for key, flags in held.items():
        for level, kept in enumerate(flags[0].tolist()):
            if not kept and level in cloud.levels:
                cloud.levels[level].pop(key, None)
    return replace(cloud, stored={level: frozenset(keys) for level, keys in cloud.levels.items()})


@dataclass(frozen=True)
class LoadedCloud:
    """A cloud in memory, with the faults that were found when it was read."""

    cloud: Cloud
    misshapen: Fault | None
    """A key that has not one row for each node or edge."""
    non_finite: Finding | None
    """A batch holds only some of the cloud's nodes, so it can miss a value that a later one will meet."""

    @property
    def bytes(self) -> int:
        values = [value for keys in self.cloud.levels.values() for value in keys.values()]
        arrays = [(value.pointers, *value.values) if isinstance(value, Ragged) else (value,) for value in values]
        return sum(array.nbytes for each in arrays for array in each)


class CloudCache:
    """Keeps recently used clouds in memory, up to a budget, and checks each one once. Not thread-safe."""

    def __init__(self, config: TrainingConfig, traits: CloudTraits) -> None:
        self.room = 0
        """Bytes."""
        self._config, self._traits = config, traits
        self._kept: OrderedDict[Path, LoadedCloud] = OrderedDict()
        self._used = 0
        self._checked: dict[Path, tuple[Stamp, Fault | None, Finding | None]] = {}
        self._unusable: dict[Path, Finding] = {}

    def get(self, source: CloudSource, summary: SkeletonSummary) -> LoadedCloud | Finding:
        """`summary` is of the skeleton that chose the nodes. The cloud must not be changed."""
        if (path := source.path) in self._unusable:
            return self._unusable[path]
        if path not in self._kept:
            if isinstance(loaded := self._read(source, summary), Finding):
                return self._unusable.setdefault(path, loaded)
            self._kept[path] = loaded
            self._used += loaded.bytes
        self._kept.move_to_end(path)
        return self._kept[path]

    def refuses(self, path: Path) -> bool:
        return path in self._unusable

    def tidy(self) -> None:
        """Drop the clouds that were used longest ago, until the rest fit."""
        while self._used > self.room:
            self._used -= self._kept.popitem(last=False)[1].bytes

    def _read(self, source: CloudSource, summary: SkeletonSummary) -> LoadedCloud | Finding:
        path = source.path
        try:
            cloud, stamp = load_cloud(source, self._config, self._traits), source.stamp()
        except UnreadableError as error:
            return Finding("unreadable-file", "error", path, f"It cannot be read in full: {error}.", advice=REMAKE)
        if (checked := self._checked.get(path)) and checked[0] == stamp:
            return LoadedCloud(cloud, *checked[1:])
        faults = [*hierarchy_faults(cloud), *edge_faults(cloud)]
        for fault in (each for each in faults if each.key != "edge_attr"):
            check = "bad-edges" if fault.key == "edge_index" else "broken-hierarchy"
            return Finding(check, "error", path, f"At level {fault.level}: {fault.message}", advice=REMAKE)
        if [cloud.counts[level] for level in cloud.levels] != list(summary.nodes[self._traits.bottom :]):
            return Finding("unreadable-file", "error", path, "It changed during the replay.", advice="Run it again.")
        faults += row_faults(cloud)
        self._checked[path] = stamp, next(iter(faults), None), _non_finite(path, cloud)
        return LoadedCloud(cloud, *self._checked[path][1:])


def _non_finite(path: Path, cloud: Cloud) -> Finding | None:
    for fault in non_finite_faults(cloud):
        return Finding("non-finite", "error", path, fault.message, place_of([fault.level], [fault.key]))
    return None

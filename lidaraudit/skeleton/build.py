"""Builds a cloud's skeleton: the part that decides whether a batch fails, laid out for fast crops.

Nodes are renumbered so that each node's children are consecutive and neighbours in number are neighbours in space.
Random draws are keyed on the new numbers, so changing this order changes every seed's batches.
"""

from dataclasses import dataclass, field, replace

import numpy as np

from lidaraudit.errors import UnreadableError, blaming_the_file
from lidaraudit.formats.cloud import Cloud, Layout, pointers_for, subset
from lidaraudit.formats.faults import edge_faults, hierarchy_faults
from lidaraudit.formats.source import CloudSource
from lidaraudit.skeleton import MASK

BLOCK = 32
"""Nodes under one bounding box, and boxes under one box of the tier above."""


@dataclass(frozen=True)
class OptionalColumns:
    """Which of a skeleton's optional columns a run needs."""

    labels: bool = False
    neighbours: bool = False
    sides: bool = False
    """A skeleton for each side of `MASK` too."""

    def reads(self, level: int, key: str) -> bool:
        """Whether a skeleton is made from that key."""
        if not level:
            return key == "pos_offset" or (key == MASK and self.sides)
        return key in ("pos", "super_index", "sub", "edge_index") or (key == "y" and self.labels)


@dataclass(frozen=True)
class SkeletonSummary:
    """A cloud in a few numbers. The tuples are indexed by level, from 0."""

    layout: Layout
    bottom: int
    nodes: tuple[int, ...]
    edges: tuple[int, ...]
    """-1 where the level has no edge list."""
    classes: int
    """The width of its label histograms, or 0."""
    has_instances: bool
    has_node_size: bool
    mixes_validation: bool
    """Its voxels are marked as training or validation, as in S3DIS."""
    offset: tuple[float, ...]
    area: float
    core: tuple[float, ...]
    """(x0, y0, x1, y1): some top-level node lies wholly at or below x0, another at or above x1, and so for y."""


@dataclass(frozen=True)
class Skeleton:
    """One cloud's superpoints with their positions, sizes, parents and edges, and no features."""

    summary: SkeletonSummary
    levels: dict[int, dict[str, np.ndarray]]
    """Columns by name. Those with a row per node are padded past the last node to a whole number of blocks."""
    sides: dict[bool, "Skeleton"] = field(default_factory=dict)
    """By the value of `MASK`, what is left once those voxels are selected. It may have no node."""


@dataclass(frozen=True)
class Flaw:
    """Why a cloud has no skeleton, under the name of the check that `scan` would fail."""

    check: str
    message: str


def read_skeleton(source: CloudSource, needs: OptionalColumns) -> Skeleton | Flaw:
    with blaming_the_file():
        return skeleton_of(read_skeleton_keys(source, needs), needs)


def read_skeleton_keys(source: CloudSource, needs: OptionalColumns) -> Cloud:
    """The keys that a skeleton is made from."""
    return source.read(needs.reads)


def skeleton_of(cloud: Cloud, needs: OptionalColumns) -> Skeleton | Flaw:
    if flaw := _flaw(cloud):
        return flaw
    whole = _skeleton(cloud, needs)
    sizes = {side: voxels_on_side(cloud, side) for side in (False, True) if needs.sides}
    sides = {side: _side(cloud, each, whole.summary, needs) for side, each in sizes.items() if each is not None}
    return replace(whole, sides=sides)


def voxels_on_side(cloud: Cloud, side: bool) -> np.ndarray | None:
    """For each level-1 node, its voxels whose `MASK` has that value. None without a mask of one value per voxel."""
    mask, voxels = cloud.array(0, MASK), cloud.children(1)
    if mask is None or voxels is None or mask.shape != (cloud.counts[0],):
        return None
    return np.bincount(voxels.owners[mask.astype(bool)[voxels.values[0]] == side], minlength=len(voxels))


def _side(cloud: Cloud, sizes: np.ndarray, whole: SkeletonSummary, needs: OptionalColumns) -> Skeleton:
    """The skeleton of the level-1 nodes that keep some voxels. Their positions and labels stay as stored."""
    # A column needs a row to pad with, so a side with no node is built round one that is then hidden.
    nodes = {1: np.flatnonzero(sizes) if sizes.any() else np.zeros(1, np.int64)}
    for level in range(1, cloud.top):
        nodes[level + 1] = np.unique(np.asarray(cloud.indices(level, "super_index"))[nodes[level]])
    keys = {at: {key: value for key, value in cloud.levels[at].items() if needs.reads(at, key)} for at in nodes}
    part = _skeleton(replace(subset(replace(cloud, levels=keys), nodes), stored=cloud.stored), needs)
    for level, columns in part.levels.items():
        columns["stored"] = nodes[level][columns["stored"]].astype(np.int32)
    part.levels[1]["size"] = sizes[part.levels[1]["stored"]].astype(np.int32)
    counts, edges = (int(sizes.sum()), *part.summary.nodes[1:]), part.summary.edges
    if not sizes.any():
        counts, edges = (0,) * len(counts), tuple(min(each, 0) for each in edges)
        for columns in part.levels.values():
            columns["pos"].fill(np.inf)
    summary = replace(whole, nodes=counts, edges=edges, area=part.summary.area, core=part.summary.core)
    return Skeleton(summary, part.levels)


def _skeleton(cloud: Cloud, needs: OptionalColumns) -> Skeleton:
    numbers = range(1, cloud.top + 1)
    pos = {level: cloud.pos(level).astype(np.float32) for level in numbers}
    levels: dict[int, dict[str, np.ndarray]] = {}
    rank_above = np.zeros(0, np.int64)
    for level in reversed(numbers):
        stored_parent = cloud.indices(level, "super_index") if level < cloud.top else None
        parent = np.zeros(len(pos[level]), np.int64) if stored_parent is None else rank_above[stored_parent]
        order = np.argsort(parent << 32 | _morton(pos[level]), kind="stable")
        rank_above = np.empty_like(order)
        rank_above[order] = np.arange(len(order))
        levels[level] = _columns(cloud, level, order, rank_above, needs) | _boxes(pos[level][order])
        # At the top too, so that the rows of a deeper cloud in the same archive stay in line with its nodes.
        levels[level]["parent"] = _padded(parent[order].astype(np.int32))
        if level < cloud.top:
            levels[level + 1]["child_start"] = _padded(pointers_for(np.bincount(parent)), spare=0).astype(np.int32)
    return Skeleton(_summary(cloud, pos[1], needs), dict(sorted(levels.items())))


def _flaw(cloud: Cloud) -> Flaw | None:
    if cloud.top == 0:
        return Flaw("nothing-to-replay", "It holds voxels and no superpoints, as in EZ-SP's partition stage.")
    if 1 not in cloud.levels or cloud.children(1) is None:
        return Flaw("broken-hierarchy", "Level 1 is missing, or does not list its children under sub.")
    for level in range(1, cloud.top + 1):
        if not cloud.counts[level]:
            return Flaw("edgeless-level", f"Level {level} has no nodes.")
        if not np.isfinite(cloud.pos(level)).all():
            return Flaw("non-finite", f"Level {level} has positions that are NaN or infinite.")
    for check, faults in (("broken-hierarchy", hierarchy_faults), ("bad-edges", edge_faults)):
        for fault in faults(cloud):
            return Flaw(check, f"At level {fault.level}: {fault.message}")
    return None


def _columns(
    cloud: Cloud, level: int, order: np.ndarray, rank: np.ndarray, needs: OptionalColumns
) -> dict[str, np.ndarray]:
    columns = {"stored": _padded(order.astype(np.int32))}
    if level == 1 and (children := cloud.children(1)) is not None:
        if len(children) != len(order):
            raise UnreadableError(f"level 1 has {len(order):,} nodes but {len(children):,} lists of children")
        columns["size"] = _padded(children.sizes[order].astype(np.int32))
        if needs.sides:
            columns["stored_size"] = columns["size"]
    stored = cloud.indices(level, "edge_index")
    source, target = np.zeros((2, 0), np.int64) if stored is None else rank[stored]
    columns["edge_start"], columns["edge_target"] = _adjacency(source, target, len(order))
    if needs.neighbours:
        both = np.concatenate([source, target]), np.concatenate([target, source])
        columns["neighbour_start"], columns["neighbour_target"] = _adjacency(*both, len(order))
    if needs.labels and (labels := _labels(cloud, level)) is not None:
        columns[f"labels_{labels.shape[1]}"] = _padded(labels[order].astype(np.int32))
    return columns


def _labels(cloud: Cloud, level: int) -> np.ndarray | None:
    labels, first = cloud.array(level, "y"), cloud.array(1, "y")
    if labels is None and first is None:
        return None
    if labels is None or first is None or labels.ndim != 2 or labels.shape != (cloud.counts[level], first.shape[-1]):
        raise UnreadableError(f"the label histograms of level {level} do not match its nodes, or those of level 1")
    return labels


def _adjacency(source: np.ndarray, target: np.ndarray, nodes: int) -> tuple[np.ndarray, np.ndarray]:
    starts = pointers_for(np.bincount(source, minlength=nodes))
    return _padded(starts, spare=0), (np.sort(source << 32 | target) & 0xFFFFFFFF).astype(np.int32)


def _padded(rows: np.ndarray, spare: int = 1) -> np.ndarray:
    """Repeat the last row up to a whole number of blocks. The spare row lets `start[node + 1]` end the last list."""
    return np.concatenate([rows, np.repeat(rows[-1:], -(len(rows) + spare) % BLOCK + spare, axis=0)])


def _boxes(pos: np.ndarray) -> dict[str, np.ndarray]:
    """Positions by block, as (blocks, 3, BLOCK), under two tiers of boxes, each a row of lows then highs."""
    padded = _padded(pos)
    blocks = np.ascontiguousarray(padded.reshape(-1, BLOCK, 3).transpose(0, 2, 1))
    low, high = blocks.min(2), blocks.max(2)
    starts = np.arange(0, len(blocks), BLOCK)
    blocks[-1, :, len(pos) % BLOCK :] = np.inf  # padding is never within reach
    return {
        "pos": blocks,
        "block_box": np.hstack([low, high]),
        "group_box": np.hstack([np.minimum.reduceat(low, starts), np.maximum.reduceat(high, starts)]),
        "group_start": starts.astype(np.int32),
        "group_blocks": np.diff(starts, append=len(blocks)).astype(np.int32),
    }


def _morton(pos: np.ndarray) -> np.ndarray:
    """Each point's place along a Z-order curve over XY, in 32 bits."""
    xy = np.ascontiguousarray(pos[:, :2].T, np.float64)
    xy -= xy.min(1, keepdims=True)
    cells = (xy * (0xFFFF / max(xy.max(), 1e-9))).astype(np.int64)
    for shift, mask in ((8, 0x00FF00FF), (4, 0x0F0F0F0F), (2, 0x33333333), (1, 0x55555555)):
        cells = (cells | cells << shift) & mask
    return cells[0] | cells[1] << 1


def _summary(cloud: Cloud, pos: np.ndarray, needs: OptionalColumns) -> SkeletonSummary:
    ancestor = np.arange(len(pos))
    for level in range(1, cloud.top):
        ancestor = np.asarray(cloud.indices(level, "super_index"))[ancestor]
    order = np.argsort(ancestor, kind="stable")
    xy, starts = pos[order, :2], pointers_for(np.bincount(ancestor))[:-1]
    low, high = np.minimum.reduceat(xy, starts), np.maximum.reduceat(xy, starts)
    edges = [cloud.array(level, "edge_index") for level in range(1, cloud.top + 1)]
    labels = cloud.array(1, "y") if needs.labels else None
    bottom, voxels = min(cloud.levels), cloud.children(1)
    return SkeletonSummary(
        layout=cloud.layout,
        bottom=bottom,
        nodes=(int(voxels.pointers[-1]) if voxels else 0, *(cloud.counts[i] for i in range(1, cloud.top + 1))),
        edges=(-1, *(-1 if listed is None else listed.shape[1] for listed in edges)),
        classes=0 if labels is None else labels.shape[1],
        has_instances="obj" in cloud.stored[bottom],
        has_node_size="node_size" in cloud.stored[1],
        mixes_validation=MASK in cloud.stored.get(0, ()),
        offset=tuple(cloud.offset.tolist()),
        area=float(np.prod(high.max(0).astype(np.float64) - low.min(0))),
        core=(*high.min(0).tolist(), *low.max(0).tolist()),
    )

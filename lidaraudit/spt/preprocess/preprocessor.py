"""Runs recipes on one set of points, and reuses every stage that a change of recipe leaves as it was."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace

import numpy as np

from lidaraudit.errors import UnreadableError
from lidaraudit.formats.cloud import Children, Cloud, Layout, Level, pointers_for
from lidaraudit.results.partition import Oracle, PreprocessingFailure
from lidaraudit.spt.preprocess import cut_pursuit, graph
from lidaraudit.spt.preprocess.adjacency import voxel_graph
from lidaraudit.spt.preprocess.cut_pursuit import Nodes, forward_star, next_level
from lidaraudit.spt.preprocess.failure import PreprocessingError
from lidaraudit.spt.preprocess.features import colour_feature, room_position, search_neighbours
from lidaraudit.spt.preprocess.graph import Boxes, horizontal_edges
from lidaraudit.spt.preprocess.ground import elevation
from lidaraudit.spt.preprocess.memory import partition_bytes
from lidaraudit.spt.preprocess.oracle import oracle_of
from lidaraudit.spt.preprocess.points import RawPoints
from lidaraudit.spt.preprocess.recipe import COLOURS, CutSettings, Recipe, VoxelSettings
from lidaraudit.spt.preprocess.voxels import means, voxel_index

_KEPT_LEVELS, _KEPT_VOXELS = 64, 30_000_000  # levels of earlier runs, and the voxels that they label in all
_EMPTY = (
    "RuntimeError: cannot reshape tensor of 0 elements into shape [0, -1] because the unspecified dimension size -1 "
    "can be any value and is ambiguous"
)
_NO_LEVEL = "AssertionError: Level 1 is out of range. NAG has levels range(0, 1)"  # once something asks for it


@dataclass(frozen=True)
class Superpoints:
    """A level above the voxels."""

    nodes: Nodes
    owner: np.ndarray
    """The superpoint of each voxel."""
    boxes: Boxes
    histograms: np.ndarray | None


@dataclass
class Hierarchy:
    """What one recipe made. After a failure, it holds what was reached."""

    recipe: Recipe
    offset: np.ndarray
    """What to add to positions to get world coordinates, in the scaled unit."""
    voxels: np.ndarray | None = None
    """Their positions."""
    levels: list[Superpoints] = field(default_factory=list)
    """From level 1, like the next two."""
    graphs: list[np.ndarray] = field(default_factory=list)
    candidates: list[int] = field(default_factory=list)
    failure: PreprocessingFailure | None = None

    @property
    def is_complete(self) -> bool:
        """Whether it has every level with its edges: there was no failure, or one whose cause is "single-thread"."""
        return len(self.graphs) == len(self.recipe.graphs)

    @property
    def nodes(self) -> tuple[int, ...]:
        return () if self.voxels is None else (len(self.voxels), *(len(level.nodes.pos) for level in self.levels))

    @property
    def edges(self) -> tuple[int, ...]:
        return tuple(map(len, self.graphs))

    @property
    def oracle(self) -> tuple[Oracle, ...]:
        return tuple(oracle_of(level.histograms) for level in self.levels if level.histograms is not None)

    def cloud(self) -> Cloud:
        """The keys that a skeleton is made from. Only when it is complete."""
        assert self.voxels is not None and self.is_complete
        levels: dict[int, Level] = {0: {"pos": self.voxels, "pos_offset": self.offset}}
        for number, (level, edges) in enumerate(zip(self.levels, self.graphs, strict=True), 1):
            members = levels[number - 1]["super_index"] = np.asarray(level.nodes.members)
            levels[number] = {
                "pos": level.nodes.pos,
                "sub": Children(pointers_for(np.bincount(members)), (np.argsort(members, kind="stable"),)),
                "edge_index": np.ascontiguousarray(edges.T),
                "node_size": level.nodes.sizes.astype(np.int64),
                **({} if level.histograms is None else {"y": level.histograms}),
            }
        layout = Layout.SPT_3 if self.recipe.generation == 3 else Layout.SPT_2_1
        stored = {number: frozenset(keys) for number, keys in levels.items()}
        return Cloud(layout, levels, dict(enumerate(self.nodes)), stored)


class Preprocessor:
    """Preprocesses one sub-tile or window. It calls native code, so use it in a worker process.

    `memory` is the most bytes that it may need: beyond that it raises `UnreadableError` once the voxels are counted.
    `on_step` is told the name of each step as it starts.
    """

    def __init__(
        self, points: RawPoints, memory: int | None = None, on_step: Callable[[str], object] = lambda step: None
    ) -> None:
        self._points, self._memory, self.on_step = points, memory, on_step
        self._settings: VoxelSettings | None = None
        self._voxels: Nodes | None = None
        self._voxel_of_point = np.zeros(0, np.int32)
        self._levels: dict[tuple[CutSettings, ...], Superpoints] = {}

    def run(self, recipe: Recipe, *, retry: bool = True) -> Hierarchy:
        """The recipe must read the same labels, colour and intensity as the one that the points were read with.

        With `retry`, a partition that collapses on one thread is made again as two would make it.
        """
        made = self._run(recipe)
        # Cut-pursuit stops when its first split cuts no edge, as when it only sets far groups apart. The division
        # among threads gets past that, so many users never see this failure, and their clouds are worth having.
        collapsed = made.failure if made.failure and made.failure.cause == "one-node" else None
        if retry and collapsed and all(cut.parallel and cut.threads == 1 for cut in recipe.cuts):
            divided = self._run(recipe.with_settings(pcp_threads=[2] * len(recipe.cuts)))
            if not divided.failure:
                return replace(divided, recipe=recipe, failure=replace(collapsed, cause="single-thread"))
        return made

    def _run(self, recipe: Recipe) -> Hierarchy:
        made = Hierarchy(recipe, self._points.origin * self._points.scale)
        try:
            voxels = self._voxels_for(made)
            self.on_step(cut_pursuit.STEP)
            for _ in recipe.cuts:
                if made.nodes[-1] > 1:
                    made.levels.append(self._next_level(voxels, made))
            self.on_step(graph.STEP)
            if not made.levels:
                raise PreprocessingError(cut_pursuit.STEP, _NO_LEVEL, "one-node", 0, 1)
            for number, (level, settings) in enumerate(zip(made.levels, recipe.graphs, strict=False), 1):
                shape = (voxels.pos, level.owner, level.nodes.pos, level.boxes)
                edges, candidates = horizontal_edges(*shape, number, settings, recipe.squared_distances)
                made.graphs.append(edges)
                made.candidates.append(candidates)
        except PreprocessingError as error:
            made.failure = error.failure
        return made

    def _voxels_for(self, made: Hierarchy) -> Nodes:
        settings = made.recipe.voxels
        if self._voxels is None or settings != self._settings:
            self._voxels, self._settings, self._levels = None, settings, {}
            made.voxels = self._sample(settings.size)
            self._voxels = self._describe(made.voxels, settings)
        made.voxels = self._voxels.pos
        return self._voxels

    def _sample(self, size: float) -> np.ndarray:
        self.on_step("GridSampling3D")
        if not len(self._points):
            raise PreprocessingError("GridSampling3D", _EMPTY, "no-points", 0, 0)
        self._voxel_of_point, count = voxel_index(self._points.pos, size)
        if self._memory is not None and partition_bytes(count) > self._memory:
            needed = f"{count:,} voxels need about {partition_bytes(count) / 1e6:,.0f} MB"
            raise UnreadableError(f"its {needed}, and the memory budget is {self._memory / 1e6:,.0f} MB")
        return means(self._points.pos, self._voxel_of_point, count)

    def _describe(self, pos: np.ndarray, settings: VoxelSettings) -> Nodes:
        self.on_step("PointFeatures")
        near = search_neighbours(pos, settings)
        known = near.features
        if settings.ground:
            self.on_step("GroundElevation")
            known["elevation"] = elevation(pos, known.get("verticality"), settings.ground)
        columns = [known[key] if key in known else self._feature(key, pos) for key in settings.features]
        features = np.concatenate([pos[:, :0], *columns], axis=1)
        del columns
        known.clear()
        self.on_step("AdjacencyGraph")
        edges = voxel_graph(pos, near, settings)
        del near
        return Nodes(pos, features, np.ones(len(pos), np.float32), forward_star(edges, len(pos), 0))

    def _feature(self, key: str, pos: np.ndarray) -> np.ndarray:
        if key == "pos_room":
            return room_position(pos)
        values = self._points.rgb if key in COLOURS else self._points.intensity
        if values is None:
            raises = f"Exception: Data should contain the attribute '{key}'"
            raise PreprocessingError("AddKeysTo", raises, "missing-feature", 0, len(pos))
        mean = means(values, self._voxel_of_point, len(pos))
        return colour_feature(key, mean) if key in COLOURS else mean

    def _next_level(self, voxels: Nodes, made: Hierarchy) -> Superpoints:
        number, below = len(made.levels) + 1, made.levels[-1] if made.levels else None
        cuts = made.recipe.cuts[:number]
        if (level := self._levels.pop(cuts, None)) is None:
            nodes = next_level(below.nodes if below else voxels, number, cuts[-1], made.recipe.voxels.edge_reduce)
            members, count = np.asarray(nodes.members), len(nodes.pos)
            owner = members[below.owner] if below else members
            boxes = (below.boxes if below else Boxes(voxels.pos, voxels.pos)).merged(members, count)
            level = Superpoints(nodes, owner, boxes, self._histograms(owner, count, made.recipe.reader.num_classes + 1))
        self._levels[cuts] = level
        if len(self._levels) > max(min(_KEPT_LEVELS, _KEPT_VOXELS // len(voxels.pos)), len(made.recipe.cuts)):
            del self._levels[next(iter(self._levels))]
        return level

    def _histograms(self, owner: np.ndarray, count: int, width: int) -> np.ndarray | None:
        if self._points.labels is None:
            return None
        cells = (owner.astype(np.int64) * width)[self._voxel_of_point] + self._points.labels
        return np.bincount(cells, minlength=count * width).reshape(count, width)

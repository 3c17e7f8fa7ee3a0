"""The transforms that select nodes or edges. The skeleton engine makes their choices."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import ClassVar

from lidaraudit.results.findings import Place
from lidaraudit.spt.config.training import Step
from lidaraudit.spt.transforms.base import Transform, UnmodelledError, listed, positive, takes
from lidaraudit.spt.transforms.lazy import actions, crops, engine, sampling

MAX_CROPS = 100_000
MAX_BOUND = 1_000_000
"""The largest `n_max`. Stock configs use 128."""

_CROP = takes(i_level=1, k=1, by_size=False, by_class=False, use_batch=True, disjoint=False)
_OUT_OF_RANGE = "IndexError: list index out of range"


@dataclass(frozen=True)
class CropShape:
    """The radius crop of the training chain."""

    radius: float
    flat: bool = False
    """It is a cylinder, so distances are in XY alone."""


class SampleSubNodes(Transform):
    """Keeps some of the descendants at level `low` of each node at level `high`."""

    spt2 = spt3 = takes(high=1, low=0, n_max=32, n_min=16, mask=None)

    def plan(self, traits: engine.CloudTraits) -> Iterator[actions.Action]:
        low, high = self.integer("low"), self.integer("high")
        quota = engine.Quota(self.integer("n_min"), self.integer("n_max", most=MAX_BOUND))
        if low == high and self.generation == 3:  # SPT 2 fails its assertion below
            return
        if self["mask"] is not None:
            raise UnmodelledError("its mask picks among the nodes")
        if low < 0:
            raise UnmodelledError("it samples the points of the raw tile")
        if not traits.bottom <= low < high <= traits.top:
            absent = f"the clouds, as loaded, have no levels {low} and {high} to sample between"
            yield actions.Raise(f"AssertionError: {absent}")
        elif not 0 <= quota.n_min <= quota.n_max:
            yield actions.Raise("AssertionError: 0 <= n_min <= n_max")
        elif (low, high) == (0, 1) and quota.n_min > 0:
            yield actions.ShrinkSuperpoints(quota)
        else:
            yield actions.SampleDescendants(low, high, quota)


class _WeightedDraw(Transform):
    """A transform whose draw of nodes can be weighted by size and by class."""

    @classmethod
    def skeleton_columns(cls, step: Step) -> set[str]:
        return {"labels"} if step.params.get("by_class") or True in step.lparams else set()

    def reads(self, levels: Sequence[int]) -> Iterable[Place]:
        return self.labels_for_weights(levels)

    def weights(self, traits: engine.CloudTraits) -> sampling.Weights:
        return sampling.Weights(self.flag("by_size"), self.flag("by_class") and traits.has_labels)


class SampleSegments(_WeightedDraw):
    """Drops a share of the nodes of each level, from the top down."""

    spt2 = spt3 = takes(ratio=0.2, by_size=False, by_class=False)

    def plan(self, traits: engine.CloudTraits) -> Iterator[actions.Action]:
        ratios = listed(self["ratio"])
        if not all(isinstance(ratio, int | float) and 0 <= ratio < 1 for ratio in ratios):
            raise self.wrong("ratio", "at least 0 and below 1")
        if not isinstance(self["ratio"], list):
            ratios *= traits.top
        if len(ratios) < traits.top:
            yield actions.Raise(_OUT_OF_RANGE)
            return
        for level in range(traits.top, 0, -1):
            if ratios[level - 1] > 0:
                yield actions.DropNodes(level, ratios[level - 1], weights=self.weights(traits))


class _Subgraphs(_WeightedDraw):
    """A crop: it draws `k` centres at level `i_level`, and keeps what is near them."""

    printed_first = tuple(_CROP)

    def plan(self, traits: engine.CloudTraits) -> Iterator[actions.Action]:
        if self["i_level"] is None or self.integer("k", most=MAX_CROPS) <= 0:
            return
        level = self.integer("i_level")
        if not traits.bottom <= level <= traits.top:
            if level != -1 and self.generation == 3:  # SPT 2 takes any such level to mean the top
                yield actions.Raise(f"ValueError: Invalid i_level: {level}")
                return
            level = traits.top
        if level == 0:
            raise UnmodelledError("it crops voxels (i_level=0), and only superpoints are replayed")
        draw = sampling.CentreDraw(level, self["k"], self.weights(traits), self.flag("use_batch"))
        yield self.crop(draw, self.flag("disjoint"))

    def crop(self, draw: sampling.CentreDraw, disjoint: bool) -> crops.Crop:
        raise NotImplementedError


class SampleRadiusSubgraphs(_Subgraphs):
    """Crops by distance."""

    spt2 = takes(r=2, **_CROP)
    spt3 = takes(r=2, k_max=10000, **_CROP, cylindrical=False)

    def crop(self, draw: sampling.CentreDraw, disjoint: bool) -> crops.Crop:
        if (self["r"] is None and self.generation == 3) or self.number("r") <= 0:
            return (crops.Copies if disjoint and self.generation == 2 else crops.Crop)(draw, disjoint)
        radius = min(self.number("r"), crops.MAX_RADIUS)
        nearest = self.integer("k_max", 1) if self.generation == 3 else None
        return crops.RadiusCrop(draw, disjoint, radius, nearest, self.flag("cylindrical"))

    def shape(self) -> CropShape | None:
        """What each crop takes in, for the scan. None when the step does not crop. It never raises."""
        radius = positive(self["r"])
        active = positive(self["k"]) and self["i_level"] is not None
        return CropShape(radius, bool(self["cylindrical"])) if radius and active else None


class SampleKHopSubgraphs(_Subgraphs):
    """Crops by the number of edges from the centre."""

    spt2 = spt3 = takes(hops=2, **_CROP)

    @classmethod
    def skeleton_columns(cls, step: Step) -> set[str]:
        return super().skeleton_columns(step) | {"neighbours"}

    def crop(self, draw: sampling.CentreDraw, disjoint: bool) -> crops.Crop:
        if self.generation == 3 and (self["hops"] is None or self.integer("hops") < 0):
            return crops.Crop(draw, disjoint)
        return crops.HopCrop(draw, disjoint, self.integer("hops"))


class _PerLevelLimits(Transform):
    """A transform with limits for the levels that `level` names. Only SPT 2 takes a list of them."""

    list_error: ClassVar[str]

    def limits(self, traits: engine.CloudTraits, *bounds: int | list[int]) -> tuple[dict[int, tuple[int, ...]], str]:
        """The limits by level or, where SPT fails on them, no limits and its exception."""
        levels, lists = self.levels(traits.bottom, traits.top), any(isinstance(each, list) for each in bounds)
        if lists and (self.generation == 3 or isinstance(self["level"], int)):
            return {}, self.list_error
        columns = [each if isinstance(each, list) else [each] * len(levels) for each in bounds]
        by_level = dict(enumerate(zip(*columns, strict=False), levels.start))
        if isinstance(self["level"], int) and levels.start < traits.bottom:
            return {}, f"AssertionError: Level {levels.start} is out of range"
        if max(by_level, default=0) > traits.top:
            return {}, _OUT_OF_RANGE
        return {level: values for level, values in by_level.items() if level >= traits.bottom}, ""


class NAGRestrictSize(_PerLevelLimits):
    """Caps the nodes and the edges of a batch."""

    spt2 = spt3 = takes(level="1+", num_nodes=0, num_edges=0)
    list_error = "TypeError: '>' not supported between instances of 'int' and 'list'"

    def plan(self, traits: engine.CloudTraits) -> Iterator[actions.Action]:
        caps, exception = self.limits(traits, self.bounds("num_nodes"), self.bounds("num_edges"))
        if exception:
            yield actions.Raise(exception)
        for level, (nodes, edges) in caps.items():
            if nodes > 0:
                yield actions.CapNodes(level, nodes)
            if edges > 0 and level > 0:
                yield actions.CapEdges(level, edges)


class SampleEdges(_PerLevelLimits):
    """Keeps some of each node's outgoing edges."""

    spt2 = spt3 = takes(level="1+", n_min=16, n_max=32)
    list_error = "TypeError: '<' not supported between instances of 'list' and 'int'"

    def plan(self, traits: engine.CloudTraits) -> Iterator[actions.Action]:
        limits, exception = self.limits(traits, self.bounds("n_min", MAX_BOUND), self.bounds("n_max", MAX_BOUND))
        if exception:
            yield actions.Raise(exception)
        if self.generation == 3 and traits.top not in limits:  # it applies the top level's limits to every level
            return
        for level, (n_min, n_max) in limits.items():
            if level > 0 and min(n_min, n_max) >= 0:
                draw = actions.SampleOutgoing(level, engine.Quota(n_min, n_max))
                yield draw if n_min <= n_max else actions.Raise("AssertionError: n_min > n_max")

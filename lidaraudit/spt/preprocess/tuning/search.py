"""The searches that run in workers. Each keeps its samples' voxels, neighbours and lower levels between tries."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from statistics import median

import numpy as np
from scipy.spatial import cKDTree

from lidaraudit.results.partition import Oracle, is_recommended
from lidaraudit.spt.preprocess.graph import least_gap
from lidaraudit.spt.preprocess.preprocessor import Hierarchy, Preprocessor
from lidaraudit.spt.preprocess.recipe import Recipe
from lidaraudit.spt.preprocess.remedies import SAFE_CANDIDATES, more_ground, rounded_up
from lidaraudit.spt.preprocess.tuning.samples import TuningSample, tasks_for
from lidaraudit.spt.preprocess.work import read_parts

AIMS = (35.0, 3.7)
"""The ratios to aim at, for level 1 and above it. The oracle falls as they rise, so they are just inside the range."""
_FINER_AIMS = ((32.0, 3.2), (32.0, 2.2), (20.0, 2.0), (10.0, 1.5))  # for sub-tiles that would fail, mildest first
_TOLERANCE, _MOST_TRIES = 1.04, 8
_USUAL_SLOPE = 0.5  # of the ratio against the regularization, both as logarithms
_LONGEST_STEP, _LEAST, _MOST = 20.0, 1e-5, 1e5  # of the regularization
_CUTOFF_FACTORS = (1, 3, 6)  # on the cutoff of the level below
_FEWEST_VOXELS = 50  # no useful setting makes a hierarchy of fewer
_SAFE_NODES = 4  # the fewest that have `SAFE_CANDIDATES` pairs
_CLOSE_CALL, _THREADS = 40, (2, 8)  # with fewer nodes at the top, SPT's threads may decide whether it fails
_PAIRS_PER_NODE, _GAP_MARGIN = 2, 1.5


@dataclass(frozen=True)
class SearchOrder:
    """What one worker is asked to search for."""

    recipe: Recipe
    searched: tuple[TuningSample, ...]
    guarded: tuple[TuningSample, ...] = ()


@dataclass(frozen=True)
class TriedRecipe:
    """A recipe, and how it did on the searched samples."""

    recipe: Recipe
    ratios: tuple[float, ...]
    oracles: tuple[float, ...]
    """Empty without labels."""
    limited_by: tuple[TuningSample, ...] = ()
    """The samples that would have failed with higher ratios."""

    def miss(self, aims: Sequence[float]) -> float:
        """How far the ratios are from the aims, beyond what a search can tell apart."""
        misses = (abs(math.log(ratio / aim)) for ratio, aim in zip(self.ratios, aims, strict=False))
        return sum(max(miss - 2 * math.log(_TOLERANCE), 0) for miss in misses)

    @property
    def is_recommended(self) -> bool:
        return all(is_recommended(level, ratio) for level, ratio in enumerate(self.ratios, 1))


def aims_for(levels: int, aims: tuple[float, float] = AIMS) -> tuple[float, ...]:
    return tuple(aims[level > 0] for level in range(levels))


def best_of(attempts: Iterable[TriedRecipe], aims: Sequence[float]) -> TriedRecipe:
    """The one with the best oracle, of those that are nearest the aims. In a tie, the first."""
    return min(attempts, key=lambda each: (round(each.miss(aims), 1), -sum(each.oracles)))


def prepare(memory: int | None, order: SearchOrder) -> tuple[Recipe, float | None]:
    """The recipe with a ground fit that works, and a `knn_r` that gives most voxels their `knn` neighbours.

    That is None when the recipe's own already does.
    """
    recipe, bench = order.recipe, _Bench(order, memory)
    lacking = bench.lacking_ground(recipe, [each for each in bench.preprocessors if isinstance(each.part, int)])
    if lacking:
        tries = [recipe, *(recipe.with_settings(**changes) for changes in more_ground(recipe))]
        recipe = min(tries, key=lambda each: len(bench.lacking_ground(each, lacking)))
    reaches = []
    for made in bench.run(recipe, 0, order.searched):
        if made.voxels is not None and len(made.voxels) > recipe.voxels.knn:
            reaches += cKDTree(made.voxels).query(made.voxels[::10], [recipe.voxels.knn + 1])[0].ravel().tolist()
    too_short = bool(reaches) and median(reaches) > recipe.voxels.knn_r
    return recipe, rounded_up(float(np.quantile(reaches, 0.95))) if too_short else None


def fit(memory: int | None, order: SearchOrder) -> TriedRecipe | None:
    """Reach the aims with the recipe's first cutoff. None when no sample gets as far as the partition."""
    bench = _Bench(order, memory)
    return bench.fit(order.recipe, aims_for(len(order.recipe.cuts)), _CUTOFF_FACTORS) if bench.searched else None


def refit(measured: Sequence[float], voxels: int, memory: int | None, order: SearchOrder) -> TriedRecipe:
    """Search again, for a dataset of `voxels` on which the recipe's ratios were `measured` to be out of range.

    The small and sparse sub-tiles now count too, since one of them can hold many of the superpoints.
    """
    bench, levels = _Bench(order, memory), len(measured)
    extra = bench.usable(order.recipe, (each for each in order.guarded if isinstance(each.part, int)))
    weight = (voxels - sum(each.voxels for each in extra)) / sum(each.voxels for each in bench.searched)
    bench.weights = dict.fromkeys(bench.searched, weight)
    bench.searched += extra
    rows = zip(aims_for(levels), bench.attempt(order.recipe, levels).ratios, measured, strict=True)
    return bench.fit(order.recipe, [aim * own / seen for aim, own, seen in rows], _CUTOFF_FACTORS)


def secure(memory: int | None, order: SearchOrder) -> TriedRecipe:
    """Make the recipe finer, if that saves a sample from failing, and give it gaps that are wide enough for all."""
    bench = _Bench(order, memory)
    levels, samples = len(order.recipe.cuts), bench.usable(order.recipe, bench.preprocessors)
    best = start = bench.attempt(order.recipe, levels)
    first = troubles = bench.troubles(start.recipe, samples)
    recipe = start.recipe
    for aims in _FINER_AIMS:
        if not troubles:
            break
        shares = np.divide(aims_for(levels, aims), aims_for(levels))
        cutoffs = np.ceil(np.cumprod(shares) * start.recipe.setting("pcp_cutoff"))  # they follow the superpoints' size
        finer = bench.fit(recipe.with_settings(pcp_cutoff=cutoffs), np.maximum(shares * start.ratios, 1).tolist(), ())
        recipe = finer.recipe
        if sum((left := bench.troubles(recipe, samples)).values()) < sum(troubles.values()):
            best, troubles = finer, left
    saved = tuple(each for each in first if troubles.get(each, 0) < first[each])
    return replace(best, recipe=bench.with_gaps(best.recipe, samples), limited_by=saved)


class _Bench:
    """The samples of one search, each with its `Preprocessor`."""

    def __init__(self, order: SearchOrder, memory: int | None) -> None:
        self.preprocessors: dict[TuningSample, Preprocessor] = {}
        samples = {(each.path, each.part): each for each in (*order.searched, *order.guarded)}
        for task in tasks_for(each for each in samples.values() if each.voxels >= _FEWEST_VOXELS):
            parts = task.parts or ()
            for part, points in zip(parts, read_parts(task.path, order.recipe, parts, memory), strict=True):
                self.preprocessors[samples[task.path, part]] = Preprocessor(points)
        self.searched = self.usable(order.recipe, order.searched)
        self.weights: dict[TuningSample, float] = {}
        """How many times a sample's nodes count, where that is not once."""

    def run(self, recipe: Recipe, levels: int, samples: Iterable[TuningSample]) -> list[Hierarchy]:
        """Only the lowest levels, and no edges."""
        short = replace(recipe, cuts=recipe.cuts[:levels])
        return [self.preprocessors[each].levels(short) for each in samples if each in self.preprocessors]

    def usable(self, recipe: Recipe, samples: Iterable[TuningSample]) -> list[TuningSample]:
        """Those that get as far as the partition."""
        return [each for each in samples if any(not made.failure for made in self.run(recipe, 0, [each]))]

    def lacking_ground(self, recipe: Recipe, samples: Sequence[TuningSample]) -> list[TuningSample]:
        results = zip(samples, self.run(recipe, 0, samples), strict=True)
        return [each for each, made in results if made.failure and made.failure.step == "GroundElevation"]

    def attempt(self, recipe: Recipe, levels: int, samples: Sequence[TuningSample] = ()) -> TriedRecipe:
        samples = samples or self.searched
        results, weights = self.run(recipe, levels, samples), [self.weights.get(each, 1.0) for each in samples]
        # A sample that collapsed counts as one superpoint, which pushes the search to finer settings.
        nodes = np.dot(weights, [(*made.nodes, *[1] * (levels + 1 - len(made.nodes))) for made in results])
        scored = [own for made in results if len(own := made.oracle) == levels]
        oracles = tuple(Oracle.pooled(level).miou or 0.0 for level in zip(*scored, strict=True))
        return TriedRecipe(recipe, tuple((nodes[:-1] / nodes[1:]).tolist()), oracles)

    def fit(self, recipe: Recipe, aims: Sequence[float], cutoff_factors: Sequence[int]) -> TriedRecipe:
        """Level by level, from the bottom."""
        pilot = self._solve(recipe, aims[:1], [self.searched[len(self.searched) // 2]])  # far cheaper than all
        best = self._solve(pilot.recipe, aims[:1])
        for level in range(2, len(aims) + 1):
            below, own = (cut.cutoff for cut in best.recipe.cuts[level - 2 : level])
            cutoffs = dict.fromkeys([max(own, below), *(max(below, 1) * factor for factor in cutoff_factors)])
            recipes = [_with_cut(best.recipe, level, cutoff=cutoff) for cutoff in cutoffs]
            best = best_of((self._solve(each, aims[:level]) for each in recipes), aims)
        return best

    def troubles(self, recipe: Recipe, samples: Iterable[TuningSample]) -> dict[TuningSample, int]:
        """Those that fail whatever the gaps (2), or have so few superpoints that they might (1)."""
        found = {}
        for sample in samples:
            fewest = min(_top_nodes(made, recipe) for made in self._with_any_threads(recipe, sample))
            if fewest < (_SAFE_NODES if isinstance(sample.part, int) else 2):  # a window's sub-tile has more
                found[sample] = 2 if fewest < 2 else 1
        return found

    def with_gaps(self, recipe: Recipe, samples: Iterable[TuningSample]) -> Recipe:
        """Gaps that give every sample enough candidates, and a typical superpoint a few neighbours. None is lowered."""
        results = [made for each in samples for made in self._with_any_threads(recipe, each)]
        typical, gaps = self.run(recipe, len(recipe.cuts), self.searched), []
        for number, graph in enumerate(recipe.graphs):
            safe, useful = (
                [
                    least_gap(level.boxes, graph.k_max, recipe.squared_distances, max(pairs * nodes, SAFE_CANDIDATES))
                    for made in group
                    for level in made.levels[number : number + 1]
                    if (nodes := len(level.nodes.pos)) > 1
                ]
                or [0.0]
                for group, pairs in ((results, 0), (typical, _PAIRS_PER_NODE))
            )
            least = max(max(safe) * _GAP_MARGIN, median(useful))
            gaps.append(graph.gap if least <= graph.gap else rounded_up(least))
        return recipe.with_settings(graph_gap=gaps)

    def _with_any_threads(self, recipe: Recipe, sample: TuningSample) -> list[Hierarchy]:
        levels = len(recipe.cuts)
        results = self.run(recipe, levels, [sample])
        if _top_nodes(results[0], recipe) < _CLOSE_CALL and all(cut.parallel for cut in recipe.cuts):
            for threads in _THREADS:
                results += self.run(recipe.with_settings(pcp_threads=[threads] * levels), levels, [sample])
        return results

    def _solve(self, recipe: Recipe, aims: Sequence[float], samples: Sequence[TuningSample] = ()) -> TriedRecipe:
        """Find the regularization that gives the last of these levels its aim, by secants between logarithms."""
        level, value = len(aims), recipe.cuts[len(aims) - 1].regularization
        attempts: dict[float, TriedRecipe] = {}
        errors: dict[float, float] = {}
        while value not in attempts and len(attempts) < _MOST_TRIES:
            attempts[value] = self.attempt(_with_cut(recipe, level, regularization=value), level, samples)
            errors[value] = math.log(attempts[value].ratios[-1] / aims[-1])
            if abs(errors[value]) > math.log(_TOLERANCE):
                value = _next_value(errors)
        return attempts[min(errors, key=lambda each: round(abs(errors[each]), 2))]


def _next_value(errors: dict[float, float]) -> float:
    """From the errors so far, in the order tried. The last value again, when no other would do better."""
    low = max((each for each in errors if errors[each] < 0), default=None)
    high = min((each for each in errors if errors[each] > 0), default=None)
    *earlier, last = errors
    if low and high:
        share = errors[low] / (errors[low] - errors[high])
        value = low * (high / low) ** min(max(share, 0.15), 0.85)
    else:
        slope = (errors[last] - errors[earlier[-1]]) / math.log(last / earlier[-1]) if earlier else _USUAL_SLOPE
        if len(earlier) > 2 and abs(errors[last] - errors[earlier[-2]]) < 0.01 and errors[last] > 0:
            return last  # the cutoff alone keeps the ratio above the aim
        limit = math.log(_LONGEST_STEP)
        value = last * math.exp(min(max(-errors[last] / max(slope, 0.1), -limit), limit))
    return float(f"{min(max(value, _LEAST), _MOST):.2g}")


def _with_cut(recipe: Recipe, level: int, **values: float) -> Recipe:
    changes = {}
    for name, value in values.items():
        old = recipe.setting(f"pcp_{name}")
        changes[f"pcp_{name}"] = (*old[: level - 1], value, *old[level:])
    return recipe.with_settings(**changes)


def _top_nodes(made: Hierarchy, recipe: Recipe) -> int:
    return made.nodes[-1] if len(made.levels) == len(recipe.cuts) else 0

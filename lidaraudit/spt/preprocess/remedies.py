"""Searches for settings with which a failed sub-tile is preprocessed to the end. Each one is tried on its points."""

import math
from collections.abc import Iterable, Iterator
from typing import Any

from lidaraudit.results.partition import PartitionRemedy, PreprocessingFailure
from lidaraudit.spt.preprocess.graph import least_gap
from lidaraudit.spt.preprocess.preprocessor import Hierarchy, Preprocessor
from lidaraudit.spt.preprocess.recipe import Recipe

Changes = dict[str, Any]
"""Arguments of `Recipe.with_settings`."""

SAFE_CANDIDATES = 5
"""A level with this many candidates for an edge seldom has none when SPT runs with another number of threads."""
_DIVISORS = (2, 4, 10, 30)  # of a setting, mildest first
_GROUND_FACTORS = (2, 4, 10, 100)
_GAP_MARGIN = 1.001  # above the rounding errors of float32


def find_remedies(
    preprocessor: Preprocessor, recipe: Recipe, failure: PreprocessingFailure
) -> tuple[PartitionRemedy, ...]:
    """The mildest change of each kind that works. Empty when none does, as for a sub-tile of a few points."""
    if failure.cause in ("no-points", "missing-feature"):
        return ()
    if failure.step == "GroundElevation":
        found = [_first(preprocessor, recipe, _more_ground(recipe), widen=True)]
    else:
        found = []
        if failure.cause == "single-thread":
            found.append(_first(preprocessor, recipe, [{"pcp_threads": (2,) * len(recipe.cuts)}]))
        if failure.cause == "no-candidates":
            found.append(_first(preprocessor, recipe, [{}], widen=True))
            if recipe.squared_distances:
                found.append(_first(preprocessor, recipe, [{"squared_distances": False}]))
        level = max(failure.level or 0, 1)
        for key in ("pcp_regularization", "pcp_cutoff"):
            found.append(_first(preprocessor, recipe, _finer(recipe, [key], [level])))
        if not any(found):
            both = _finer(recipe, ["pcp_regularization", "pcp_cutoff"], sorted({level, 1}, reverse=True))
            found.append(_first(preprocessor, recipe, both, widen=True))
    return tuple(remedy for remedy in found if remedy)


def with_least_gaps(preprocessor: Preprocessor, recipe: Recipe, candidates: int = SAFE_CANDIDATES) -> Hierarchy:
    """Run the recipe. If a level has no candidate for an edge, run it again with gaps that are high enough.

    Each level's gap is raised to the least that gives it `candidates`. The result has the recipe that was run last.
    """
    made = preprocessor.run(recipe)
    if not made.failure or made.failure.cause != "no-candidates" or made.nodes[-1] < 2:
        return made
    gaps = []
    for level, graph in zip(made.levels, recipe.graphs, strict=True):
        least = max(least_gap(level.boxes, graph.k_max, recipe.squared_distances, candidates), 1e-6) * _GAP_MARGIN
        gaps.append(graph.gap if least <= graph.gap else _rounded_up(least))
    return preprocessor.run(recipe.with_settings(graph_gap=gaps))


def _first(
    preprocessor: Preprocessor, recipe: Recipe, tries: Iterable[Changes], *, widen: bool = False
) -> PartitionRemedy | None:
    """The first that works. With `widen`, each may raise the gaps as well."""
    for changes in tries:
        changed = recipe.with_settings(**changes)
        made = with_least_gaps(preprocessor, changed) if widen else preprocessor.run(changed, retry=False)
        if not made.failure:
            gaps = {} if made.recipe == changed else {"graph_gap": made.recipe.setting("graph_gap")}
            return PartitionRemedy(tuple((changes | gaps).items()), made.nodes, made.edges)
    return None


def _finer(recipe: Recipe, keys: list[str], first_levels: list[int]) -> Iterator[Changes]:
    """Lower values of the keys, from a level upwards. The levels below it are reused."""
    for first in first_levels:
        for divisor in _DIVISORS:
            changes = {}
            for key in keys:
                values = recipe.setting(key)
                changes[key] = (*values[: first - 1], *(_divided(value, divisor) for value in values[first - 1 :]))
            yield changes


def _more_ground(recipe: Recipe) -> Iterator[Changes]:
    ground = recipe.voxels.ground
    assert ground
    on_grid = {"ground_xy_grid": None} if ground.grid else {}
    if on_grid:
        yield dict(on_grid)
    if ground.threshold < math.inf:
        yield from ({**on_grid, "ground_threshold": (ground.threshold or 1.0) * factor} for factor in _GROUND_FACTORS)


def _divided(value: float, divisor: int) -> float:
    return math.ceil(value / divisor) if isinstance(value, int) else float(f"{value / divisor:.2g}")


def _rounded_up(value: float) -> float:
    """To two significant digits."""
    unit = 10.0 ** (math.floor(math.log10(value)) - 1)
    return float(f"{math.ceil(value / unit) * unit:.2g}")

"""Leads a tuning: surveys the tiles, hands searches to workers, and checks what they find."""

import math
from collections.abc import Callable, Iterable, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from functools import partial
from itertools import pairwise
from pathlib import Path

from lidaraudit.errors import AuditError, UnreadableError
from lidaraudit.parallel.workers import Result
from lidaraudit.progress import Progress
from lidaraudit.results.partition import PartitionFigures, TilePartition, parts_of, recommended_ratio
from lidaraudit.spt.config.training import Tiling
from lidaraudit.spt.dataset.files import subtile_ids
from lidaraudit.spt.preprocess.recipe import Recipe
from lidaraudit.spt.preprocess.remedies import SAFE_CANDIDATES
from lidaraudit.spt.preprocess.runner import PartitionRunner
from lidaraudit.spt.preprocess.task import TileTask
from lidaraudit.spt.preprocess.tuning import samples, search
from lidaraudit.spt.preprocess.tuning.samples import SamplePlan, TileSurvey, TuningSample, tasks_for
from lidaraudit.spt.preprocess.tuning.search import SearchOrder, TriedRecipe
from lidaraudit.wording import joined

_CUTOFFS = (5, 10, 20)  # for level 1. Fewer voxels than these give a superpoint no useful features
_TOP_NODES = 8  # that a typical sub-tile must have room for
_MOST_RESIZES, _MOST_ROUNDS = 4, 3


@dataclass(frozen=True)
class RecipeCheck:
    """A recipe, run to its end on the samples that check it."""

    recipe: Recipe
    tiles: tuple[TilePartition, ...]
    figures: PartitionFigures

    @property
    def at_risk(self) -> set[tuple[Path, object]]:
        """The parts that fail, or that have so few candidates for an edge that they might on another machine."""
        return {
            (tile.path, part.part)
            for tile in self.tiles
            for part in tile.subtiles
            if part.failure or min(part.candidates) < SAFE_CANDIDATES
        }

    @property
    def rank(self) -> tuple[int, int, int, float, float]:
        """Lower is better."""
        figures, unchecked = self.figures, sum(bool(tile.unchecked) for tile in self.tiles)
        oracle = sum(each.miou or 0 for each in figures.oracle)
        outside = sum(_outside_range(level, ratio or 1.0) for level, ratio in enumerate(figures.ratios, 1))
        return unchecked, figures.failed, len(self.at_risk), outside, -oracle


@dataclass(frozen=True)
class TuningProposal:
    """What a tuning ends with."""

    current: RecipeCheck
    best: RecipeCheck
    """The same as `current` when nothing better was found."""
    every_tile: bool
    searched_share: float
    notes: tuple[str, ...]


class Tuner:
    """Tunes one recipe. `runner_for` gives the runner of any recipe."""

    def __init__(
        self, runner_for: Callable[[Recipe], PartitionRunner], progress: Progress, *, may_retile: bool
    ) -> None:
        self._runner_for, self._progress, self._may_retile = runner_for, progress, may_retile
        self.unread: dict[Path, TilePartition] = {}
        """The tiles that could not be surveyed. The tuning goes on without them."""

    def tune(self, current: Recipe, tasks: Sequence[TileTask]) -> TuningProposal | None:
        """None when no tile can be read."""
        if not (surveys := self._survey(current, tasks)):
            return None
        plan = samples.plan_samples(surveys)
        before = self._check(current, plan, "Checking the current settings")
        recipe, surveys, notes = self._with_room(current, tasks, surveys)
        plan = samples.plan_samples(surveys)
        share = sum(each.voxels for each in plan.searched) / max(plan.voxels, 1)
        if plan.searched and (attempt := self._first_attempt(recipe, plan, notes)):
            best = self._settle(attempt, plan, notes)
            if best.rank < before.rank:
                return TuningProposal(before, best, not plan.windows, share, tuple(notes))
        return TuningProposal(before, before, not plan.windows, share, ())

    def _survey(self, recipe: Recipe, tasks: Sequence[TileTask]) -> list[TileSurvey]:
        stage, found = "Measuring the tiles", {}
        self._progress(stage, 0, len(tasks))
        work = partial(samples.survey_tile, recipe)
        with closing(self._runner_for(recipe).map_reading(work, tasks, lambda task: [task])) as replies:
            for done, (task, reply) in enumerate(replies, 1):
                if isinstance(reply, UnreadableError):
                    self.unread[task.path] = TilePartition(task.path, (), str(reply))
                else:
                    found[task.path] = reply
                self._progress(stage, done, len(tasks))
        return [found[task.path] for task in tasks if task.path in found]

    def _with_room(
        self, current: Recipe, tasks: Sequence[TileTask], surveys: list[TileSurvey]
    ) -> tuple[Recipe, list[TileSurvey], list[str]]:
        """Smaller voxels or less tiling, if a typical sub-tile has too few voxels for the recommended ratios."""
        needed = _TOP_NODES * math.prod(recommended_ratio(level)[0] for level in range(1, len(current.cuts) + 1))
        recipe, sizes = current, []
        for _ in range(_MOST_RESIZES):
            subtiles = [each for survey in surveys for each in survey.subtiles]
            sizes.append(typical := samples.typical_voxels(subtiles))
            if not 0 < typical < needed:
                break
            if sum(each.points for each in subtiles) > 2 * sum(each.voxels for each in subtiles):
                size = recipe.voxels.size * math.sqrt(typical / needed / 2)
                recipe = recipe.with_settings(voxel=float(f"{size:.1g}"))
            elif self._may_retile and recipe.tiling != Tiling():
                recipe = recipe.with_settings(tiling=_coarser(recipe.tiling, needed / typical))
            else:
                break
            surveys = self._survey(recipe, tasks)
        if sizes[0] >= needed:
            return recipe, surveys, []
        changes = {"voxel": recipe.voxels != current.voxels, "the tiling": recipe.tiling != current.tiling}
        changed = " and ".join(name for name, differs in changes.items() if differs)
        note = f"A typical sub-tile has {sizes[0]:,.0f} voxels, and the recommended ratios need about {needed:,.0f}."
        remedy = f"So the proposal also changes {changed}." if changed else "Use larger tiles, or fewer levels."
        return recipe, surveys, [f"{note} {remedy}"]

    def _first_attempt(self, recipe: Recipe, plan: SamplePlan, notes: list[str]) -> TriedRecipe | None:
        [(grounded, reach)] = self._ask(search.prepare, [SearchOrder(recipe, plan.searched, plan.guarded)], "Preparing")
        if grounded != recipe:
            notes.append("The ground fit fails on some sub-tiles, so the proposal also changes its settings.")
        attempt = self._fit(grounded, plan, "Searching")
        if attempt and reach and not attempt.is_recommended:
            wider = self._fit(grounded.with_settings(knn_r=reach), plan, "Searching with a larger knn_r")
            aims = search.aims_for(len(recipe.cuts))
            if wider and wider.miss(aims) < attempt.miss(aims):
                notes.append(
                    f"With knn_r={recipe.voxels.knn_r:g}, most voxels have fewer than their {recipe.voxels.knn} "
                    "neighbours, and the recommended ratios cannot be reached. So the proposal also changes knn_r."
                )
                return wider
        return attempt

    def _fit(self, recipe: Recipe, plan: SamplePlan, stage: str) -> TriedRecipe | None:
        aims, (own, *above) = search.aims_for(len(recipe.cuts)), recipe.setting("pcp_cutoff")
        cutoffs = dict.fromkeys([own, *_CUTOFFS] if own < aims[0] else _CUTOFFS)
        orders = [SearchOrder(recipe.with_settings(pcp_cutoff=[each, *above]), plan.searched) for each in cutoffs]
        attempts = [each for each in self._ask(search.fit, orders, stage) if each]
        return search.best_of(attempts, aims) if attempts else None

    def _settle(self, attempt: TriedRecipe, plan: SamplePlan, notes: list[str]) -> RecipeCheck:
        """Secure and check the attempt. What the check shows to be wrong is searched for again."""
        guarded, rounds = plan.guarded, []
        for number in range(1, _MOST_ROUNDS + 1):
            again, order = f" ({number})" * (number > 1), SearchOrder(attempt.recipe, plan.searched, guarded)
            [secured] = self._ask(search.secure, [order], f"Trying small and sparse sub-tiles{again}")
            check = self._check(secured.recipe, plan, f"Checking the proposal{again}")
            rounds.append((check, secured))
            at_risk, known = check.at_risk, {*guarded, *plan.searched}
            new = [each for each in (*plan.whole, *plan.windows) if (each.path, each.part) in at_risk]
            new = [each for each in new if each not in known]
            guarded = (*guarded, *new)
            off = check.figures.ratios and secured.is_recommended and not check.figures.is_recommended
            if off and number == 1 and not secured.limited_by:  # the searched windows are not typical
                refit = partial(search.refit, [ratio or 1.0 for ratio in check.figures.ratios], plan.voxels)
                [attempt] = self._ask(refit, [order], "Searching again")
            elif not new:
                break
        check, secured = min(rounds, key=lambda pair: pair[0].rank)
        if secured.limited_by and not check.figures.is_recommended:
            names = joined(_names(secured.limited_by, check.recipe), 3)
            notes.append(
                f"The ratios are below the recommended ones, since {names} would have too few superpoints with those. "
                "Merge or leave out such tiles, and tune again."
            )
        elif secured.is_recommended and not check.figures.is_recommended:
            notes.append(
                "The searched windows reach the recommended ratios, but other tiles differ too much from them."
            )
        return check

    def _check(self, recipe: Recipe, plan: SamplePlan, stage: str) -> RecipeCheck:
        tasks = tasks_for((*plan.whole, *plan.windows))
        run = self._runner_for(recipe).run(tasks, lambda _, done, total: self._progress(stage, done, total))
        with closing(run):
            found = {tile.path: tile for tile in run}
        tiles = tuple(found[task.path] for task in tasks)
        return RecipeCheck(recipe, tiles, _estimated(tiles, plan))

    def _ask(
        self, function: Callable[[int | None, SearchOrder], Result], orders: Sequence[SearchOrder], stage: str
    ) -> list[Result]:
        """The answers in the order asked, without those whose worker died. There is at least one."""
        self._progress(stage, 0, len(orders))
        runner, found = self._runner_for(orders[0].recipe), {}
        replies = runner.map_reading(function, orders, lambda order: tasks_for((*order.searched, *order.guarded)))
        with closing(replies):
            for order, reply in replies:
                found[order] = reply
                self._progress(stage, len(found), len(orders))
        answers = [reply for order in orders if not isinstance(reply := found[order], UnreadableError)]
        if not answers:
            tiles = joined((task.path for task in tasks_for((*orders[0].searched, *orders[0].guarded))), 3)
            raise AuditError(f"The search failed on one of {tiles}: {found[orders[0]]}.")
        return answers


def _outside_range(level: int, ratio: float) -> float:
    low, high = recommended_ratio(level)
    return math.log(max(low / ratio, ratio / high, 1))


def _coarser(tiling: Tiling, factor: float) -> Tiling:
    """A tiling whose sub-tiles are at least that many times as large, or none."""
    if tiling.xy:
        x, y = (max(int(cells / math.sqrt(factor)), 1) for cells in tiling.xy)
        return Tiling(xy=(x, y)) if x * y > 1 else Tiling()
    return Tiling(pc=max((tiling.pc or 0) - math.ceil(math.log2(factor)), 0) or None)


def _estimated(tiles: Sequence[TilePartition], plan: SamplePlan) -> PartitionFigures:
    """The figures of these parts, with the ratios that the whole dataset would have."""
    figures, in_windows = PartitionFigures.of(parts_of(tiles)), {(each.path, each.part) for each in plan.windows}
    windows = PartitionFigures.of(p for tile in tiles for p in tile.subtiles if (tile.path, p.part) in in_windows)
    if not windows.nodes:
        return figures
    unseen = plan.other_voxels / windows.nodes[0] - 1
    nodes = [seen + unseen * typical for seen, typical in zip(figures.nodes, windows.nodes, strict=True)]
    return replace(figures, ratios=tuple(below / above for below, above in pairwise(nodes)))


def _names(parts: Iterable[TuningSample], recipe: Recipe) -> Iterable[str]:
    return dict.fromkeys(subtile_ids(each.id, recipe.tiling)[each.subtile] for each in parts)

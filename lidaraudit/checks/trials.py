"""Runs SPT's preprocessing for a scan: on every suspect sub-tile, and on a few samples of the ordinary ones."""

import tempfile
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing, nullcontext
from functools import partial
from pathlib import Path

from lidaraudit.checks.context import CheckContext, ScannedDataset
from lidaraudit.checks.dataset import generation_of
from lidaraudit.checks.facts import WINDOW_VOXELS
from lidaraudit.checks.partition import partition_findings
from lidaraudit.checks.suspects import RankedSubtile, rank_subtiles
from lidaraudit.parallel.executor import Executor
from lidaraudit.progress import Progress
from lidaraudit.results.findings import Unknown
from lidaraudit.results.partition import SubtilePartition, TilePartition
from lidaraudit.results.scan import PartitionCounts, PreprocessingTrials
from lidaraudit.spt.dataset.files import subtile_ids
from lidaraudit.spt.dataset.unmade import unmade_parts
from lidaraudit.spt.preprocess.recipe import Recipe
from lidaraudit.spt.preprocess.task import TileTask
from lidaraudit.wording import counted

CHECKS = ("sparse-tile", "partition-crash")
"""The trials run when either of these does. `tiny-voxel` only reads what they made."""
SAMPLES = 4  # of `WINDOW_VOXELS` each: about 7 s on two cores
_CLOSE_CALL = 5  # with fewer candidates for an edge, a sub-tile like this one may have none
_ACCEPT = ("--ignore", ",".join(CHECKS))
_OR_ACCEPT = "then run this again. Or accept that preprocessing may fail"


def try_preprocessing(
    scanned: ScannedDataset, context: CheckContext, executor: Executor, progress: Progress
) -> PreprocessingTrials:
    """Tries only sub-tiles that lack a cloud and that the run has not partitioned. Ctrl-C gives what was found."""
    unmade = unmade_parts(scanned.dataset, context.config)
    pending = unmade.keys() - scanned.dataset.partitioned
    if not (tiles := [tile for tile in scanned.tiles if tile.path in pending and not tile.linked]):
        return PreprocessingTrials()
    assert context.config
    recipe = context.recipe(generation_of(scanned, context) if scanned.clouds else None)
    if isinstance(recipe, str):
        if scanned.dataset.unknowns:  # The run is incomplete already, for want of these tiles' clouds.
            return PreprocessingTrials()
        reason = f"{recipe} So SPT's preprocessing was not tried on {counted(len(tiles), 'raw tile')}."
        return PreprocessingTrials(unknowns=(Unknown(reason, f"Let SPT preprocess the tiles, {_OR_ACCEPT}", _ACCEPT),))
    with nullcontext() if context.settings.cache else tempfile.TemporaryDirectory(prefix="lidaraudit-") as folder:
        count = len(subtile_ids("", recipe.tiling))
        ranked = (
            each for tile in tiles for each in rank_subtiles(tile, recipe, count, context.kept_points(tile.facts))
        )
        subtiles = [each for each in ranked if each.number in unmade[each.tile.path]]
        total = sum(len(unmade[tile.path]) for tile in tiles)
        trials, interrupted = (
            _Trials(subtiles, total, recipe, executor, Path(folder) if folder else None, progress),
            False,
        )
        try:
            trials.run(context.thresholds.partition_margin)
        except KeyboardInterrupt:
            interrupted = True
    findings = partition_findings(trials.results, recipe, context.config)
    sampled = [each for each in trials.made() if each.nodes]
    points, voxels = sum(each.points for each in sampled), sum(each.nodes[0] for each in sampled)
    return PreprocessingTrials(tuple(findings), tuple(trials.unknowns()), trials.counts(), interrupted, points, voxels)


class _Trials:
    """Chooses the sub-tiles and windows, and keeps the results as they come."""

    def __init__(
        self,
        subtiles: Sequence[RankedSubtile],
        total: int,
        recipe: Recipe,
        executor: Executor,
        folder: Path | None,
        progress: Progress,
    ) -> None:
        from lidaraudit.spt.preprocess.runner import PartitionRunner  # a scan with no config need not load it

        runner = partial(PartitionRunner, recipe, executor, folder=folder)
        self._with_remedies, self._plain, self._progress = runner(remedies=True), runner(), progress
        self._ranked, self._total = sorted(subtiles, key=lambda each: each.margin), total
        self._ordinary: list[RankedSubtile] = []
        self._done: dict[tuple[Path, int], SubtilePartition] = {}
        self._windows: list[SubtilePartition] = []
        self.results: list[TilePartition] = []

    def run(self, margin: float) -> None:
        suspects = [each for each in self._ranked if each.margin < margin and not _is_settled(each)]
        self._ordinary = [each for each in self._ranked if each.margin >= margin and not each.facts.failed_fit]
        samples = _samples(self._ordinary)
        whole = [each for each in samples if _is_affordable(samples) or _voxels(each) <= WINDOW_VOXELS]
        self._partition([*suspects, *whole, *self._recall(self._ordinary)])
        # A window may fail just because it is small, so only its sub-tile can give a finding.
        self._partition(list(self._doubted([each for each in samples if _key(each) not in self._done])))

    def made(self) -> list[SubtilePartition]:
        return [*self._done.values(), *self._windows]

    def counts(self) -> PartitionCounts:
        close = sorted(each.id for each in self._done.values() if _is_close(each) and not each.failure)
        return PartitionCounts(len(self._done), self._total - len(self._done), len(self._windows), tuple(close))

    def unknowns(self) -> Iterator[Unknown]:
        reasons: dict[Path, str] = {tile.path: tile.unchecked for tile in self.results if tile.unchecked}
        for path, reason in reasons.items():
            remedy = f"Remove that cause or let SPT preprocess the tile, {_OR_ACCEPT}"
            yield Unknown(f"SPT's preprocessing could not be tried on {path}: {reason}.", remedy, _ACCEPT)
        tried = [self._done[_key(each)] for each in self._ordinary if _key(each) in self._done]
        close, left = [each for each in tried if _is_close(each)], len(self._ordinary) - len(tried)
        if close and left:
            outcome = "fails" if close[0].failure else "nearly fails"
            reason = (
                f"Preprocessing {outcome} on {close[0].id}, which looked ordinary, so these settings may fail on the "
                f"{counted(left, 'other sub-tile')} too."
            )
            yield Unknown(reason, "Partition them all", ("--threshold", "partition-margin=1e9"))

    def _partition(self, subtiles: Iterable[RankedSubtile]) -> None:
        by_tile: dict[Path, list[RankedSubtile]] = defaultdict(list)
        for each in {_key(each): each for each in subtiles}.values():
            by_tile[each.tile.path].append(each)
        tasks = [
            TileTask(path, own[0].tile.id, tuple(each.number for each in own), sum(each.facts.points for each in own))
            for path, own in by_tile.items()
        ]
        with closing(self._with_remedies.run(tasks, self._progress)) as results:
            for result in results:
                self.results.append(result)
                self._done |= {(result.path, each.part): each for each in result.subtiles if isinstance(each.part, int)}

    def _recall(self, subtiles: Iterable[RankedSubtile]) -> Iterator[RankedSubtile]:
        """Those that an earlier run has partitioned, and that now cost nothing."""
        return (each for each in subtiles if self._plain.cached(TileTask(each.tile.path, parts=(each.number,))))

    def _doubted(self, samples: Sequence[RankedSubtile]) -> Iterator[RankedSubtile]:
        """Partition a window of each, and give those whose window is no proof that the settings suit it."""
        windows = {(each.tile.path, each.facts.structure.window): each for each in samples if each.facts.structure}
        # Windows of one tile are tasks of their own, so that each has a core.
        tasks = [
            TileTask(path, each.tile.id, (window,), each.facts.points * WINDOW_VOXELS // _voxels(each))
            for (path, window), each in windows.items()
        ]
        with closing(self._plain.run(tasks, self._progress)) as results:
            made = {(result.path, window.part): window for result in results for window in result.subtiles}
        self._windows = list(made.values())
        for key, each in windows.items():
            if key not in made or _is_close(made[key], each.facts.points):
                yield each


def _samples(ordinary: Sequence[RankedSubtile]) -> Sequence[RankedSubtile]:
    """The two with the least margin, a typical one and the safest, or all if that is no more work."""
    if len(ordinary) <= SAMPLES or _is_affordable(ordinary):
        return ordinary
    return [*ordinary[: SAMPLES - 2], ordinary[len(ordinary) // 2], ordinary[-1]]


def _is_affordable(subtiles: Iterable[RankedSubtile]) -> bool:
    return sum(map(_voxels, subtiles)) <= SAMPLES * WINDOW_VOXELS


def _is_settled(subtile: RankedSubtile) -> bool:
    """`ground-fit` has found that it fails, and it is too large to partition just for a remedy."""
    return bool(subtile.facts.failed_fit) and _voxels(subtile) > WINDOW_VOXELS


def _is_close(made: SubtilePartition, points: int | None = None) -> bool:
    """Whether it failed, or as many `points` like its own would have very few candidates for an edge."""
    return bool(made.failure) or min(made.candidates) * (points or made.points) < _CLOSE_CALL * made.points


def _voxels(subtile: RankedSubtile) -> int:
    return max(subtile.facts.structure.voxels, 1) if subtile.facts.structure else subtile.facts.points


def _key(subtile: RankedSubtile) -> tuple[Path, int]:
    return subtile.tile.path, subtile.number

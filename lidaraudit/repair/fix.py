"""Plans a `fix`: forecasts the run, chooses the superpoints to prune, and forecasts the run as it would then be."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np

from lidaraudit.errors import AuditError
from lidaraudit.repair.search import DIFFUSE, CannotPruneError, PruningSearch, temporary_archive
from lidaraudit.repair.variants import rough_forecast, uninterrupted, up_to_level
from lidaraudit.replay.inputs import RunInputs
from lidaraudit.replay.prepare import PreparedRun, prepare_run
from lidaraudit.results.repair import Exclusion
from lidaraudit.results.risk import RiskResult
from lidaraudit.risk.bound import calculate_bound
from lidaraudit.risk.centres import centre_level, dangerous_centres
from lidaraudit.risk.forecast import epoch_limit, forecast
from lidaraudit.skeleton.build import Skeleton
from lidaraudit.skeleton.cache import key_of
from lidaraudit.spt.dataset.layout import cloud_place

_MOST_LOSS = 0.25  # of a cloud's points. One that would have to lose more is better left out
_MOST_LOSS_FOR_MARGIN = 0.02  # when the run is well within its limit already
_MARGIN = 100  # failures are pruned away down to this far below the limit, so that a longer run is safe too
_ISOLATED, _WEAK = 0.25, 0.02  # a centre's chance of failing alone. Weak ones go only if the limit needs it
_SCREENING_WORK = 3_000_000
_BLAMED_SHARE = 0.01


@dataclass(frozen=True)
class Pruning:
    """A choice of superpoints to prune from the training clouds."""

    run: PreparedRun
    """The run as it would be afterwards."""
    removed: Mapping[Path, np.ndarray] = field(default_factory=dict)
    """Level-1 nodes, as stored."""
    obstacles: Mapping[Path, str] = field(default_factory=dict)
    """Why pruning cannot help each cloud that was looked at and left alone."""

    @property
    def superpoints(self) -> int:
        return sum(map(len, self.removed.values()))


@dataclass(frozen=True)
class Repairs:
    """What `fix` will take out of a dataset, with the forecasts before and after."""

    removed: Mapping[Path, np.ndarray]
    top: int | None
    """The highest level to keep, when some are dropped."""
    before: RiskResult
    after: RiskResult
    excluded: tuple[Exclusion, ...]
    voxels: int
    """In the training clouds, before pruning."""


def plan_repairs(inputs: RunInputs) -> Repairs:
    """Drop the levels that were asked for, prune what is left, and list the clouds that still have to be excluded."""
    config, drop_level = inputs.config, inputs.settings.drop_level
    if drop_level and config.model_levels and drop_level <= config.model_levels:
        raise AuditError(
            f"--drop-level {drop_level} would remove a level that the model uses: {config.source} goes up to level "
            f"{config.model_levels}."
        )
    epochs, top = inputs.epochs, drop_level and drop_level - 1  # bad epochs are refused before any cloud is read
    run = prepare_run(inputs)
    if "train" not in run.by_split:
        causes = [f"{finding.path}: {finding.message}" for finding in run.notes.findings[:1]]
        raise AuditError(" ".join(["There is nothing to fix: no training cloud is usable.", *causes]))
    skeletons, last_batches = run.by_split["train"].engine.skeletons, run.other_last_batches
    if top and top >= skeletons.top:
        raise AuditError(f"--drop-level {drop_level} would remove nothing: the clouds end at level {skeletons.top}.")
    before = after = uninterrupted(forecast(run, map_centres=not top, last_batches=last_batches))
    if top:
        run = up_to_level(run, top)
        after = uninterrupted(forecast(run, last_batches=last_batches))
    pruning = choose_pruning(run, after)
    if pruning.removed:
        after = uninterrupted(forecast(pruning.run, last_batches=last_batches))
    after = replace(after, findings=before.findings, not_checked=before.not_checked, unrun_chains=before.unrun_chains)
    voxels = sum(summary.nodes[0] for summary in skeletons.whole.summaries)
    return Repairs(pruning.removed, top, before, after, tuple(_exclusions(pruning, after, epochs)), voxels)


def choose_pruning(run: PreparedRun, risk: RiskResult) -> Pruning:
    """Prune the isolated superpoints, and the weak ones too if the run then passes. `risk` is the run's forecast."""
    max_risk, failures = run.inputs.settings.max_risk, risk.per_epoch.estimate + risk.silent.estimate
    goal = epoch_limit(max_risk, risk.epochs) / _MARGIN
    if "train" not in run.by_split or (risk.verdict == "below" and failures <= goal):
        return Pruning(run)
    pruner = _Pruner(run)
    most_loss = _MOST_LOSS_FOR_MARGIN if failures <= goal * _MARGIN / 2 else _MOST_LOSS
    first = pruner.prune(pruner.suspects(goal), _ISOLATED, most_loss)
    if risk.verdict == "below":
        return first
    after = rough_forecast(first.run)
    if after.per_run.estimate <= max_risk:
        return first
    blamed = [cloud.path for cloud in after.clouds if cloud.split == "train" and cloud.share >= _BLAMED_SHARE]
    second = pruner.prune([path for path in blamed if path not in pruner.hopeless], _WEAK, _MOST_LOSS)
    # Weak centres are many, so they are not worth their points unless the run then passes.
    if second.superpoints != first.superpoints and rough_forecast(second.run).per_run.estimate <= max_risk:
        return second
    return first


class _Pruner:
    """Builds up a `Pruning`, cloud by cloud."""

    def __init__(self, run: PreparedRun) -> None:
        self._run, self._train, self._progress = run, run.by_split["train"], run.inputs.progress
        self._removed: dict[Path, np.ndarray] = {}
        self._skeletons: dict[str, Skeleton] = {}
        self._obstacles: dict[Path, str] = {}
        self.hopeless: set[Path] = set()
        """Clouds that pruning weaker centres would not help either."""

    def suspects(self, goal: float) -> list[Path]:
        """The training clouds that have an isolated centre. `goal` is the failures per epoch to aim at."""
        train, effort, found = self._train, self._run.inputs.settings.effort, []
        if centre_level(train) is None:
            reason = "the chain does not start with a crop, so no place is to blame"
            self._obstacles = dict.fromkeys(train.paths, reason)
            return []
        cells = calculate_bound(train, goal, effort, self._progress).cells
        for cloud, path in enumerate(train.paths):
            centres = dangerous_centres(train, cloud, cells, _SCREENING_WORK * effort)
            if centres and centres[0].chance >= _ISOLATED:
                found.append(path)
            self._progress("Looking for dangerous centres", cloud + 1, len(train.paths))
        return found

    def prune(self, paths: Sequence[Path], least_chance: float, most_loss: float) -> Pruning:
        """The choice so far, with these clouds searched afresh by `PruningSearch`."""
        run = self._run
        for done, path in enumerate(paths, 1):
            try:
                self._check_prunable(path)
                search = PruningSearch(run, path, least_chance, most_loss)
                self._removed[path], self._skeletons[key_of(path)] = search.best()
                self._obstacles.pop(path, None)
            except CannotPruneError as reason:
                self._obstacles.setdefault(path, str(reason))
                if str(reason) != DIFFUSE:
                    self.hopeless.add(path)
            self._progress("Choosing superpoints", done, len(paths))
        if self._skeletons:
            archive = temporary_archive(self._skeletons, run.inputs.cache.load())
            run = up_to_level(run, self._train.engine.skeletons.top, archive)
        return Pruning(run, dict(self._removed), dict(self._obstacles))

    def _check_prunable(self, path: Path) -> None:
        place = cloud_place(path.parent)
        evaluated = (files for split, files in self._run.inputs.clouds.items() if split != "train")
        if (place and place.split != "train") or any(file.path == path for files in evaluated for file in files):
            raise CannotPruneError("it is a validation or test cloud, whose points are never dropped")


def _exclusions(pruning: Pruning, after: RiskResult, epochs: int) -> Iterator[Exclusion]:
    """The worst clouds, until those that are left would be within the limit."""
    ids = {cloud.path: cloud.id for cloud in pruning.run.inputs.dataset.clouds}
    rate = after.per_epoch.estimate or after.per_run.estimate
    limit = epoch_limit(after.max_risk, epochs) if after.per_epoch.seen else after.max_risk
    left = 1.0 if after.verdict == "above" else 0.0
    for cloud in after.clouds:
        if left * rate <= limit:
            return
        left -= cloud.share
        if cloud.split != "train":
            reason = f"it fails in the {cloud.split} chain, and validation and test points are never dropped"
        elif cloud.path in pruning.removed:
            reason = "it still fails too often after pruning"
        else:
            reason = pruning.obstacles.get(cloud.path, DIFFUSE)
        yield Exclusion(cloud.path, ids[cloud.path], cloud.split, cloud.share, reason)

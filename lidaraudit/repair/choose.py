"""Choose what to prune from the training clouds, by measuring the run as it would be afterwards."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
from attrs import evolve

from lidaraudit.progress import Progress, quiet
from lidaraudit.repair.search import DIFFUSE, PruningSearch, UnsavedError, packed
from lidaraudit.repair.variants import Variants
from lidaraudit.replay.prepare import PreparedRun, PreparedSplit
from lidaraudit.results.risk import Chance, RiskResult
from lidaraudit.risk.bound import calculate_bound
from lidaraudit.risk.centres import centre_level, dangerous_centres
from lidaraudit.risk.forecast import forecast
from lidaraudit.settings.options import Settings
from lidaraudit.skeleton.build import Skeleton
from lidaraudit.skeleton.cache import key_of
from lidaraudit.spt.dataset.layout import cloud_place

MOST_LOSS = 0.25
"""Of a cloud's points. One that would have to lose more is better left out."""

_MOST_LOSS_FOR_MARGIN = 0.02  # when the run is well within its limit already
_MARGIN = 100  # failures are pruned away down to this far below the limit, so that a longer run is safe too
_ISOLATED, _WEAK = 0.25, 0.02  # a centre's chance of failing alone. Weak ones go only if the limit needs it
_SCREENING_WORK = 3_000_000
_BLAMED_SHARE = 0.01
_PRECISION, _EFFORT = 0.2, 0.1  # enough to compare two choices


@dataclass(frozen=True)
class Pruning:
    run: PreparedRun
    """The run as it would be."""
    removed: Mapping[Path, np.ndarray] = field(default_factory=dict)
    """Level-1 nodes, as stored."""
    unsaved: Mapping[Path, str] = field(default_factory=dict)
    """Why each cloud that was looked at and left alone could not be helped."""


def choose_pruning(
    variants: Variants, before: RiskResult, settings: Settings, progress: Progress = quiet, top: int | None = None
) -> Pruning:
    """`before` is the forecast for the clouds as they are or, with `top`, once their higher levels are dropped."""
    run = variants.up_to_level(top) if top else variants.run
    goal = Chance(settings.max_risk).repeated(1 / before.epochs).estimate / _MARGIN
    if "train" not in run.by_split or (before.verdict == "below" and _failures(before) <= goal):
        return Pruning(run)
    chooser = _Chooser(variants, run, settings, progress)
    loss = _MOST_LOSS_FOR_MARGIN if _failures(before) <= goal * _MARGIN / 2 else MOST_LOSS
    first = chooser.pruning(chooser.suspects(goal), _ISOLATED, loss)
    if before.verdict == "below":
        return first
    after = chooser.measured(first, before.epochs)
    if after.per_run.estimate <= settings.max_risk:
        return first
    blamed = [cloud.path for cloud in after.clouds if cloud.split == "train" and cloud.share >= _BLAMED_SHARE]
    second = chooser.pruning([path for path in blamed if path not in chooser.hopeless], _WEAK, MOST_LOSS)
    # Weak centres are many, so they are not worth their points unless the run then passes.
    changed = _count(second) != _count(first)
    return (
        second if changed and chooser.measured(second, before.epochs).per_run.estimate <= settings.max_risk else first
    )


def _failures(risk: RiskResult) -> float:
    return risk.per_epoch.estimate + risk.silent.estimate


def _count(choice: Pruning) -> int:
    return sum(map(len, choice.removed.values()))


class _Chooser:
    def __init__(self, variants: Variants, run: PreparedRun, settings: Settings, progress: Progress) -> None:
        self._variants, self._run, self._settings, self._progress = variants, run, settings, progress
        self._train: PreparedSplit = run.by_split["train"]
        self._removed: dict[Path, np.ndarray] = {}
        self._skeletons: dict[str, Skeleton] = {}
        self._unsaved: dict[Path, str] = {}
        self.hopeless: set[Path] = set()
        """Clouds that pruning weaker centres would not help either."""

    def suspects(self, goal: float) -> list[Path]:
        """The training clouds that have a centre whose crop often fails."""
        prepared, effort = self._train, self._settings.effort
        if centre_level(prepared) is None:
            self._unsaved = dict.fromkeys(
                prepared.paths, "the chain does not start with a crop, so no place is to blame"
            )
            return []
        cells, found = calculate_bound(prepared, goal, effort, self._progress).cells, []
        for cloud, path in enumerate(prepared.paths):
            centres = dangerous_centres(prepared, cloud, cells, _SCREENING_WORK * effort)
            found += [path] if centres and centres[0].chance >= _ISOLATED else []
            self._progress("Looking for dangerous centres", cloud + 1, len(prepared.paths))
        return found

    def pruning(self, paths: Iterable[Path], danger: float, loss: float) -> Pruning:
        """The choice so far, with these clouds chosen afresh."""
        paths = list(paths)
        for done, path in enumerate(paths, 1):
            try:
                self._check_prunable(path)
                self._removed[path], skeleton = PruningSearch(self._run, path, self._settings.effort, loss).best(danger)
                self._skeletons[key_of(path)] = skeleton
                self._unsaved.pop(path, None)
            except UnsavedError as reason:
                self._unsaved.setdefault(path, str(reason))
                self.hopeless |= set() if str(reason) == DIFFUSE else {path}
            self._progress("Choosing superpoints", done, len(paths))
        run = self._run
        if self._skeletons:
            archive = packed(self._skeletons, self._variants.run.inputs.cache.load())
            run = self._variants.up_to_level(self._train.engine.skeletons.top, archive)
        return Pruning(run, dict(self._removed), dict(self._unsaved))

    def _check_prunable(self, path: Path) -> None:
        place = cloud_place(path.parent)
        evaluated = (files for split, files in self._variants.run.inputs.clouds.items() if split != "train")
        if (place and place.split != "train") or any(file.path == path for files in evaluated for file in files):
            raise UnsavedError("it is a validation or test cloud, whose points are never dropped")

    def measured(self, choice: Pruning, epochs: int) -> RiskResult:
        rough = evolve(self._settings, precision=_PRECISION, effort=self._settings.effort * _EFFORT)
        return forecast(choice.run, epochs, rough, self._progress, mapped=False)

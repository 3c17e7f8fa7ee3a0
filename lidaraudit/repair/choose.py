"""Choose what to prune from the training clouds, by measuring the run as it would be afterwards."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np

from lidaraudit.dataset.layout import cloud_place
from lidaraudit.formats.skeleton import Skeleton
from lidaraudit.progress import Progress, quiet
from lidaraudit.repair.search import DIFFUSE, Search, UnsavedError, packed
from lidaraudit.replay.stage import Stage, Stages
from lidaraudit.replay.store import key_of
from lidaraudit.results.risk import Chance, RiskResult
from lidaraudit.risk.bound import survey
from lidaraudit.risk.centres import centre_level, dangerous_centres
from lidaraudit.risk.forecast import forecast
from lidaraudit.risk.options import RiskOptions
from lidaraudit.risk.variants import Variants

MOST_LOSS = 0.25
"""Of a cloud's points. One that would have to lose more is better left out."""

_MOST_LOSS_FOR_MARGIN = 0.02  # when the run is well within its limit already
_MARGIN = 100  # failures are pruned away down to this far below the limit, so that a longer run is safe too
_ISOLATED, _WEAK = 0.25, 0.02  # a centre's chance of failing alone. Weak ones go only if the limit needs it
_SCREENING_WORK = 3_000_000
_BLAMED_SHARE = 0.01
_PRECISION, _EFFORT = 0.2, 0.1  # enough to compare two choices


@dataclass(frozen=True)
class Choice:
    stages: Stages
    """The run as it would be."""
    removed: Mapping[Path, np.ndarray] = field(default_factory=dict)
    """Level-1 nodes, as stored."""
    unsaved: Mapping[Path, str] = field(default_factory=dict)
    """Why each cloud that was looked at and left alone could not be helped."""


def choose_pruning(
    variants: Variants, before: RiskResult, options: RiskOptions, progress: Progress = quiet, top: int | None = None
) -> Choice:
    """`before` is the forecast for the clouds as they are or, with `top`, once their higher levels are dropped."""
    stages = variants.up_to_level(top) if top else variants.stages
    goal = Chance(options.max_risk).repeated(1 / before.epochs).estimate / _MARGIN
    if "train" not in stages.by_split or (before.verdict == "below" and _failures(before) <= goal):
        return Choice(stages)
    chooser = _Chooser(variants, stages, options, progress)
    loss = _MOST_LOSS_FOR_MARGIN if _failures(before) <= goal * _MARGIN / 2 else MOST_LOSS
    first = chooser.pruning(chooser.suspects(goal), _ISOLATED, loss)
    if before.verdict == "below":
        return first
    after = chooser.measured(first, before.epochs)
    if after.per_run.estimate <= options.max_risk:
        return first
    blamed = [cloud.path for cloud in after.clouds if cloud.split == "train" and cloud.share >= _BLAMED_SHARE]
    second = chooser.pruning([path for path in blamed if path not in chooser.hopeless], _WEAK, MOST_LOSS)
    # Weak centres are many, so they are not worth their points unless the run then passes.
    changed = _count(second) != _count(first)
    return second if changed and chooser.measured(second, before.epochs).per_run.estimate <= options.max_risk else first


def _failures(risk: RiskResult) -> float:
    return risk.per_epoch.estimate + risk.silent.estimate


def _count(choice: Choice) -> int:
    return sum(map(len, choice.removed.values()))


class _Chooser:
    def __init__(self, variants: Variants, stages: Stages, options: RiskOptions, progress: Progress) -> None:
        self._variants, self._stages, self._options, self._progress = variants, stages, options, progress
        self._train: Stage = stages.by_split["train"]
        self._removed: dict[Path, np.ndarray] = {}
        self._skeletons: dict[str, Skeleton] = {}
        self._unsaved: dict[Path, str] = {}
        self.hopeless: set[Path] = set()
        """Clouds that pruning weaker centres would not help either."""

    def suspects(self, goal: float) -> list[Path]:
        """The training clouds that have a centre whose crop often fails."""
        stage, effort = self._train, self._options.effort
        if centre_level(stage) is None:
            self._unsaved = dict.fromkeys(stage.paths, "the chain does not start with a crop, so no place is to blame")
            return []
        cells, found = survey(stage, goal, effort, self._progress).cells, []
        for cloud, path in enumerate(stage.paths):
            centres = dangerous_centres(stage, cloud, cells, _SCREENING_WORK * effort)
            found += [path] if centres and centres[0].chance >= _ISOLATED else []
            self._progress("Looking for dangerous centres", cloud + 1, len(stage.paths))
        return found

    def pruning(self, paths: Iterable[Path], danger: float, loss: float) -> Choice:
        """The choice so far, with these clouds chosen afresh."""
        paths = list(paths)
        for done, path in enumerate(paths, 1):
            try:
                self._check_prunable(path)
                self._removed[path], skeleton = Search(self._stages, path, self._options.effort, loss).best(danger)
                self._skeletons[key_of(path)] = skeleton
                self._unsaved.pop(path, None)
            except UnsavedError as reason:
                self._unsaved.setdefault(path, str(reason))
                self.hopeless |= set() if str(reason) == DIFFUSE else {path}
            self._progress("Choosing superpoints", done, len(paths))
        stages = self._stages
        if self._skeletons:
            pack = packed(self._skeletons, self._variants.store.load())
            stages = self._variants.up_to_level(self._train.engine.skeletons.top, pack)
        return Choice(stages, dict(self._removed), dict(self._unsaved))

    def _check_prunable(self, path: Path) -> None:
        place = cloud_place(path.parent)
        evaluated = (files for split, files in self._variants.store.stages.items() if split != "train")
        if (place and place.split != "train") or any(file.path == path for files in evaluated for file in files):
            raise UnsavedError("it is a validation or test cloud, whose points are never dropped")

    def measured(self, choice: Choice, epochs: int) -> RiskResult:
        rough = replace(self._options, precision=_PRECISION, effort=self._options.effort * _EFFORT)
        return forecast(choice.stages, epochs, rough, self._progress, mapped=False)

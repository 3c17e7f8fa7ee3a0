"""Measure a dataset's risk, choose what to take out, and measure it again."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import numpy as np

from lidaraudit.errors import AuditError
from lidaraudit.repair.choose import Pruning, choose_pruning
from lidaraudit.repair.search import DIFFUSE
from lidaraudit.repair.variants import Variants
from lidaraudit.replay.inputs import RunInputs
from lidaraudit.replay.prepare import prepare_run
from lidaraudit.results.repair import Exclusion
from lidaraudit.results.risk import Chance, RiskResult
from lidaraudit.risk.forecast import forecast
from lidaraudit.spt.dataset.files import Dataset


@dataclass(frozen=True)
class Repairs:
    removed: Mapping[Path, np.ndarray]
    top: int | None
    """The highest level to keep, when some are dropped."""
    before: RiskResult
    after: RiskResult
    excluded: tuple[Exclusion, ...]
    voxels: int
    """In the training clouds, before pruning."""


def plan_repairs(inputs: RunInputs) -> Repairs:
    config, settings, progress, drop_level = inputs.config, inputs.settings, inputs.progress, inputs.settings.drop_level
    if drop_level and config.model_levels and drop_level <= config.model_levels:
        raise AuditError(
            f"--drop-level {drop_level} would remove a level that the model uses: {config.source} goes up to level "
            f"{config.model_levels}."
        )
    epochs, top = inputs.epochs, drop_level and drop_level - 1
    run = prepare_run(inputs)
    if "train" not in run.by_split:
        causes = [f"{finding.path}: {finding.message}" for finding in run.notes.findings[:1]]
        raise AuditError(" ".join(["There is nothing to fix: no training cloud is usable.", *causes]))
    skeletons, variants = run.by_split["train"].engine.skeletons, Variants(run)
    if top and top >= skeletons.top:
        raise AuditError(f"--drop-level {drop_level} would remove nothing: the clouds end at level {skeletons.top}.")
    measure = partial(
        forecast, epochs=epochs, settings=settings, progress=progress, last_batches=run.other_last_batches
    )
    before = start = _whole(measure(run, mapped=not top))
    if top:
        start = _whole(measure(variants.up_to_level(top)))
    choice = choose_pruning(variants, start, settings, progress, top)
    after = _whole(measure(choice.run)) if choice.removed else start
    after = replace(after, findings=before.findings, not_checked=before.not_checked, unrun_chains=before.unrun_chains)
    voxels = sum(summary.nodes[0] for summary in skeletons.summaries)
    return Repairs(choice.removed, top, before, after, tuple(_exclusions(inputs.dataset, after, choice)), voxels)


def _whole(result: RiskResult) -> RiskResult:
    """A forecast that Ctrl-C cut short is no ground for a repair."""
    if result.interrupted:
        raise KeyboardInterrupt
    return result


def _exclusions(dataset: Dataset, after: RiskResult, choice: Pruning) -> Iterator[Exclusion]:
    """The worst clouds, until those that are left would be within the limit."""
    ids = {cloud.path: cloud.id for cloud in dataset.clouds}
    rate = after.per_epoch.estimate or after.per_run.estimate
    limit = Chance(after.max_risk).repeated(1 / after.epochs).estimate if after.per_epoch.seen else after.max_risk
    left = 1.0 if after.verdict == "above" else 0.0
    for cloud in after.clouds:
        if left * rate <= limit:
            return
        left -= cloud.share
        if cloud.split != "train":
            reason = f"it fails in the {cloud.split} chain, and validation and test points are never dropped"
        elif cloud.path in choice.removed:
            reason = "it still fails too often after pruning"
        else:
            reason = choice.unsaved.get(cloud.path, DIFFUSE)
        yield Exclusion(cloud.path, ids[cloud.path], cloud.split, cloud.share, reason)

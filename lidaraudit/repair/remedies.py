"""Finds the changes that would lower a run's risk, cheapest first, and forecasts the run after each."""

import math
import shlex
import time
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from attrs import evolve

from lidaraudit.errors import AuditError
from lidaraudit.repair.fix import Pruning, choose_pruning
from lidaraudit.repair.variants import (
    ROUGH_PRECISION,
    keeping_links,
    rough_forecast,
    up_to_level,
    variant,
)
from lidaraudit.replay.inputs import RunInputs
from lidaraudit.replay.prepare import PreparedRun, prepare_run
from lidaraudit.results.risk import Remedy, RemedyKind, RiskResult
from lidaraudit.risk.forecast import forecast
from lidaraudit.risk.patches import patcher_for
from lidaraudit.spt.config.load import load_config, override_for
from lidaraudit.spt.dataset.files import parse_cloud_id

_USUAL_MODEL_LEVELS = 2
_EXCLUSION_ROUNDS = 3
_MOST_EXCLUDED = 0.25  # of the clouds; the first is always tried
_DROP_LAST = "In src/datamodules/base.py, pass drop_last=True to the DataLoader that train_dataloader() returns."
_KEEP_LINKS = (
    "In NAG.select (src/data/nag.py), put `if sub_super is not None:` before `data_list[i].super_index = sub_super`, "
    "and `if super_sub is not None:` before `data_list[i].sub = super_sub`."
)


def forecast_with_remedies(inputs: RunInputs, fix_arguments: Sequence[str] = ()) -> RiskResult:
    """Forecast a run's risk and, when it may be too high, measure what would lower it.

    `fix_arguments` give `lidaraudit fix` the same clouds and config, and a folder to write.
    """
    began, run = time.perf_counter(), prepare_run(inputs)
    result = forecast(run, last_batches=run.other_last_batches)
    needs_remedies = result.verdict != "below" and result.clouds and result.training_clouds
    if inputs.settings.remedies and needs_remedies and not result.interrupted:
        try:
            for remedy in _Remedies(run, result, fix_arguments):
                result = replace(result, remedies=(*result.remedies, remedy))
        except KeyboardInterrupt:
            result = replace(result, interrupted=True)
    return replace(result, seconds=time.perf_counter() - began)


class _Remedies:
    """Yields each remedy that applies to a run whose forecast is `risk`."""

    def __init__(self, run: PreparedRun, risk: RiskResult, fix_arguments: Sequence[str]) -> None:
        def progress(_: str, done: int, total: int) -> None:
            run.inputs.progress("Measuring remedies", done, total)

        self._run = replace(run, inputs=replace(run.inputs, progress=progress))
        self._risk, self._fix_arguments, self._train = risk, fix_arguments, run.by_split["train"]
        self._traits = self._train.engine.chain.traits

    def __iter__(self) -> Iterator[Remedy]:
        if any(cause.split == "train" for cause in self._risk.causes):
            yield from self._drop_last()
            yield from self._change_crops()
            yield from self._keep_links()
        if not self._run.inputs.partitioned:  # `fix` needs SPT's own clouds.
            yield from self._drop_level()
            yield from self._prune()
        yield from self._exclude()

    def _forecast(self, run: PreparedRun) -> RiskResult:
        return rough_forecast(run, max(run.inputs.settings.precision, ROUGH_PRECISION))

    def _measured(self, name: str, kind: RemedyKind, summary: str, change: str, run: PreparedRun) -> Remedy:
        after = self._forecast(run)
        return Remedy(name, kind, summary, change, after.per_epoch, after.per_run)

    def _drop_last(self) -> Iterator[Remedy]:
        schedule = self._train.schedule
        if schedule.steps > 1 and schedule.last_batch < schedule.batch_size:
            run = variant(self._run, settings=evolve(self._run.inputs.settings, drop_last=True))
            yield self._measured("drop-last", "source", "Drop the short last batch", _DROP_LAST, run)

    def _change_crops(self) -> Iterator[Remedy]:
        local = [(step, crop) for step, crop in self._train.engine.chain.crops() if crop.is_local]
        if not local:
            return
        step, crop = local[0]
        reach = patcher_for(crop).reach
        yield from self._least_change("more-crops", "Take {} crops", step, "k", (2 * crop.draw.k, 4 * crop.draw.k))
        if crop.follows_edges:
            yield from self._least_change("radius", "Crop {} hops out", step, "hops", (reach + 1, reach + 3))
        else:
            radii = [float(f"{radius:.2g}") for radius in self._radii(step, reach)]
            yield from self._least_change("radius", "Crop with a radius of {}", step, "r", radii)

    def _radii(self, step: int, radius: float) -> list[float]:
        """Larger radii to try or, when the main cause is that SPT 3's crops cover their cloud, smaller ones."""
        failure = next(cause.failure for cause in self._risk.causes if cause.split == "train")
        breaks_at_crop = failure.outcome == "broken" and failure.step == self._train.engine.chain.name_of(step)
        if not (breaks_at_crop and self._loses_links()):
            return [1.5 * radius, 2 * radius]
        worst = next(cloud.path for cloud in self._risk.clouds if cloud.split == "train")
        x0, y0, x1, y1 = self._train.engine.skeletons.summaries[self._train.paths.index(worst)].core
        covering = min(math.hypot(x1 - x0, y1 - y0) / 2, radius)
        return [0.8 * covering, 0.6 * covering]

    def _least_change(self, name: str, summary: str, step: int, key: str, values: Iterable[float]) -> Iterator[Remedy]:
        """Try each value for a step's parameter until one is enough, and yield the best."""
        config, tried = self._run.inputs.config, []
        step -= len(self._train.engine.chain.steps) - len(config.chains["train"])  # SPT may put a selection in front
        for value in values:
            try:
                override = override_for(config, self._traits.rules.generation, step, key, value)
                run = variant(self._run, config=load_config(config.source, (*config.overrides, override)))
                tried.append(self._measured(name, "override", summary.format(f"{value:g}"), override, run))
            except AuditError:  # The config has no such key to set, or the larger batch is past a limit.
                continue
            if tried[-1].per_run.against(self._risk.max_risk) == "below":
                break
        yield from sorted(tried, key=lambda remedy: remedy.per_epoch.value)[:1]

    def _loses_links(self) -> bool:
        broken = any(cause.failure.outcome == "broken" for cause in self._risk.causes)
        return broken and self._traits.rules.loses_links

    def _keep_links(self) -> Iterator[Remedy]:
        if self._loses_links():
            summary = "Make SPT 3 keep its hierarchy's links"
            yield self._measured("keep-links", "source", summary, _KEEP_LINKS, keeping_links(self._run))

    def _fix_command(self, *flags: str) -> str:
        return shlex.join(["lidaraudit", "fix", *self._fix_arguments, *flags])

    def _drop_level(self) -> Iterator[Remedy]:
        known, top = self._run.inputs.config.model_levels, self._traits.top
        if (used := known or _USUAL_MODEL_LEVELS) >= top:
            return
        levels = f"level {top}" if used + 1 == top else f"levels {used + 1} to {top}"
        why = "which the model does not use" if known else f"if the model ends at level {used}"
        summary, run = f"Remove {levels}, {why}", up_to_level(self._run, used)
        after = self._forecast(run)
        pruning = choose_pruning(run, after)
        if pruning.removed:
            summary, after = f"{summary}, and prune {_described(pruning)}", self._forecast(pruning.run)
        change = self._fix_command("--drop-level", str(used + 1))
        yield Remedy("drop-level", "data", summary, change, after.per_epoch, after.per_run)

    def _prune(self) -> Iterator[Remedy]:
        pruning = choose_pruning(self._run, self._risk)
        if pruning.removed:
            yield self._measured("prune", "data", f"Prune {_described(pruning)}", self._fix_command(), pruning.run)

    def _exclude(self) -> Iterator[Remedy]:
        """Exclude whole tiles, since SPT lists those and not their pieces. Each round takes the worst that are left."""
        tile_of = {
            file.path: parse_cloud_id(file.id)[0] for files in self._run.inputs.clouds.values() for file in files
        }
        tiles: list[str] = []
        excluded: set[Path] = set()
        after = self._risk
        for _ in range(_EXCLUSION_ROUNDS):
            if after.verdict == "below" or not after.clouds:
                break
            worst = [tile_of[cloud.path] for cloud in after.clouds if cloud.share >= after.clouds[0].share / 2]
            more = list(dict.fromkeys([*tiles, *worst]))[: max(int(_MOST_EXCLUDED * len(set(tile_of.values()))), 1)]
            paths = {path for path, tile in tile_of.items() if tile in more}
            if paths == excluded or paths >= set(self._train.paths):
                break
            try:
                after = self._forecast(variant(self._run, without=paths))
            except AuditError:  # Too few clouds are left to fill a batch.
                break
            tiles, excluded = more, paths
        if tiles:
            summary = f"Exclude {tiles[0]}" if len(tiles) == 1 else f"Exclude {len(tiles):,} tiles"
            change = (
                f"Take {', '.join(tiles)} out of the ids that your dataset's all_base_cloud_ids returns. From then on, "
                "give the training ids that are left with --clouds."
            )
            yield Remedy("exclude", "data", summary, change, after.per_epoch, after.per_run)


def _described(pruning: Pruning) -> str:
    nodes, clouds = pruning.superpoints, len(pruning.removed)
    return f"{nodes:,} isolated superpoint{'s' * (nodes > 1)} from {clouds:,} cloud{'s' * (clouds > 1)}"

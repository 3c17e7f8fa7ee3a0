"""What would lower a run's risk, each with the risk measured after it, cheapest first."""

import math
import shlex
import time
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from attrs import evolve

from lidaraudit.errors import AuditError
from lidaraudit.progress import Progress
from lidaraudit.repair.choose import Pruning, choose_pruning
from lidaraudit.repair.variants import Variants
from lidaraudit.replay.inputs import RunInputs
from lidaraudit.replay.prepare import PreparedRun, prepare_run
from lidaraudit.results.risk import Remedy, RemedyKind, RiskResult
from lidaraudit.risk.forecast import forecast
from lidaraudit.settings.options import Settings
from lidaraudit.skeleton.crops import HopCrop, RadiusCrop
from lidaraudit.spt.config.load import load_config, override_for
from lidaraudit.spt.dataset.files import split_id

_PRECISION, _EFFORT = 0.2, 0.1  # a remedy needs only its order of magnitude
_USUAL_MODEL_LEVELS = 2
_EXCLUSION_ROUNDS = 3
_MOST_EXCLUDED = 0.25  # of the clouds; the first is always tried
_DROP_LAST = "In src/datamodules/base.py, pass drop_last=True to the DataLoader that train_dataloader() returns."
_KEEP_LINKS = (
    "In NAG.select (src/data/nag.py), put `if sub_super is not None:` before `data_list[i].super_index = sub_super`, "
    "and `if super_sub is not None:` before `data_list[i].sub = super_sub`."
)


def _pruned(choice: Pruning) -> str:
    nodes, clouds = sum(map(len, choice.removed.values())), len(choice.removed)
    return f"{nodes:,} isolated superpoint{'s' * (nodes > 1)} from {clouds:,} cloud{'s' * (clouds > 1)}"


class Remedies:
    def __init__(
        self, variants: Variants, risk: RiskResult, settings: Settings, inputs: Sequence[str], progress: Progress
    ) -> None:
        """`inputs` are the arguments that give `lidaraudit fix` the same clouds and config, and a folder to write."""
        self._variants, self._risk, self._inputs, self._progress = variants, risk, inputs, progress
        self._settings = evolve(
            settings, precision=max(settings.precision, _PRECISION), effort=settings.effort * _EFFORT
        )
        self._asked = settings
        self._train = variants.run.by_split["train"]
        self._traits = self._train.engine.chain.traits

    def __iter__(self) -> Iterator[Remedy]:
        if any(cause.split == "train" for cause in self._risk.causes):
            yield from self._drop_last()
            yield from self._change_crops()
            yield from self._keep_links()
        yield from self._drop_level()
        yield from self._prune()
        yield from self._exclude()

    def _forecast(self, run: PreparedRun) -> RiskResult:
        result = forecast(run, self._risk.epochs, self._settings, self._report, mapped=False)
        if result.interrupted:
            raise KeyboardInterrupt
        return result

    def _report(self, _: str, done: int, total: int) -> None:
        self._progress("Measuring remedies", done, total)

    def _measured(self, name: str, kind: RemedyKind, summary: str, change: str, run: PreparedRun) -> Remedy:
        after = self._forecast(run)
        return Remedy(name, kind, summary, change, after.per_epoch, after.per_run)

    def _drop_last(self) -> Iterator[Remedy]:
        schedule = self._train.schedule
        if schedule.steps > 1 and schedule.last_batch < schedule.batch_size:
            run = self._variants.made(settings=evolve(self._asked, drop_last=True))
            yield self._measured("drop-last", "source", "Drop the short last batch", _DROP_LAST, run)

    def _change_crops(self) -> Iterator[Remedy]:
        crops = (pair for pair in self._train.engine.chain.crops() if pair[1].is_local)
        step, crop = next(crops, (0, None))
        if not isinstance(crop, RadiusCrop | HopCrop):
            return
        yield from self._least_change("more-crops", "Take {} crops", step, "k", (2 * crop.draw.k, 4 * crop.draw.k))
        if isinstance(crop, HopCrop):
            yield from self._least_change("radius", "Crop {} hops out", step, "hops", (crop.hops + 1, crop.hops + 3))
            return
        radii = [float(f"{radius:.2g}") for radius in self._radii(step, crop.radius)]
        yield from self._least_change("radius", "Crop with a radius of {}", step, "r", radii)

    def _radii(self, step: int, radius: float) -> list[float]:
        """Larger ones, unless the worst of it is SPT 3 breaking on crops that cover their cloud."""
        failure = next(cause.failure for cause in self._risk.causes if cause.split == "train")
        if not self._loses_links() or (failure.outcome, failure.step) != (
            "broken",
            self._train.engine.chain.name_of(step),
        ):
            return [1.5 * radius, 2 * radius]
        worst = next(cloud.path for cloud in self._risk.clouds if cloud.split == "train")
        x0, y0, x1, y1 = self._train.engine.skeletons.summaries[self._train.paths.index(worst)].core
        covering = min(math.hypot(x1 - x0, y1 - y0) / 2, radius)
        return [0.8 * covering, 0.6 * covering]

    def _least_change(self, name: str, summary: str, step: int, key: str, values: Iterable[float]) -> Iterator[Remedy]:
        """The first value that is enough, or else the best."""
        config, tried = self._variants.run.inputs.config, []
        for value in values:
            try:
                override = override_for(config, self._traits.rules.generation, step, key, value)
                run = self._variants.made(config=load_config(config.source, (*config.overrides, override)))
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
            yield self._measured("keep-links", "source", summary, _KEEP_LINKS, self._variants.keeping_links())

    def _fix(self, *flags: str) -> str:
        return shlex.join(["lidaraudit", "fix", *self._inputs, *flags])

    def _drop_level(self) -> Iterator[Remedy]:
        known, top = self._variants.run.inputs.config.model_levels, self._traits.top
        if (used := known or _USUAL_MODEL_LEVELS) < top:
            levels = f"level {top}" if used + 1 == top else f"levels {used + 1} to {top}"
            summary = f"Remove {levels}, " + (
                "which the model does not use" if known else f"if the model ends at level {used}"
            )
            start = self._forecast(self._variants.up_to_level(used))
            choice = choose_pruning(self._variants, start, self._asked, self._report, used)
            summary += f", and prune {_pruned(choice)}" if choice.removed else ""
            after = self._forecast(choice.run) if choice.removed else start
            change = self._fix("--drop-level", str(used + 1))
            yield Remedy("drop-level", "data", summary, change, after.per_epoch, after.per_run)

    def _prune(self) -> Iterator[Remedy]:
        choice = choose_pruning(self._variants, self._risk, self._asked, self._report)
        if choice.removed:
            yield self._measured("prune", "data", f"Prune {_pruned(choice)}", self._fix(), choice.run)

    def _exclude(self) -> Iterator[Remedy]:
        """Whole tiles, since SPT lists those and not their pieces. Each round takes the worst of what is left."""
        files = {
            file.path: split_id(file.id)[0] for files in self._variants.run.inputs.clouds.values() for file in files
        }
        tiles: list[str] = []
        excluded: set[Path] = set()
        after = self._risk
        for _ in range(_EXCLUSION_ROUNDS):
            if after.verdict == "below" or not after.clouds:
                break
            worst = [files[cloud.path] for cloud in after.clouds if cloud.share >= after.clouds[0].share / 2]
            more = list(dict.fromkeys([*tiles, *worst]))[: max(int(_MOST_EXCLUDED * len(set(files.values()))), 1)]
            paths = {path for path, tile in files.items() if tile in more}
            if paths == excluded or paths >= set(self._train.paths):
                break
            try:
                after = self._forecast(self._variants.made(without=paths))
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


def forecast_with_remedies(inputs: RunInputs, fix_arguments: Sequence[str] = ()) -> RiskResult:
    """Forecast a run's risk and, when it may be too high, measure what would lower it."""
    began, settings, run = time.perf_counter(), inputs.settings, prepare_run(inputs)
    result = forecast(run, inputs.epochs, settings, inputs.progress, last_batches=run.other_last_batches)
    if (
        settings.remedies
        and result.clouds
        and result.training_clouds
        and result.verdict != "below"
        and not result.interrupted
    ):
        try:
            for remedy in Remedies(Variants(run), result, settings, fix_arguments, inputs.progress):
                result = replace(result, remedies=(*result.remedies, remedy))
        except KeyboardInterrupt:
            result = replace(result, interrupted=True)
    return replace(result, seconds=time.perf_counter() - began)

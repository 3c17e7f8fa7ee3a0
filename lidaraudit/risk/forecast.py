"""Forecast a whole run: every epoch of training and validation, and the test at its end."""

import time
from collections.abc import Iterator, Sequence
from dataclasses import replace

from lidaraudit.progress import Progress, quiet
from lidaraudit.replay.stage import Stages
from lidaraudit.results.risk import CauseRisk, Chance, CloudRisk, RiskResult
from lidaraudit.risk.centres import dangerous_centres, outline
from lidaraudit.risk.estimate import Estimate, Estimator
from lidaraudit.risk.last_batches import riskier_last_batch
from lidaraudit.risk.options import RiskOptions

_SMALLEST = 1e-15  # no bound is reported as lower: the engine itself follows SPT no more closely
_MAP_WORK = 30_000_000
_LEAST_MAPPED_SHARE = 0.01


def forecast(
    stages: Stages,
    epochs: int,
    options: RiskOptions | None = None,
    progress: Progress = quiet,
    *,
    mapped: bool = True,
    last_batches: Sequence[int] = (),
) -> RiskResult:
    """With no remedies. Ctrl-C gives what is known so far. `mapped` also finds each cloud's dangerous centres.

    `last_batches` are other sizes that the last batch may have. They are forecast when the run as counted is below.
    """
    began, options = time.perf_counter(), options or RiskOptions()
    estimates = {split: Estimate(stage) for split, stage in stages.by_split.items()}
    passes = {split: 1 if split == "test" else epochs for split in estimates}
    interrupted = False
    try:
        for split in sorted(estimates, key="train".__eq__):  # the others are quick, so Ctrl-C finds them done
            limit = Chance(options.max_risk).repeated(1 / passes[split]).estimate
            Estimator(estimates[split], limit, options, progress).run()
    except KeyboardInterrupt:
        interrupted = True
    result = _result(estimates, passes, epochs, options.max_risk)
    clouds = list(result.clouds)
    try:
        if result.verdict == "below" and "train" in estimates and not interrupted:
            evaluation = _chances({split: each for split, each in estimates.items() if split != "train"}, epochs)[1]
            other = riskier_last_batch(estimates["train"], last_batches, evaluation, epochs, options, progress)
            result = replace(result, other_last_batch=other)
        for at, cloud in _mapped(clouds, estimates, options) if mapped and not interrupted else ():
            clouds[at] = cloud
            progress("Mapping dangerous centres", at + 1, len(clouds))
    except KeyboardInterrupt:
        interrupted = True
    return replace(
        result,
        clouds=tuple(clouds),
        batch_size=stages.config.batch_size,
        seed=stages.options.seed,
        interrupted=interrupted,
        findings=tuple(stages.findings),
        not_checked=tuple(stages.not_checked),
        seconds=time.perf_counter() - began,
    )


def _chances(estimates: dict[str, Estimate], epochs: int) -> tuple[Chance, Chance]:
    """Of a crash in one epoch of those splits, and in the whole run."""
    per_epoch = Chance(high=_SMALLEST)
    for split, estimate in estimates.items():
        per_epoch = per_epoch if split == "test" else per_epoch.either(estimate.per_epoch())
    test = estimates["test"].per_epoch() if "test" in estimates else Chance()
    return per_epoch, per_epoch.repeated(epochs).either(test)


def _result(estimates: dict[str, Estimate], passes: dict[str, int], epochs: int, max_risk: float) -> RiskResult:
    per_epoch, per_run = _chances(estimates, epochs)
    clouds: list[CloudRisk] = []
    causes: list[CauseRisk] = []
    for split, estimate in estimates.items():
        by_cloud, by_cause = estimate.blame()
        paths = estimate.stage.paths
        clouds += [CloudRisk(paths[cloud], split, rate * passes[split]) for cloud, rate in by_cloud.items()]
        causes += [CauseRisk(split, failure, rate * passes[split]) for failure, rate in by_cause.items()]
    total, train = sum(cause.share for cause in causes), estimates.get("train")
    silent = train.rate(silent=True) if train else Chance()
    return RiskResult(
        epochs,
        max_risk,
        per_epoch,
        per_run,
        silent=replace(silent, high=max(silent.high, _SMALLEST)),
        calculated=max(train.survey.bound, _SMALLEST) if train and train.survey and train.survey.bound < 1 else None,
        trials=sum(estimate.trials for estimate in estimates.values()),
        clouds=tuple(replace(each, share=each.share / total) for each in sorted(clouds, key=lambda each: -each.share)),
        causes=tuple(replace(each, share=each.share / total) for each in sorted(causes, key=lambda each: -each.share)),
        training_clouds=len(train.stage.paths) if train else 0,
        last_batch=train.stage.schedule.last_batch if train else 0,
    )


def _mapped(
    clouds: list[CloudRisk], estimates: dict[str, Estimate], options: RiskOptions
) -> Iterator[tuple[int, CloudRisk]]:
    for at, cloud in enumerate(clouds):
        if at and cloud.share < _LEAST_MAPPED_SHARE:
            return
        estimate = estimates[cloud.split]
        stage, cells = estimate.stage, estimate.survey.cells if estimate.survey else None
        number = stage.paths.index(cloud.path)
        if centres := dangerous_centres(stage, number, cells, _MAP_WORK * options.effort * max(cloud.share, 0.05)):
            yield at, replace(cloud, centres=centres, outline=outline(stage, number))

"""Forecast a whole run: every epoch of training and validation, and the test at its end."""

import time
from collections.abc import Iterator, Sequence
from dataclasses import replace

from attrs import evolve

from lidaraudit.progress import Progress, quiet
from lidaraudit.replay.prepare import PreparedRun
from lidaraudit.results.risk import CauseRisk, Chance, CloudRisk, LastBatchRisk, RiskResult
from lidaraudit.risk.centres import cloud_outline, dangerous_centres
from lidaraudit.risk.estimate import Estimator, SplitEstimate
from lidaraudit.settings.options import Settings

_SMALLEST = 1e-15  # no bound is reported as lower: the engine itself follows SPT no more closely
_MAP_WORK = 30_000_000
_LEAST_MAPPED_SHARE = 0.01

_PRECISION = 0.1  # the verdict matters here, more than the figure


def forecast(
    run: PreparedRun,
    epochs: int,
    settings: Settings | None = None,
    progress: Progress = quiet,
    *,
    mapped: bool = True,
    last_batches: Sequence[int] = (),
) -> RiskResult:
    """With no remedies. Ctrl-C gives what is known so far. `mapped` also finds each cloud's dangerous centres.

    `last_batches` are other sizes that the last batch may have. They are forecast when the run as counted is below.
    """
    began, settings = time.perf_counter(), settings or run.inputs.settings
    estimates = {split: SplitEstimate(prepared) for split, prepared in run.by_split.items()}
    passes = {split: 1 if split == "test" else epochs for split in estimates}
    interrupted = False
    try:
        for split in sorted(estimates, key="train".__eq__):  # the others are quick, so Ctrl-C finds them done
            limit = Chance(settings.max_risk).repeated(1 / passes[split]).estimate
            Estimator(estimates[split], limit, settings, progress).run()
    except KeyboardInterrupt:
        interrupted = True
    result = _result(estimates, passes, epochs, settings.max_risk)
    clouds = list(result.clouds)
    try:
        if result.verdict == "below" and "train" in estimates and not interrupted:
            evaluation = _chances({split: each for split, each in estimates.items() if split != "train"}, epochs)[1]
            other = riskier_last_batch(estimates["train"], last_batches, evaluation, epochs, settings, progress)
            result = replace(result, other_last_batch=other)
        for at, cloud in _mapped(clouds, estimates, settings) if mapped and not interrupted else ():
            clouds[at] = cloud
            progress("Mapping dangerous centres", at + 1, len(clouds))
    except KeyboardInterrupt:
        interrupted = True
    return replace(
        result,
        clouds=tuple(clouds),
        batch_size=run.inputs.config.batch_size,
        seed=run.inputs.settings.seed,
        interrupted=interrupted,
        findings=tuple(run.notes.findings),
        not_checked=tuple(run.notes.not_checked),
        effort=settings.effort,
        unrun_chains=tuple(run.notes.unknowns),
        seconds=time.perf_counter() - began,
    )


def _chances(estimates: dict[str, SplitEstimate], epochs: int) -> tuple[Chance, Chance]:
    """Of a crash in one epoch of those splits, and in the whole run."""
    per_epoch = Chance(high=_SMALLEST)
    for split, estimate in estimates.items():
        per_epoch = per_epoch if split == "test" else per_epoch.either(estimate.per_epoch())
    test = estimates["test"].per_epoch() if "test" in estimates else Chance()
    return per_epoch, per_epoch.repeated(epochs).either(test)


def _result(estimates: dict[str, SplitEstimate], passes: dict[str, int], epochs: int, max_risk: float) -> RiskResult:
    per_epoch, per_run = _chances(estimates, epochs)
    clouds: list[CloudRisk] = []
    causes: list[CauseRisk] = []
    for split, estimate in estimates.items():
        by_cloud, by_cause = estimate.blame()
        paths = estimate.prepared.paths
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
        training_clouds=len(train.prepared.paths) if train else 0,
        last_batch=train.prepared.schedule.last_batch if train else 0,
    )


def _mapped(
    clouds: list[CloudRisk], estimates: dict[str, SplitEstimate], settings: Settings
) -> Iterator[tuple[int, CloudRisk]]:
    for at, cloud in enumerate(clouds):
        if at and cloud.share < _LEAST_MAPPED_SHARE:
            return
        estimate = estimates[cloud.split]
        prepared, cells = estimate.prepared, estimate.survey.cells if estimate.survey else None
        number = prepared.paths.index(cloud.path)
        if centres := dangerous_centres(prepared, number, cells, _MAP_WORK * settings.effort * max(cloud.share, 0.05)):
            yield at, replace(cloud, centres=centres, outline=cloud_outline(prepared, number))


def riskier_last_batch(
    train: SplitEstimate,
    sizes: Sequence[int],
    evaluation: Chance,
    epochs: int,
    settings: Settings,
    progress: Progress,
) -> LastBatchRisk | None:
    """The first of `sizes` with which the run is not shown to be below the limit.

    `train` is of the run as counted, and its full batches may get more tries. `evaluation` is the chance that
    validation or the test crashes.
    """
    prepared, schedule, survey = train.prepared, train.prepared.schedule, train.survey
    room = (settings.max_risk - evaluation.high) / (1 - evaluation.high) if evaluation.high < 1 else 1
    limit, rough = Chance(room).repeated(1 / epochs).estimate, max(settings.precision, _PRECISION)
    full = [sample for sample in train.samples if sample.stratum.distribution.width == schedule.batch_size]
    for size in sizes:
        if schedule.drop_last or not 0 < size <= min(schedule.batch_size, schedule.dealt):
            continue  # no shorter list has such a batch
        estimate = SplitEstimate(replace(prepared, schedule=schedule.last_batches_of(size)))
        Estimator(estimate, limit, evolve(settings, precision=rough), progress).decide(full, survey)
        per_run = estimate.per_epoch().repeated(epochs).either(evaluation)
        if per_run.against(settings.max_risk) != "below":
            blame, _ = replace(estimate, samples=estimate.samples[len(full) :]).blame()
            return LastBatchRisk(size, per_run, prepared.paths[max(blame, key=blame.__getitem__)] if blame else None)
        survey = estimate.survey or survey
    return None

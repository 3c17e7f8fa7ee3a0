"""Forecasts a whole run: every epoch of training and validation, and the test at its end."""

import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

from attrs import evolve

from lidaraudit.replay.inputs import RunInputs
from lidaraudit.replay.prepare import PreparedRun
from lidaraudit.results.risk import CauseRisk, Chance, CloudRisk, LastBatchRisk, RiskResult
from lidaraudit.risk.centres import cloud_outline, dangerous_centres
from lidaraudit.risk.estimate import Estimator, SplitEstimate

_SMALLEST = 1e-15  # no bound is reported as lower: the engine itself follows SPT no more closely
_MAP_WORK = 30_000_000
_LEAST_MAPPED_SHARE = 0.01
_LAST_BATCH_PRECISION = 0.1  # the verdict matters there, more than the figure


def forecast(run: PreparedRun, *, map_centres: bool = True, last_batches: Sequence[int] = ()) -> RiskResult:
    """The run's chance of a crash, and the clouds and causes behind it. Ctrl-C gives what is known so far.

    `map_centres` also finds each cloud's dangerous centres. `last_batches` are other sizes that training's last batch
    may have. They are forecast too, when the run is below the limit with the size that was counted.
    """
    began, inputs, settings = time.perf_counter(), run.inputs, run.inputs.settings
    estimates = {split: SplitEstimate(prepared) for split, prepared in run.by_split.items()}
    passes = {split: 1 if split == "test" else inputs.epochs for split in estimates}
    interrupted = False
    try:
        for split in sorted(estimates, key="train".__eq__):  # the others are quick, so Ctrl-C finds them done
            limit = epoch_limit(settings.max_risk, passes[split])
            Estimator(estimates[split], limit, settings, inputs.progress).run()
    except KeyboardInterrupt:
        interrupted = True
    result = _result(run, estimates, passes)
    clouds = list(result.clouds)
    try:
        if result.verdict == "below" and "train" in estimates and not interrupted:
            result = replace(result, other_last_batch=_riskier_last_batch(inputs, estimates, last_batches))
        if map_centres and not interrupted:
            for at, cloud in _with_centres(result.clouds, estimates, settings.effort):
                clouds[at] = cloud
                inputs.progress("Mapping dangerous centres", at + 1, len(clouds))
    except KeyboardInterrupt:
        interrupted = True
    return replace(result, clouds=tuple(clouds), interrupted=interrupted, seconds=time.perf_counter() - began)


def epoch_limit(max_risk: float, epochs: int) -> float:
    """The chance of a crash per epoch at which that many epochs reach `max_risk`."""
    return Chance(max_risk).repeated(1 / epochs).estimate


def _chances(estimates: Mapping[str, SplitEstimate], epochs: int) -> tuple[Chance, Chance]:
    """The chance of a crash in one epoch of those splits, and in the whole run."""
    per_epoch = Chance(high=_SMALLEST)
    for split, estimate in estimates.items():
        if split != "test":
            per_epoch = per_epoch.either(estimate.per_epoch())
    test = estimates["test"].per_epoch() if "test" in estimates else Chance()
    return per_epoch, per_epoch.repeated(epochs).either(test)


def _result(run: PreparedRun, estimates: Mapping[str, SplitEstimate], passes: Mapping[str, int]) -> RiskResult:
    inputs, train = run.inputs, estimates.get("train")
    clouds: list[CloudRisk] = []
    causes: list[CauseRisk] = []
    for split, estimate in estimates.items():
        by_cloud, by_cause = estimate.blame()
        paths = estimate.prepared.paths
        clouds += [CloudRisk(paths[cloud], split, rate * passes[split]) for cloud, rate in by_cloud.items()]
        causes += [CauseRisk(split, failure, rate * passes[split]) for failure, rate in by_cause.items()]
    total = sum(cause.share for cause in causes)  # the crashes expected in the run, of which shares are taken below
    silent = train.rate(silent=True) if train else Chance()
    bound = train.calculated.bound if train and train.calculated else 1
    return RiskResult(
        inputs.epochs,
        inputs.settings.max_risk,
        *_chances(estimates, inputs.epochs),
        silent=replace(silent, high=max(silent.high, _SMALLEST)),
        calculated=max(bound, _SMALLEST) if bound < 1 else None,
        trials=sum(estimate.batches_run for estimate in estimates.values()),
        clouds=tuple(replace(each, share=each.share / total) for each in sorted(clouds, key=lambda each: -each.share)),
        causes=tuple(replace(each, share=each.share / total) for each in sorted(causes, key=lambda each: -each.share)),
        training_clouds=len(train.prepared.paths) if train else 0,
        batch_size=inputs.config.batch_size,
        last_batch=train.prepared.schedule.last_batch if train else 0,
        seed=inputs.settings.seed,
        findings=tuple(run.notes.findings),
        not_checked=tuple(run.notes.not_checked),
        effort=inputs.settings.effort,
        unrun_chains=tuple(run.notes.unknowns),
    )


def _with_centres(
    clouds: Sequence[CloudRisk], estimates: Mapping[str, SplitEstimate], effort: float
) -> Iterator[tuple[int, CloudRisk]]:
    """The worst clouds with their dangerous centres filled in, each with its place in `clouds`."""
    for at, cloud in enumerate(clouds):
        if at and cloud.share < _LEAST_MAPPED_SHARE:
            return
        estimate = estimates[cloud.split]
        prepared, cells = estimate.prepared, estimate.calculated.cells if estimate.calculated else None
        number = prepared.paths.index(cloud.path)
        if centres := dangerous_centres(prepared, number, cells, _MAP_WORK * effort * max(cloud.share, 0.05)):
            yield at, replace(cloud, centres=centres, outline=cloud_outline(prepared, number))


def _riskier_last_batch(
    inputs: RunInputs, estimates: Mapping[str, SplitEstimate], sizes: Sequence[int]
) -> LastBatchRisk | None:
    """The first of `sizes` with which the run is not shown to be below the limit.

    SPT's list of clouds may be shorter than the folder, and a smaller last batch fails more easily. Only that batch is
    estimated again. The samples of the full batches are reused, and may get more trials.
    """
    train, epochs, max_risk = estimates["train"], inputs.epochs, inputs.settings.max_risk
    prepared, schedule, calculated = train.prepared, train.prepared.schedule, train.calculated
    _, evaluation = _chances({split: each for split, each in estimates.items() if split != "train"}, epochs)
    left_for_training = (max_risk - evaluation.high) / (1 - evaluation.high) if evaluation.high < 1 else 1
    limit = epoch_limit(left_for_training, epochs)
    rough = evolve(inputs.settings, precision=max(inputs.settings.precision, _LAST_BATCH_PRECISION))
    full = [sample for sample in train.samples if sample.stratum.distribution.width == schedule.batch_size]
    for size in sizes:
        if schedule.drop_last or not 0 < size <= min(schedule.batch_size, schedule.dealt):
            continue  # no shorter list has such a batch
        estimate = SplitEstimate(replace(prepared, schedule=schedule.last_batches_of(size)))
        Estimator(estimate, limit, rough, inputs.progress).run_until_below(full, calculated)
        per_run = estimate.per_epoch().repeated(epochs).either(evaluation)
        if per_run.against(max_risk) != "below":
            blame, _ = replace(estimate, samples=estimate.samples[len(full) :]).blame()
            return LastBatchRisk(size, per_run, prepared.paths[max(blame, key=blame.__getitem__)] if blame else None)
        calculated = estimate.calculated or calculated
    return None

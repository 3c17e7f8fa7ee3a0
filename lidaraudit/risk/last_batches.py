"""The risk of a run whose last batch has another size, as when SPT lists fewer clouds than the folder holds."""

from collections.abc import Sequence
from dataclasses import replace

from lidaraudit.progress import Progress
from lidaraudit.results.risk import Chance, LastBatchRisk
from lidaraudit.risk.estimate import Estimate, Estimator
from lidaraudit.risk.options import RiskOptions

_PRECISION = 0.1  # the verdict matters here, more than the figure


def riskier_last_batch(
    train: Estimate, sizes: Sequence[int], evaluation: Chance, epochs: int, options: RiskOptions, progress: Progress
) -> LastBatchRisk | None:
    """The first of `sizes` with which the run is not shown to be below the limit.

    `train` is of the run as counted, and its full batches may get more tries. `evaluation` is the chance that
    validation or the test crashes.
    """
    stage, schedule, survey = train.stage, train.stage.schedule, train.survey
    room = (options.max_risk - evaluation.high) / (1 - evaluation.high) if evaluation.high < 1 else 1
    limit, rough = Chance(room).repeated(1 / epochs).estimate, max(options.precision, _PRECISION)
    full = [sample for sample in train.samples if sample.stratum.deal.width == schedule.batch_size]
    for size in sizes:
        if schedule.drop_last or not 0 < size <= min(schedule.batch_size, schedule.dealt):
            continue  # no shorter list has such a batch
        estimate = Estimate(replace(stage, schedule=schedule.last_batches_of(size)))
        Estimator(estimate, limit, replace(options, precision=rough), progress).decide(full, survey)
        per_run = estimate.per_epoch().repeated(epochs).either(evaluation)
        if per_run.against(options.max_risk) != "below":
            blame, _ = replace(estimate, samples=estimate.samples[len(full) :]).blame()
            return LastBatchRisk(size, per_run, stage.paths[max(blame, key=blame.__getitem__)] if blame else None)
        survey = estimate.survey or survey
    return None

"""Forecast a dataset's risk, and measure what would lower it."""

import time
from collections.abc import Sequence
from dataclasses import replace

from lidaraudit.config.training import TrainingConfig
from lidaraudit.progress import Progress, quiet
from lidaraudit.replay.options import ReplayOptions
from lidaraudit.replay.stage import prepare_stages
from lidaraudit.replay.store import SkeletonStore
from lidaraudit.results.risk import RiskResult
from lidaraudit.risk.forecast import forecast
from lidaraudit.risk.options import RiskOptions
from lidaraudit.risk.remedies import Remedies
from lidaraudit.risk.variants import Variants


def forecast_dataset(
    store: SkeletonStore,
    config: TrainingConfig,
    options: ReplayOptions,
    risk: RiskOptions | None = None,
    progress: Progress = quiet,
    inputs: Sequence[str] = (),
) -> RiskResult:
    """`inputs` are the arguments of the `lidaraudit fix` that the remedies print."""
    began, risk, epochs = time.perf_counter(), risk or RiskOptions(), options.epochs_of(config)
    stages = prepare_stages(store, config, options, progress)
    result = forecast(stages, epochs, risk, progress, last_batches=stages.other_last_batches)
    if risk.remedies and result.clouds and result.training_clouds and result.verdict != "below":
        try:
            for remedy in (
                () if result.interrupted else Remedies(Variants(store, stages), result, risk, inputs, progress)
            ):
                result = replace(result, remedies=(*result.remedies, remedy))
        except KeyboardInterrupt:
            result = replace(result, interrupted=True)
    return replace(result, seconds=time.perf_counter() - began, effort=risk.effort, unrun_chains=tuple(stages.unknowns))

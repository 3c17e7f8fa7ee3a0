"""Forecast a dataset's risk, and measure what would lower it."""

from contextlib import ExitStack

from lidaraudit.config.training import TrainingConfig
from lidaraudit.dataset.files import Dataset
from lidaraudit.progress import Progress, quiet
from lidaraudit.replay.options import ReplayOptions
from lidaraudit.replay.run import planned_epochs
from lidaraudit.replay.stage import prepare_stages
from lidaraudit.replay.store import SkeletonStore
from lidaraudit.results.risk import RiskResult
from lidaraudit.risk.forecast import forecast
from lidaraudit.risk.options import RiskOptions


def forecast_dataset(
    dataset: Dataset,
    config: TrainingConfig,
    options: ReplayOptions,
    risk: RiskOptions | None = None,
    progress: Progress = quiet,
    store: SkeletonStore | None = None,
) -> RiskResult:
    risk, epochs = risk or RiskOptions(), planned_epochs(config, options)
    with ExitStack() as stack:
        store = store or stack.enter_context(SkeletonStore(dataset, config, options))
        stages = prepare_stages(store, config, options, progress)
        return forecast(stages, epochs, risk, progress)

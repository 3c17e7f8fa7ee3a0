"""A whole replay: the training epochs, one pass of validation and test, and the cases."""

import time
from collections.abc import Iterator
from contextlib import ExitStack
from typing import Literal

from lidaraudit.chain.batches import Trials
from lidaraudit.config.training import TrainingConfig
from lidaraudit.dataset.files import Dataset
from lidaraudit.errors import AuditError
from lidaraudit.findings import Finding
from lidaraudit.progress import Progress, quiet
from lidaraudit.replay.cases import make_cases
from lidaraudit.replay.engine import Failed
from lidaraudit.replay.options import MAX_EPOCHS, ReplayOptions
from lidaraudit.replay.stage import Stage, Stages, prepare_stages
from lidaraudit.replay.store import SkeletonStore
from lidaraudit.replay.tally import FailedBatch, Tallier
from lidaraudit.results.replay import ReplayResult

Stop = Literal["", "fail-fast", "interrupted"]

_PLANNED_AT_ONCE = 1 << 16
_SECONDS_PER_CHUNK = 0.5  # between updates of the progress bar


def replay_dataset(
    dataset: Dataset,
    config: TrainingConfig,
    options: ReplayOptions,
    progress: Progress = quiet,
    store: SkeletonStore | None = None,
) -> ReplayResult:
    """Once batches are running, Ctrl-C gives what was found so far."""
    began, epochs = time.perf_counter(), planned_epochs(config, options)
    with ExitStack() as stack:
        store = store or stack.enter_context(SkeletonStore(dataset, config, options))
        stages = prepare_stages(store, config, options, progress)
        talliers = {split: Tallier(stage.paths, stage.schedule.sizes) for split, stage in stages.by_split.items()}
        stopped = _run_stages(stages, talliers, epochs, progress)
        found = [pair for tallier in talliers.values() for pair in tallier.causes()]
        causes, cases = make_cases(stages, sorted(found, key=lambda pair: pair[0].failure.silent))
        _note_changes(stages, store)
    train = talliers.pop("train", Tallier((), ()))
    stage = stages.by_split.get("train")
    stages.not_checked += [f"The {split} chain was not run." for split, each in talliers.items() if not each.batches]
    return ReplayResult(
        seed=options.seed,
        device=str(stages.device),
        generation=next((each.engine.chain.setting.rules.generation for each in stages.by_split.values()), 0),
        batching=options.batching,
        batch_size=config.batch_size,
        processes=config.processes,
        last_batch=stage.schedule.last_batch if stage else 0,
        epochs_planned=epochs,
        epochs=-(-train.batches // stage.schedule.per_epoch) if stage else 0,
        stopped=stopped,
        train=train.tally(),
        evaluation={split: tallier.tally() for split, tallier in talliers.items()},
        crashed_epochs=train.crashed_epochs,
        clouds=tuple(train.clouds()),
        causes=tuple(causes),
        cases=tuple(cases),
        findings=tuple(stages.findings),
        not_checked=tuple(stages.not_checked),
        seconds=time.perf_counter() - began,
    )


def planned_epochs(config: TrainingConfig, options: ReplayOptions) -> int:
    epochs = options.epochs or config.max_epochs
    if not epochs or epochs < 1:
        raise AuditError(f"{config.source} does not set trainer.max_epochs. Say how many to replay with --epochs.")
    if epochs > MAX_EPOCHS:
        raise AuditError(f"{epochs:,} epochs is more than the limit of {MAX_EPOCHS:,}.")
    return epochs


def _run_stages(stages: Stages, talliers: dict[str, Tallier], epochs: int, progress: Progress) -> Stop:
    try:
        for split, stage in stages.by_split.items():
            passes = epochs if split == "train" else 1
            for first, trials, failures in _chunks(stage, passes):
                stop = bool(failures) and stages.options.fail_fast
                if stop:
                    trials, failures = trials[: failures[0].trial + 1], failures[:1]
                _record(talliers[split], stage, first, trials, failures)
                progress(f"Replaying {split}", first + len(trials), passes * stage.schedule.per_epoch)
                if stop:
                    return "fail-fast"
    except KeyboardInterrupt:
        return "interrupted"
    return ""


def _chunks(stage: Stage, epochs: int) -> Iterator[tuple[int, Trials, list[Failed]]]:
    """Runs of batches in order, each with the number of its first batch and its failures."""
    size = 64
    for first, block in stage.schedule.blocks(epochs, _PLANNED_AT_ONCE):
        done = 0
        while done < len(block):
            began, trials = time.perf_counter(), block[done : done + size]
            failures = stage.engine.failures(trials)
            fitting = int(len(trials) * _SECONDS_PER_CHUNK / (time.perf_counter() - began))
            size = max(min(fitting, 8 * size), size // 2, 1)
            yield first + done, trials, failures
            done += len(trials)


def _record(tallier: Tallier, stage: Stage, first: int, trials: Trials, failures: list[Failed]) -> None:
    clouds = trials.clouds.numpy()
    tallier.add_batches(clouds)
    for failed in failures:
        epoch, batch = divmod(first + failed.trial, stage.schedule.per_epoch)
        members = tuple(cloud for cloud in clouds[failed.trial].tolist() if cloud >= 0)
        tallier.add_failure(FailedBatch(stage.split, epoch, batch, members, failed.failure, failed.centres))


def _note_changes(stages: Stages, store: SkeletonStore) -> None:
    for path in dict.fromkeys(path for stage in stages.by_split.values() for path in stage.paths):
        if store.changed(path):
            message = "It changed or vanished during the replay, which saw its earlier content."
            stages.findings.append(Finding("unreadable-file", "error", path, message, advice="Run it again."))

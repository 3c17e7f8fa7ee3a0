"""What a replay counted and what it left out, whether lidaraudit's model ran its batches or the user's SPT."""

from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from lidaraudit.config.training import TrainingConfig
from lidaraudit.errors import AuditError
from lidaraudit.findings import Finding
from lidaraudit.formats.pack import Pack
from lidaraudit.formats.skeleton import Flaw
from lidaraudit.replay.epochs import Schedule
from lidaraudit.replay.options import ReplayOptions
from lidaraudit.replay.tally import FailedBatch, Tallier
from lidaraudit.results.replay import Cause, ReplayResult

REMAKE = "Delete it, and SPT will make it again from its raw tile."


def flaw_findings(flaws: Mapping[Path, Flaw], pack: Pack) -> list[Finding]:
    """A cloud without superpoints is a fault only beside others that have them."""
    hollow = [path for path, flaw in flaws.items() if flaw.check == "nothing-to-replay"]
    if hollow and not pack.entries:
        raise AuditError(f"There is nothing to replay in {hollow[0]}. {flaws[hollow[0]].message}")
    return [
        Finding("collate-mismatch" if path in hollow else flaw.check, "error", path, flaw.message, advice=REMAKE)
        for path, flaw in sorted(flaws.items())
    ]


def lost_clouds(split: str, usable: int, listed: int) -> list[str]:
    lost = f"{listed - usable:,} of {listed:,} {split} clouds could not be replayed"
    return [f"{lost}, so the batches are not those that training would make."] if usable < listed else []


def schedule_of(split: str, sizes: Sequence[int], config: TrainingConfig, options: ReplayOptions) -> Schedule:
    schedule = Schedule.of(split, sizes, config, options)
    if not schedule.steps:
        raise AuditError(
            f"--drop-last leaves no batch: {schedule.dealt} clouds do not fill one of {config.batch_size}."
        )
    return schedule


def crashes_first(talliers: Iterable[Tallier]) -> list[tuple[Cause, FailedBatch]]:
    return sorted((pair for tallier in talliers for pair in tallier.causes()), key=lambda pair: pair[0].failure.silent)


def result_of(
    talliers: Mapping[str, Tallier],
    schedule: Schedule | None,
    config: TrainingConfig,
    options: ReplayOptions,
    **rest: Any,
) -> ReplayResult:
    """`schedule` is training's. `rest` has the fields that the counts do not give."""
    train = talliers.get("train", Tallier((), ()))
    return ReplayResult(
        seed=options.seed,
        batching=options.batching,
        batch_size=config.batch_size,
        processes=config.processes,
        last_batch=schedule.last_batch if schedule else 0,
        epochs=-(-train.batches // schedule.per_epoch) if schedule else 0,
        train=train.tally(),
        evaluation={split: tallier.tally() for split, tallier in talliers.items() if split != "train"},
        crashed_epochs=train.crashed_epochs,
        clouds=tuple(train.clouds()),
        **rest,
    )

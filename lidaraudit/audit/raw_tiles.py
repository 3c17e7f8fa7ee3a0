"""Partitions the raw tiles that lack a cloud, so that a run can be judged before SPT has preprocessed it."""

from __future__ import annotations

import os
import tempfile
from collections import defaultdict
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import ExitStack, closing, suppress
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from lidaraudit.audit.job import Job
from lidaraudit.checks.context import CheckContext
from lidaraudit.checks.partition import partition_findings
from lidaraudit.checks.planned_keys import CHECK, planned_key_faults
from lidaraudit.errors import AuditError, UnreadableError
from lidaraudit.formats.source import PartitionedCloud
from lidaraudit.progress import Progress
from lidaraudit.results.audit import Audit
from lidaraudit.results.findings import Finding, Unknown
from lidaraudit.results.partition import TilePartition
from lidaraudit.spt.dataset.files import DataFile, Dataset, RawCloud, clouds_by_chain, clouds_to_replay
from lidaraudit.storage import cache_folder
from lidaraudit.wording import counted, duration, joined

if TYPE_CHECKING:
    from lidaraudit.formats.cloud import Cloud
    from lidaraudit.spt.preprocess.recipe import Recipe
    from lidaraudit.spt.preprocess.runner import PartitionRunner
    from lidaraudit.spt.preprocess.task import TileTask

_NAMES_SHOWN = 3
_CLOUDS_TRIED = 16  # to find a stored cloud that can be read
_START_SECONDS = 2.0  # for the workers to load their libraries
_PREPROCESS = "Let SPT preprocess the tiles, then run this again"


def run_with_partitions(job: Job, work: Callable[[Job], Audit]) -> Audit:
    """Do `work` on the job with a partitioned cloud in place of each that SPT has yet to make.

    When the tiles cannot be partitioned, the job keeps its stored clouds and its unknowns, and those say why.
    """
    if not (planned := job.dataset.planned):
        return work(job)
    example = stored_example((*planned.stored_clouds, *planned.earlier))
    recipe = _recipe(job, planned, example)
    if isinstance(recipe, Unknown):
        return work(replace(job, dataset=_with_obstacle(job.dataset, recipe)))
    with ExitStack() as stack:
        results: list[TilePartition] = []
        try:
            for result in _partition(job, planned.raw_clouds, recipe, stack):
                results.append(result)
        except KeyboardInterrupt:
            findings = partition_findings(results, recipe, job.needed_config())
            return Audit(job.command, tuple(findings), settings_file=job.settings_file, interrupted=True)
        # Only the user's reader knows whether it gives instances, and a panoptic run cannot do without them.
        known = set(job.lock.lock.reader.keys if job.lock else ())
        if example and not known:
            known = {"pos", "obj"} & set(example.stored[example.bottom])
        instances = "obj" in (known or job.needed_config().segment_load_keys or ())
        job = _with_results(job, planned, recipe, sorted(results, key=lambda each: each.path), instances=instances)
        return work(job if planned.stored_clouds else _with_key_faults(job, recipe, known))


def stored_example(clouds: Sequence[DataFile]) -> Cloud | None:
    """A stored cloud with no key loaded. It shows which SPT made the user's clouds, and what the reader gives."""
    for cloud in clouds[:_CLOUDS_TRIED]:
        with suppress(UnreadableError):
            return cloud.source.read(lambda level, key: False)
    return None


def _recipe(job: Job, planned: Dataset, example: Cloud | None) -> Recipe | Unknown:
    """How to partition the tiles, or why a replay of their partitions would not be true to the run."""
    from lidaraudit.replay.inputs import epochs_of, optional_columns
    from lidaraudit.skeleton import MASK
    from lidaraudit.spt.transforms.splits import selects_by_mask

    config = replace(job.needed_config(), tiling=planned.raw_clouds[0].tiling)
    context = CheckContext(config, job.settings, job.lock.lock if job.lock else None)
    try:  # These would stop the replay, so they must not wait for the long work.
        clouds_to_replay(planned, config)
        epochs_of(config, job.settings)
    except AuditError as error:
        return Unknown(str(error), "Correct that, then run this again")
    recipe = context.recipe(example.layout.generation if example else None, is_current=bool(planned.stored_clouds))
    if isinstance(recipe, str):
        return Unknown(recipe, _PREPROCESS)
    selects = any(selects_by_mask(step) for steps in config.chains.values() for step in steps)
    stores_mask = example and config.val_mixed_in_train is None and MASK in example.stored.get(0, ())
    if selects or stores_mask or config.val_mixed_in_train or config.test_mixed_in_val:
        return Unknown(f"The splits share their clouds, and only your reader gives {MASK}.", _PREPROCESS)
    if optional_columns(config, job.settings).labels and not recipe.reader.label_ids:
        remedy = "Run `lidaraudit init`, which finds your map. Or put label-map in lidaraudit.toml. Then run this again"
        return Unknown("The chain samples by class, and there is no label map.", remedy)
    return recipe


def _with_obstacle(dataset: Dataset, obstacle: Unknown) -> Dataset:
    """The first unknown already names the missing clouds, so it also says why they were not partitioned."""
    why = f"No raw tile was partitioned. {obstacle.reason}"
    if not dataset.unknowns or obstacle.remedy != _PREPROCESS:
        return replace(dataset, unknowns=(*dataset.unknowns, replace(obstacle, reason=why)))
    first, *others = dataset.unknowns
    return replace(dataset, unknowns=(replace(first, reason=f"{first.reason} {why}"), *others))


def clouds_folder(job: Job, stack: ExitStack) -> Path:
    """The cache, or a temporary folder when that is switched off or cannot be written."""
    home = cache_folder() / "partitions"
    with suppress(OSError):
        if job.settings.cache or job.executor.is_remote:
            home.mkdir(parents=True, exist_ok=True)
    if job.settings.cache and os.access(home, os.W_OK):
        return home
    try:
        shared = home if job.executor.is_remote else None  # Its workers do not have our temporary folder.
        return Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="lidaraudit-", dir=shared)))
    except OSError as error:
        raise AuditError(f"Cannot make a folder for the partitions: {error.strerror}. Set TMPDIR elsewhere.") from error


def run_with_estimate(
    runner: PartitionRunner, tasks: Sequence[TileTask], progress: Progress, start_seconds: float = 0.0
) -> closing[Generator[TilePartition, None, None]]:
    """The results as they come. The progress says how long the tiles that are not cached will take."""
    left = [task for task in tasks if not runner.cached(task)]
    seconds = start_seconds + runner.estimate_seconds(left)
    stage = f"Partitioning {counted(len(left), 'raw tile')}, which takes {duration(seconds)}"
    return closing(runner.run(tasks, lambda _, done, total: progress(stage, done, total)))


def _partition(job: Job, clouds: Sequence[RawCloud], recipe: Recipe, stack: ExitStack) -> Iterator[TilePartition]:
    from lidaraudit.spt.preprocess.runner import PartitionRunner
    from lidaraudit.spt.preprocess.task import TileTask

    parts: dict[tuple[Path, str], set[int]] = defaultdict(set)
    for cloud in clouds:
        parts[cloud.tile.path, cloud.tile.id].add(cloud.part)
    tasks = [TileTask(path, name, tuple(sorted(own))) for (path, name), own in parts.items()]
    runner = PartitionRunner(recipe, job.executor, clouds=True, remedies=True, folder=clouds_folder(job, stack))
    return stack.enter_context(run_with_estimate(runner, tasks, job.progress, _START_SECONDS))


def _with_results(
    job: Job, planned: Dataset, recipe: Recipe, results: Sequence[TilePartition], *, instances: bool
) -> Job:
    made = {(result.path, each.part): each for result in results for each in result.subtiles}
    clouds = []
    for cloud in planned.clouds:
        if not isinstance(cloud, RawCloud):
            clouds.append(cloud)
        elif (subtile := made.get((cloud.tile.path, cloud.part))) and subtile.cloud:
            clouds.append(replace(cloud, partition=PartitionedCloud(cloud.path, subtile.cloud, instances)))
    # A tile that leaves the run short of a cloud always counts. One that fails on a single thread is the scan's.
    lost = {result.path for result in results if not all(each.is_complete for each in result.subtiles)}
    findings = partition_findings(results, recipe, job.needed_config())
    dataset = replace(
        planned,
        clouds=tuple(clouds),
        findings=(*planned.findings, *(each for each in findings if each.path in lost)),
        unknowns=(*planned.unknowns, *_unchecked(results)),
        partitioned=frozenset(result.path for result in results),
    )
    dataset = dataset.noting(*_notes(planned, dataset, recipe, results))
    return replace(job, dataset=dataset, raw_findings=tuple(each for each in findings if each.path not in lost))


def _with_key_faults(job: Job, recipe: Recipe, given: set[str]) -> Job:
    """With no stored cloud, the scan cannot tell whether the chains and the model would find their keys."""
    if CHECK in job.settings.ignore:
        return job
    config, dataset = job.needed_config(), job.dataset
    splits = [split for split, clouds in clouds_by_chain(dataset, config).items() if clouds]
    found = list(planned_key_faults(CheckContext(config, job.settings), recipe, splits, given))
    dataset = replace(dataset, unknowns=(*dataset.unknowns, *(each for each in found if isinstance(each, Unknown))))
    findings = (each for each in found if isinstance(each, Finding))
    return replace(job, dataset=dataset, raw_findings=(*job.raw_findings, *findings))


def _unchecked(results: Sequence[TilePartition]) -> Iterator[Unknown]:
    by_reason = defaultdict(list)
    for result in (each for each in results if each.unchecked):
        by_reason[result.unchecked.rstrip(".")].append(result.path)
    for reason, paths in by_reason.items():
        lack = f"{joined(paths, _NAMES_SHOWN)} {'has' if len(paths) == 1 else 'have'} no cloud yet"
        yield Unknown(f"{lack}, and could not be partitioned: {reason}.", _PREPROCESS)


def _notes(planned: Dataset, dataset: Dataset, recipe: Recipe, results: Sequence[TilePartition]) -> Iterator[str]:
    wanted, made = ({cloud.path for cloud in each.raw_clouds} for each in (planned, dataset))
    if made:
        yield (
            f"SPT has yet to make {counted(len(made), 'cloud')}, so lidaraudit partitioned the raw tiles as SPT "
            f"{recipe.generation} would. Such clouds have no features, so their values were not checked. "
            "Run this again once SPT has made them."
        )
    if lost := len(wanted - made):
        yield f"The run lacks {counted(lost, 'cloud')} that could not be made, so its batches are not training's."
    divided = [each.id for result in results for each in result.subtiles if each.failure and each.is_complete]
    if divided:
        yield (
            f"SPT's partition of {joined(divided, _NAMES_SHOWN)} collapses on one thread, so the one that two threads "
            "make was taken."
        )

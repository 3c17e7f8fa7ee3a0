"""The `partition` command: partitions every raw tile, and measures every stored cloud."""

import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

from attrs import evolve

from lidaraudit.audit.job import Job
from lidaraudit.audit.policy import worst_first
from lidaraudit.audit.raw_tiles import clouds_folder, run_with_estimate, stored_example
from lidaraudit.audit.runs import scan_job
from lidaraudit.checks.context import CheckContext
from lidaraudit.checks.partition import partition_findings
from lidaraudit.errors import AuditError, UnreadableError
from lidaraudit.results.audit import Audit
from lidaraudit.results.findings import Unknown
from lidaraudit.results.partition import PartitionResult, SuperpointView, TilePartition, parts_of
from lidaraudit.spt.dataset.files import DataFile, Dataset
from lidaraudit.spt.preprocess.recipe import Recipe
from lidaraudit.spt.preprocess.runner import PartitionRunner
from lidaraudit.spt.preprocess.stored import measure_stored, superpoint_view
from lidaraudit.spt.preprocess.task import TileTask
from lidaraudit.wording import counted, joined

_NAMES_SHOWN = 3


@dataclass(frozen=True)
class PartitionJob:
    """A job, with what both `partition` and its tuning work from."""

    job: Job
    context: CheckContext
    tasks: tuple[TileTask, ...]
    cache: Path

    def recipe(self) -> Recipe | str:
        example = stored_example(self.job.dataset.clouds)
        return self.context.recipe(example.layout.generation if example else None, is_current=False)

    def runner(self, recipe: Recipe, *, clouds: bool = False, remedies: bool = False) -> PartitionRunner:
        memory = self.job.settings.memory
        return PartitionRunner(
            recipe, self.job.executor, clouds=clouds, remedies=remedies, memory=memory, folder=self.cache
        )

    def audit(self, recipe: Recipe | str | None, files: Sequence[TilePartition]) -> Audit:
        """What is wrong with these tiles and clouds, and what is unknown about them."""
        job, audit = self.job, self.job.audit()
        findings, unknowns = (
            list(job.dataset.findings),
            [*map(_without_spt, audit.input_unknowns), *_absent(job.dataset)],
        )
        if isinstance(recipe, Recipe):
            findings += partition_findings(files, recipe, job.needed_config())
            if not recipe.reader.label_ids:
                audit = audit.leaving_out("Raw tiles have no oracle without a label map. Give one with --label-map.")
        elif recipe:
            remedy = (
                "If that is a step or parameter of your own that leaves the partition alone, name it in place of NAME"
            )
            unknowns.append(Unknown(f"No raw tile was partitioned. {recipe}", remedy, ("--harmless", "NAME")))
        if unchecked := {file.path: file.unchecked for file in files if file.unchecked}:
            scan = _scan_for_damage(job, set(unchecked))
            findings += (damaged := scan.scan.findings if scan.scan else ())
            audit, named = replace(audit, interrupted=scan.interrupted), {finding.path for finding in damaged}
            unknowns += _not_partitioned({path: why for path, why in unchecked.items() if path not in named})
        audit = replace(audit, findings=worst_first(findings), input_unknowns=tuple(unknowns))
        return audit.leaving_out(*job.dataset.not_checked, *sorted(job.executor.notes))

    def result(self, tiles: Sequence[TilePartition], clouds: Sequence[TilePartition], began: float) -> PartitionResult:
        names = tuple(map(self.context.class_name, range(len(self.job.settings.class_names))))
        planned = len(self.tasks) + len(_stored_clouds(self.job.dataset))
        return PartitionResult(tuple(tiles), tuple(clouds), planned, names, seconds=time.perf_counter() - began)


@contextmanager
def open_partition(job: Job) -> Iterator[PartitionJob]:
    dataset, context = job.dataset, CheckContext(job.config, job.settings, job.lock.lock if job.lock else None)
    tiles = {tile.path: tile for tile in dataset.tiles if tile.id not in dataset.unused}
    tasks = tuple(TileTask(tile.path, tile.id) for tile in tiles.values())
    if job.config:
        _ = context.measuring  # refuses a tiling beyond the limit
    with ExitStack() as stack:
        yield PartitionJob(job, context, tasks, clouds_folder(job, stack))


def run_partition(job: Job) -> Audit:
    began, stored = time.perf_counter(), _stored_clouds(job.dataset)
    with open_partition(job) as work:
        if not stored and work.tasks:
            job.needed_config()
        if not (stored or work.tasks or job.dataset.findings or job.dataset.unknowns or job.dataset.absent):
            raise AuditError(" ".join(("There is no raw tile or cloud to measure.", *job.dataset.not_checked)))
        recipe = work.recipe() if work.tasks and job.config else None
        found: dict[Path, TilePartition] = {}
        view, interrupted = None, False
        try:
            found.update((each.path, each) for each in _measured(job, stored))
            if isinstance(recipe, Recipe):
                found.update((each.path, each) for each in _partitioned(work, recipe))
            view = _view(job, list(found.values()))
        except KeyboardInterrupt:
            interrupted = True
        tiles = [found[task.path] for task in work.tasks if task.path in found]
        clouds = [found[cloud.path] for cloud in stored if cloud.path in found]
        audit, result = work.audit(recipe, [*tiles, *clouds]), replace(work.result(tiles, clouds, began), view=view)
    if work.tasks and not job.config:
        reason = f"{counted(len(work.tasks), 'raw tile')} cannot be partitioned without the config."
        unknown = Unknown(reason, "Give the one that you train with in place of CONFIG", ("--config", "CONFIG"))
        audit = replace(audit, input_unknowns=(*audit.input_unknowns, unknown))
    if stored:
        audit = audit.leaving_out("Stored clouds were only measured. `lidaraudit gate` checks and replays them.")
    tune = job.command_line("partition", job.typed_paths, job.given)
    result = replace(result, tune_command=(*tune, "--tune"))
    return replace(audit, partition=result, interrupted=interrupted or audit.interrupted)


def _stored_clouds(dataset: Dataset) -> list[DataFile]:
    """Each once, though two splits may share it through a link."""
    return list({cloud.path.resolve(): cloud for cloud in reversed(dataset.clouds)}.values())[::-1]


def _measured(job: Job, clouds: Sequence[DataFile]) -> Iterator[TilePartition]:
    if not clouds:
        return
    job.progress(stage := "Measuring stored clouds", 0, len(clouds))
    with closing(job.executor.map_files(measure_stored, clouds, lambda cloud: cloud.path)) as replies:
        for done, (cloud, reply) in enumerate(replies, 1):
            failed = isinstance(reply, UnreadableError)
            parts = () if isinstance(reply, UnreadableError) else (replace(reply, cloud=cloud.path),)
            yield TilePartition(cloud.path, parts, str(reply) if failed else "")
            job.progress(stage, done, len(clouds))


def _partitioned(work: PartitionJob, recipe: Recipe) -> Iterator[TilePartition]:
    runner = work.runner(recipe, clouds=True, remedies=True)  # The picture needs a cloud, and a replay reuses them all.
    with run_with_estimate(runner, work.tasks, work.job.progress) as results:
        yield from results


def _view(job: Job, files: Sequence[TilePartition]) -> SuperpointView | None:
    """Of the cloud of median size."""
    clouds = sorted((part.nodes, part.id, part.cloud) for part in parts_of(files) if part.cloud)
    if not clouds:
        return None
    [(_, view)] = job.executor.map_files(superpoint_view, [clouds[len(clouds) // 2][1:]], lambda named: named[1])
    return None if isinstance(view, UnreadableError) else view


def _scan_for_damage(job: Job, paths: set[Path]) -> Audit:
    """The scan tells a damaged file from one that only lacked memory or time, and has the words for it."""
    tiles, clouds = (
        tuple(file for file in files if file.path in paths) for files in (job.dataset.tiles, job.dataset.clouds)
    )
    settings = evolve(job.settings, select=("unreadable-file",), ignore=())
    return scan_job(replace(job, config=None, lock=None, dataset=Dataset(tiles, clouds), settings=settings))


def _not_partitioned(reasons: dict[Path, str]) -> Iterator[Unknown]:
    for path, reason in list(reasons.items())[:1]:
        others = f" Nor could {joined(list(reasons)[1:], _NAMES_SHOWN)}." if len(reasons) > 1 else ""
        remedy = "If memory was short, give a larger budget in place of SIZE"
        yield Unknown(f"{path} could not be checked: {reason}.{others}", remedy, ("--memory", "SIZE"))


def _without_spt(unknown: Unknown) -> Unknown:
    """The partition cannot use the user's own reader."""
    remedy = "Convert them to LAS, LAZ or PLY, and give their folder to this command"
    return Unknown(unknown.reason, remedy) if unknown.needs_spt else unknown


def _absent(dataset: Dataset) -> Iterator[Unknown]:
    if dataset.absent:
        reason = f"Your dataset class lists raw files that do not exist: {joined(dataset.absent, _NAMES_SHOWN)}."
        yield Unknown(reason, "Put them there, then run this again")

"""Scan a dataset: measure each file, then run the checks on what was measured."""

import time
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import closing
from os.path import realpath
from pathlib import Path

from lidaraudit.checks.context import CheckContext
from lidaraudit.checks.facts import CloudFacts, Facts, TileFacts
from lidaraudit.checks.reading import CloudHook, ReadTask, read_all
from lidaraudit.checks.registry import Check, choose_checks, find_check
from lidaraudit.checks.summary import left_out, summarise_file, summarise_splits
from lidaraudit.checks.survey import Scanned, ScannedDataset
from lidaraudit.parallel.executor import Executor
from lidaraudit.progress import Progress, quiet
from lidaraudit.results.findings import Finding, Unknown
from lidaraudit.results.scan import Kind, ScanResult, Skipped
from lidaraudit.settings.options import Settings
from lidaraudit.spt.config.training import TrainingConfig
from lidaraudit.spt.dataset.files import DataFile, Dataset

_NEED_EVERY_FILE = ("class-balance", "collate-mismatch", "mixed-crs")  # they go by totals or by the majority


def scan_dataset(
    dataset: Dataset,
    config: TrainingConfig | None,
    settings: Settings,
    progress: Progress = quiet,
    also: CloudHook | None = None,
    executor: Executor | None = None,
) -> ScanResult:
    """Ctrl-C ends the reading, and gives what was found in the files that were done."""
    start, context = time.perf_counter(), CheckContext(config, settings, executor or Executor(settings.workers))
    checks = choose_checks(settings.select, settings.ignore)
    planned = list(_plan(dataset))
    paths = defaultdict(list)
    for file, task in planned:
        paths[task].append(file.path)

    facts: dict[ReadTask, Facts] = {}
    cached, interrupted = 0, False
    try:
        progress("Scanning", 0, len(paths))
        with closing(read_all(list(paths), context, also)) as readings:
            for task, reading in readings:
                facts[task] = reading.facts
                cached += reading.cached
                for path in paths[task] if also and task.kind == "cloud" else ():
                    also.sink(path, reading.extra)  # type: ignore[union-attr]
                progress("Scanning", len(facts), len(paths))
    except KeyboardInterrupt:
        interrupted = True

    done = [(file, task) for file, task in planned if task in facts]
    first = {task: file for file, task in reversed(done)}
    measured = [Scanned(file.path, file.split, file.id, facts[task], file is not first[task]) for file, task in done]
    scanned = ScannedDataset(
        dataset,
        tiles=[file for file in measured if isinstance(file.facts, TileFacts)],  # type: ignore[misc]
        clouds=[file for file in measured if isinstance(file.facts, CloudFacts)],  # type: ignore[misc]
        findings=[],
    )
    reasons = {check.name: _why_not(check, dataset, context, interrupted) for check in checks}
    unknowns: list[Unknown] = []
    for check in checks:
        found = [] if reasons[check.name] else list(_run(check, measured, scanned, context))
        scanned.findings.extend(each for each in found if isinstance(each, Finding))
        unknowns += [each for each in found if isinstance(each, Unknown)]
    findings = [*scanned.findings, *(f for f in dataset.findings if f.check in reasons)]

    notes = [*dataset.not_checked, *left_out(scanned, context, {name for name, why in reasons.items() if not why})]
    if "unreadable-file" not in reasons:
        lost = [f for f in _run(find_check("unreadable-file"), measured, scanned, context) if isinstance(f, Finding)]
        notes += [f"{finding.path} was not checked. {finding.message}" for finding in (*lost, *dataset.findings)]
    files = [summarise_file(file, task.kind) for file, (_, task) in zip(measured, done, strict=True)]
    return ScanResult(
        findings=tuple(sorted(findings, key=lambda finding: (finding.severity, finding.check, str(finding.path)))),
        files=tuple(files),
        splits=tuple(summarise_splits(files)),
        skipped=tuple(Skipped(name, reason) for name, reason in reasons.items() if reason),
        not_checked=tuple(notes),
        files_planned=len(planned),
        cached=cached,
        stopped="interrupted" if interrupted else "",
        seconds=time.perf_counter() - start,
        unknowns=tuple(dict.fromkeys(unknowns)),
    )


def _run(
    check: Check, measured: Sequence[Scanned[Facts]], scanned: ScannedDataset, context: CheckContext
) -> Iterator[Finding | Unknown]:
    subjects: list[tuple[object, Path]] = [(scanned, scanned.dataset.root or Path())]
    if not check.together:
        files = {"file": measured, "tile": scanned.tiles, "cloud": scanned.clouds}[check.scope]
        subjects = [(file, file.path) for file in files if not file.linked]
    for subject, path in subjects:
        for each in check.function(subject, context):
            yield each if isinstance(each, Unknown) else check.finding(each, path)


def _plan(dataset: Dataset) -> Iterator[tuple[DataFile, ReadTask]]:
    """Each file with the task that reads it. Splits that share a linked folder share the task."""
    kinds: dict[Kind, Sequence[DataFile]] = {"tile": dataset.tiles, "cloud": dataset.clouds}
    folders: dict[Path, str] = {}
    tasks: dict[tuple[str, str], ReadTask] = {}
    for kind, files in kinds.items():
        for file in files:
            folder = file.path.parent
            folders[folder] = folders.get(folder) or realpath(folder)
            yield file, tasks.setdefault((folders[folder], file.path.name), ReadTask(file.path, kind))


def _why_not(check: Check, dataset: Dataset, context: CheckContext, interrupted: bool) -> str:
    if not dataset.tiles and (check.scope == "tile" or check.name in ("mixed-crs", "stale-cloud")):
        return "there are no raw tiles"
    if not dataset.clouds and (check.scope == "cloud" or check.name in ("collate-mismatch", "stale-cloud")):
        return "there are no clouds"
    if interrupted and check.name in _NEED_EVERY_FILE:
        return "the scan was interrupted"
    return check.skip(context)

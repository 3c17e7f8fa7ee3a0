"""Scan a dataset: measure each file, then run the checks on what was measured."""

import time
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import closing
from os.path import realpath
from pathlib import Path

from lidaraudit.checks.facts import CloudFacts, Facts, TileFacts
from lidaraudit.checks.options import CloudHook, ScanOptions
from lidaraudit.checks.reading import Task, read_all
from lidaraudit.checks.registry import Check, choose_checks, find_check
from lidaraudit.checks.settings import Settings
from lidaraudit.checks.summary import left_out, summarise_file, summarise_splits
from lidaraudit.checks.survey import Scanned, Survey
from lidaraudit.config.training import TrainingConfig
from lidaraudit.dataset.files import DataFile, Dataset
from lidaraudit.findings import Finding, Unknown
from lidaraudit.progress import Progress, quiet
from lidaraudit.results.scan import Kind, ScanResult, Skipped

_NEED_EVERY_FILE = ("class-balance", "collate-mismatch", "mixed-crs")  # they go by totals or by the majority


def scan_dataset(
    dataset: Dataset,
    config: TrainingConfig | None,
    options: ScanOptions,
    progress: Progress = quiet,
    also: CloudHook | None = None,
) -> ScanResult:
    """Ctrl-C ends the reading, and gives what was found in the files that were done."""
    start, settings = time.perf_counter(), Settings(config, options)
    checks = choose_checks(options.select, options.ignore)
    planned = list(_plan(dataset))
    paths = defaultdict(list)
    for file, task in planned:
        paths[task].append(file.path)

    facts: dict[Task, Facts] = {}
    cached, interrupted = 0, False
    try:
        progress("Scanning", 0, len(paths))
        with closing(read_all(list(paths), settings, also)) as readings:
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
    scanned = [Scanned(file.path, file.split, file.id, facts[task], file is not first[task]) for file, task in done]
    survey = Survey(
        dataset,
        tiles=[file for file in scanned if isinstance(file.facts, TileFacts)],  # type: ignore[misc]
        clouds=[file for file in scanned if isinstance(file.facts, CloudFacts)],  # type: ignore[misc]
        findings=[],
    )
    reasons = {check.name: _why_not(check, dataset, settings, interrupted) for check in checks}
    unknowns: list[Unknown] = []
    for check in checks:
        found = [] if reasons[check.name] else list(_run(check, scanned, survey, settings))
        survey.findings.extend(each for each in found if isinstance(each, Finding))
        unknowns += [each for each in found if isinstance(each, Unknown)]
    findings = [*survey.findings, *(f for f in dataset.findings if f.check in reasons)]

    notes = [*dataset.not_checked, *left_out(survey, settings, {name for name, why in reasons.items() if not why})]
    if "unreadable-file" not in reasons:
        lost = [f for f in _run(find_check("unreadable-file"), scanned, survey, settings) if isinstance(f, Finding)]
        notes += [f"{finding.path} was not checked. {finding.message}" for finding in (*lost, *dataset.findings)]
    files = [summarise_file(file, task.kind) for file, (_, task) in zip(scanned, done, strict=True)]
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


def _plan(dataset: Dataset) -> Iterator[tuple[DataFile, Task]]:
    """Each file with the task that reads it. Splits that share a linked folder share the task."""
    kinds: dict[Kind, Sequence[DataFile]] = {"tile": dataset.tiles, "cloud": dataset.clouds}
    folders: dict[Path, str] = {}
    tasks: dict[tuple[str, str], Task] = {}
    for kind, files in kinds.items():
        for file in files:
            folder = file.path.parent
            folders[folder] = folders.get(folder) or realpath(folder)
            yield file, tasks.setdefault((folders[folder], file.path.name), Task(file.path, kind))


def _why_not(check: Check, dataset: Dataset, settings: Settings, interrupted: bool) -> str:
    if not dataset.tiles and (check.scope == "tile" or check.name in ("mixed-crs", "stale-cloud")):
        return "there are no raw tiles"
    if not dataset.clouds and (check.scope == "cloud" or check.name in ("collate-mismatch", "stale-cloud")):
        return "there are no clouds"
    if interrupted and check.name in _NEED_EVERY_FILE:
        return "the scan was interrupted"
    return check.skip(settings)


def _run(
    check: Check, scanned: Sequence[Scanned[Facts]], survey: Survey, settings: Settings
) -> Iterator[Finding | Unknown]:
    subjects: list[tuple[object, Path]] = [(survey, survey.dataset.root or Path())]
    if not check.together:
        files = {"file": scanned, "tile": survey.tiles, "cloud": survey.clouds}[check.scope]
        subjects = [(file, file.path) for file in files if not file.linked]
    for subject, path in subjects:
        for each in check.function(subject, settings):
            yield each if isinstance(each, Unknown) else check.finding(each, path)

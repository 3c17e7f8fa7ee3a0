"""Scan a dataset: measure each file, run the checks on what was measured, and summarise the files."""

import time
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing
from dataclasses import replace
from os.path import realpath
from pathlib import Path
from statistics import median

from lidaraudit.checks.context import USUAL_VOXEL, CheckContext, Scanned, ScannedCloud, ScannedDataset, ScannedTile
from lidaraudit.checks.dataset import is_local
from lidaraudit.checks.facts import FEWEST_POINTS, Facts, TileFacts
from lidaraudit.checks.reading import CloudHook, ReadTask, read_all
from lidaraudit.checks.registry import choose_checks, find_check
from lidaraudit.checks.trials import CHECKS as TRIAL_CHECKS
from lidaraudit.checks.trials import try_preprocessing
from lidaraudit.errors import UnreadableError
from lidaraudit.formats.tiles import is_ply
from lidaraudit.parallel.executor import Executor
from lidaraudit.progress import Progress, quiet
from lidaraudit.results.findings import Finding, Unknown
from lidaraudit.results.lock import Lock
from lidaraudit.results.scan import FileSummary, Kind, ScanResult, Skipped, SplitSummary
from lidaraudit.settings.labels import DROPPED, VOID
from lidaraudit.settings.options import USUAL_RADIUS, Settings
from lidaraudit.spt.config.training import SPLITS, TrainingConfig
from lidaraudit.spt.dataset.files import DataFile, Dataset
from lidaraudit.spt.process import LiveDataset
from lidaraudit.wording import counted, joined


def scan_dataset(
    dataset: Dataset,
    config: TrainingConfig | None,
    settings: Settings,
    progress: Progress = quiet,
    also: CloudHook | None = None,
    executor: Executor | None = None,
    lock: Lock | None = None,
    reader: LiveDataset | None = None,
) -> ScanResult:
    """Ctrl-C ends the reading or the partition, and gives what was found in the files that were done."""
    start, context = time.perf_counter(), CheckContext(config, settings, lock, reader)
    checks, executor = choose_checks(settings.select, settings.ignore), executor or Executor(settings.workers)
    planned = list(_plan(dataset))
    paths = defaultdict(list)
    for file, task in planned:
        paths[task].append(file.path)

    facts: dict[ReadTask, Facts] = {}
    cached, interrupted = 0, False
    try:
        if paths:
            progress("Scanning", 0, len(paths))
        with closing(read_all(paths, context, executor, also)) as readings:
            for task, reading in readings:
                facts[task] = reading.facts
                cached += reading.cached
                if also and task.kind == "cloud":
                    for path in paths[task]:
                        also.sink(path, reading.extra)
                progress("Scanning", len(facts), len(paths))
    except KeyboardInterrupt:
        interrupted = True

    done = [(file, task) for file, task in planned if task in facts]
    measured = [Scanned(file.path, file.split, file.id, facts[task], file is not task.file) for file, task in done]
    scanned = ScannedDataset(dataset, measured, interrupted)
    reasons = {check.name: check.why_skipped(scanned, context) for check in checks}
    ran = {name for name, reason in reasons.items() if not reason}
    if ran.intersection(TRIAL_CHECKS):
        scanned = replace(scanned, trials=try_preprocessing(scanned, context, executor, progress))
    unknowns = list(scanned.trials.unknowns)
    for check in checks:
        found = [] if reasons[check.name] else list(check.run(scanned, context))
        scanned.findings.extend(each for each in found if isinstance(each, Finding))
        unknowns += [each for each in found if isinstance(each, Unknown)]
    tried = (each for each in scanned.trials.findings if each.check in reasons and each.check not in TRIAL_CHECKS)
    findings = _each_fault_once(scanned.findings, (*tried, *(f for f in dataset.findings if f.check in reasons)))

    files = [_summarise_file(file, task.kind, facts[task]) for file, task in done]
    return ScanResult(
        findings=tuple(sorted(findings, key=lambda finding: (finding.severity, finding.check, str(finding.path)))),
        files=tuple(files),
        splits=tuple(_summarise_splits(files)),
        skipped=tuple(Skipped(name, reason) for name, reason in reasons.items() if reason),
        not_checked=(*dataset.not_checked, *_left_out(scanned, context, ran)),
        files_planned=len(planned),
        cached=cached,
        stopped="interrupted" if interrupted or scanned.trials.interrupted else "",
        seconds=time.perf_counter() - start,
        unknowns=tuple(dict.fromkeys(unknowns)),
        class_names={"tile": dict(_code_names(scanned, context)), "cloud": dict(_label_names(scanned, context))},
        unmapped=tuple(tile.path for tile in scanned.tiles if not _has_known_labels(tile, context)),
        partition=scanned.trials.counts,
    )


def _each_fault_once(measured: Iterable[Finding], tried: Iterable[Finding]) -> list[Finding]:
    """Where the partition fails on a fault that a check has measured too, it only adds its remedy to that finding."""
    findings = list(measured)
    places = {(each.check, each.path): at for at, each in enumerate(findings) if each.severity == "error"}
    for each in tried:
        if (at := places.get((each.check, each.path))) is None:
            findings.append(each)
        elif each.advice not in findings[at].advice:
            findings[at] = replace(findings[at], advice=f"{findings[at].advice} {each.advice}")
    return findings


def _plan(dataset: Dataset) -> Iterator[tuple[DataFile, ReadTask]]:
    """Each file with the task that reads it. Splits that share a linked folder share the task."""
    kinds: dict[Kind, Sequence[DataFile]] = {"tile": dataset.tiles, "cloud": dataset.clouds}
    folders: dict[Path, str] = {}
    tasks: dict[tuple[str, str], ReadTask] = {}
    for kind, files in kinds.items():
        for file in files:
            folder = file.path.parent
            folders[folder] = folders.get(folder) or realpath(folder)
            yield file, tasks.setdefault((folders[folder], file.path.name), ReadTask(file, kind))


def _summarise_file(file: DataFile, kind: Kind, facts: Facts) -> FileSummary:
    if isinstance(facts, UnreadableError):
        return FileSummary(file.path, file.split, kind)
    shared = facts.cover.footprint if facts.cover else None, facts.density, facts.classes
    if isinstance(facts, TileFacts):
        units = facts.crs.horizontal.name if facts.crs.horizontal else None
        return FileSummary(file.path, file.split, kind, facts.points, *shared, units=units, crs=facts.crs.name)
    points = facts.nodes[min(facts.nodes)]
    return FileSummary(file.path, file.split, kind, points, *shared, facts.nodes, layout=facts.key_layout.layout)


def _summarise_splits(files: Sequence[FileSummary]) -> Iterator[SplitSummary]:
    for kind, split in ((kind, split) for kind in ("tile", "cloud") for split in SPLITS):
        if own := [file for file in files if (file.kind, file.split) == (kind, split)]:
            classes: Counter[int] = Counter()
            nodes: Counter[int] = Counter()
            for file in own:
                classes.update(file.classes)
                nodes.update(file.nodes)
            densities = [file.density for file in own if file.density]
            yield SplitSummary(
                split=split,
                kind=own[0].kind,
                files=len(own),
                unreadable=sum(file.points is None for file in own),
                points=sum(file.points or 0 for file in own),
                density=median(densities) if densities else None,
                classes=dict(sorted(classes.items())),
                nodes=dict(sorted(nodes.items())),
            )


def _code_names(scanned: ScannedDataset, context: CheckContext) -> Iterator[tuple[int, str]]:
    """What each class code of the tiles becomes in training."""
    labels = context.label_map
    for code in sorted({code for tile in scanned.tiles for code in tile.facts.classes}):
        if labels and labels.knows(code):
            if (label := labels[code]) is None or label == DROPPED:
                yield code, "unmapped" if label is None else "left out"
            else:
                yield code, context.class_name(label) or f"id {label}"


def _label_names(scanned: ScannedDataset, context: CheckContext) -> Iterator[tuple[int, str]]:
    """The name of each training id of the clouds. A cloud itself tells which is void."""
    for cloud in (cloud for cloud in scanned.clouds if cloud.facts.classes):
        for label in cloud.facts.classes:
            is_void = label == cloud.facts.void
            if name := context.class_name(VOID if is_void else label):
                yield label, name


def _has_known_labels(tile: ScannedTile, context: CheckContext) -> bool:
    """A tile with no labels of its own has them in another file, unless it is a test tile."""
    facts, labels = tile.facts, context.label_map
    if facts.points < FEWEST_POINTS or facts.reader:
        return True
    return bool(labels and all(map(labels.knows, facts.classes))) if facts.classes else tile.split == "test"


def _left_out(scanned: ScannedDataset, context: CheckContext, ran: set[str]) -> Iterator[str]:
    """Sentences on what the checks that ran had to assume, or could not look at."""
    config = context.config
    if not config and ran & {"isolated-island", "isolated-superpoints"}:
        yield f"With no config, islands were sought for a crop radius of {USUAL_RADIUS:g} m."
    if not config and "coarse-positions" in ran and (scanned.clouds or any(is_ply(t.path) for t in scanned.tiles)):
        yield f"With no config, coarse-positions took the voxel size to be {USUAL_VOXEL:g} m."
    if "value-range" in ran and not (config and config.max_intensity):
        yield "value-range did not check intensity, which needs max_intensity in the config."
    if "mostly-void" in ran and context.label_map and context.label_map.is_list and not (config and config.num_classes):
        yield f"With no num_classes, the label map's highest id, {context.num_classes}, was taken to be void."
    if (counts := scanned.trials.counts) and counts.not_partitioned:
        yield (
            f"SPT's preprocessing was not run on {counted(counts.not_partitioned, 'sub-tile')}. "
            "`lidaraudit partition` does them all."
        )
    if counts and counts.close_calls:
        yield (
            f"Preprocessing was run with one thread, and only just gave every level of {joined(counts.close_calls)} an "
            "edge. With more threads or on a GPU it may give none. A wider graph_gap makes that unlikely."
        )
    if "ground-fit" in ran and context.step("GroundElevation").get("verticality_threshold"):
        yield "ground-fit did not apply verticality_threshold, which leaves fewer candidates."

    unmeasured = defaultdict(list)
    for file in scanned.files:
        if not isinstance(file.facts, UnreadableError) and file.facts.unmeasured and not file.linked:
            unmeasured[file.facts.unmeasured].append(file.path)
    for reason, paths in unmeasured.items():
        yield f"The shape of {counted(len(paths), 'file')}, such as {paths[0]}, was not checked: {reason}."
    if flat := [cloud.path for cloud in scanned.clouds if max(cloud.facts.nodes) == 0 and not cloud.linked]:
        yield (
            f"There is no hierarchy to check or replay in {counted(len(flat), 'cloud')} of one level, such as "
            f"{flat[0]}. EZ-SP's partition stage writes those."
        )
    splits = {cloud.split for cloud in scanned.clouds if not cloud.linked}
    if "split-overlap" in ran and len(splits) > 1 and (lost := sum(not cloud.facts.cover for cloud in scanned.clouds)):
        yield f"split-overlap sought only copies of {counted(lost, 'cloud')} with no pos_offset."
    readable: list[ScannedTile | ScannedCloud] = [*scanned.tiles, *scanned.clouds]
    local = [file for file in readable if is_local(file.facts) and not file.linked]
    if "split-overlap" in ran and len({file.split for file in local}) > 1:
        yield f"split-overlap sought only copies of {counted(len(local), 'file')} in local coordinates."
    if "unreadable-file" not in ran:
        unread = [each for each in find_check("unreadable-file").run(scanned, context) if isinstance(each, Finding)]
        yield from (f"{each.path} was not checked. {each.message}" for each in (*unread, *scanned.dataset.findings))

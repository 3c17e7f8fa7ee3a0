"""What the report says about replayed batches: how often they fail and why, their sizes, and one case run again."""

from collections.abc import Iterator, Sequence
from typing import Any

from lidaraudit.report.document import Block, Command, Entry, EntryKind, Fields, Line, Part, Section, Table
from lidaraudit.report.json_report import plain
from lidaraudit.results.audit import Audit
from lidaraudit.results.replay import BatchSizes, Case, Cause, Failure, ReplayResult, StepCounts, Tally
from lidaraudit.wording import coordinates, counted, how_often, joined, percent, rounded

CONFIDENCE = 0.95
CAUSES_SHOWN = 3
CLOUDS_SHOWN = 5
SPLIT_NAMES = {"train": "training", "val": "validation", "test": "test"}


def describe_replay(audit: Audit) -> Part:
    """How often training would fail, and why."""
    if (result := audit.replay) is None:
        return Part()
    shown = result.causes[:CAUSES_SHOWN]
    sections = [Section(_title(cause), [Fields(_cause_fields(cause, result))], "error") for cause in shown]
    if len(result.causes) > CAUSES_SHOWN:
        sections.append(_other_causes(result))
    if any(tally.batches for tally in result.tallies.values()):
        sections.append(Section("Replayed", list(_coverage(result))))
    commands = []
    if case := next((cause.case for cause in result.causes if cause.case), None):
        commands.append(Command("See the failure step by step", ["lidaraudit", "reproduce", case, *audit.case_flags]))
    return Part(list(_verdict(result)), sections, commands, list(_entries(result)), {"replay": _data(result)})


def describe_batch_sizes(audit: Audit) -> Part:
    """How large the batches are that reach the model."""
    if audit.replay is None:
        return Part()
    sections = [_sizes_section(split, sizes) for split, sizes in audit.replay.sizes.items() if sizes.batches]
    if (peak := audit.replay.peak_device_bytes) is not None:
        note = f"{peak / 2**20:,.0f} MiB on {audit.replay.device}, for this replay; the model needs more"
        sections.append(Section("Device memory", [Fields([("Peak", note)])]))
    return Part(sections=sections)


def describe_reproduction(audit: Audit) -> Part:
    """What happened when a saved case was run again."""
    if (result := audit.reproduction) is None:
        return Part()
    case, failure = result.case, result.failure
    saved = f"When it was saved, {_fault(case.failure).replace(' has ', ' had ').replace(' is ', ' was ')}."
    if failure is None:
        verdict = ["The batch no longer fails.", saved]
    else:
        verdict = [f"The batch fails again: {failure_phrase(failure)}.", f"SPT {consequence(failure)}."]
        if (failure.outcome, failure.level) != (case.failure.outcome, case.failure.level):
            verdict.append(saved)
    if result.partitioned:
        verdict.append("It ran on an equivalent partition of the raw tiles, which has no features.")
    else:
        verdict.append("It ran on the real tensors." if result.in_full else "It could not be run in full.")
    sections = [
        Section("The case", [case_fields(case)], in_html=False),
        Section("Step by step", [step_table(result.steps)], in_html=False),
    ]
    fails = failure is not None
    entry = Entry("reproduce", str(case.folder), "error" if fails else "passed", " ".join(verdict), case.blamed, fails)
    return Part(verdict, sections, entries=[entry], data={"reproduce": {"fails": fails, **plain(result)}})


def failure_phrase(failure: Failure) -> str:
    """What went wrong and when, such as "level 3 has no edges after SampleSegments"."""
    return f"{_fault(failure)} {_origin(failure)}"


def consequence(failure: Failure) -> str:
    """What SPT does with the batch, as the rest of a sentence that starts with "SPT"."""
    if failure.silent:
        return "raises nothing, and goes on silently without attention at that level"
    if not failure.exception:
        return "raises nothing, and passes the bad values on"
    return f"raises {failure.exception}" + (f" (in {failure.raised_in})" if failure.raised_in else "")


def case_fields(case: Case) -> Fields:
    crops = [f"{coordinates(centre.world)} in {case.clouds[centre.cloud].name}" for centre in case.centres]
    return Fields(
        [
            ("Batch", f"{SPLIT_NAMES[case.split]} batch {case.batch:,} of epoch {case.epoch:,}, seed {case.seed}"),
            ("Clouds", joined(cloud.name for cloud in case.clouds)),
            ("To blame", str(case.blamed)),
            *(("Crop at", crop) for crop in crops[:8]),
            ("Radius", "" if case.radius is None else f"{case.radius:g}"),
            ("Folder", str(case.folder or "")),
        ]
    )


def step_table(steps: Sequence[StepCounts]) -> Table:
    """Nodes and edges at each level after each step. "none" is a missing edge list, on which SPT raises."""
    head = ["After", *_level_headings(max((len(step.nodes) for step in steps), default=1))]
    rows = []
    for step in steps:
        cells = ["none" if count is None else f"{count:,}" for count in _level_columns(step)]
        rows.append([step.step, *cells, *[""] * (len(head) - len(cells) - 1)])
    return Table(head, rows)


def _fault(failure: Failure) -> str:
    level = "the batch" if failure.level is None else f"level {failure.level}"
    if failure.outcome == "edgeless":
        return f"{level} has no edges"
    return f"{failure.key} is broken at {level}" if failure.key else f"{level} is broken"


def _origin(failure: Failure) -> str:
    return f"after {failure.step}" if failure.step else "in the clouds as stored"


def _rate_ruled_out(result: ReplayResult) -> float:
    """The upper confidence bound on the share of epochs that fail, when no replayed epoch did (Clopper-Pearson)."""
    whole_epochs = result.epochs - 1 if result.stopped else result.epochs
    return 1 - (1 - CONFIDENCE) ** (1 / whole_epochs) if whole_epochs > 0 else 1.0


def _verdict(result: ReplayResult) -> Iterator[str]:
    train = result.train
    if result.stopped == "fail-fast":
        yield f"A batch failed within {counted(result.epochs, 'epoch')}. The replay stopped there, so it gives no rate."
    elif "train" in result.undercounted:
        yield "Training would fail on the real tensors. Few batches ran on them, so it takes --full to give a rate."
    elif train.crashes:
        rate = how_often(result.crashed_epochs / result.epochs, "epoch")
        harm = "crash" if any(each.failure.exception for each in result.causes) else "be fed bad values"
        yield f"Training would {harm} {rate} ({result.crashed_epochs:,} of {result.epochs:,} replayed)."
    if train.silent and result.stopped != "fail-fast":
        rate = how_often(train.silent / train.batches, "batch")
        yield f"A level would lose its edges silently {rate} ({train.silent:,} of {train.batches:,})."
    for split, tally in result.evaluation.items():
        if tally.failures:
            harm = "crash" if tally.crashes else "lose a level's edges silently"
            failed = f"{tally.crashes or tally.failures:,} of {counted(tally.batches, 'batch')}"
            least = "at least " if split in result.undercounted else ""
            yield f"The {SPLIT_NAMES[split]} chain would {harm}, on {least}{failed}."
    if result.causes:
        yield f"Look first at {result.causes[0].cloud}."
    elif not train.batches and (test := result.evaluation.get("test")) and test.batches > test.clouds:
        yield f"No test batch failed ({test.batches:,} were replayed)."
    elif not train.batches:
        yield "No training batch was replayed."
    elif not result.failures and result.stopped != "fail-fast":
        yield f"No batch failed in {counted(result.epochs, 'epoch')} ({counted(train.batches, 'training batch')})."
        if (highest := _rate_ruled_out(result)) > 0.5:
            yield "That is too few epochs to rule out even frequent failures."
        else:
            limit = f"more often than once in {rounded(1 / highest)} epochs"
            yield f"With {CONFIDENCE:.0%} confidence, that rules out failing {limit}, but not a rarer failure."


def _title(cause: Cause) -> str:
    kind = "Silent failure" if cause.failure.silent else "Crash" if cause.failure.exception else "Bad values"
    return f"{kind} in {SPLIT_NAMES[cause.split]}: {_fault(cause.failure)}"


def _cause_fields(cause: Cause, result: ReplayResult) -> list[tuple[str, str]]:
    batches = counted(result.tallies[cause.split].batches, "batch")
    epoch = f"epoch {cause.first_epoch:,}, " if cause.split == "train" else ""
    return [
        ("Cloud", str(cause.cloud)),
        ("Place", coordinates(cause.place) if cause.place else ""),
        ("When", _origin(cause.failure)),
        ("SPT", consequence(cause.failure)),
        ("Seen", f"{cause.count:,} of {batches}, first at {epoch}batch {cause.first_batch:,}"),
        ("Case", str(cause.case or "")),
    ]


def _other_causes(result: ReplayResult) -> Section:
    blocks: list[Block] = []
    if result.clouds:
        rows = [
            [str(cloud.path), f"{cloud.crashes:,}", f"{cloud.failures:,}", percent(cloud.failures / cloud.batches)]
            for cloud in result.clouds[:CLOUDS_SHOWN]
        ]
        title = f"Worst of {counted(len(result.clouds), 'cloud')}"
        blocks.append(Table([title, "Crashes", "Failures", "Of its batches"], rows))
    blocks.append(Line("--format json lists every cause.", "quiet"))
    return Section(counted(len(result.causes) - CAUSES_SHOWN, "more cause"), blocks, "error")


def _coverage(result: ReplayResult) -> Iterator[Block]:
    clouds = counted(result.train.clouds, "training cloud")
    each = f", in each of {result.processes} processes" if result.processes > 1 else ""
    planned = f" of {result.epochs_planned:,}" if result.epochs < result.epochs_planned else ""
    setup = f"SPT {result.generation}, {result.batching} batching, seed {result.seed}, {result.device}"
    in_full = f"{counted(result.full_batches, 'batch')} ran the chain on the real tensors"
    pairs = [
        ("Batches", f"{clouds} in batches of {result.batch_size}; the last batch holds {result.last_batch}{each}"),
        ("Epochs", f"{result.epochs:,}{planned}, in {result.seconds:,.1f} s ({setup})"),
        ("Raw tiles", f"an equivalent partition for {counted(result.partitioned, 'cloud')}" * (result.partitioned > 0)),
        ("In full", in_full if result.full_batches else "no batch; only the steps that select nodes were run"),
        ("Failures", joined(f"{count:,} at level {level}" for level, count in sorted(result.train.levels.items()))),
    ]
    yield Fields(pairs)
    rows = [
        [split, *(f"{count:,}" for count in (tally.clouds, tally.batches, tally.crashes, tally.silent))]
        for split, tally in result.tallies.items()
    ]
    yield Table(["Chain", "Clouds", "Batches", "Crashes", "Silent"], rows)


def _entries(result: ReplayResult) -> Iterator[Entry]:
    for cause in result.causes:
        message = "; ".join(f"{label}: {value}" for label, value in _cause_fields(cause, result) if value)
        yield Entry("replay", f"{_title(cause)} ({cause.cloud.name})", "error", message, cause.cloud, fails=True)
    for split, tally in result.tallies.items():
        if not any(cause.split == split for cause in result.causes):
            message = f"{tally.failures:,} of {counted(tally.batches, 'batch')} failed."
            kind: EntryKind = "error" if tally.failures else "passed" if tally.batches else "skipped"
            yield Entry("replay", f"{SPLIT_NAMES[split]} batches", kind, message, fails=tally.failures > 0)


def _tally_data(tally: Tally) -> dict[str, Any]:
    def rate(count: int) -> float | None:
        return count / tally.batches if tally.batches else None

    return {
        "clouds": tally.clouds,
        "batches": tally.batches,
        "outcomes": tally.outcomes,
        "silent": tally.silent,
        "crashes": tally.crashes,
        "failure_rate": rate(tally.failures),
        "crash_rate": rate(tally.crashes),
        "by_level": [
            {"level": at, "failures": count, "rate": rate(count)} for at, count in sorted(tally.levels.items())
        ],
    }


def _data(result: ReplayResult) -> dict[str, Any]:
    copied = "seed device generation batching batch_size processes last_batch epochs epochs_planned crashed_epochs"
    bound = {"per_epoch": _rate_ruled_out(result), "confidence": CONFIDENCE}
    return {
        **_tally_data(result.train),
        **{name: getattr(result, name) for name in copied.split()},
        "stopped": result.stopped or None,
        "crash_rate_per_epoch": result.crashed_epochs / result.epochs if result.epochs else None,
        "rules_out": None if result.train.failures else bound,
        "evaluation": {split: _tally_data(tally) for split, tally in result.evaluation.items()},
        "by_cloud": [{**plain(cloud), "rate": cloud.failures / cloud.batches} for cloud in result.clouds],
        "causes": [{**plain(cause), "silent": cause.failure.silent} for cause in result.causes],
        "partitioned_clouds": result.partitioned,
        "full_batches": result.full_batches,
        "sizes": result.sizes,
        "peak_device_bytes": result.peak_device_bytes,
        "seconds": round(result.seconds, 3),
        "cases": [case.folder for case in result.cases if case.folder],
    }


def _sizes_section(split: str, sizes: BatchSizes) -> Section:
    rows = [
        [label, *(f"{getattr(spread, name):,.0f}" for spread in _level_columns(sizes))]
        for label, name in (("Median", "median"), ("99th pct", "p99"), ("Largest", "largest"))
    ]
    table = Table(["", *_level_headings(len(sizes.nodes))], rows)
    largest = Fields([("The largest holds", joined(cloud.name for cloud in sizes.largest_clouds))])
    return Section(f"Batch sizes in {SPLIT_NAMES[split]}, over {counted(sizes.batches, 'batch')}", [table, largest])


def _level_headings(levels: int) -> list[str]:
    return ["Points", *(heading for level in range(1, levels) for heading in (f"L{level} nodes", "edges"))]


def _level_columns(counts: StepCounts | BatchSizes) -> Iterator[Any]:
    """The values that go under `_level_headings`."""
    yield counts.nodes[0]
    for level in range(1, len(counts.nodes)):
        yield from (counts.nodes[level], counts.edges[level])

"""How often training would fail, and why."""

from collections.abc import Iterator
from typing import Any

from lidaraudit.report.document import Block, Command, Entry, Fields, Level, Line, Part, Section, Table
from lidaraudit.report.json_report import plain
from lidaraudit.report.parts.failures import SPLIT_NAMES, consequence, fault, origin
from lidaraudit.report.words import how_often, percent, place, rounded
from lidaraudit.results.audit import Audit
from lidaraudit.results.replay import Cause, ReplayResult, Tally
from lidaraudit.wording import counted, joined

CONFIDENCE = 0.95
CAUSES_SHOWN = 3
CLOUDS_SHOWN = 5


def describe(audit: Audit) -> Part:
    if (result := audit.replay) is None:
        return Part()
    sections = [_cause_section(cause, result) for cause in result.causes[:CAUSES_SHOWN]]
    if len(result.causes) > CAUSES_SHOWN:
        sections.append(_other_causes(result))
    if any(tally.batches for tally in _tallies(result).values()):
        sections.append(Section("Replayed", list(_coverage(result))))
    saved = [case.folder for case in result.cases if case.folder]
    first = next((cause.case for cause in result.causes if cause.case), None)
    return Part(
        list(_verdict(result)),
        sections,
        [Command("See the failure step by step", ["lidaraudit", "reproduce", first, *audit.case_flags])]
        if first
        else [],
        list(_entries(result)),
        {"replay": {**_data(result), "cases": saved}},
    )


def rate_ruled_out(trials: int) -> float:
    """The highest rate at which so many clean trials in a row are not yet a surprise."""
    return 1 - (1 - CONFIDENCE) ** (1 / trials) if trials > 0 else 1.0


def _tallies(result: ReplayResult) -> dict[str, Tally]:
    return {"train": result.train, **result.evaluation}


def _whole_epochs(result: ReplayResult) -> int:
    return max(result.epochs - 1, 0) if result.stopped else result.epochs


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
    elif not train.batches:
        yield "No training batch was replayed."
    elif not result.failures and result.stopped != "fail-fast":
        yield f"No batch failed in {counted(result.epochs, 'epoch')} ({counted(train.batches, 'training batch')})."
        yield _ruled_out(result)


def _ruled_out(result: ReplayResult) -> str:
    rate = rate_ruled_out(_whole_epochs(result))
    if rate > 0.5:
        return "That is too few epochs to rule out even frequent failures."
    return (
        f"With {CONFIDENCE:.0%} confidence, that rules out failing more often than once in {rounded(1 / rate)} epochs, "
        "but not a rarer failure."
    )


def _title(cause: Cause) -> str:
    kind = "Silent failure" if cause.failure.silent else "Crash" if cause.failure.exception else "Bad values"
    return f"{kind} in {SPLIT_NAMES[cause.split]}: {fault(cause.failure)}"


def _frequency(cause: Cause, result: ReplayResult) -> str:
    batches = _tallies(result)[cause.split].batches
    epoch = f"epoch {cause.first_epoch:,}, " if cause.split == "train" else ""
    return f"{cause.count:,} of {counted(batches, 'batch')}, first at {epoch}batch {cause.first_batch:,}"


def _cause_fields(cause: Cause, result: ReplayResult) -> list[tuple[str, str]]:
    return [
        ("Cloud", str(cause.cloud)),
        ("Place", place(cause.place) if cause.place else ""),
        ("When", origin(cause.failure)),
        ("SPT", consequence(cause.failure)),
        ("Seen", _frequency(cause, result)),
        ("Case", str(cause.case or "")),
    ]


def _cause_section(cause: Cause, result: ReplayResult) -> Section:
    return Section(_title(cause), [Fields(_cause_fields(cause, result))], "error")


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
    each = f", in each of {result.processes} processes" if result.processes > 1 else ""
    planned = f" of {result.epochs_planned:,}" if result.epochs < result.epochs_planned else ""
    levels = (f"{count:,} at level {level}" for level, count in sorted(result.train.levels.items()))
    in_full = f"{counted(result.full_batches, 'batch')} ran the chain on the real tensors"
    yield Fields(
        [
            (
                "Batches",
                f"{counted(result.train.clouds, 'training cloud')} in batches of {result.batch_size}; "
                f"the last batch holds {result.last_batch}{each}",
            ),
            (
                "Epochs",
                f"{result.epochs:,}{planned}, in {result.seconds:,.1f} s (SPT {result.generation}, "
                f"{result.batching} batching, seed {result.seed}, {result.device})",
            ),
            ("In full", in_full if result.full_batches else "no batch; only the steps that select nodes were run"),
            ("Failures", joined(levels)),
        ]
    )
    rows = [
        [split, *(f"{count:,}" for count in (tally.clouds, tally.batches, tally.crashes, tally.silent))]
        for split, tally in _tallies(result).items()
    ]
    yield Table(["Chain", "Clouds", "Batches", "Crashes", "Silent"], rows)


def _entries(result: ReplayResult) -> Iterator[Entry]:
    for cause in result.causes:
        message = "; ".join(f"{label}: {value}" for label, value in _cause_fields(cause, result) if value)
        yield Entry("replay", f"{_title(cause)} ({cause.cloud.name})", "error", message, cause.cloud, fails=True)
    for split, tally in _tallies(result).items():
        if not any(cause.split == split for cause in result.causes):
            message = f"{tally.failures:,} of {counted(tally.batches, 'batch')} failed."
            level: Level = "error" if tally.failures else "passed" if tally.batches else "skipped"
            yield Entry("replay", f"{SPLIT_NAMES[split]} batches", level, message, fails=tally.failures > 0)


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
    bound = {"per_epoch": rate_ruled_out(_whole_epochs(result)), "confidence": CONFIDENCE}
    return {
        **_tally_data(result.train),
        **{name: getattr(result, name) for name in copied.split()},
        "stopped": result.stopped or None,
        "crash_rate_per_epoch": result.crashed_epochs / result.epochs if result.epochs else None,
        "rules_out": None if result.train.failures else bound,
        "evaluation": {split: _tally_data(tally) for split, tally in result.evaluation.items()},
        "by_cloud": [{**plain(cloud), "rate": cloud.failures / cloud.batches} for cloud in result.clouds],
        "causes": [{**plain(cause), "silent": cause.failure.silent} for cause in result.causes],
        "full_batches": result.full_batches,
        "sizes": result.sizes,
        "peak_device_bytes": result.peak_device_bytes,
        "seconds": round(result.seconds, 3),
    }

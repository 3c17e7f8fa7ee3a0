"""What the report says about the files that `fix` and `retile` wrote. The risk that is left is in `risk.py`."""

import re
from collections.abc import Iterator, Sequence
from pathlib import Path

from lidaraudit.report.document import Block, Command, Entry, Line, Note, Part, Section, Table, and_more
from lidaraudit.report.parts.risk import with_interval
from lidaraudit.results.audit import Audit
from lidaraudit.results.repair import FixResult, Piece
from lidaraudit.wording import counted, joined, percent

SHOWN = 12

_REASONS = {"too-small": "too few points", "islands": "islands", "unreadable": "damaged"}


def describe_fix(audit: Audit) -> Part:
    """What `fix` took out, and how to train on what it wrote."""
    if (result := audit.repair) is None:
        return Part()
    verdict, sections, commands = list(_fix_verdict(result)), [], []
    if result.excluded:
        sections.append(Section("Clouds to exclude", list(_exclusions(result)), "error"))
    if result.pruned:
        sections.append(Section("Pruned" if result.out else "To be pruned", list(_losses(result))))
    if result.data_dir:
        commands.append(Command("Train on the copy, with this override", [_override(result.data_dir)]))
    entries = [
        Entry("fix", f"exclude {each.id}", "error", f"Pruning cannot save {each.path}: {each.reason}.", each.path, True)
        for each in result.excluded
    ]
    entries.append(Entry("fix", "the repair", "passed", " ".join(verdict)))
    return Part(verdict, sections, commands, entries, {"fix": result})


def describe_retiling(audit: Audit) -> Part:
    """The tiles that `retile` kept and rejected."""
    if (result := audit.retiling) is None:
        return Part()
    kept = result.kept
    rejected = [piece for piece in result.pieces if piece.rejected]
    if sizes := [piece.points or 0 for piece in kept]:
        span = f"{min(sizes):,} to {max(sizes):,} points" if len(set(sizes)) > 1 else counted(sizes[0], "point")
        verdict = [f"Wrote {counted(len(kept), 'tile')} of {span} to {result.out}."]
    else:
        verdict = [f"No tile was kept: none has the {result.min_points:,} readable points that --min-points asks for."]
    sections, commands = [], []
    if rejected:
        points = counted(sum(piece.points or 0 for piece in rejected), "point")
        verdict.append(f"{result.out / 'rejected'} has {counted(len(rejected), 'file')} with {points}.")
        sections.append(Section("Rejected", _piece_table("Why", rejected), "warning"))
    if kept:
        advice = Line("SPT takes its tile names from a list in the dataset's Python file. Put these names there.")
        sections.append(Section("Tiles", [*_piece_table("From", kept), advice]))
        commands.append(Command("Check the new tiles", ["lidaraudit", "scan", result.out]))
    entry = Entry("retile", str(result.out), "passed" if kept else "error", " ".join(verdict), fails=not kept)
    return Part(verdict, sections, commands, [entry], {"retile": result})


def _fix_verdict(result: FixResult) -> Iterator[str]:
    pruned, removed = ("Pruned", "Removed") if result.out else ("Would prune", "Would remove")
    if result.pruned:
        points = counted(sum(each.points for each in result.pruned), "point")
        share = percent(1 - result.kept_share)
        yield f"{pruned} {points} from {counted(len(result.pruned), 'cloud')}, {share} of the training data."
    if result.dropped_level:
        yield f"{removed} level {result.dropped_level} and above from every split."
    if result.pruned or result.dropped_level:
        yield f"Before that, the run's chance of a crash was {with_interval(result.risk_before, shares=True)}."
    else:
        yield "Pruning would not help." if result.excluded else "There is nothing to prune."
    if result.excluded:
        yield f"Exclude {joined(each.id for each in result.excluded)}."
    yield f"The copy is in {result.dataset}." if result.out else "Nothing was written."


def _losses(result: FixResult) -> Iterator[Block]:
    rows = [
        (
            str(each.path),
            ", ".join(f"{name}: {count:,}" for name, count in each.by_class.items()),
            f"{each.superpoints:,}",
            f"{each.points:,}",
            percent(each.points / max(each.points_before, 1)),
        )
        for each in sorted(result.pruned, key=lambda each: -each.points)[:SHOWN]
    ]
    yield Table(("Cloud", "By class", "Superpoints", "Points", "Share"), rows, labels=2)
    yield from and_more(len(result.pruned) - SHOWN)


def _exclusions(result: FixResult) -> Iterator[Block]:
    for each in result.excluded[:SHOWN]:
        yield Note(str(each.path), f"{percent(each.share)} of the risk. Pruning cannot save it: {each.reason}.")
    yield from and_more(len(result.excluded) - SHOWN)
    yield Line(
        "What to do: take them out of the ids that your dataset's all_base_cloud_ids returns, since SPT makes a "
        "deleted file again. Then give the training ids that are left with --clouds. `lidaraudit risk` measures the "
        "other remedies."
    )


def _override(folder: Path) -> str:
    """The override that sets SPT's data folder. Hydra reads a comma, a bracket or an accent as syntax unless quoted."""
    text = str(folder)
    if not re.fullmatch(r"[\w/.+-]+", text, re.ASCII):
        text = '"' + text.replace('"', '\\"').replace("${", "\\${") + '"'
    return f"datamodule.data_dir={text}"


def _piece_table(heading: str, pieces: Sequence[Piece]) -> list[Block]:
    rows = []
    for piece in pieces[:SHOWN]:
        detail = _REASONS[piece.rejected] if piece.rejected else str(piece.source)
        rows.append((str(piece.path), detail, "" if piece.points is None else f"{piece.points:,}"))
    return [Table(("File", heading, "Points"), rows, labels=2), *and_more(len(pieces) - SHOWN, "retile.json lists")]

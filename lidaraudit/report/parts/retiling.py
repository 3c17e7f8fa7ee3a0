"""The tiles that `retile` wrote."""

from collections.abc import Sequence

from lidaraudit.report.document import Command, Entry, Line, Part, Section, Table
from lidaraudit.results.audit import Audit
from lidaraudit.results.repair import Piece
from lidaraudit.wording import counted

SHOWN = 12

_REASONS = {"too-small": "too few points", "islands": "islands", "unreadable": "damaged"}


def describe(audit: Audit) -> Part:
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
        rows = [(str(each.path), _REASONS[each.rejected], _points(each)) for each in rejected]
        sections.append(Section("Rejected", _table(("File", "Why", "Points"), rows), "warning"))
    if kept:
        rows = [(str(each.path), str(each.source), _points(each)) for each in kept]
        advice = Line("SPT takes its tile names from a list in the dataset's Python file. Put these names there.")
        sections.append(Section("Tiles", [*_table(("File", "From", "Points"), rows), advice]))
        commands.append(Command("Check the new tiles", ["lidaraudit", "scan", result.out]))
    entry = Entry("retile", str(result.out), "passed" if kept else "error", " ".join(verdict), fails=not kept)
    return Part(verdict, sections, commands, [entry], {"retile": result})


def _points(piece: Piece) -> str:
    return "" if piece.points is None else f"{piece.points:,}"


def _table(head: Sequence[str], rows: Sequence[Sequence[str]]) -> list[Table | Line]:
    more = [Line(f"and {len(rows) - SHOWN:,} more; retile.json lists them all", "quiet")] if len(rows) > SHOWN else []
    return [Table(head, rows[:SHOWN], labels=2), *more]

"""Renders a report as text, for a terminal or a log."""

import textwrap
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import click
from rich.cells import cell_len

from lidaraudit.report.document import Block, Bullets, Command, Fields, Line, Note, Report, Section, Table
from lidaraudit.wording import printable, safe_in_log, shell

_INDENT = "  "
_SCREEN_LINES = 30
_STYLES: dict[str, dict[str, Any]] = {
    "": {},
    "error": {"fg": "red"},
    "warning": {"fg": "yellow"},
    "good": {"fg": "green"},
    "quiet": {"dim": True},
    "command": {"fg": "cyan"},
}


@dataclass(frozen=True)
class Terminal:
    """Lays out text for one destination, with its colour and width."""

    colour: bool = False
    width: int | None = None
    """None never wraps, so that a log can be searched."""

    def report(self, report: Report) -> str:
        body = "\n".join([self._verdict(report, report.verdict), *map(self.section, report.sections)])
        # By the end of a long report, the verdict has scrolled out of sight.
        return f"{body}\n{self._verdict(report, report.verdict[:1])}" if body.count("\n") > _SCREEN_LINES else body

    def _verdict(self, report: Report, sentences: Sequence[str]) -> str:
        label = f"{report.label}  "
        first, *rest = (line for text in sentences for line in self._wrap(text, len(label)))
        lines = [self._paint(label, report.tone, bold=True) + self._paint(first, "", bold=True)]
        lines += [" " * len(label) + line for line in rest]
        return _finish(lines)

    def section(self, section: Section) -> str:
        title = self._paint(printable(section.title), section.tone, bold=True)
        return _finish([title, *(_INDENT + line for block in section.blocks for line in self._block(block))])

    def _block(self, block: Block) -> Iterator[str]:
        match block:
            case Line(text, tone):
                yield from (self._paint(line, tone) for line in self._wrap(text, len(_INDENT)))
            case Bullets(items):
                for item in items:
                    yield from self._hanging("- ", item)
            case Note(subject, text):
                yield printable(subject)
                yield from self._hanging(_INDENT, text)
            case Fields(pairs):
                column = max(len(label) for label, _ in pairs) + 2
                for label, value in pairs:
                    yield from self._hanging(label.ljust(column), value) if value else ()
            case Table():
                head, *rows = _align(block)
                yield self._paint(head, "quiet")
                yield from rows
            case Command(purpose, words):
                yield printable(f"{purpose}:")
                yield _INDENT + self._paint(shell(words), "command")

    def _hanging(self, label: str, text: str) -> Iterator[str]:
        first, *rest = self._wrap(text, len(_INDENT + label))
        yield self._paint(printable(label), "quiet") + first
        yield from (" " * len(label) + line for line in rest)

    def _wrap(self, text: str, margin: int) -> list[str]:
        if self.width is None:
            return [printable(text)]
        room = max(self.width - margin, 20)
        return textwrap.wrap(printable(text), room, break_long_words=False, break_on_hyphens=False) or [""]

    def _paint(self, text: str, tone: str, *, bold: bool | None = None) -> str:
        return click.style(text, bold=bold, **_STYLES[tone]) if self.colour and (tone or bold) else text


def _align(table: Table) -> Iterator[str]:
    rows = [[printable(cell) for cell in row] for row in (table.head, *table.rows)]
    widths = [max(map(cell_len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        gaps = [" " * (width - cell_len(cell)) for cell, width in zip(row, widths, strict=True)]
        cells = [cell + gaps[at] if at < table.labels else gaps[at] + cell for at, cell in enumerate(row)]
        yield "  ".join(cells).rstrip()


def _finish(lines: list[str]) -> str:
    return safe_in_log("".join(f"{line.rstrip()}\n" for line in lines))

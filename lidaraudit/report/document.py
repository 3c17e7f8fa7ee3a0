"""What a report says, in a form that every format can render. All strings are raw: each format escapes them."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from lidaraudit.results.audit import Audit

Tone = Literal["", "error", "warning", "good", "quiet"]
EntryKind = Literal["error", "warning", "passed", "skipped"]


@dataclass(frozen=True)
class Line:
    """A paragraph."""

    text: str
    tone: Tone = ""


@dataclass(frozen=True)
class Bullets:
    """A list with a bullet before each item."""

    items: Sequence[str]


@dataclass(frozen=True)
class Note:
    """A text about one subject, such as a file."""

    subject: str
    text: str


@dataclass(frozen=True)
class Fields:
    """Labelled values. Those that are empty are not shown."""

    pairs: Sequence[tuple[str, str]]


@dataclass(frozen=True)
class Table:
    """Rows of cells under a row of headings."""

    head: Sequence[str]
    rows: Sequence[Sequence[str]]
    labels: int = 1
    """How many columns, from the left, hold words. The rest hold figures."""


@dataclass(frozen=True)
class Command:
    """A shell command for the user to run, and why."""

    purpose: str
    words: Sequence[str | Path]


Block = Line | Bullets | Note | Fields | Table | Command


@dataclass(frozen=True)
class Section:
    """Blocks under a title. One with a tone is about trouble, and comes before those without."""

    title: str
    blocks: Sequence[Block]
    tone: Tone = ""
    in_html: bool = True
    """False when the HTML page shows the same things in a layout of its own."""


@dataclass(frozen=True)
class Entry:
    """One test case in JUnit, and at most one annotation on GitHub."""

    suite: str
    name: str
    kind: EntryKind
    message: str
    path: Path | None = None
    fails: bool = False


@dataclass(frozen=True)
class Part:
    """What the report says about one topic."""

    verdict: Sequence[str] = ()
    """Sentences for the top of the report."""
    sections: Sequence[Section] = ()
    commands: Sequence[Command] = ()
    """What to run next."""
    entries: Sequence[Entry] = ()
    data: dict[str, Any] = field(default_factory=dict)
    """Top-level keys of the JSON report."""


@dataclass(frozen=True, kw_only=True)
class Report(Part):
    """All the parts joined into one, ready for any format."""

    audit: Audit
    label: str
    """The first word, such as PASS."""
    tone: Tone


def and_more(hidden: int, where: str = "--format json lists") -> list[Line]:
    """The line that ends a list which was cut short. Nothing, when it was not."""
    return [Line(f"and {hidden:,} more; {where} them all", "quiet")] if hidden > 0 else []

"""What a report says, in a form that every format can render. All strings are raw: each format escapes them."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

Tone = Literal["", "error", "warning", "good", "quiet"]
Level = Literal["error", "warning", "passed", "skipped"]


@dataclass(frozen=True)
class Line:
    text: str
    tone: Tone = ""


@dataclass(frozen=True)
class Bullets:
    items: Sequence[str]


@dataclass(frozen=True)
class Note:
    """What there is to say about one thing, such as a file."""

    subject: str
    text: str


@dataclass(frozen=True)
class Fields:
    """Labelled values. Those that are empty are not shown."""

    pairs: Sequence[tuple[str, str]]


@dataclass(frozen=True)
class Table:
    head: Sequence[str]
    rows: Sequence[Sequence[str]]
    labels: int = 1
    """How many columns, from the left, hold words. The rest hold figures."""


@dataclass(frozen=True)
class Command:
    purpose: str
    words: Sequence[str | Path]


Block = Line | Bullets | Note | Fields | Table | Command


@dataclass(frozen=True)
class Section:
    title: str
    blocks: Sequence[Block]
    tone: Tone = ""
    digest: bool = False
    """Whether it is the short form of something that the HTML page shows in full."""


@dataclass(frozen=True)
class Entry:
    """One test case in JUnit, and at most one annotation on GitHub."""

    suite: str
    name: str
    level: Level
    message: str
    path: Path | None = None
    fails: bool = False


@dataclass(frozen=True)
class Part:
    """One topic's share of the report."""

    verdict: Sequence[str] = ()
    sections: Sequence[Section] = ()
    commands: Sequence[Command] = ()
    """What to run next."""
    entries: Sequence[Entry] = ()
    data: dict[str, Any] = field(default_factory=dict)
    """Top-level keys of the JSON report."""

"""The report for GitHub Actions: annotations for the log, and Markdown for the step summary."""

import re
from collections.abc import Iterator

from lidaraudit.report.compose import Report
from lidaraudit.report.document import Block, Bullets, Command, Fields, Line, Note, Table
from lidaraudit.report.words import printable, shell
from lidaraudit.results.audit import Status

_KINDS = {"error": "error", "warning": "warning", "skipped": "notice"}
_PROPERTY_ESCAPES = str.maketrans({"%": "%25", ":": "%3A", ",": "%2C"})


def as_annotations(report: Report) -> str:
    kind = "notice" if report.status is Status.PASSED else "error"
    lines = [_annotation(kind, " ".join(report.verdict), title=f"lidaraudit {report.command}: {report.label}")]
    for entry in report.entries:
        if entry.level in _KINDS:
            file = {"file": str(entry.path)} if entry.path is not None else {}
            lines.append(_annotation(_KINDS[entry.level], entry.message, **file, title=entry.name))
    return "".join(lines)


def _annotation(kind: str, message: str, **properties: str) -> str:
    pairs = ",".join(f"{name}={printable(value).translate(_PROPERTY_ESCAPES)}" for name, value in properties.items())
    return f"::{kind} {pairs}::{printable(message).replace('%', '%25')}\n"


def as_summary(report: Report) -> str:
    paragraphs = [f"## lidaraudit {report.command}: {report.label}", *map(_escape, report.verdict)]
    for section in report.sections:
        paragraphs.append(f"### {_escape(section.title)}")
        paragraphs += ["\n".join(_block(block)) for block in section.blocks]
    return "\n\n".join(paragraphs) + "\n\n"


def _block(block: Block) -> Iterator[str]:
    match block:
        case Line(text):
            yield _escape(text)
        case Bullets(items):
            yield from (f"- {_escape(item)}" for item in items)
        case Note(subject, text):
            yield f"- {_escape(subject)}: {_escape(text)}"
        case Fields(pairs):
            yield from (f"- **{_escape(label)}:** {_escape(value)}" for label, value in pairs if value)
        case Table(head, rows, labels):
            rule = ["---" if column < labels else "--:" for column in range(len(head))]
            for cells in (map(_escape, head), rule, *(map(_escape, row) for row in rows)):
                yield f"| {' | '.join(cells)} |"
        case Command(purpose, words):
            yield f"{_escape(purpose)}:\n\n    {shell(words)}"


def _escape(text: str) -> str:
    """Markdown reads a backslash before any punctuation as that character itself."""
    return re.sub(
        r"[\\`*_\[\]<>|&~$#@!]|:(?=\S)|^[-+=]|(?<=www)\.|(?<=\d)[.)](?= )", r"\\\g<0>", printable(text).strip()
    )

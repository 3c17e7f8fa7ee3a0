"""Renders a report in the format that was asked for. JUnit XML and GitHub's two formats are written here."""

import re
from collections.abc import Callable, Iterator
from pathlib import Path
from xml.etree.ElementTree import Element, SubElement, indent, tostring

from lidaraudit.errors import AuditError, Status
from lidaraudit.report.document import Block, Bullets, Command, Entry, Fields, Line, Note, Report, Table
from lidaraudit.report.json_report import as_json
from lidaraudit.report.parts import compose
from lidaraudit.report.text import Terminal
from lidaraudit.results.audit import Audit
from lidaraudit.settings.values import PathLike
from lidaraudit.storage import write_whole
from lidaraudit.wording import printable, shell, unknown_name

_HTML_SIGNATURE = b'<meta name="generator" content="lidaraudit">'
_ANNOTATION_KINDS = {"error": "error", "warning": "warning", "skipped": "notice"}
_MARKDOWN_SYNTAX = re.compile(r"[\\`*_\[\]<>|&~$#@!]|:(?=\S)|^[-+=]|(?<=www)\.|(?<=\d)[.)](?= )")
_PROPERTY_ESCAPES = str.maketrans({"%": "%25", ":": "%3A", ",": "%2C"})


def render(audit: Audit, format: str = "text") -> str:
    """The report that the command line would print: text, json, junit or github."""
    if format not in FORMATS:
        raise AuditError(unknown_name("format", format, FORMATS))
    return FORMATS[format](compose(audit))


def write_html(audit: Audit, file: PathLike) -> None:
    """Write the report as one page that needs no network."""
    # Plotting takes a second to import, which only this format should pay.
    from lidaraudit.report.html import as_html

    write_whole(Path(file), as_html(audit).encode(), signature=_HTML_SIGNATURE)


def write_unfinished_html(file: Path) -> None:
    """Write a page that says that the run has not finished."""
    page = b"<!doctype html>%b<title>lidaraudit</title><p>This run has not finished.</p>\n" % _HTML_SIGNATURE
    write_whole(file, page, signature=_HTML_SIGNATURE)


def as_junit(report: Report) -> str:
    """JUnit XML. It holds a failure or an error exactly when the exit status is not 0."""
    command = report.audit.command
    root = Element("testsuites", name=f"lidaraudit {command}")
    names = dict.fromkeys(["lidaraudit", *(entry.suite for entry in report.entries)])
    suites = {name: SubElement(root, "testsuite", name=name) for name in names}
    run = SubElement(suites["lidaraudit"], "testcase", classname="lidaraudit", name=f"{command} ran to its end")
    if report.audit.status in (Status.ERROR, Status.INTERRUPTED):
        SubElement(run, "error", message=printable(report.verdict[0]), type=report.label.lower())
    SubElement(run, "system-out").text = Terminal().report(report)
    for entry in report.entries:
        suites[entry.suite].append(_test_case(entry))
    for element in (root, *root):
        for total, tag in (("tests", "testcase"), ("failures", "failure"), ("errors", "error"), ("skipped", "skipped")):
            element.set(total, str(sum(1 for _ in element.iter(tag))))
    indent(root)
    # ASCII survives any console's encoding, and GitHub's runner would obey a `##[` in its log.
    body = tostring(root, encoding="us-ascii").decode().replace("##[", "##&#91;")
    return f'<?xml version="1.0" encoding="UTF-8"?>\n{body}\n'


def as_annotations(report: Report) -> str:
    """Annotations for the log of GitHub Actions."""
    kind = "notice" if report.audit.status is Status.PASSED else "error"
    lines = [_annotation(kind, " ".join(report.verdict), title=f"lidaraudit {report.audit.command}: {report.label}")]
    for entry in report.entries:
        if entry.kind in _ANNOTATION_KINDS:
            file = {"file": str(entry.path)} if entry.path is not None else {}
            lines.append(_annotation(_ANNOTATION_KINDS[entry.kind], entry.message, **file, title=entry.name))
    return "".join(lines)


def as_summary(report: Report) -> str:
    """Markdown for the step summary of GitHub Actions."""
    paragraphs = [f"## lidaraudit {report.audit.command}: {report.label}", *map(_escape, report.verdict)]
    for section in report.sections:
        paragraphs.append(f"### {_escape(section.title)}")
        paragraphs += ["\n".join(_markdown(block)) for block in section.blocks]
    return "\n\n".join(paragraphs) + "\n\n"


FORMATS: dict[str, Callable[[Report], str]] = {
    "text": Terminal().report,
    "json": lambda report: as_json(report.data),
    "junit": as_junit,
    "github": as_annotations,
}


def _test_case(entry: Entry) -> Element:
    case = Element("testcase", classname=f"lidaraudit.{entry.suite}", name=printable(entry.name))
    message = printable(entry.message)
    if entry.path is not None:
        case.set("file", printable(entry.path))
    if entry.fails:
        SubElement(case, "failure", message=message, type=entry.kind).text = message
    elif entry.kind == "skipped":
        SubElement(case, "skipped", message=message)
    elif message:
        SubElement(case, "system-out").text = f"{entry.kind}: {message}"
    return case


def _annotation(kind: str, message: str, **properties: str) -> str:
    pairs = ",".join(f"{name}={printable(value).translate(_PROPERTY_ESCAPES)}" for name, value in properties.items())
    return f"::{kind} {pairs}::{printable(message).replace('%', '%25')}\n"


def _markdown(block: Block) -> Iterator[str]:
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
    """Put a backslash before each character that Markdown would read as syntax."""
    return _MARKDOWN_SYNTAX.sub(r"\\\g<0>", printable(text).strip())

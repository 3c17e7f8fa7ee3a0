"""The report formats, by name."""

from collections.abc import Callable
from pathlib import Path

from lidaraudit.errors import AuditError
from lidaraudit.report.compose import Report, compose
from lidaraudit.report.github import as_annotations
from lidaraudit.report.json_report import as_json
from lidaraudit.report.junit import as_junit
from lidaraudit.report.text import Terminal
from lidaraudit.results.audit import Audit
from lidaraudit.settings.values import PathLike
from lidaraudit.storage import write_whole
from lidaraudit.wording import unknown_name

_HTML_SIGNATURE = b'<meta name="generator" content="lidaraudit">'

FORMATS: dict[str, Callable[[Report], str]] = {
    "text": Terminal().report,
    "json": lambda report: as_json(report.data),
    "junit": as_junit,
    "github": as_annotations,
}


def render(audit: Audit, format: str = "text") -> str:
    """The report that the command line would print: text, json, junit or github."""
    if format not in FORMATS:
        raise AuditError(unknown_name("format", format, FORMATS))
    return FORMATS[format](compose(audit))


def write_html(audit: Audit, file: PathLike) -> None:
    """Write the report as one page that needs no network."""
    # Plotting takes a second to import, which only this format should pay.
    from lidaraudit.report.html.page import as_html

    write_whole(Path(file), as_html(audit).encode(), signature=_HTML_SIGNATURE)


def write_unfinished_html(file: Path) -> None:
    page = b"<!doctype html>%b<title>lidaraudit</title><p>This run has not finished.</p>\n" % _HTML_SIGNATURE
    write_whole(file, page, signature=_HTML_SIGNATURE)

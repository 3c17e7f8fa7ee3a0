"""What every command that reports has in common."""

import functools
import os
import sys
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

import click

from lidaraudit.cli.interrupts import clean_interrupts
from lidaraudit.cli.output import complain, show_progress, terminal, write
from lidaraudit.errors import AuditError
from lidaraudit.results.audit import Audit, Status, Verdict


def reports(work: Callable[..., Audit]) -> Callable[..., Status]:
    """Turn a function of `progress` and its flags into a command with `--format`, `--html` and an exit status.

    However the work ends, the report that was asked for says so: a pipeline never reads an empty or a stale one.
    """

    @click.option(
        "--format",
        "style",
        type=click.Choice(["text", "json", "junit", "github"], case_sensitive=False),
        default="text",
        help="The report on standard output.  [default: text]",
    )
    @click.option("--html", metavar="FILE", help="Also write the report as one HTML page.")
    @functools.wraps(work)
    def command(style: str, html: str | None, **flags: Any) -> Status:
        name, page = work.__name__, None
        try:
            page = None if html is None else _claim_page(Path(html))
            with clean_interrupts(), show_progress() as progress:
                audit = work(progress, **flags)
            if audit.error:
                complain(AuditError(audit.error))
        except KeyboardInterrupt:
            audit = Audit(name, interrupted=True)
        except BaseException as error:  # A panic in a Rust library is not an Exception.
            audit = complain(error, name)
        if page is not None:
            audit = _write_page(audit, page)
        _show(audit, style)
        return audit.status

    return command


def _claim_page(file: Path) -> Path:
    """A name that cannot be used fails before the work, and a run that is killed leaves no old verdict behind."""
    from lidaraudit.report.formats import write_unfinished_html

    write_unfinished_html(file)
    return file


def _write_page(audit: Audit, file: Path) -> Audit:
    from lidaraudit.report.formats import write_html

    try:
        write_html(audit, file)
    except KeyboardInterrupt:
        return replace(audit, interrupted=True)
    except Exception as error:
        return replace(audit, error=f"{audit.error} {complain(error).error}".strip())
    return audit


def _show(audit: Audit, style: str) -> None:
    from lidaraudit.report.compose import compose
    from lidaraudit.report.formats import FORMATS
    from lidaraudit.report.github import as_summary

    report = compose(audit)
    if style != "text":
        if audit.verdict is Verdict.INCOMPLETE:  # The report may go to a file, and a log must still say why.
            for entry in (entry for entry in report.entries if entry.suite == "incomplete"):
                complain(AuditError(f"Incomplete. {entry.message}"))
        write(FORMATS[style](report), sys.stdout)
    elif report.sections or not audit.error:
        write(terminal().report(report), sys.stdout)
    if style == "github" and (summary := os.environ.get("GITHUB_STEP_SUMMARY")):
        try:
            with Path(summary).open("a", encoding="utf-8") as file:
                file.write(as_summary(report))
        except OSError as error:
            raise AuditError(f"Cannot write the step summary {summary}: {error.strerror}.") from None

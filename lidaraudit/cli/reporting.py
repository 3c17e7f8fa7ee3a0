"""Runs a command, shows its progress and writes its report. It is imported only once a command runs."""

import os
import shutil
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any, TextIO

from lidaraudit.cli.console import clean_interrupts, complain, write
from lidaraudit.errors import AuditError, Status
from lidaraudit.progress import Progress
from lidaraudit.report.document import Fields, Line, Section
from lidaraudit.report.formats import FORMATS, as_summary, write_html, write_unfinished_html
from lidaraudit.report.json_report import JSON_SCHEMA, as_json
from lidaraudit.report.parts import compose
from lidaraudit.report.text import Terminal
from lidaraudit.results.audit import Audit, Verdict
from lidaraudit.settings.file import find_settings, load_settings
from lidaraudit.settings.options import CASES_FOLDER, options_of
from lidaraudit.wording import duration

MAX_WIDTH = 120
LOG_SECONDS = 15.0
_PACE_SECONDS = 3600.0  # over which a bar takes its pace: one tile can take minutes


class LogProgress:
    """Shows progress in a log: a plain line when a stage starts, and then one every `LOG_SECONDS`.

    Later lines have the time left, at the stage's pace so far.
    """

    def __init__(self) -> None:
        self._stages: dict[str, tuple[float, int]] = {}
        self._shown = 0.0

    def __call__(self, stage: str, done: int, total: int) -> None:
        now = time.monotonic()
        if stage not in self._stages or now - self._shown >= LOG_SECONDS:
            began, first = self._stages.setdefault(stage, (now, done))
            self._shown = now
            left = f"; {duration((now - began) * (total - done) / (done - first))} left" if first < done < total else ""
            write(f"{stage}: {done:,} of {total:,}{left}\n", sys.stderr)


def run_and_report(command: str, style: str, html: str | None, **flags: Any) -> Status:
    """Call the command's function in `api.py`, and write the reports that were asked for.

    However the work ends, those reports say so: a pipeline never reads an empty or a stale one.
    """
    page = None
    try:
        if html is not None:
            # A name that cannot be used fails before the work, and a run that is killed leaves no old verdict behind.
            write_unfinished_html(Path(html))
            page = Path(html)
        with clean_interrupts(), show_progress() as progress:
            audit = _call_api(command, flags, progress)
        if audit.error:
            complain(AuditError(audit.error))
    except KeyboardInterrupt:
        audit = Audit(command, interrupted=True)
    except BaseException as error:  # A panic in a Rust library is not an Exception.
        audit = Audit(command, error=complain(error))
    if page is not None:
        audit = _write_page(audit, page)
    _show(audit, style)
    return audit.status


def show_checks(name: str | None, style: str) -> None:
    """List every check, or explain the one that is named."""
    from lidaraudit.checks.registry import SCOPE_TITLES, all_checks, find_check

    checks = all_checks() if name is None else (find_check(name),)
    if style == "json":
        keys = ("name", "severity", "scope", "summary", "documentation", "advice")
        described = [{key: getattr(check, key) for key in keys} for check in checks]
        text = as_json({"schema": JSON_SCHEMA, "checks": described})
    elif name is None:
        width = max(len(check.name) for check in checks)
        sections = []
        for scope, title in SCOPE_TITLES.items():
            pairs = [(f"{c.name:{width}}  {c.severity:7}", c.summary) for c in checks if c.scope == scope]
            sections.append(Section(title, [Fields(pairs)]))
        text = "\n".join(map(_terminal().section, sections))
    else:
        [check] = checks
        paragraphs = [*check.documentation.split("\n\n"), f"What to do: {check.advice}"]
        lines = [Line(line) for paragraph in paragraphs for line in ("", " ".join(paragraph.split()))]
        text = _terminal().section(Section(f"{check.name} ({check.severity})", lines, check.severity))
    write(text, sys.stdout)


@contextmanager
def show_progress() -> Iterator[Progress]:
    """Progress bars when standard error is a terminal, and plain lines when it is not."""
    if not _is_terminal(sys.stderr):
        yield LogProgress()
        return
    from rich import console, progress

    columns = (
        progress.TextColumn("{task.description}", markup=False),
        progress.BarColumn(),
        progress.TextColumn("{task.completed:,} of {task.total:,}"),
        progress.TimeRemainingColumn(),
    )
    terminal = console.Console(stderr=True)
    with progress.Progress(*columns, console=terminal, transient=True, speed_estimate_period=_PACE_SECONDS) as bar:
        tasks: dict[str, progress.TaskID] = {}

        def advance(stage: str, done: int, total: int) -> None:
            if stage not in tasks:
                tasks[stage] = bar.add_task(stage, total=total)
            bar.update(tasks[stage], completed=done, total=total)

        yield advance


def _call_api(command: str, flags: dict[str, Any], progress: Progress) -> Audit:
    from lidaraudit import api  # here, so that a failure to load its libraries is reported like any other

    if command == "reproduce":  # it takes no settings, and shows no progress
        return api.reproduce(flags["case"], device=flags["device"] or "auto", spt=flags["spt"], python=flags["python"])
    if command == "init":  # it reads no settings file from a folder above
        return api.init(progress=progress, **_given(flags))
    return getattr(api, command)(progress=progress, **_keywords(command, flags))


def _given(flags: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in flags.items() if value is not None and value != ()}


def _keywords(command: str, flags: dict[str, Any]) -> dict[str, Any]:
    """The flags that were given, and the settings file, as keywords of the API."""
    given = _given(flags)
    file, isolated = given.pop("settings", None), given.pop("no_settings")
    if file is not None and isolated:
        raise AuditError("Give --settings or --no-settings, not both.")
    if file is None and not isolated:
        file = find_settings()
    given["settings"] = None if file is None else load_settings(Path(file))
    if "thresholds" in given:
        given["thresholds"] = dict(pair.partition("=")[::2] for pair in given.pop("thresholds"))
    if "out" in options_of(command):  # the API writes no case unless it is asked to, and the command line always does
        stored = given["settings"].values if given["settings"] else {}
        given.setdefault("out", stored.get("out", CASES_FOLDER))
        given["command_line"] = ("lidaraudit", *sys.argv[1:])
    return given


def _write_page(audit: Audit, file: Path) -> Audit:
    try:
        write_html(audit, file)
    except KeyboardInterrupt:
        return replace(audit, interrupted=True)
    except Exception as error:
        return replace(audit, error=f"{audit.error} {complain(error)}".strip())
    return audit


def _show(audit: Audit, style: str) -> None:
    report = compose(audit)
    if style != "text":
        if audit.verdict is Verdict.INCOMPLETE:  # The report may go to a file, and a log must still say why.
            for entry in (entry for entry in report.entries if entry.suite == "incomplete"):
                complain(AuditError(f"Incomplete. {entry.message}"))
        write(FORMATS[style](report), sys.stdout)
    elif report.sections or not audit.error:
        write(_terminal().report(report), sys.stdout)
    if style == "github" and (summary := os.environ.get("GITHUB_STEP_SUMMARY")):
        try:
            with Path(summary).open("a", encoding="utf-8") as file:
                file.write(as_summary(report))
        except OSError as error:
            raise AuditError(f"Cannot write the step summary {summary}: {error.strerror}.") from None


def _terminal() -> Terminal:
    live = _is_terminal(sys.stdout)
    colour = not os.environ.get("NO_COLOR") and (live or os.environ.get("FORCE_COLOR", "") not in ("", "0"))
    return Terminal(colour, min(shutil.get_terminal_size().columns, MAX_WIDTH) if live else None)


def _is_terminal(stream: TextIO | None) -> bool:
    return stream is not None and stream.isatty() and os.environ.get("TERM") != "dumb"

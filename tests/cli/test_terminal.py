"""Colour, progress, and file names that try to be more than text."""

import io
import os
import re
import subprocess
from contextlib import suppress
from pathlib import Path

import pytest
from junitparser import JUnitXml

from lidaraudit.checks.registry import all_checks
from lidaraudit.cli import reporting
from tests.cli.running import COMMAND, FORMATS, clouds, damaged

# Each name, and how it is shown.
ODD_NAMES = {
    "<script>alert(1)<": "<script>alert(1)<",
    "[/red]": "[/red]",
    "::error::x": "::error::x",
    "50%0A::warning::x": "50%0A::warning::x",
    'it\'s "so" & more': 'it\'s "so" & more',
    "forêt, île": "forêt, île",
    "two\n::error::lines": "two\\n::error::lines",
    "\x1b[2Jclear\r": "\\x1b[2Jclear\\r",
    os.fsdecode(b"caf\xe9"): "caf\\xe9",
}


def report_on_odd_names(cli, style, *more):
    for name in [*ODD_NAMES, "##[error]x"]:
        damaged(f"{name}.laz")
    run = cli("scan", ".", "--select", "unreadable-file", "--format", style, *more)
    assert run.status == 1
    return run


@pytest.mark.parametrize("name", ODD_NAMES)
def test_odd_names_are_text_in_a_log(cli, name):
    out = cli("scan", damaged(f"{name}.laz")).out
    assert f"{ODD_NAMES[name]}.laz" in out
    assert not re.search(r"(?m)^\s*::|[\x1b\r]", out)


def test_odd_names_are_exact_in_json(cli):
    run = report_on_odd_names(cli, "json")
    expected = {f"{name}.laz" for name in [*ODD_NAMES, "##[error]x"] if "caf" not in name} | {"caf\\xe9.laz"}
    assert {finding["path"] for finding in run.json["findings"]} == expected
    assert "##[" not in run.out


def test_odd_names_are_text_in_junit(cli):
    out = report_on_odd_names(cli, "junit").out
    names = {case.name for suite in JUnitXml.fromstring(out.encode()) for case in suite if case.is_failure}
    assert names == {f"unreadable-file: {shown}.laz" for shown in [*ODD_NAMES.values(), "##[error]x"]}
    assert not re.search(r"(?m)^\s*::|##\[", out)


def test_odd_names_are_text_in_annotations(cli):
    files = set()
    for line in report_on_odd_names(cli, "github").out.splitlines():
        _, command, _ = line.split("::", 2)
        properties = dict(pair.split("=", 1) for pair in command.partition(" ")[2].split(","))
        assert set(properties) <= {"file", "title"}
        files.add(re.sub("%(25|3A|2C|0A|0D)", lambda code: chr(int(code[1], 16)), properties.get("file", "")))
    assert files == {"", *(f"{shown}.laz" for shown in [*ODD_NAMES.values(), "##[error]x"])}


def test_odd_names_are_text_in_html(cli):
    report_on_odd_names(cli, "text", "--html", "report.html")
    page = Path("report.html").read_text(encoding="utf-8")
    assert page.count("<script") == 1
    assert all(shown in page for shown in ("&lt;script&gt;alert(1)", "forêt, île", "caf\\xe9", "two\\n::error::"))


@pytest.mark.parametrize("style", FORMATS)
def test_a_console_that_is_not_utf8_still_gets_the_report(cli, monkeypatch, style):
    console = io.TextIOWrapper(io.BytesIO(), encoding="ascii")
    with monkeypatch.context() as patch:
        patch.setattr("sys.stdout", console)
        run = cli("scan", damaged("forêt.laz"), "--format", style)
    assert run.status == 1
    assert b"unreadable-file" in console.buffer.getvalue()


def test_the_step_summary_is_appended_to(cli, monkeypatch):
    Path("summary.md").write_text("An earlier step\n")
    monkeypatch.setenv("GITHUB_STEP_SUMMARY", "summary.md")
    cli("scan", damaged("<b>*a*|.laz"), "--format", "github")
    summary = Path("summary.md").read_text()
    assert summary.startswith("An earlier step\n## lidaraudit scan: FAIL")
    assert r"\<b\>\*a\*\|.laz" in summary
    assert "### Not checked" in summary


def in_a_terminal(*arguments, **environment):
    pty = pytest.importorskip("pty")
    ours, theirs = pty.openpty()
    environment = {**os.environ, "TERM": "xterm", "COLUMNS": "70", **environment}
    with subprocess.Popen([*COMMAND, *arguments], stdout=theirs, stderr=theirs, env=environment):
        os.close(theirs)
        seen = b""
        with suppress(OSError):
            while chunk := os.read(ours, 65536):
                seen += chunk
    os.close(ours)
    return seen.decode()


def test_a_terminal_gets_colour_unless_told_not_to():
    damaged("data/a.laz")
    colour = re.compile(r"\x1b\[[\d;]*\b[39]\d[\d;]*m")
    assert colour.search(in_a_terminal("scan", "data"))
    plain = in_a_terminal("scan", "data", NO_COLOR="1")
    assert "FAIL" in plain
    assert not colour.search(plain)


def test_a_log_gets_a_plain_line_now_and_then(monkeypatch):
    log, clock = io.TextIOWrapper(io.BytesIO()), iter(range(100))
    with monkeypatch.context() as patch:
        patch.setattr("sys.stderr", log)
        patch.setattr(reporting.time, "monotonic", lambda: next(clock))
        with reporting.show_progress() as show:
            for done in range(40):
                show("Scanning", done, 2000)
    assert log.buffer.getvalue().decode().splitlines() == [
        "Scanning: 0 of 2,000",
        "Scanning: 15 of 2,000; about 33 minutes left",
        "Scanning: 30 of 2,000; about 33 minutes left",
    ]


def test_html_never_replaces_a_file_of_the_users(cli):
    Path("notes.html").write_text("mine")
    assert cli("scan", clouds("data", "town_a"), "--html", "notes.html").status == 2
    assert Path("notes.html").read_text() == "mine"


def test_a_run_that_fails_leaves_no_old_verdict_in_the_page(cli):
    cli("scan", clouds("data", "town_a"), "--html", "report.html")
    assert "<title>PASS" in Path("report.html").read_text(encoding="utf-8")
    cli("scan", "unmounted", "--html", "report.html")
    assert "<title>ERROR" in Path("report.html").read_text(encoding="utf-8")


def test_checks_lists_and_explains_every_check(cli):
    listing = cli("checks").out
    assert [each["name"] for each in cli("checks", "--format", "json").json["checks"]] == [c.name for c in all_checks()]
    for check in all_checks():
        assert re.search(rf"{check.name} +{check.severity} +{re.escape(check.summary)}", listing)
        assert " ".join(check.advice.split()) in cli("checks", check.name).out

"""The checks themselves, as `lidaraudit checks` shows them."""

from collections.abc import Sequence

from lidaraudit.checks.registry import SCOPE_TITLES, Check
from lidaraudit.report.compose import JSON_SCHEMA
from lidaraudit.report.document import Fields, Line, Section
from lidaraudit.report.json_report import as_json


def listing(checks: Sequence[Check]) -> list[Section]:
    width = max(len(check.name) for check in checks)
    sections = []
    for scope, title in SCOPE_TITLES.items():
        pairs = [(f"{c.name:{width}}  {c.severity:7}", c.summary) for c in checks if c.scope == scope]
        sections.append(Section(title, [Fields(pairs)]))
    return sections


def explanation(check: Check) -> Section:
    paragraphs = [*check.documentation.split("\n\n"), f"What to do: {check.advice}"]
    lines = [Line(line) for paragraph in paragraphs for line in ("", " ".join(paragraph.split()))]
    return Section(f"{check.name} ({check.severity})", lines, check.severity)


def checks_json(checks: Sequence[Check]) -> str:
    names = ("name", "severity", "scope", "summary", "documentation", "advice")
    return as_json({"schema": JSON_SCHEMA, "checks": [{name: getattr(c, name) for name in names} for c in checks]})

"""Puts the parts together, verdict first."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from lidaraudit import __version__
from lidaraudit.report.document import Command, Entry, Part, Section, Tone
from lidaraudit.report.parts import (
    coverage,
    dataset,
    findings,
    incomplete,
    repair,
    replay,
    reproduction,
    retiling,
    risk,
    sizes,
)
from lidaraudit.results.audit import Audit, Status, Verdict

# In reading order. A new topic is a module in `parts/` and a place here.
PARTS: tuple[Callable[[Audit], Part], ...] = (
    incomplete.describe,
    repair.describe,
    replay.describe,
    risk.describe,
    reproduction.describe,
    retiling.describe,
    findings.describe,
    sizes.describe,
    dataset.describe,
    coverage.describe,
)

JSON_SCHEMA = 1

_TONES: dict[Verdict, Tone] = {
    Verdict.PASS: "good",
    Verdict.FAIL: "error",
    Verdict.INCOMPLETE: "warning",
    Verdict.ERROR: "error",
    Verdict.INTERRUPTED: "warning",
}


@dataclass(frozen=True)
class Report:
    command: str
    status: Status
    label: str
    tone: Tone
    verdict: Sequence[str]
    trouble: Sequence[Section]
    background: Sequence[Section]
    commands: Sequence[Command]
    entries: Sequence[Entry]
    data: dict[str, Any]

    @property
    def sections(self) -> list[Section]:
        return [*self.trouble, *self.background, *([Section("Next", self.commands)] if self.commands else [])]


def compose(audit: Audit) -> Report:
    described = [describe(audit) for describe in PARTS]
    verdict = [audit.error] if audit.error else []
    if audit.interrupted:
        verdict.append("The run was stopped before its end, so this is not a pass.")
    failing_first = sorted(described, key=lambda part: not any(entry.fails for entry in part.entries))
    verdict += [text for part in failing_first for text in part.verdict]
    sections = [section for part in described for section in part.sections]
    trouble = [section for section in sections if section.tone]
    commands = [command for part in failing_first for command in part.commands]
    background = [section for section in sections if not section.tone]
    data = {
        "schema": JSON_SCHEMA,
        "lidaraudit": __version__,
        "command": audit.command,
        "status": int(audit.status),
        "result": audit.verdict,
        "verdict": " ".join(verdict),
        **({"error": reason} if (reason := _why_unfinished(audit)) else {}),
        **{key: value for part in described for key, value in part.data.items()},
    }
    entries = [entry for part in described for entry in part.entries]
    return Report(
        audit.command,
        audit.status,
        audit.verdict.value,
        _TONES[audit.verdict],
        verdict,
        trouble,
        background,
        commands,
        entries,
        data,
    )


def _why_unfinished(audit: Audit) -> str:
    """The reason for exit status 2."""
    unknown = audit.incomplete if audit.verdict is Verdict.INCOMPLETE else ()
    return audit.error or " ".join(each.reason for each in unknown)

"""Decides what a report says. Each topic has a function that gives its `Part`, and `compose` joins the parts."""

from lidaraudit import __version__
from lidaraudit.report.document import Report, Section, Tone
from lidaraudit.report.json_report import JSON_SCHEMA
from lidaraudit.report.parts import coverage, lock, partition, repair, replay, risk, scan
from lidaraudit.results.audit import Audit, Verdict

# In reading order. Each gives an empty part when the audit has nothing on its topic.
TOPICS = (
    coverage.describe_unknowns,
    lock.describe_lock,
    partition.describe_partition,
    repair.describe_fix,
    replay.describe_replay,
    risk.describe_risk,
    replay.describe_reproduction,
    repair.describe_retiling,
    scan.describe_findings,
    replay.describe_batch_sizes,
    scan.describe_dataset,
    coverage.describe_left_out,
)

_TONES: dict[Verdict, Tone] = {
    Verdict.PASS: "good",
    Verdict.FAIL: "error",
    Verdict.INCOMPLETE: "warning",
    Verdict.ERROR: "error",
    Verdict.INTERRUPTED: "warning",
}


def compose(audit: Audit) -> Report:
    """The whole report, with what is wrong before the background."""
    parts = [describe(audit) for describe in TOPICS]
    failing_first = sorted(parts, key=lambda part: not any(entry.fails for entry in part.entries))
    verdict = [audit.error] if audit.error else []
    if audit.interrupted:
        verdict.append("The run was stopped before its end, so this is not a pass.")
    verdict += [text for part in failing_first for text in part.verdict]
    sections = sorted((section for part in parts for section in part.sections), key=lambda section: not section.tone)
    if commands := [command for part in failing_first for command in part.commands]:
        sections.append(Section("Next", commands, in_html=False))
    entries = [entry for part in parts for entry in part.entries]
    unknowns = audit.incomplete if audit.verdict is Verdict.INCOMPLETE else ()
    why_unfinished = audit.error or " ".join(unknown.reason for unknown in unknowns)
    data = {
        "schema": JSON_SCHEMA,
        "lidaraudit": __version__,
        "command": audit.command,
        "status": int(audit.status),
        "result": audit.verdict,
        "verdict": " ".join(verdict),
        **({"error": why_unfinished} if why_unfinished else {}),
        **{key: value for part in parts for key, value in part.data.items()},
    }
    label, tone = audit.verdict.value, _TONES[audit.verdict]
    return Report(verdict, sections, commands, entries, data, audit=audit, label=label, tone=tone)

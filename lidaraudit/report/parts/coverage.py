"""What the report says about the limits of its verdict: what is unknown, set aside or not checked."""

from collections.abc import Iterator

from lidaraudit.report.document import Block, Bullets, Command, Entry, Line, Part, Section
from lidaraudit.results.audit import Audit, Verdict
from lidaraudit.wording import counted, joined, shell

STALE_SHOWN = 5

_REPEATABLE = ("--set", "--harmless", "--ignore", "--threshold")


def describe_unknowns(audit: Audit) -> Part:
    """What is unknown and could change the verdict, each with the command that settles it."""
    unknowns = audit.incomplete
    blocks: list[Block] = []
    entries, settle = [], []
    for number, unknown in enumerate(unknowns, 1):
        words = unknown.command or _with_flags(audit.rerun, audit.spt_flags if unknown.needs_spt else unknown.flags)
        blocks += [Line(unknown.reason), Command(unknown.remedy, words)]
        message = f"{unknown.reason} {unknown.remedy}: {shell(words)}"
        entries.append(Entry("incomplete", f"unknown ({number})", "warning", message))
        settle.append({"action": unknown.remedy, "command": shell(words)})
    verdict = []
    if audit.verdict is Verdict.INCOMPLETE:
        verdict.append(unknowns[0].reason)
        if len(unknowns) > 1:
            verdict.append(f"That is one of {counted(len(unknowns), 'unknown')}, listed below.")
        else:
            del blocks[0]  # The verdict has just said it.
    sections = [Section("To settle", blocks, "warning")] if blocks else []
    data = {"incomplete": [unknown.reason for unknown in unknowns], "settle": settle}
    return Part(verdict, sections, entries=entries, data=data)


def describe_left_out(audit: Audit) -> Part:
    """The findings that were set aside, and whatever was not checked."""
    aside = list(_set_aside(audit))
    sections = [Section("Set aside", [Bullets(aside)])] if aside else []
    entries = [Entry("coverage", "set aside", "skipped", " ".join(aside))] if aside else []
    if audit.baseline and audit.baseline.stale:
        stale = [
            f"{key.check} in {key.path}" + (f" ({key.place})" if key.place else "") for key in audit.baseline.stale
        ]
        message = f"No longer found: {joined(stale, STALE_SHOWN)}. --update-baseline removes them."
        sections.append(Section(f"Stale baseline entries: {len(stale):,}", [Line(message)], "warning"))
        entries.append(Entry("coverage", "stale baseline entries", "warning", message, audit.baseline.file))
    if audit.not_checked:
        sections.append(Section("Not checked", [Bullets(audit.not_checked)]))
        for number, text in enumerate(audit.not_checked, 1):
            entries.append(Entry("coverage", f"not checked ({number})", "skipped", text))
    if audit.settings_file:
        files = " and ".join(str(file) for file in (audit.settings_file, audit.lock_file) if file)
        sections.append(Section("Settings", [Line(f"Read from {files}")]))
    data: dict[str, object] = {"not_checked": audit.not_checked, "settings": audit.settings_file}
    if audit.lock_file:
        data["lock"] = audit.lock_file
    if audit.scan:
        data |= {"ignored": audit.ignored, "baseline": audit.baseline}
    return Part(sections=sections, entries=entries, data=data)


def _with_flags(words: tuple[str, ...], flags: tuple[str, ...]) -> tuple[str, ...]:
    """The command with these flags added. A flag with a value replaces the user's own."""
    if len(flags) == 2 and flags[0] in words and flags[0] not in _REPEATABLE:
        at = words.index(flags[0])
        words = (*words[:at], *words[at + 2 :])
    return (*words, *flags)


def _set_aside(audit: Audit) -> Iterator[str]:
    if baseline := audit.baseline:
        verb = "was written, and accepts" if baseline.updated else "accepts"
        yield f"The baseline {baseline.file} {verb} {counted(len(baseline.accepted), 'finding')}."
    if audit.ignored:
        checks = joined(dict.fromkeys(finding.check for finding in audit.ignored))
        yield f"Per-path ignores hide {counted(len(audit.ignored), 'finding')} of {checks}."

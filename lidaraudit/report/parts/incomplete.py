"""What is unknown and could change the verdict, each with the command that settles it."""

from lidaraudit.report.document import Block, Command, Entry, Line, Part, Section
from lidaraudit.report.words import shell
from lidaraudit.results.audit import Audit, Verdict
from lidaraudit.wording import counted

_REPEATABLE = ("--set", "--harmless")


def describe(audit: Audit) -> Part:
    steps = {each: Command(each.remedy, _with_flags(audit.rerun, each.flags)) for each in audit.incomplete}
    data = {
        "incomplete": [each.reason for each in steps],
        "settle": [{"action": step.purpose, "command": shell(step.words)} for step in steps.values()],
    }
    if not steps:
        return Part(data=data)
    blocks: list[Block] = [block for each, step in steps.items() for block in (Line(each.reason), step)]
    entries = [
        Entry("incomplete", f"unknown ({number})", "warning", f"{each.reason} {step.purpose}: {shell(step.words)}")
        for number, (each, step) in enumerate(steps.items(), 1)
    ]
    verdict = []
    if audit.verdict is Verdict.INCOMPLETE:
        first, *rest = steps
        verdict = [first.reason, *([f"That is one of {counted(len(steps), 'unknown')}, listed below."] if rest else [])]
        blocks = blocks if rest else blocks[1:]  # The verdict has just said it.
    return Part(verdict, [Section("To settle", blocks, "warning")], entries=entries, data=data)


def _with_flags(words: tuple[str, ...], flags: tuple[str, ...]) -> tuple[str, ...]:
    """A flag with a value takes the place of the user's own."""
    if len(flags) == 2 and flags[0] in words and flags[0] not in _REPEATABLE:
        at = words.index(flags[0])
        words = (*words[:at], *words[at + 2 :])
    return (*words, *flags)

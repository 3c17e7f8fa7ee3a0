"""Findings, grouped by check so that a thousand of them fit on a screen."""

from collections import Counter
from collections.abc import Iterator, Sequence

from lidaraudit.report.document import Block, Command, Entry, Line, Note, Part, Section
from lidaraudit.report.words import sentence
from lidaraudit.results.audit import Audit
from lidaraudit.results.findings import Finding
from lidaraudit.wording import counted, joined

SHOWN_PER_CHECK = 3


def describe(audit: Audit) -> Part:
    if not (audit.scan or audit.replay or audit.repair or audit.retiling or audit.findings):
        return Part()
    groups: dict[tuple[str, str], list[Finding]] = {}
    for finding in audit.findings:
        groups.setdefault((finding.severity, finding.check), []).append(finding)
    first = next((finding.check for finding in audit.findings if finding.check in audit.checks), None)
    return Part(
        list(_verdict(audit)),
        [_section(group) for group in groups.values()],
        [Command("Read about a check", ["lidaraudit", "checks", first])] if first else [],
        list(_entries(audit)),
        {"findings": audit.findings, "fail_on": audit.fail_on},
    )


def _verdict(audit: Audit) -> Iterator[str]:
    counts = Counter(finding.severity for finding in audit.findings)
    found = " and ".join(counted(count, severity) for severity, count in counts.items())
    if audit.scan is None:
        if found:
            finder = "The replay" if audit.replay else "The check of the clouds" if audit.risk else "It"
            yield f"{finder} found {found}: {joined(dict.fromkeys(each.check for each in audit.findings))}."
        return
    if not found:
        found = "nothing new" if audit.baseline and audit.baseline.accepted else "nothing wrong"
    elif "error" not in counts:
        found = f"no error and {found}"
    yield f"The scan of {counted(len(audit.scan.files), 'file')} found {found}."
    if counts["warning"] and audit.fail_on == "warning":
        yield "Warnings fail this run, as --fail-on asks."


def _located(finding: Finding) -> str:
    return f"{finding.path} ({finding.place})" if finding.place else str(finding.path)


def _section(group: Sequence[Finding]) -> Section:
    shown = group if len(group) == SHOWN_PER_CHECK + 1 else group[:SHOWN_PER_CHECK]
    blocks: list[Block] = [Note(_located(finding), finding.message) for finding in shown]
    if hidden := len(group) - len(shown):
        blocks.append(Line(f"and {hidden:,} more; --format json and --html list them all", "quiet"))
    blocks += [Line(f"What to do: {advice}") for advice in dict.fromkeys(each.advice for each in shown) if advice]
    first, files = group[0], len({finding.path for finding in group})
    spread = f" in {counted(files, 'file')}" if files > 1 else ""
    return Section(f"{first.check}: {counted(len(group), first.severity)}{spread}", blocks, first.severity, digest=True)


def _entries(audit: Audit) -> Iterator[Entry]:
    for finding in audit.findings:
        name = f"{finding.check}: {_located(finding)}"
        message = f"{_located(finding)}: {sentence(finding.message)} {finding.advice}".rstrip()
        yield Entry("findings", name, finding.severity, message, finding.path, audit.fails_on(finding))
    if audit.scan and not audit.scan.stopped:
        unclear = {finding.check for finding in audit.findings} | {each.check for each in audit.scan.skipped}
        yield from (Entry("findings", check, "passed", "") for check in audit.checks if check not in unclear)

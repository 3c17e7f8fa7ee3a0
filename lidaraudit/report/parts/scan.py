"""What the report says about the findings of checks, and about the files that were scanned."""

from collections import Counter
from collections.abc import Iterator, Sequence

from lidaraudit.report.document import Block, Command, Entry, Fields, Line, Note, Part, Section, Table, and_more
from lidaraudit.report.json_report import plain
from lidaraudit.results.audit import Audit
from lidaraudit.results.findings import Finding
from lidaraudit.results.scan import Kind, ScanResult, SplitSummary
from lidaraudit.wording import counted, joined, percent, rounded

SHOWN_PER_CHECK = 3
_EVERY_FILE_NAMED, _NAMED = ("sparse-tile", "partition-crash"), 50  # each such file would end a run of SPT
KIND_TITLES: dict[Kind, str] = {"tile": "Raw tiles", "cloud": "Preprocessed clouds"}


def describe_findings(audit: Audit) -> Part:
    """The findings, grouped by check so that a thousand of them fit on a screen."""
    if not (audit.scan or audit.replay or audit.repair or audit.retiling or audit.partition or audit.findings):
        return Part()
    groups: dict[tuple[str, str], list[Finding]] = {}
    for finding in audit.findings:
        groups.setdefault((finding.severity, finding.check), []).append(finding)
    first = next((finding.check for finding in audit.findings if finding.check in audit.checks), None)
    return Part(
        list(_verdict(audit)),
        [_findings_section(group) for group in groups.values()],
        [Command("Read about a check", ["lidaraudit", "checks", first])] if first else [],
        list(_entries(audit)),
        {"findings": audit.findings, "fail_on": audit.fail_on},
    )


def describe_dataset(audit: Audit) -> Part:
    """What the scanned files hold, split by split."""
    if (scan := audit.scan) is None:
        return Part()
    by_kind = {kind: [split for split in scan.splits if split.kind == kind] for kind in KIND_TITLES}
    summary = {
        "checks": audit.checks,
        "skipped": scan.skipped,
        "files": len(scan.files),
        "files_planned": scan.files_planned,
        "cached": scan.cached,
        "splits": [{**plain(split), "class_shares": split.class_shares} for split in scan.splits],
        "class_names": scan.class_names,
        "partition": scan.partition,
        "seconds": round(scan.seconds, 3),
    }
    sections = [_splits_section(scan, kind, splits) for kind, splits in by_kind.items() if splits]
    return Part(sections=sections, data={"files": scan.files, "scan": summary})


def _verdict(audit: Audit) -> Iterator[str]:
    counts = Counter(finding.severity for finding in audit.findings)
    found = " and ".join(counted(count, severity) for severity, count in counts.items())
    if audit.scan is None:
        if found:
            finder = (
                "The replay"
                if audit.replay
                else "The check of the clouds"
                if audit.risk
                else "The check of your dataset class"
                if audit.init
                else "The partition"
                if audit.command == "partition"
                else "It"
            )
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


def _findings_section(group: Sequence[Finding]) -> Section:
    shown = group if len(group) == SHOWN_PER_CHECK + 1 else group[:SHOWN_PER_CHECK]
    blocks: list[Block] = [Note(_located(finding), finding.message) for finding in shown]
    blocks += and_more(len(group) - len(shown), "--format json and --html list")
    named = {finding.path for finding in shown}
    if group[0].check in _EVERY_FILE_NAMED and (rest := [each.path for each in group if each.path not in named]):
        blocks.append(Line(f"The other files are {joined(dict.fromkeys(rest), limit=_NAMED)}."))
    blocks += [Line(f"What to do: {advice}") for advice in dict.fromkeys(each.advice for each in shown) if advice]
    first, files = group[0], len({finding.path for finding in group})
    spread = f" in {counted(files, 'file')}" if files > 1 else ""
    title = f"{first.check}: {counted(len(group), first.severity)}{spread}"
    return Section(title, blocks, first.severity, in_html=False)


def _entries(audit: Audit) -> Iterator[Entry]:
    for finding in audit.findings:
        name = f"{finding.check}: {_located(finding)}"
        stop = "." if finding.message and not finding.message.endswith((".", "?", "!")) else ""
        message = f"{_located(finding)}: {finding.message}{stop} {finding.advice}".rstrip()
        yield Entry("findings", name, finding.severity, message, finding.path, audit.fails_on(finding))
    if audit.scan and not audit.scan.stopped:
        not_passed = {finding.check for finding in audit.findings} | {each.check for each in audit.scan.skipped}
        yield from (Entry("findings", check, "passed", "") for check in audit.checks if check not in not_passed)


def _splits_section(scan: ScanResult, kind: Kind, splits: Sequence[SplitSummary]) -> Section:
    levels = sorted({level for split in splits for level in split.nodes if level > 0})
    head = ["Split", "Files", "Points", "Points/m2", *(f"L{level} nodes" for level in levels)]
    rows = [
        [
            split.split,
            f"{split.files:,}" + (f" ({split.unreadable:,} unreadable)" if split.unreadable else ""),
            f"{split.points:,}",
            "-" if split.density is None else rounded(split.density),
            *(f"{split.nodes.get(level, 0):,}" for level in levels),
        ]
        for split in splits
    ]
    classes = [(f"Classes in {split.split}", _class_shares(scan, split)) for split in splits]
    blocks: list[Block] = [Table(head, rows), Fields(classes)]
    if kind == "tile" and (counts := scan.partition):
        total = counted(counts.partitioned + counts.not_partitioned, "sub-tile")
        windows = f", and on {counted(counts.windows, 'window')}" if counts.windows else ""
        blocks.append(Line(f"SPT's preprocessing was run on {counts.partitioned:,} of {total} with no cloud{windows}."))
    return Section(KIND_TITLES[kind], blocks)


def _class_shares(scan: ScanResult, split: SplitSummary) -> str:
    shares = sorted(split.class_shares.items(), key=lambda pair: -pair[1]) if any(split.classes.values()) else []
    return joined(
        (f"{scan.class_title(split.kind, label)} ({percent(share)})" for label, share in shares if share), limit=12
    )

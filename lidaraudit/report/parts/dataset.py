"""What the scanned files hold, split by split."""

from collections.abc import Sequence

from lidaraudit.report.document import Fields, Part, Section, Table
from lidaraudit.report.json_report import plain
from lidaraudit.report.words import percent, rounded
from lidaraudit.results.audit import Audit
from lidaraudit.results.scan import Kind, SplitSummary
from lidaraudit.wording import joined

KIND_TITLES: dict[Kind, str] = {"tile": "Raw tiles", "cloud": "Preprocessed clouds"}


def describe(audit: Audit) -> Part:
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
        "seconds": round(scan.seconds, 3),
    }
    sections = [_section(kind, splits) for kind, splits in by_kind.items() if splits]
    return Part(sections=sections, data={"files": scan.files, "scan": summary})


def _section(kind: Kind, splits: Sequence[SplitSummary]) -> Section:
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
    classes = [(f"Classes in {split.split}", _class_shares(split)) for split in splits]
    return Section(KIND_TITLES[kind], [Table(head, rows), Fields(classes)])


def _class_shares(split: SplitSummary) -> str:
    shares = sorted(split.class_shares.items(), key=lambda pair: -pair[1]) if any(split.classes.values()) else []
    return joined((f"{label} ({percent(share)})" for label, share in shares if share), limit=12)

"""How large the batches are that reach the model."""

from lidaraudit.report.document import Fields, Part, Section, Table
from lidaraudit.report.parts.failures import SPLIT_NAMES
from lidaraudit.results.audit import Audit
from lidaraudit.results.replay import BatchSizes, Spread
from lidaraudit.wording import counted, joined


def describe(audit: Audit) -> Part:
    if audit.replay is None:
        return Part()
    sections = [_section(split, sizes) for split, sizes in audit.replay.sizes.items() if sizes.batches]
    if (peak := audit.replay.peak_device_bytes) is not None:
        note = f"{peak / 2**20:,.0f} MiB on {audit.replay.device}, for this replay; the model needs more"
        sections.append(Section("Device memory", [Fields([("Peak", note)])]))
    return Part(sections=sections)


def _section(split: str, sizes: BatchSizes) -> Section:
    head = ["", "Points"]
    spreads: list[Spread] = [sizes.nodes[0]]
    for level in range(1, len(sizes.nodes)):
        head += [f"L{level} nodes", "edges"]
        spreads += [sizes.nodes[level], sizes.edges[level]]
    rows = [
        [label, *(f"{getattr(spread, name):,.0f}" for spread in spreads)]
        for label, name in (("Median", "median"), ("99th pct", "p99"), ("Largest", "largest"))
    ]
    return Section(
        f"Batch sizes in {SPLIT_NAMES[split]}, over {counted(sizes.batches, 'batch')}",
        [Table(head, rows), Fields([("The largest holds", joined(cloud.name for cloud in sizes.largest_clouds))])],
    )

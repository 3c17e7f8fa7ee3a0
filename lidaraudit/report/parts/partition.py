"""What the report says about partitions: of raw tiles, of stored clouds, and with tuned settings."""

from collections.abc import Iterator, Sequence
from typing import Any

from lidaraudit.report.document import Block, Command, Entry, Line, Part, Section, Table, and_more
from lidaraudit.results.audit import Audit
from lidaraudit.results.partition import (
    PartitionFigures,
    PartitionResult,
    SubtilePartition,
    TilePartition,
    TuningResult,
    is_recommended,
    parts_of,
    recommended_ratio,
)
from lidaraudit.spt.dataset.files import parse_cloud_id
from lidaraudit.spt.preprocess.overrides import hydra_value
from lidaraudit.wording import counted, levels_named, percent

CLOUDS_SHOWN, CLASSES_SHOWN = 5, 25


def describe_partition(audit: Audit) -> Part:
    """Totals, and a few clouds, so that the text stays short for any number of tiles."""
    if (result := audit.partition) is None:
        return Part()
    if audit.tuning:
        return _describe_tuning(audit.tuning, result)
    raw, stored = (PartitionFigures.of(parts_of(files)) for files in (result.tiles, result.clouds))
    verdict, sections = [], []
    if raw.count:
        tiles = counted(sum(bool(tile.subtiles) for tile in result.tiles), "tile")
        cut = (
            f"{counted(raw.count, 'sub-tile')} of {tiles}" if any(len(t.subtiles) > 1 for t in result.tiles) else tiles
        )
        outcome = f"fail on {raw.failed:,} of" if raw.failed else "succeed on"
        verdict.append(f"SPT's preprocessing would {outcome} {cut}.")
    if stored.count:
        verdict.append(f"Measured {counted(stored.count, 'stored cloud')}.")
    if audit.interrupted:
        verdict.append(f"{len(result.tiles) + len(result.clouds):,} of {result.files_planned:,} files were done.")
    verdict += _about_ratios(raw if raw.ratios else stored)
    for title, files, figures in (("Partition", result.tiles, raw), ("Stored clouds", result.clouds, stored)):
        if figures.ratios:
            blocks = [_levels_table(figures), *_classes_table(figures, result), *_clouds_table(parts_of(files))]
            sections.append(Section(title, _spaced(blocks)))
    worth_tuning = raw.failed or (raw.ratios and not raw.is_recommended)
    commands = [Command("Search for settings that suit these tiles", result.tune_command)] if worth_tuning else []
    return Part(verdict, sections, commands, list(_entries(result)), {"partition": _data(result)})


def _describe_tuning(tuning: TuningResult, result: PartitionResult) -> Part:
    current, proposed = tuning.current, tuning.proposed
    kind = "sub-tile" if tuning.every_tile else "sample"
    outcome = f"fails on {proposed.failed:,} of" if proposed.failed else "succeeds on"
    outcome = f"the partition {outcome} {counted(proposed.count, kind)}"
    if tuning.changes:
        before = f" With the current ones, it fails on {current.failed:,} of {current.count:,}." * bool(current.failed)
        verdict = [f"With the proposed settings, {outcome}.{before}"]
    else:
        verdict = [f"The search found nothing better than the current settings, with which {outcome}."]
    sections = []
    if tuning.changes:
        rows = [[each.name, hydra_value(each.current), hydra_value(each.proposed)] for each in tuning.changes]
        blocks: list[Block] = [Table(["Setting", "Current", "Proposed"], rows, labels=3), *map(Line, tuning.notes)]
        sections.append(
            Section("Proposed settings", [*blocks, Command("Add to your training command", tuning.overrides)])
        )
    where = "every tile" if tuning.every_tile else "small and sparse sub-tiles, and windows new to the search"
    seen = Line(f"Measured on {where}. The search used {percent(tuning.searched_share)} of the voxels.", "quiet")
    sections.append(Section("Figures", [_comparison(tuning), seen]))
    asks_spt = tuning.next_command[1] == "init"
    purpose = "Put them in the lock, then run `lidaraudit partition`" if asks_spt else "Partition every tile with them"
    data = {
        "overrides": tuning.overrides,
        "changes": tuning.changes,
        "current": _totals(current),
        "proposed": _totals(proposed),
        **{name: getattr(tuning, name) for name in ("every_tile", "searched_share", "notes", "next_command")},
    }
    return Part(
        [*verdict, *_about_ratios(proposed)],
        sections,
        [Command(purpose, tuning.next_command)],
        [Entry("tuning", "overrides", "warning", " ".join(tuning.overrides))] if tuning.changes else [],
        {"partition": _data(result), "tuning": data},
    )


def _about_ratios(figures: PartitionFigures) -> Iterator[str]:
    if off := [level for level, ratio in enumerate(figures.ratios, 1) if ratio and not is_recommended(level, ratio)]:
        yield f"The shrink ratio is outside the recommended range at {levels_named(off)}."


def _spaced(blocks: Sequence[Block]) -> list[Block]:
    """With an empty line before each table but the first."""
    return [each for block in blocks for each in ((Line(""), block) if isinstance(block, Table) else (block,))][1:]


def _levels_table(figures: PartitionFigures) -> Table:
    rows = [["0", f"{figures.nodes[0]:,}", "", "", "", ""]] if figures.nodes[0] else []
    for level, (edges, ratio) in enumerate(zip(figures.edges, figures.ratios, strict=True), 1):
        counts = f"{figures.nodes[level]:,}", f"{edges:,}"
        rows.append([str(level), *counts, _ratio(ratio), _recommended(level), _oracle(figures, level)])
    return Table(["Level", "Nodes", "Edges", "Shrink ratio", "Recommended", "Oracle mIoU"], rows)


def _classes_table(figures: PartitionFigures, result: PartitionResult) -> list[Block]:
    if not (oracles := figures.oracle) or oracles[0].miou is None:
        return []
    names, ious = dict(enumerate(result.class_names)), [dict(enumerate(each.iou)) for each in oracles]
    rows = [
        [f"{label} {names.get(label, '')}".strip(), f"{points:,}", *(_score(level.get(label)) for level in ious)]
        for label, points in enumerate(oracles[0].labelled)
        if points
    ]
    head = ["Class", "Points", *(f"Oracle IoU L{level}" for level in range(1, len(oracles) + 1))]
    return [Table(head, rows[:CLASSES_SHOWN]), *and_more(len(rows) - CLASSES_SHOWN)]


def _clouds_table(parts: Sequence[SubtilePartition]) -> list[Block]:
    """The clouds with the fewest edges at the top level, which are the likeliest to trouble training."""
    whole = sorted((part for part in parts if part.is_complete), key=lambda part: part.edges[::-1])
    if len(whole) < 2:
        return []
    rows = [
        [
            part.id,
            " / ".join(f"{count:,}" for count in part.nodes),
            " / ".join(f"{count:,}" for count in part.edges),
            " / ".join(_score(each.miou) for each in part.oracle) or "-",
        ]
        for part in whole[:CLOUDS_SHOWN]
    ]
    head = ["Cloud, fewest edges first", "Nodes", "Edges", "Oracle mIoU"]
    return [Table(head, rows), *and_more(len(whole) - CLOUDS_SHOWN)]


def _comparison(tuning: TuningResult) -> Table:
    columns = [tuning.current, tuning.proposed] if tuning.changes else [tuning.current]
    levels = range(1, max(len(each.ratios) for each in columns) + 1)
    rows = [["Failures", *(f"{each.failed:,} of {each.count:,}" for each in columns), ""]]
    for level in levels:
        ratios = (_ratio(each.ratios[level - 1] if each.ratios else None) for each in columns)
        rows.append([f"Shrink ratio L{level}", *ratios, _recommended(level)])
    for level in levels if any(each.oracle for each in columns) else ():
        rows.append([f"Oracle mIoU L{level}", *(_oracle(each, level) for each in columns), ""])
    for level in levels:
        edges = (_ratio(each.edges[level - 1] / each.nodes[level] if each.edges else None) for each in columns)
        rows.append([f"Edges per node L{level}", *edges, ""])
    return Table(["Figure", *["Current", "Proposed"][: len(columns)], "Recommended"], rows)


def _ratio(value: float | None) -> str:
    return "-" if value is None else f"{value:,.1f}"


def _score(value: float | None) -> str:
    return "-" if value is None else f"{value:.3f}"


def _oracle(figures: PartitionFigures, level: int) -> str:
    return _score(figures.oracle[level - 1].miou if level <= len(figures.oracle) else None)


def _recommended(level: int) -> str:
    return "{:g} to {:g}".format(*recommended_ratio(level))


def _entries(result: PartitionResult) -> Iterator[Entry]:
    """A test case for each file that passed. The findings give the others."""
    for file in (*result.tiles, *result.clouds):
        if not file.unchecked and not any(part.failure for part in file.subtiles):
            yield Entry("partition", str(file.path), "passed", "", file.path)


def _data(result: PartitionResult) -> dict[str, Any]:
    """`tiles` has each cloud once: from its raw tile where there is one, and otherwise as it is stored."""
    raw = {parse_cloud_id(part.id)[0] for part in parts_of(result.tiles)}
    twins = [each for each in result.clouds if any(parse_cloud_id(part.id)[0] in raw for part in each.subtiles)]
    paths = {each.path for each in twins}
    alone = [each for each in result.clouds if each.path not in paths]
    return {
        "tiles": [*_rows(result.tiles, stored=False), *_rows(alone, stored=True)],
        "clouds": list(_rows(twins, stored=True)),
        "unchecked": [{"path": f.path, "reason": f.unchecked} for f in (*result.tiles, *result.clouds) if f.unchecked],
        "totals": _totals(PartitionFigures.of(parts_of(result.tiles or result.clouds))),
        "stored_totals": _totals(PartitionFigures.of(parts_of(result.clouds))) if result.clouds else None,
        "class_names": result.class_names,
        "files_planned": result.files_planned,
        "cached": sum(tile.cached for tile in result.tiles),
        "seconds": round(result.seconds, 3),
    }


def _rows(files: Sequence[TilePartition], *, stored: bool) -> Iterator[dict[str, Any]]:
    for file in files:
        for part in file.subtiles:
            row: dict[str, Any] = {"path": file.path, "id": part.id, "stored": stored, "raises": None}
            if not isinstance(part.part, int):
                row["window"] = part.part
            if failure := part.failure:
                row |= {"raises": failure.raises, "step": failure.step, "cause": failure.cause}
            yield row | _figures(PartitionFigures.of([part])) if part.is_complete else row


def _figures(figures: PartitionFigures) -> dict[str, Any]:
    return {
        "nodes": figures.nodes,
        "edges": figures.edges,
        "ratios": figures.ratios,
        "oracle_miou": [each.miou for each in figures.oracle],
        "oracle_iou": [each.iou for each in figures.oracle],
    }


def _totals(figures: PartitionFigures) -> dict[str, Any]:
    return {"count": figures.count, "failed": figures.failed, **_figures(figures)}

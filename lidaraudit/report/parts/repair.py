"""What `fix` took out, and how to train on what it wrote. The risk that is left has its own part."""

import re
from collections.abc import Iterator
from pathlib import Path

from lidaraudit.report.document import Block, Command, Entry, Line, Note, Part, Section, Table
from lidaraudit.report.parts.risk import with_interval
from lidaraudit.report.words import percent
from lidaraudit.results.audit import Audit
from lidaraudit.results.repair import FixResult
from lidaraudit.wording import counted, joined

SHOWN = 12


def describe(audit: Audit) -> Part:
    if (result := audit.repair) is None:
        return Part()
    verdict, sections, commands = list(_verdict(result)), [], []
    if result.excluded:
        sections.append(Section("Clouds to exclude", list(_exclusions(result)), "error"))
    if result.pruned:
        sections.append(Section("Pruned" if result.out else "To be pruned", list(_losses(result))))
    if result.data_dir:
        commands.append(Command("Train on the copy, with this override", [_override(result.data_dir)]))
    entries = [
        Entry("fix", f"exclude {each.id}", "error", f"Pruning cannot save {each.path}: {each.reason}.", each.path, True)
        for each in result.excluded
    ]
    entries.append(Entry("fix", "the repair", "passed", " ".join(verdict)))
    return Part(verdict, sections, commands, entries, {"fix": result})


def _verdict(result: FixResult) -> Iterator[str]:
    pruned, removed = ("Pruned", "Removed") if result.out else ("Would prune", "Would remove")
    if result.pruned:
        points = counted(sum(each.points for each in result.pruned), "point")
        share = percent(1 - result.kept_share)
        yield f"{pruned} {points} from {counted(len(result.pruned), 'cloud')}, {share} of the training data."
    if result.dropped_level:
        yield f"{removed} level {result.dropped_level} and above from every split."
    if result.pruned or result.dropped_level:
        yield f"Before that, the run's chance of a crash was {with_interval(result.risk_before, shares=True)}."
    else:
        yield "Pruning would not help." if result.excluded else "There is nothing to prune."
    if result.excluded:
        yield f"Exclude {joined(each.id for each in result.excluded)}."
    yield f"The copy is in {result.dataset}." if result.out else "Nothing was written."


def _losses(result: FixResult) -> Iterator[Block]:
    rows = [
        (
            str(each.path),
            ", ".join(f"{name}: {count:,}" for name, count in each.by_class.items()),
            f"{each.superpoints:,}",
            f"{each.points:,}",
            percent(each.points / max(each.points_before, 1)),
        )
        for each in sorted(result.pruned, key=lambda each: -each.points)[:SHOWN]
    ]
    yield Table(("Cloud", "By class", "Superpoints", "Points", "Share"), rows, labels=2)
    if (hidden := len(result.pruned) - SHOWN) > 0:
        yield Line(f"and {hidden:,} more; --format json lists them all", "quiet")


def _exclusions(result: FixResult) -> Iterator[Block]:
    for each in result.excluded[:SHOWN]:
        yield Note(str(each.path), f"{percent(each.share)} of the risk. Pruning cannot save it: {each.reason}.")
    if (hidden := len(result.excluded) - SHOWN) > 0:
        yield Line(f"and {hidden:,} more; --format json lists them all", "quiet")
    yield Line(
        "What to do: take them out of the ids that your dataset's all_base_cloud_ids returns, since SPT makes a "
        "deleted file again. Then give the training ids that are left with --clouds. `lidaraudit risk` measures the "
        "other remedies."
    )


def _override(folder: Path) -> str:
    """Hydra reads a comma, a bracket or an accent in a bare value as syntax."""
    text = str(folder)
    if not re.fullmatch(r"[\w/.+-]+", text, re.ASCII):
        text = '"' + text.replace('"', '\\"').replace("${", "\\${") + '"'
    return f"datamodule.data_dir={text}"

"""Write the repaired copy, which needs nothing of the original and can be moved."""

from collections.abc import Mapping, Sequence
from contextlib import closing, suppress
from functools import partial
from math import ceil
from pathlib import Path

import numpy as np

from lidaraudit.errors import UnreadableError
from lidaraudit.parallel.workers import run_tasks
from lidaraudit.progress import Progress
from lidaraudit.repair.files import can_share_within, copy_file, keep_attributes, share
from lidaraudit.repair.output import require_room
from lidaraudit.repair.rewrite import Rewrite, rewrite
from lidaraudit.repair.tree import CopyPlan, FileCopy
from lidaraudit.results.findings import Finding
from lidaraudit.results.repair import Pruned


def write_copy(
    tree: CopyPlan,
    removed: Mapping[Path, np.ndarray],
    top: int | None,
    *,
    draft: Path | None,
    out: Path,
    workers: int | None,
    progress: Progress,
) -> tuple[list[Pruned], list[Finding]]:
    """Fill `draft`, which becomes `out`. With no draft, it only counts what pruning would remove."""
    tasks = {
        path: Rewrite(
            each.source, draft and draft / path, tuple(removed[each.source].tolist()) if each.pruned else (), top
        )
        for path, each in tree.files.items()
        if each.pruned or (each.cloud and top and draft)
    }
    if not draft:
        return _rewrite_clouds(list(tasks.values()), out, workers, progress)

    for folder in {*tree.folders, *(path.parent for path in (*tree.files, *tree.links))}:
        (draft / folder).mkdir(parents=True, exist_ok=True)
    for path, destination in tree.links.items():
        (draft / path).symlink_to(destination)
    # Only trying a link tells whether it is allowed. Links take no room, so they come before the check.
    left = _share_files({draft / path: each for path, each in tree.files.items() if path not in tasks}, progress)
    twins = _twins(left) if left and can_share_within(draft) else {}
    sizes = {target: 0 if target in twins else each.size for target, each in left.items()}
    require_room(draft, sum(sizes.values()) + sum(tree.files[path].size for path in tasks), out)

    losses, findings = _rewrite_clouds(list(tasks.values()), out, workers, progress)
    damaged = {finding.path for finding in findings}
    for path, task in tasks.items():
        if task.source in damaged:
            (draft / path).unlink(missing_ok=True)  # what a worker left as it died
            copy_file(task.source, draft / path, out)
    done, total = 0, ceil(sum(sizes.values()) / 1e6)
    for target, each in left.items():
        progress("Copying files (MB)", ceil(done / 1e6), total)
        if not (target in twins and share(twins[target], target, hard_link=True)):
            copy_file(each.source, target, out)
        done += sizes[target]
    if left:
        progress("Copying files (MB)", total, total)
    for path, source in tree.folders.items():
        with suppress(OSError):  # nothing reads a folder's time
            keep_attributes(source, draft / path)
    return losses, findings


def _share_files(files: Mapping[Path, FileCopy], progress: Progress) -> dict[Path, FileCopy]:
    """Link all that can be linked, and return the files that need a real copy."""
    left = {}
    for done, (target, each) in enumerate(files.items(), 1):
        if not share(each.source, target, hard_link=each.hard_link):
            left[target] = each
        progress("Linking files", done, len(files))
    return left


def _twins(files: Mapping[Path, FileCopy]) -> dict[Path, Path]:
    """Find the files that repeat an earlier one, as those of a shared split do, so that each is copied once."""
    first: dict[Path, Path] = {}
    firsts = {
        target: first.setdefault(each.source.resolve(), target) for target, each in files.items() if each.hard_link
    }
    return {target: earlier for target, earlier in firsts.items() if earlier != target}


def _rewrite_clouds(
    tasks: Sequence[Rewrite], out: Path, workers: int | None, progress: Progress
) -> tuple[list[Pruned], list[Finding]]:
    losses, findings = [], []
    with closing(run_tasks(partial(rewrite, out), tasks, workers=workers)) as results:
        for done, (task, result) in enumerate(results, 1):
            if isinstance(result, UnreadableError):
                message, advice = f"It cannot be repaired: {result}.", "The copy has it as it is."
                findings.append(Finding("unreadable-file", "error", task.source, message, advice=advice))
            elif result:
                losses.append(result)
            progress("Writing clouds", done, len(tasks))
    return sorted(losses, key=lambda loss: loss.path), findings

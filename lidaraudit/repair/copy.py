"""Write the repaired copy: changed clouds anew, and links for all the rest."""

import os
import shutil
from collections.abc import Mapping
from contextlib import closing
from functools import partial
from pathlib import Path

import numpy as np

from lidaraudit.errors import UnreadableError
from lidaraudit.findings import Finding
from lidaraudit.progress import Progress
from lidaraudit.repair.rewrite import Rewrite, rewrite
from lidaraudit.repair.tree import Tree
from lidaraudit.results.repair import Pruned
from lidaraudit.workers import run_tasks


def write_copy(
    tree: Tree,
    removed: Mapping[Path, np.ndarray],
    top: int | None,
    *,
    draft: Path | None,
    out: Path,
    workers: int | None,
    progress: Progress,
) -> tuple[list[Pruned], list[Finding]]:
    """Fill `draft`, which becomes `out`. With no draft, it only counts what pruning would remove."""
    if draft:
        for folder in {*tree.folders, *(path.parent for path in (*tree.clouds, *tree.links, *tree.copies))}:
            (draft / folder).mkdir(parents=True, exist_ok=True)
    tasks = [
        Rewrite(each.source, draft and draft / path, tuple(removed[each.source].tolist()) if each.pruned else (), top)
        for path, each in tree.clouds.items()
        if each.pruned or (top and draft)
    ]
    losses, findings, written = [], [], set()
    with closing(run_tasks(partial(rewrite, out), tasks, workers=workers)) as results:
        for done, (task, result) in enumerate(results, 1):
            if isinstance(result, UnreadableError):
                message, advice = f"It cannot be repaired: {result}.", "The copy links to it as it is."
                findings.append(Finding("unreadable-file", "error", task.source, message, advice=advice))
            else:
                written.add(task.target)
                losses += [result] if result else []
            progress("Writing clouds", done, len(tasks))
    if draft:
        unchanged = {path: Path(os.path.realpath(each.source)) for path, each in tree.clouds.items()}
        for path, source in {**unchanged, **tree.links}.items():
            if draft / path not in written:
                (draft / path).unlink(missing_ok=True)  # what a worker left as it died
                (draft / path).symlink_to(source)
        for path, original in tree.copies.items():
            shutil.copyfile(original, draft / path)
    return sorted(losses, key=lambda loss: loss.path), findings

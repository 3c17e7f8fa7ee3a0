"""Write one repaired cloud, in a worker."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np

from lidaraudit.errors import AuditError, UnreadableError
from lidaraudit.formats.cloud import Cloud
from lidaraudit.formats.faults import hierarchy_faults
from lidaraudit.formats.hdf5 import read_cloud, write_cloud
from lidaraudit.repair.files import keep_attributes
from lidaraudit.repair.prune import drop_levels, prune
from lidaraudit.results.repair import Pruned


@dataclass(frozen=True)
class Rewrite:
    source: Path
    target: Path | None
    """None only counts what would be lost."""
    removed: tuple[int, ...]
    """Level-1 nodes."""
    top: int | None


def rewrite(out: Path, task: Rewrite) -> Pruned | None:
    """`out` is only named in errors."""
    cloud, removed = read_cloud(task.source), np.array(task.removed, np.int64)
    new, loss = drop_levels(cloud, task.top or cloud.top), None
    if task.removed:
        if fault := next(hierarchy_faults(cloud), None):
            raise UnreadableError(f"at level {fault.level}, {fault.message.rstrip('.')}")
        try:
            new, loss = prune(new, removed), _loss(task.source, cloud, removed)
        except (IndexError, ValueError) as error:
            raise UnreadableError(f"its keys do not fit its nodes ({error})") from error
    if task.target:
        try:
            task.target.unlink(missing_ok=True)  # a task whose worker died is run again
            write_cloud(new, task.target)
            keep_attributes(task.source, task.target)
        except OSError as error:
            raise AuditError(f"Cannot write {out}: {error.strerror or error}.") from error
    return loss


def _loss(path: Path, cloud: Cloud, removed: np.ndarray) -> Pruned:
    voxels, labels = cloud.children(1), cloud.array(1, "y")
    sizes = points = voxels.sizes if voxels else np.ones(cloud.counts[1], np.int64)
    by_class: dict[str, int] = {}
    if labels is not None and labels.ndim == 2:
        points = labels.sum(axis=1, dtype=np.int64)
        names = [*map(str, range(labels.shape[1] - 1)), "void"]
        lost = labels[removed].sum(axis=0, dtype=np.int64).tolist()
        by_class = {name: count for name, count in zip(names, lost, strict=True) if count}
    elif 0 in cloud.levels and (raw := cloud.children(0)):
        points = np.bincount(np.asarray(cloud.indices(0, "super_index")), raw.sizes, cloud.counts[1]).astype(np.int64)
    return Pruned(
        path,
        superpoints=len(removed),
        voxels=int(sizes[removed].sum()),
        points=int(points[removed].sum()),
        points_before=int(points.sum()),
        by_class=by_class,
        nodes=tuple(removed.tolist()),
    )

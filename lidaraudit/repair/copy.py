"""Writes the repaired copy of a dataset. The copy needs nothing of the original, and can be moved.

Repaired clouds are written again. Every other file is a reflink if possible, or else a hard link, or else a real copy.
"""

import os
import shutil
import stat
import sys
from collections.abc import Sequence
from contextlib import closing, suppress
from dataclasses import dataclass
from functools import partial
from math import ceil
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

from lidaraudit.errors import AuditError, UnreadableError
from lidaraudit.formats.cloud import Cloud, every_key
from lidaraudit.formats.faults import hierarchy_faults
from lidaraudit.formats.hdf5 import write_cloud
from lidaraudit.formats.source import StoredCloud
from lidaraudit.parallel.executor import Executor
from lidaraudit.progress import Progress
from lidaraudit.repair.output import require_room
from lidaraudit.repair.prune import drop_levels, prune
from lidaraudit.repair.tree import CopyPlan, FileCopy
from lidaraudit.results.findings import Finding
from lidaraudit.results.repair import Pruned
from lidaraudit.storage import changed, stamp

_FICLONE = 0x40049409  # fcntl has this name from Python 3.12


@dataclass(frozen=True)
class CopyWriter:
    """Carries out a `CopyPlan`. It reports what each pruned cloud lost, and each cloud that it cannot repair."""

    plan: CopyPlan
    top: int | None
    """The highest level to keep, when some are dropped."""
    out: Path
    """The folder that the draft will become. It is only named in errors."""
    executor: Executor
    progress: Progress

    def count_losses(self) -> tuple[list[Pruned], list[Finding]]:
        """Prune in memory, and write nothing."""
        return self._rewrite([file for file in self.plan.files if file.removed], None)

    def write(self, draft: Path) -> tuple[list[Pruned], list[Finding]]:
        plan = self.plan
        for folder in {*plan.folders, *(link.parent for link in plan.links), *(f.target.parent for f in plan.files)}:
            (draft / folder).mkdir(parents=True, exist_ok=True)
        for path, destination in plan.links.items():
            (draft / path).symlink_to(destination)
        repaired: list[FileCopy] = []
        unchanged: list[FileCopy] = []
        for file in plan.files:
            (repaired if file.removed or (file.is_cloud and self.top) else unchanged).append(file)

        # Only trying a link tells whether it is allowed. Links take no room, so they come before the check.
        to_copy = []
        for done, file in enumerate(unchanged, 1):
            if not _share(file.source, draft / file.target, hard_link=file.may_hard_link):
                to_copy.append(file)
            self.progress("Linking files", done, len(unchanged))
        repeats = _repeats(to_copy) if to_copy and _can_share_within(draft) else {}
        size = sum(file.size for file in to_copy if file not in repeats)
        require_room(draft, size + sum(file.size for file in repaired), self.out)

        results, copied = self._rewrite(repaired, draft), 0
        for file in to_copy:
            self.progress("Copying files (MB)", ceil(copied / 1e6), ceil(size / 1e6))
            if not (file in repeats and _share(draft / repeats[file], draft / file.target, hard_link=True)):
                self._copy(file.source, draft / file.target)
            copied += 0 if file in repeats else file.size
        if to_copy:
            self.progress("Copying files (MB)", ceil(size / 1e6), ceil(size / 1e6))
        for path, source in plan.folders.items():
            with suppress(OSError):  # nothing reads a folder's time
                _keep_attributes(source, draft / path)
        return results

    def _rewrite(self, files: Sequence[FileCopy], draft: Path | None) -> tuple[list[Pruned], list[Finding]]:
        losses, damaged = [], {}
        task = partial(_rewrite_cloud, top=self.top, draft=draft, out=self.out)
        with closing(self.executor.map_files(task, files, lambda file: file.source)) as results:
            for done, (file, result) in enumerate(results, 1):
                if isinstance(result, UnreadableError):
                    message, advice = f"It cannot be repaired: {result}.", "The copy has it as it is."
                    damaged[file] = Finding("unreadable-file", "error", file.source, message, advice=advice)
                elif result:
                    losses.append(result)
                self.progress("Writing clouds", done, len(files))
        if draft:
            for file in damaged:
                (draft / file.target).unlink(missing_ok=True)  # what a worker left as it died
                self._copy(file.source, draft / file.target)
        return sorted(losses, key=lambda loss: loss.path), list(damaged.values())

    def _copy(self, source: Path, target: Path) -> None:
        before = stamp(source)
        try:
            shutil.copyfile(source, target)
            _keep_attributes(source, target)
        except OSError as error:
            raise AuditError(f"Cannot write {self.out}: {error.strerror or error}, while copying {source}.") from error
        if changed(stamp(source), before):
            raise AuditError(f"{source} changed while it was being copied. Run fix again.")


def _rewrite_cloud(file: FileCopy, top: int | None, draft: Path | None, out: Path) -> Pruned | None:
    """Repair one cloud in a worker, and write it below `draft` if there is one."""
    cloud, removed = StoredCloud(file.source).read(every_key), np.array(file.removed, np.int64)
    new, loss = drop_levels(cloud, top or cloud.top), None
    if file.removed:
        if fault := next(hierarchy_faults(cloud), None):
            raise UnreadableError(f"at level {fault.level}, {fault.message.rstrip('.')}")
        try:
            new, loss = prune(new, removed), _loss(file.source, cloud, removed)
        except (IndexError, ValueError) as error:
            raise UnreadableError(f"its keys do not fit its nodes ({error})") from error
    if draft:
        try:
            (draft / file.target).unlink(missing_ok=True)  # a task whose worker died is run again
            write_cloud(new, draft / file.target)
            _keep_attributes(file.source, draft / file.target)
        except OSError as error:
            raise AuditError(f"Cannot write {out}: {error.strerror or error}.") from error
    return loss


def _loss(path: Path, cloud: Cloud, removed: np.ndarray) -> Pruned:
    """Count the voxels and raw points of the removed superpoints, by class when the cloud has labels."""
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


def _repeats(files: Sequence[FileCopy]) -> dict[FileCopy, Path]:
    """Map each file that repeats an earlier one, as those of a shared split do, to the target of the first."""
    by_source: dict[Path, Path] = {}
    firsts = {file: by_source.setdefault(file.source.resolve(), file.target) for file in files if file.may_hard_link}
    return {file: first for file, first in firsts.items() if first != file.target}


def _share(source: Path, target: Path, *, hard_link: bool) -> bool:
    """Make `target` without taking room, where the file system can. Returns whether it did."""
    if _reflink(source, target):
        _keep_attributes(source, target)
        return True
    if hard_link:
        with suppress(OSError):
            os.link(source.resolve(), target)  # Linux would link a symbolic link itself
            return True
    return False


def _can_share_within(folder: Path) -> bool:
    with TemporaryDirectory(dir=folder) as scratch:
        Path(scratch, "first").touch()
        return _share(Path(scratch, "first"), Path(scratch, "second"), hard_link=True)


def _reflink(source: Path, target: Path) -> bool:
    if sys.platform != "linux":
        return False
    import fcntl

    try:
        with source.open("rb") as old, target.open("xb") as new:
            fcntl.ioctl(new, _FICLONE, old.fileno())
    except FileExistsError:  # two names that differ in case, on a disk that ignores case
        raise
    except OSError:
        target.unlink(missing_ok=True)
        return False
    return True


def _keep_attributes(source: Path, target: Path) -> None:
    """Give `target` the times and permissions of `source`. Not for a hard link, where it would change the input."""
    old = source.stat()
    # A cloud that is older than its raw tile is stale, and must still look stale in the copy.
    os.utime(target, ns=(old.st_atime_ns, old.st_mtime_ns))
    # The owner may always write: SPT does, even if the input is read-only, and a failed draft must be removable.
    owner = stat.S_IRWXU if stat.S_ISDIR(old.st_mode) else stat.S_IRUSR | stat.S_IWUSR
    with suppress(OSError):  # some file systems have no permissions
        target.chmod((old.st_mode & 0o777) | owner | (target.stat().st_mode & stat.S_ISGID))

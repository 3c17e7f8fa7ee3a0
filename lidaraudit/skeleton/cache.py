"""Reads the skeletons of a run's clouds once, and keeps them on disk for later runs."""

from __future__ import annotations

import hashlib
import json
import re
import shutil
import tempfile
import time
from collections.abc import Callable, Iterable
from contextlib import ExitStack, closing, suppress
from dataclasses import astuple, replace
from functools import partial
from pathlib import Path

from lidaraudit.errors import AuditError, UnreadableError
from lidaraudit.formats.cloud import Cloud
from lidaraudit.formats.source import CloudSource
from lidaraudit.parallel.executor import Executor
from lidaraudit.progress import Progress, quiet
from lidaraudit.skeleton.archive import ArchiveWriter, SkeletonArchive, open_archive
from lidaraudit.skeleton.build import Flaw, OptionalColumns, Skeleton, read_skeleton, skeleton_of
from lidaraudit.storage import cache_folder, changed, source_checksum

_KEPT_FOR = 14 * 24 * 3600  # seconds since an archive was last used
_OURS = re.compile(r"[0-9a-f]{20}-[0-9a-f]{20}|lidaraudit-draft-\w+")


def key_of(path: Path) -> str:
    """A cloud's name in the archive. Links are not followed, since each is a cloud of its own."""
    return str(path.absolute())


class SkeletonCache:
    """Reads the skeletons of some clouds into one archive, or finds the archive of an earlier run.

    It is a context manager. The archive stays open after it ends.
    """

    def __init__(
        self, sources: Iterable[CloudSource], needs: OptionalColumns, executor: Executor, *, reuse: bool
    ) -> None:
        """Without `reuse`, nothing is taken from an earlier run or kept for a later one."""
        self.sources = {source.path: source for source in sources}
        self.flaws: dict[Path, Flaw] = {}
        self.needs, self._executor, self._reuse = needs, executor, reuse
        self._stamps = {path: source.stamp() for path, source in self.sources.items()}
        # A dataset has one archive at a time: a change to any cloud replaces it.
        self._family = _digest([astuple(needs), sorted(map(key_of, self.sources))])
        stamps = sorted((key_of(path), then) for path, then in self._stamps.items())
        self._name = f"{self._family}-{_digest([source_checksum('formats', 'skeleton'), stamps])}"
        self._home = cache_folder() / "skeletons"
        self._archive: SkeletonArchive | None = None
        self._writer: ArchiveWriter | None = None
        self._write_error: OSError | None = None
        self._cleanup = ExitStack()

    def __enter__(self) -> SkeletonCache:
        if self._reuse:
            self._archive = open_archive(self._home / self._name)
        if self._archive:
            with suppress(OSError):
                (self._home / self._name).touch()
        else:
            self._writer = ArchiveWriter(Path(self._cleanup.enter_context(self._draft())))
        return self

    def __exit__(self, *exception: object) -> None:
        self._cleanup.close()

    def _draft(self) -> tempfile.TemporaryDirectory[str]:
        if self._reuse or self._executor.is_remote:  # its workers do not share our temporary folder
            with suppress(OSError):  # a home that cannot be written only costs the cache
                self._home.mkdir(parents=True, exist_ok=True)
                return tempfile.TemporaryDirectory(
                    prefix="lidaraudit-draft-", dir=self._home, ignore_cleanup_errors=True
                )
        try:
            return tempfile.TemporaryDirectory(prefix="lidaraudit-", ignore_cleanup_errors=True)
        except OSError as error:
            raise AuditError(f"Cannot make a temporary folder: {error.strerror}. Set TMPDIR elsewhere.") from error

    @property
    def hook(self) -> tuple[Callable[[Cloud], Skeleton | Flaw], Callable[[Path, Skeleton | Flaw], None]] | None:
        """For a scan that reads the clouds anyway: what to make of each, and where to hand it in."""
        return (partial(skeleton_of, needs=self.needs), self._take) if self._writer else None

    def _take(self, path: Path, skeleton: Skeleton | Flaw | UnreadableError) -> None:
        if path not in self._stamps or not self._writer or key_of(path) in self._writer.entries:
            return
        if isinstance(skeleton, UnreadableError):
            skeleton = Flaw("unreadable-file", f"It cannot be read: {skeleton}.")
        elif self.changed(path):
            skeleton = Flaw("unreadable-file", "It changed while it was being read.")
        if isinstance(skeleton, Flaw):
            self.flaws[path] = skeleton
            return
        try:
            if not self._write_error:
                self._writer.add(key_of(path), skeleton)
        except OSError as error:  # `load` reports it, so that a scan which hands in skeletons can finish
            self._write_error = error

    def _check_written(self) -> None:
        if self._write_error:
            raise self._cannot_write(self._write_error)

    def _cannot_write(self, error: OSError) -> AuditError:
        where = self._writer.folder.parent if self._writer else self._home
        variable = "LIDARAUDIT_CACHE_DIR" if where.absolute() == self._home.absolute() else "TMPDIR"
        return AuditError(f"Cannot write skeletons under {where}: {error.strerror}. Set {variable} elsewhere.")

    def changed(self, path: Path) -> bool:
        return changed(self.sources[path].stamp(), self._stamps[path])

    def load(self, progress: Progress = quiet) -> SkeletonArchive:
        """Read the clouds that are still missing. Those that have no skeleton are then in `flaws`."""
        if self._archive:
            return self._archive
        assert self._writer is not None
        self._check_written()
        missing = [
            source
            for path, source in self.sources.items()
            if key_of(path) not in self._writer.entries and path not in self.flaws
        ]
        read = partial(read_skeleton, needs=self.needs)
        results = self._executor.map_files(read, missing, lambda source: source.file)
        with closing(results):
            for done, (source, skeleton) in enumerate(results, 1):
                self._take(source.path, skeleton)
                self._check_written()
                progress("Reading clouds", done, len(missing))
        try:
            self._writer.finish()
        except OSError as error:
            raise self._cannot_write(error) from error
        self._archive = open_archive(self._writer.folder)
        if not self._archive:
            raise AuditError(f"The skeletons under {self._writer.folder} were removed while they were being written.")
        # A flaw may pass, so it is never cached.
        if self._reuse and self._writer.folder.parent == self._home and not self.flaws:
            self._archive = self._keep(self._archive)
        return self._archive

    def _keep(self, draft: SkeletonArchive) -> SkeletonArchive:
        with suppress(OSError):  # another run may have done the same, and its workers may be opening its archive
            for old in [folder for folder in self._home.iterdir() if _OURS.fullmatch(folder.name)]:
                stale = old.name.startswith(self._family) or time.time() - old.stat().st_mtime > _KEPT_FOR
                if stale and not (old.name == self._name and open_archive(old)):
                    shutil.rmtree(old, ignore_errors=True)
            return replace(draft, folder=draft.folder.rename(self._home / self._name))
        return draft


def _digest(values: Iterable[object]) -> str:
    return hashlib.sha256(json.dumps(values).encode()).hexdigest()[:20]

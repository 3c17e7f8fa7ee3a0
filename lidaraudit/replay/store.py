"""The skeletons of a run's clouds, read once and kept in a cache that later runs map instead."""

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

from lidaraudit.cluster.files import run_file_tasks
from lidaraudit.config.keys import Keys
from lidaraudit.config.training import TrainingConfig
from lidaraudit.dataset.files import Dataset
from lidaraudit.dataset.stages import is_confirmed, stage_clouds
from lidaraudit.errors import AuditError, UnreadableError
from lidaraudit.formats.cloud import Cloud
from lidaraudit.formats.pack import Pack, PackWriter, open_pack
from lidaraudit.formats.skeleton import Flaw, Needs, Skeleton, read_skeleton, skeleton_of
from lidaraudit.progress import Progress, quiet
from lidaraudit.replay.options import ReplayOptions
from lidaraudit.storage import cache_folder, changed, source_checksum, stamp

_KEPT_FOR = 14 * 24 * 3600  # seconds since a pack was last used
_OURS = re.compile(r"[0-9a-f]{20}-[0-9a-f]{20}|lidaraudit-draft-\w+")


def needs_of(config: TrainingConfig) -> Needs:
    steps = [step for chain in config.chains.values() for step in chain]
    sampling = [step for step in steps if step.name.startswith("Sample")]
    labels = any(step.params.get("by_class") or True in step.lparams for step in sampling)
    loaded = Keys(config, 3).loads(1, "y")  # the generations differ only at level 0
    return Needs(labels=labels and loaded, neighbours=any(step.name == "SampleKHopSubgraphs" for step in steps))


def key_of(path: Path) -> str:
    """A cloud's name in the pack. Links are not followed, since each is a cloud of its own."""
    return str(path.absolute())


class SkeletonStore:
    """A context manager. The pack stays open after it ends."""

    def __init__(self, dataset: Dataset, config: TrainingConfig, options: ReplayOptions) -> None:
        self.stages = stage_clouds(dataset, config)
        self.confirmed = is_confirmed(dataset, config)
        self.flaws: dict[Path, Flaw] = {}
        self._paths = list(dict.fromkeys(file.path for files in self.stages.values() for file in files))
        self._needs, self._options = needs_of(config), options
        self._stamps = {path: stamp(path) for path in self._paths}
        # A dataset has one pack at a time: a change to any cloud replaces it.
        self._family = _digest([astuple(self._needs), sorted(map(key_of, self._paths))])
        stamps = sorted((key_of(path), then) for path, then in self._stamps.items())
        self._name = f"{self._family}-{_digest([source_checksum('formats'), stamps])}"
        self._home = cache_folder() / "skeletons"
        self._pack: Pack | None = None
        self._writer: PackWriter | None = None
        self._write_error: OSError | None = None
        self._cleanup = ExitStack()

    def __enter__(self) -> SkeletonStore:
        if self._options.cache:
            self._pack = open_pack(self._home / self._name)
        if self._pack:
            with suppress(OSError):
                (self._home / self._name).touch()
        else:
            self._writer = PackWriter(Path(self._cleanup.enter_context(self._draft())))
        return self

    def __exit__(self, *exception: object) -> None:
        self._cleanup.close()

    def _draft(self) -> tempfile.TemporaryDirectory[str]:
        if self._options.cache or self._options.cluster:  # its workers do not share our temporary folder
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
        return (partial(skeleton_of, needs=self._needs), self._take) if self._writer else None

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
        return changed(path, self._stamps[path])

    def load(self, progress: Progress = quiet) -> Pack:
        """Read the clouds that are still missing. Those that have no skeleton are then in `flaws`."""
        if self._pack:
            return self._pack
        assert self._writer is not None
        self._check_written()
        missing = [path for path in self._paths if key_of(path) not in self._writer.entries and path not in self.flaws]
        read = partial(read_skeleton, needs=self._needs)
        results = run_file_tasks(read, missing, Path, self._options.cluster, workers=self._options.workers)
        with closing(results):
            for done, (path, skeleton) in enumerate(results, 1):
                self._take(path, skeleton)
                self._check_written()
                progress("Reading clouds", done, len(missing))
        try:
            self._writer.finish()
        except OSError as error:
            raise self._cannot_write(error) from error
        self._pack = open_pack(self._writer.folder)
        if not self._pack:
            raise AuditError(f"The skeletons under {self._writer.folder} were removed while they were being written.")
        # A flaw may pass, so it is never cached.
        if self._options.cache and self._writer.folder.parent == self._home and not self.flaws:
            self._pack = self._keep(self._pack)
        return self._pack

    def _keep(self, draft: Pack) -> Pack:
        with suppress(OSError):  # another run may have done the same, and its workers may be opening its pack
            for old in [folder for folder in self._home.iterdir() if _OURS.fullmatch(folder.name)]:
                stale = old.name.startswith(self._family) or time.time() - old.stat().st_mtime > _KEPT_FOR
                if stale and not (old.name == self._name and open_pack(old)):
                    shutil.rmtree(old, ignore_errors=True)
            return replace(draft, folder=draft.folder.rename(self._home / self._name))
        return draft


def _digest(values: Iterable[object]) -> str:
    return hashlib.sha256(json.dumps(values).encode()).hexdigest()[:20]

"""Finds the fewest superpoints that one cloud must lose for its crops to stop failing."""

import tempfile
from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path

import numpy as np

from lidaraudit.errors import AuditError, UnreadableError
from lidaraudit.formats.cloud import Cloud
from lidaraudit.progress import quiet
from lidaraudit.repair.prune import ancestors, drop_levels, prune
from lidaraudit.replay.prepare import PreparedRun, PreparedSplit, skeletons_of
from lidaraudit.risk.bound import NEGLIGIBLE, calculate_bound
from lidaraudit.risk.centres import dangerous_centres
from lidaraudit.risk.trials import TrialCosts, run_batches
from lidaraudit.skeleton.archive import ArchiveWriter, SkeletonArchive, open_archive
from lidaraudit.skeleton.build import Flaw, Skeleton, read_skeleton_keys, skeleton_of, voxels_on_side
from lidaraudit.skeleton.cache import key_of
from lidaraudit.skeleton.engine import Engine

DIFFUSE = "its failures do not come from a few isolated superpoints"

_ROUNDS = 6  # pruning can leave its neighbours isolated in turn
_GAIN = 2  # by which the chance of failing must fall for more pruning to be worth it
_MOST_SPARED = 4  # far superpoints to try keeping, one at a time
_MAPPING_WORK = 15_000_000
_TRIAL_WORK, _MOST_TRIALS = 10_000_000, 8000
_NONE = np.zeros(0, np.int64)


class CannotPruneError(Exception):
    """Pruning does not help this cloud. The message says why."""


def temporary_archive(skeletons: Mapping[str, Skeleton], base: SkeletonArchive | None = None) -> SkeletonArchive:
    """An archive of `base` with these skeletons put in. Its files are already deleted, and it stays mapped."""
    try:
        with tempfile.TemporaryDirectory(prefix="lidaraudit-", ignore_cleanup_errors=True) as folder:
            writer = ArchiveWriter(Path(folder))
            if base:
                writer.start_from(base)
            for key, skeleton in skeletons.items():
                writer.add(key, skeleton)
            writer.finish()
            archive = open_archive(Path(folder))
    except OSError as error:
        raise AuditError(f"Cannot write temporary skeletons: {error.strerror}. Set TMPDIR elsewhere.") from error
    if archive is None:
        raise AuditError(f"The skeletons under {folder} were removed while they were being written.")
    return archive


class PruningSearch:
    """Prunes the centres whose crop fails alone with at least `least_chance`, and up to `most_loss` of the voxels.

    A *choice* is an array of level-1 nodes to remove. Each is measured by trials on the cloud as it would then be.
    """

    def __init__(self, run: PreparedRun, path: Path, least_chance: float, most_loss: float) -> None:
        self._train, self._path, self._effort = run.by_split["train"], path, run.inputs.settings.effort
        self._least_chance, self._most_loss = least_chance, most_loss
        self._source, self._needs = run.inputs.cache.sources[path], run.inputs.cache.needs
        try:
            self._cloud = drop_levels(read_skeleton_keys(self._source, self._needs), self._train.engine.skeletons.top)
        except UnreadableError as error:
            raise CannotPruneError(f"it could not be read again: {error}") from error
        voxels = self._cloud.children(1)
        self._sizes = voxels.sizes if voxels else np.ones(self._cloud.counts[1], np.int64)
        side = self._train.engine.chain.side
        if side is not None and (trained_on := voxels_on_side(self._cloud, side)) is not None:
            self._sizes = trained_on
        self._obstacle = DIFFUSE
        self._known: dict[tuple[bytes, int], np.ndarray] = {}

    def best(self) -> tuple[np.ndarray, Skeleton]:
        """The choice, and the pruned cloud's skeleton. Raises `CannotPruneError` when no choice helps."""
        if not self._train.engine.chain.traits.rules.loses_links:
            removed = self._prune_in_rounds(copies=1)
        else:
            # With other clouds in its batch, a crop that covers its own does no harm.
            removed = self._prune_in_rounds(copies=2)
            if self._train.schedule.last_batch == 1:
                removed = self._safest_alone(removed)
        if not len(removed):
            raise CannotPruneError(self._obstacle)
        return removed, self._skeleton(prune(self._cloud, removed))

    def _prune_in_rounds(self, copies: int) -> np.ndarray:
        """Prune and measure again, until no dangerous centre is left. Gives the last choice that was a clear gain."""
        removed, best, lowest = _NONE, _NONE, np.inf
        for _ in range(_ROUNDS):
            chances = self._chances(removed, copies)
            if chances.mean() * _GAIN <= lowest:
                best, lowest = removed, chances.mean()
            dangerous = chances >= self._least_chance
            if not dangerous.any():
                break
            removed = np.union1d(removed, np.delete(np.arange(len(self._sizes)), removed)[dangerous])
            if (share := self._sizes[removed].sum() / self._sizes.sum()) > self._most_loss:
                self._obstacle = f"its dangerous superpoints hold {share:.0%} of its points, and the most to prune is "
                self._obstacle += f"{self._most_loss:.0%}"
                break
        return best

    def _safest_alone(self, removed: np.ndarray) -> np.ndarray:
        """SPT 3 breaks when a cloud is alone in its batch and a crop covers it, which pruning can bring about."""
        tried = []
        for choice in self._alternatives(removed):
            tried.append((self._failures_alone(choice), choice))
            if not tried[-1][0]:
                return choice
        untouched = self._failures_alone(_NONE)
        failures, choice = min(tried, key=lambda pair: pair[0])
        if failures * _GAIN <= untouched:
            return choice
        if untouched and not (self._chances(removed, 2) >= self._least_chance).any():
            self._obstacle = "a crop can cover so much of it that SPT 3 breaks when it is alone in the last batch"
        return _NONE

    def _alternatives(self, removed: np.ndarray) -> Iterator[np.ndarray]:
        """Choices that may be safer for a cloud alone in its batch, in the order to try them."""
        yield removed
        # One far superpoint keeps a crop from covering the cloud, and no batch can have two crops on it.
        pos = self._cloud.pos(1)[:, :2].astype(np.float64)
        distance = np.linalg.norm(pos[removed] - np.delete(pos, removed, axis=0).mean(axis=0), axis=1)
        for spared in np.argsort(-distance, kind="stable")[:_MOST_SPARED]:
            yield np.delete(removed, spared)
        yield self._prune_in_rounds(copies=1)

    def _chances(self, removed: np.ndarray, copies: int) -> np.ndarray:
        if (key := (removed.tobytes(), copies)) not in self._known:
            self._known[key] = self._measure(prune(self._cloud, removed), copies)
        return self._known[key]

    def _measure(self, cloud: Cloud, copies: int) -> np.ndarray:
        """For each level-1 node, the chance of failing that a crop has when centred on it, or on its ancestor."""
        prepared = self._alone(cloud)
        cells = calculate_bound(prepared, NEGLIGIBLE, self._effort / 2, quiet).cells
        centres = dangerous_centres(prepared, 0, cells, _MAPPING_WORK * self._effort, copies)
        level = centres[0].level if centres else 1
        chances = np.zeros(cloud.counts[level])
        chances[[centre.node for centre in centres]] = [centre.chance for centre in centres]
        return chances[ancestors(cloud, level)]

    def _failures_alone(self, removed: np.ndarray) -> float:
        """The share of batches that fail when they hold only this cloud, after that choice."""
        prepared = self._alone(prune(self._cloud, removed))
        trials = int(np.clip(_TRIAL_WORK * self._effort / TrialCosts(prepared).typical_plain(1), 100, _MOST_TRIALS))
        random = np.random.default_rng(prepared.schedule.seed)
        return len(run_batches(prepared.engine, random, np.zeros((trials, 1), np.int64))) / trials

    def _alone(self, cloud: Cloud) -> PreparedSplit:
        """The training split, with this as its only cloud."""
        engine, sources = self._train.engine, (self._source,)
        skeletons = skeletons_of(
            sources, temporary_archive({key_of(self._path): self._skeleton(cloud)}), engine.skeletons.device
        )
        schedule = replace(self._train.schedule, sizes=(1,), processes=1, batching="sequential", drop_last=False)
        return PreparedSplit(sources, schedule, Engine(engine.chain, skeletons, engine.budget))

    def _skeleton(self, cloud: Cloud) -> Skeleton:
        skeleton = skeleton_of(cloud, self._needs)
        if isinstance(skeleton, Flaw):
            raise CannotPruneError(f"it changed while it was being read. {skeleton.message}")
        return skeleton

"""What every replay, forecast and repair starts from. It needs no torch, so a scan can run while that loads."""

import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field

from lidaraudit.errors import AuditError
from lidaraudit.formats.source import CloudSource, PartitionedCloud
from lidaraudit.parallel.executor import Executor
from lidaraudit.progress import Progress, quiet
from lidaraudit.results.findings import Finding, Unknown
from lidaraudit.settings.options import Settings
from lidaraudit.skeleton.archive import SkeletonArchive
from lidaraudit.skeleton.build import OptionalColumns
from lidaraudit.skeleton.cache import SkeletonCache
from lidaraudit.spt.config.training import TrainingConfig
from lidaraudit.spt.dataset.files import DataFile, Dataset, clouds_to_replay
from lidaraudit.spt.keys import LoadedKeys
from lidaraudit.spt.transforms.base import TRANSFORMS
from lidaraudit.spt.transforms.splits import SELECTION

MAX_EPOCHS = 1_000_000_000
_RULE_OF_THREE = 3  # no failure in n passes rules out a rate above 3 / n, with 95% confidence
_LEAST_RISK = 1e-5
REMAKE = "Delete it, and SPT will make it again from its raw tile."


@dataclass(frozen=True)
class RunInputs:
    """One training run to judge: its clouds and config, and the means to work on them."""

    dataset: Dataset
    config: TrainingConfig
    settings: Settings
    executor: Executor
    progress: Progress
    clouds: Mapping[str, Sequence[DataFile]]
    """Those that each split's chain runs on."""
    cache: SkeletonCache

    @property
    def epochs(self) -> int:
        return epochs_of(self.config, self.settings)

    @property
    def partitioned(self) -> int:
        """How many of its clouds were made from raw tiles."""
        return sum(isinstance(source, PartitionedCloud) for source in self.cache.sources.values())

    def passes(self, split: str) -> int:
        """How many times a replay goes through a split."""
        return self.epochs if split == self.config.main_split else 1

    def load(self, notes: "RunNotes") -> SkeletonArchive:
        """The skeletons. Each cloud that has none becomes a finding."""
        archive, flaws = self.cache.load(self.progress), self.cache.flaws
        # A cloud without superpoints is a fault only beside others that have them.
        hollow = [path for path, flaw in flaws.items() if flaw.check == "nothing-to-replay"]
        if hollow and not archive.entries:
            raise AuditError(f"There is nothing to replay in {hollow[0]}. {flaws[hollow[0]].message}")
        for path, flaw in sorted(flaws.items()):
            check = "collate-mismatch" if path in hollow else flaw.check
            if isinstance(self.cache.sources[path], PartitionedCloud):  # The tile itself is not at fault.
                reason = f"The partition of {path} could not be replayed. {flaw.message}"
                notes.unknowns.append(Unknown(reason, "Partition it afresh", ("--no-cache",)))
            else:
                notes.findings.append(Finding(check, "error", path, flaw.message, advice=REMAKE))
        return archive

    def readable(self, split: str) -> list[CloudSource]:
        """The split's clouds that have a skeleton, once those are loaded."""
        return [file.source for file in self.clouds[split] if file.path not in self.cache.flaws]


@dataclass
class RunNotes:
    """What a run has to report beside its batches."""

    findings: list[Finding] = field(default_factory=list)
    not_checked: list[str] = field(default_factory=list)
    unknowns: list[Unknown] = field(default_factory=list)

    def count_usable(self, split: str, usable: int, listed: int) -> None:
        if usable < listed:
            lost = f"{listed - usable:,} of {listed:,} {split} clouds could not be replayed"
            self.not_checked.append(f"{lost}, so the batches are not those that training would make.")


def epochs_of(config: TrainingConfig, settings: Settings) -> int:
    """Of training. For inference alone, the passes over the test clouds that rule out a risk above the limit."""
    epochs = settings.epochs or config.max_epochs
    if config.prepare_only_test:
        epochs = settings.epochs or math.ceil(_RULE_OF_THREE / max(settings.max_risk, _LEAST_RISK))
    if not epochs:
        raise AuditError(
            f"{config.source} does not say how long training runs. Give --set trainer.max_epochs=N, or say how many "
            "epochs to replay with --epochs."
        )
    if epochs > MAX_EPOCHS:
        raise AuditError(f"{epochs:,} epochs is more than the limit of {MAX_EPOCHS:,}.")
    return epochs


@contextmanager
def open_run(
    dataset: Dataset,
    config: TrainingConfig,
    settings: Settings,
    executor: Executor | None = None,
    progress: Progress = quiet,
) -> Iterator[RunInputs]:
    """Raises `AuditError` when a training epoch cannot be known. No cloud is read yet."""
    clouds, executor = clouds_to_replay(dataset, config), executor or Executor(settings.workers)
    sources = (file.source for files in clouds.values() for file in files)
    with SkeletonCache(sources, optional_columns(config, settings), executor, reuse=settings.cache) as cache:
        yield RunInputs(dataset, config, settings, executor, progress, clouds, cache)


def optional_columns(config: TrainingConfig, settings: Settings) -> OptionalColumns:
    steps = [step for chain in config.chains.values() for step in chain if step.name in TRANSFORMS]
    wanted = {column for step in steps for column in TRANSFORMS[step.name].skeleton_columns(step)}
    loads_labels = LoadedKeys(config, 3).loads(1, "y")  # the generations differ only at level 0
    return OptionalColumns("labels" in wanted and loads_labels, "neighbours" in wanted, SELECTION in settings.harmless)

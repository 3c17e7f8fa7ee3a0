"""The files of a dataset, the names of their sub-tiles, and the chains that SPT runs on each split."""

import re
from dataclasses import dataclass, replace
from pathlib import Path

from lidaraudit.errors import AuditError
from lidaraudit.formats.source import CloudSource, PartitionedCloud, StoredCloud
from lidaraudit.results.findings import Finding, Unknown
from lidaraudit.results.lock import Lock
from lidaraudit.spt.config.training import SPLITS, WHOLE_CONFIG, Tiling, TrainingConfig
from lidaraudit.spt.dataset.layout import absolute

_SUBTILE_SUFFIX = re.compile(r"__TILE_(?:\d+-\d+_OF_(\d{1,9})-(\d{1,9})|\d+_OF_(\d{1,9}))\Z")


@dataclass(frozen=True)
class DataFile:
    """One raw tile or one cloud of a dataset."""

    path: Path
    split: str
    id: str
    """The path below the hash folder, or below raw/<split>, with forward slashes and no suffix."""

    @property
    def source(self) -> CloudSource:
        """Where a cloud's content comes from. A subclass may give a source that is not a stored file."""
        return StoredCloud(self.path)


@dataclass(frozen=True)
class RawCloud(DataFile):
    """A cloud that SPT has yet to make. Its path is its tile's, followed by the sub-tile's id if there is a tiling."""

    tile: DataFile
    tiling: Tiling
    part: int
    """The sub-tile's number in SPT's order."""
    partition: PartitionedCloud | None = None

    @property
    def source(self) -> CloudSource:
        assert self.partition, "a run has only the raw clouds that were partitioned"
        return self.partition


@dataclass(frozen=True)
class Dataset:
    """The tiles and clouds that were found for one run, and what was left out or is missing."""

    tiles: tuple[DataFile, ...] = ()
    clouds: tuple[DataFile, ...] = ()
    """A cloud that two splits share through a linked folder is here once for each, with the same id."""
    root: Path | None = None
    """The folder that holds raw/ and processed/."""
    hash: str | None = None
    findings: tuple[Finding, ...] = ()
    """Folders that could not be listed, and listed clouds that have no file."""
    not_checked: tuple[str, ...] = ()
    """One sentence for each thing that was found and left out."""
    listed: bool = False
    """The training clouds are those of the user's own list, or of the lock."""
    unused: frozenset[str] = frozenset()
    """The ids of the tiles that this list marks as unused."""
    named: frozenset[Path] = frozenset()
    """The files that the user named one by one."""
    unknowns: tuple[Unknown, ...] = ()
    """The reasons to think that the run reads clouds that are not here."""
    lock: Lock | None = None
    """The lock that lists these files, where one does."""
    absent: tuple[Path, ...] = ()
    """The raw files that the lock lists and that SPT needs, but that do not exist."""
    pending: frozenset[tuple[Path, str]] = frozenset()
    """The raw file and the id of each cloud that the lock lists, and that does not exist."""
    has_old_clouds: bool = False
    """The clouds were made with other settings, so SPT will preprocess every tile again."""
    planned: "Dataset | None" = None
    """The same run with a `RawCloud` for each cloud that its raw tiles would give. None when it lacks none."""
    earlier: tuple[DataFile, ...] = ()
    """In a planned run, the stored clouds of other settings."""
    partitioned: frozenset[Path] = frozenset()
    """The raw tiles that were partitioned for this run, whether or not that succeeded."""

    @property
    def stored_clouds(self) -> tuple[DataFile, ...]:
        return tuple(cloud for cloud in self.clouds if not isinstance(cloud, RawCloud))

    @property
    def raw_clouds(self) -> tuple[RawCloud, ...]:
        return tuple(cloud for cloud in self.clouds if isinstance(cloud, RawCloud))

    def noting(self, *sentences: str) -> "Dataset":
        """A copy with more sentences in `not_checked`."""
        planned = self.planned and self.planned.noting(*sentences)
        return replace(self, not_checked=(*self.not_checked, *sentences), planned=planned)

    def planning(self, planned: "Dataset") -> "Dataset":
        """A copy with `planned`, if that has any raw cloud. Their tiles join its own, so that a gate scans them."""
        if not planned.raw_clouds:
            return self
        known = {absolute(tile.path) for tile in planned.tiles}
        others = dict.fromkeys(cloud.tile for cloud in planned.raw_clouds if absolute(cloud.tile.path) not in known)
        return replace(self, planned=replace(planned, tiles=(*planned.tiles, *others)))


def parse_cloud_id(cloud_id: str) -> tuple[str, Tiling]:
    """The id of the raw tile that a cloud was cut from, and the tiling that cut it."""
    match = _SUBTILE_SUFFIX.search(cloud_id)
    if match and match[1]:
        return cloud_id[: match.start()], Tiling(xy=(int(match[1]), int(match[2])))
    if match and (pieces := int(match[3])) > 1 and pieces.bit_count() == 1:
        return cloud_id[: match.start()], Tiling(pc=pieces.bit_length() - 1)
    return cloud_id, Tiling()


def subtile_ids(tile_id: str, tiling: Tiling) -> list[str]:
    """The ids of the clouds that SPT makes from one raw tile, in its order."""
    if tiling.xy:
        nx, ny = tiling.xy
        return [f"{tile_id}__TILE_{x + 1}-{y + 1}_OF_{nx}-{ny}" for x in range(nx) for y in range(ny)]
    if tiling.pc:
        return [f"{tile_id}__TILE_{i + 1}_OF_{2**tiling.pc}" for i in range(2**tiling.pc)]
    return [tile_id]


def raw_clouds(tile: DataFile, tiling: Tiling) -> list[RawCloud]:
    """The clouds that SPT would make from one raw tile, in its order."""
    return [
        RawCloud(tile.path if name == tile.id else tile.path / Path(name).name, tile.split, name, tile, tiling, part)
        for part, name in enumerate(subtile_ids(tile.id, tiling))
    ]


def clouds_to_replay(dataset: Dataset, config: TrainingConfig) -> dict[str, tuple[DataFile, ...]]:
    """As `clouds_by_chain`, for a replay. Raises when a training epoch cannot be known, or would be empty."""
    _refuse_unknown_epochs(dataset, config)
    clouds = clouds_by_chain(dataset, config)
    if not clouds[config.main_split]:
        kind = "validation cloud (.h5) for train_on_val" if config.train_on_val else "training cloud (.h5)"
        kind = "test cloud (.h5)" if config.prepare_only_test else kind
        raise AuditError(" ".join((f"There is nothing to replay: no {kind} was found.", *dataset.not_checked)))
    return clouds


def clouds_by_chain(dataset: Dataset, config: TrainingConfig) -> dict[str, tuple[DataFile, ...]]:
    """The clouds that SPT runs each chain on: "train", "val" and "test". Any of them may have none."""
    clouds: dict[str, tuple[DataFile, ...]] = dict.fromkeys(SPLITS, ())
    for split in SPLITS:
        chains = chains_run_on(split, config)
        if dataset.listed:  # The list alone says what is trained on.
            chains = ["train"] if split == "train" else [chain for chain in chains if chain != "train"]
        for chain in chains:
            taken = {cloud.id for cloud in clouds[chain]}  # A cloud that two splits share counts once.
            clouds[chain] += tuple(cloud for cloud in dataset.clouds if cloud.split == split and cloud.id not in taken)
    return clouds


def chains_run_on(split: str, config: TrainingConfig) -> list[str]:
    """The chains that SPT runs on the clouds of a split. With `trainval`, say, those of "val" are trained on too."""
    if config.prepare_only_test:
        return ["test"] if split == "test" else []
    validated = split == ("test" if config.val_on_test else "val")
    trained = validated if config.train_on_val else split == "train" or (split == "val" and config.trainval)
    return [chain for chain, runs in zip(SPLITS, (trained, validated, split == "test"), strict=True) if runs]


def for_inference(dataset: Dataset) -> Dataset:
    """The files that a run with `prepare_only_test` reads. Loose files are then test data, and not training data."""

    def tested(files: tuple[DataFile, ...]) -> tuple[DataFile, ...]:
        if dataset.root is None:
            return tuple(replace(file, split="test") for file in files)
        return tuple(file for file in files if file.split == "test")

    is_flat = all(tile.split == "train" for tile in dataset.tiles)  # Any tile of a flat raw/ may be a test tile.
    planned = dataset.planned and for_inference(dataset.planned)
    return replace(
        dataset,
        tiles=dataset.tiles if is_flat and dataset.root else tested(dataset.tiles),
        clouds=tested(dataset.clouds),
        planned=planned if planned and planned.raw_clouds else None,
    )


def is_confirmed(dataset: Dataset, config: TrainingConfig) -> bool:
    """Whether the user named the training clouds, so that their number is SPT's."""
    files = (
        cloud.tile if isinstance(cloud, RawCloud) else cloud for cloud in clouds_by_chain(dataset, config)["train"]
    )
    return dataset.listed or all(file.path in dataset.named for file in files)


def _refuse_unknown_epochs(dataset: Dataset, config: TrainingConfig) -> None:
    if config.partition_stage:
        raise AuditError(
            f"{config.source} trains EZ-SP's partition stage, whose clouds have one level and no superpoints: "
            "there is nothing to replay. Give the semantic stage's config and clouds."
        )
    if (split := config.main_split) not in config.chains:
        raise AuditError(f"{config.source} has no datamodule.on_device_{split}_transform to replay. {WHOLE_CONFIG}")
    if config.mini and not dataset.listed:
        raise AuditError(
            f"{config.source} sets datamodule.mini, so SPT trains on a few clouds that only its Python code names. "
            "Ask your SPT for them with `lidaraudit init`, or list them with --clouds."
        )
    if config.all_devices:
        raise AuditError(
            f"{config.source} trains on every device of its machine, and their number decides the last batch of each "
            "epoch. Give it with --set trainer.devices=N."
        )

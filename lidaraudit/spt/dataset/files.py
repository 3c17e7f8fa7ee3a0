"""The files of a dataset, the names of their sub-tiles, and the chains that SPT runs on each split."""

import re
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

from lidaraudit.errors import AuditError
from lidaraudit.formats.source import CloudSource, StoredCloud
from lidaraudit.results.findings import Finding, Unknown
from lidaraudit.spt.config.training import STAGES, WHOLE_CONFIG, Tiling, TrainingConfig

Split = Literal["train", "val", "test"]
SPLITS: tuple[Split, ...] = ("train", "val", "test")

_SUFFIX = re.compile(r"__TILE_(?:\d+-\d+_OF_(\d{1,9})-(\d{1,9})|\d+_OF_(\d{1,9}))\Z")


@dataclass(frozen=True)
class DataFile:
    """One raw tile or one cloud of a dataset."""

    path: Path
    split: Split
    id: str
    """The path below the hash folder, or below raw/<split>, with forward slashes and no suffix."""

    @property
    def source(self) -> CloudSource:
        """For a cloud. A subclass can give one that is not stored."""
        return StoredCloud(self.path)


@dataclass(frozen=True)
class Dataset:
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
    """The training clouds are those of the user's own list."""
    unused: frozenset[str] = frozenset()
    """The ids of the tiles that, by that list, no split uses."""
    named: frozenset[Path] = frozenset()
    """The files that the user named one by one."""
    unknowns: tuple[Unknown, ...] = ()
    """What the run may read that is not here."""

    def noting(self, sentence: str) -> "Dataset":
        return replace(self, not_checked=(*self.not_checked, sentence))


def split_id(cloud_id: str) -> tuple[str, Tiling]:
    """The id of the raw tile that a cloud was cut from, and the tiling that cut it."""
    match = _SUFFIX.search(cloud_id)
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


def stage_clouds(dataset: Dataset, config: TrainingConfig) -> dict[str, tuple[DataFile, ...]]:
    """The clouds of "train", "val" and "test". Raises when a training epoch cannot be known, or would be empty."""
    _refuse_unknown_epochs(dataset, config)
    stages = clouds_by_stage(dataset, config)
    if not stages["train"]:
        kind = "validation cloud (.h5) for train_on_val" if config.train_on_val else "training cloud (.h5)"
        found = f"There is nothing to replay: no {kind} was found."
        raise AuditError(" ".join((found, *dataset.not_checked)))
    return stages


def clouds_by_stage(dataset: Dataset, config: TrainingConfig) -> dict[str, tuple[DataFile, ...]]:
    """The same, where any stage may have none."""
    stages: dict[str, tuple[DataFile, ...]] = dict.fromkeys(STAGES, ())
    for split in SPLITS:
        own = [cloud for cloud in dataset.clouds if cloud.split == split]
        used = stages_of(split, config)
        if dataset.listed:
            used = ["train"] if split == "train" else [stage for stage in used if stage != "train"]
        for stage in used:
            # A cloud that two splits share counts once.
            shared = {cloud.id for cloud in stages[stage]}
            stages[stage] += tuple(cloud for cloud in own if cloud.id not in shared)
    return stages


def stages_of(split: str, config: TrainingConfig) -> list[str]:
    """The chains that SPT runs on the clouds of a split."""
    validated = split == ("test" if config.val_on_test else "val")
    trained = validated if config.train_on_val else split == "train" or (split == "val" and config.trainval)
    return [stage for stage, runs in zip(STAGES, (trained, validated, split == "test"), strict=True) if runs]


def is_confirmed(dataset: Dataset, config: TrainingConfig) -> bool:
    """Whether the user named the training clouds, so that their number is SPT's."""
    return dataset.listed or all(cloud.path in dataset.named for cloud in clouds_by_stage(dataset, config)["train"])


def _refuse_unknown_epochs(dataset: Dataset, config: TrainingConfig) -> None:
    if config.partition_stage:
        raise AuditError(
            f"{config.source} trains EZ-SP's partition stage, whose clouds have one level and no superpoints: "
            "there is nothing to replay. Give the semantic stage's config and clouds."
        )
    if "train" not in config.chains:
        raise AuditError(f"{config.source} has no datamodule.on_device_train_transform to replay. {WHOLE_CONFIG}")
    if config.mini and not dataset.listed:
        raise AuditError(
            f"{config.source} sets datamodule.mini, so SPT trains on a few clouds that only its Python code names. "
            "List them with --clouds, or pass --set datamodule.mini=false."
        )
    if config.all_devices:
        raise AuditError(
            f"{config.source} trains on every device of its machine, and their number decides the last batch of each "
            "epoch. Give it with --set trainer.devices=N."
        )

"""Brings a lock into a job: finds it, tells whether it is out of date, and applies what it says."""

import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from attrs import evolve

from lidaraudit.errors import AuditError
from lidaraudit.results.findings import Unknown
from lidaraudit.results.lock import Lock
from lidaraudit.settings.options import Settings
from lidaraudit.spt.config.training import Tiling, TrainingConfig
from lidaraudit.spt.dataset.layout import absolute
from lidaraudit.spt.lock.file import LOCK_FILE, located, read_lock
from lidaraudit.spt.transforms.splits import SELECTION
from lidaraudit.wording import joined

_CHANGES_SHOWN = 3


@dataclass(frozen=True)
class PlacedLock:
    """A lock, with the folder that its paths start from."""

    lock: Lock
    home: Path
    file: Path | None = None
    """None for one that `--spt` has just made."""
    doubted: Path | None = None
    """A tile on whose small copies the user's reader has just failed. It may still read the tile itself."""

    @property
    def data_folder(self) -> Path:
        return located(self.lock.data_folder, self.home)

    def checkout(self, config: Path | None) -> Path:
        """Where the sources are on this machine. A config folder is usually inside them."""
        near = [folder for folder in (config, config and config.parent) if folder and os.path.isdir(folder / "src")]  # noqa: PTH112
        own = located(self.lock.checkout, self.home)
        return own if not near or absolute(near[0]) == absolute(own) else near[0]

    def spt_flags(self, config: Path | None) -> tuple[str, ...]:
        return "--spt", str(self.checkout(config)), "--python", os.path.expanduser(self.lock.python)  # noqa: PTH111


def lock_beside(settings_file: Path) -> Path | None:
    return file if os.path.lexists(file := settings_file.with_name(LOCK_FILE)) else None


def stored_lock(settings_file: Path | None) -> PlacedLock | None:
    file = settings_file and lock_beside(settings_file)
    return PlacedLock(read_lock(file), file.parent, file) if file else None


def is_for_another_dataset(placed: PlacedLock, tree: dict[str, Any]) -> bool:
    from lidaraudit.spt.lock.changes import DATAMODULE_CLASS, changed_settings

    return DATAMODULE_CLASS in changed_settings(placed.lock, tree)


def changes_since(placed: PlacedLock, tree: dict[str, Any], settings: Settings, root: Path | None) -> str:
    """A sentence on what has changed since the lock was written. Empty when it is up to date."""
    from lidaraudit.spt.lock import changes

    lock, sources, checkout = placed.lock, placed.lock.sources, placed.checkout(settings.config)
    keys = changes.changed_settings(lock, tree)
    if settings.paths:  # The user says where the data is, so it does not matter where the config puts it.
        keys = [key for key in keys if key != changes.DATA_DIR]
    changed = [
        *(f"datamodule.{key}" for key in keys),
        *changes.changed_files(sources.checkout, checkout),
        *(changes.changed_files(sources.data_folder, root) if root else ()),
        *(file for file in changes.changed_files(sources.elsewhere, Path()) if os.path.lexists(file)),
        *(f"the environment variable {name}" for name in changes.changed_variables(lock, checkout)),
    ]
    return (
        f"{placed.file} is out of date: {joined(changed, _CHANGES_SHOWN)} changed since it was written."
        if changed
        else ""
    )


def overrides_that_count(lock: Lock, settings: Settings, given: Sequence[str]) -> Iterator[str]:
    """Those of the given overrides without which the lock would be another."""
    from lidaraudit.spt.config.compose import compose
    from lidaraudit.spt.lock.changes import counted_settings

    assert settings.config
    with_all = counted_settings(lock, compose(settings.config, settings.overrides))
    for override in given:
        with suppress(AuditError):  # The others cannot do without it.
            others = [each for each in settings.overrides if each != override]
            if counted_settings(lock, compose(settings.config, others)) == with_all:
                continue
        yield override


def unverified(lock: Lock, config: TrainingConfig) -> Iterator[str]:
    """Notes on what a run with this lock leaves out."""
    from lidaraudit.spt.lock.changes import ABSENT

    elsewhere = (name for name, checksum in lock.sources.elsewhere.items() if checksum != ABSENT)
    if missing := [name for name in elsewhere if not os.path.lexists(located(name, Path()))]:
        yield f"The lock is believed about files that are not on this machine: {joined(missing, _CHANGES_SHOWN)}."
    if config.train_on_val:
        yield "With train_on_val, SPT still preprocesses the training tiles, which the lock does not list."


def locked_config(config: TrainingConfig, lock: Lock) -> TrainingConfig:
    """The config with all that the dataset class decides in Python."""
    return replace(
        config,
        tiling=Tiling(lock.xy_tiling, lock.pc_tiling),
        keeps_links=config.keeps_links or bool(lock.behaviour.keeps_links),
        val_mixed_in_train=lock.behaviour.val_mixed_in_train,
        test_mixed_in_val=lock.behaviour.test_mixed_in_val,
        prepare_only_test="train" not in lock.splits,
        num_classes=config.num_classes or lock.num_classes,
    )


def locked_settings(settings: Settings, chosen: Mapping[str, Any], lock: Lock) -> Settings:
    """The lock's answers take the place of the defaults, and not of the options in `chosen`."""
    behaviour = lock.behaviour
    found: dict[str, Any] = {
        "class_names": lock.class_names,
        "label_map": lock.labels(),
        "drop_last": behaviour.drop_last,
        "batching": settings.batching if behaviour.batching == "custom" else behaviour.batching,
    }
    if behaviour.casts_mask:
        settings = evolve(settings, harmless=(*settings.harmless, SELECTION))
    return evolve(settings, **{name: value for name, value in found.items() if name not in chosen})


def contradictions(settings: Settings, chosen: Mapping[str, Any], lock: Lock) -> Iterator[Unknown]:
    """Where the run that is judged may not make its batches as the user's SPT does."""
    behaviour = lock.behaviour
    if behaviour.batching == "custom" and "batching" not in chosen:
        reason = "Your training dataloader has a sampler or a batch size of its own, so its batches are not known."
        yield Unknown(
            reason,
            "If it gives each cloud once in an epoch, declare the order that is nearest to it",
            ("--batching", "shuffle"),
        )
    if behaviour.batching != "custom" and settings.drop_last != behaviour.drop_last:
        seen, flag = ("drops", "--drop-last") if behaviour.drop_last else ("keeps", "--no-drop-last")
        yield Unknown(f"Your SPT {seen} the short last batch, and this run did not.", "Judge the run as it is", (flag,))
    if behaviour.batching not in ("custom", settings.batching):
        reason = f"Your SPT makes its batches in the order {behaviour.batching}, and this run in {settings.batching}."
        yield Unknown(reason, "Judge the run as it is", ("--batching", behaviour.batching))
    if settings.keeps_links and behaviour.keeps_links is False:
        yield Unknown(
            "Your SPT loses links between levels, and this run did not.",
            "Judge the run as it is",
            ("--no-keeps-links",),
        )

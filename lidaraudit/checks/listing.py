"""Checks of what the user's dataset class lists. They need a lock, or `--spt`."""

from collections.abc import Iterator
from itertools import combinations

from lidaraudit.checks.context import CheckContext, ScannedDataset
from lidaraudit.checks.registry import Check, Problem, unless_lock
from lidaraudit.results.lock import Lock
from lidaraudit.spt.config.training import SPLITS
from lidaraudit.wording import counted, joined

_NAMES_SHOWN = 3
_REPEATED_ID = "Cloud ids must be unique"


@Check(
    "dataset",
    "error",
    essential=True,
    advice="Restore the file, or take its id out of the dataset class's list and run `lidaraudit init` again.",
    skip=unless_lock,
)
def missing_tile(scanned: ScannedDataset, context: CheckContext) -> Iterator[Problem]:
    """A raw file that the dataset class lists does not exist.

    SPT looks for every raw file before it starts, even when all the clouds are made. If one is missing, it calls the
    class's `download_dataset`, which usually stops the run. Where that method does nothing, only a tile that still
    lacks a cloud is reported. On a machine that holds the clouds alone, ignore this check.
    """
    for path in scanned.dataset.absent:
        yield Problem("The dataset class lists this file, but it does not exist.", path=path)


@Check(
    "dataset",
    "error",
    essential=True,
    advice="Correct the dataset class or the config, and run `lidaraudit init` again.",
    skip=unless_lock,
)
def dataset_class(scanned: ScannedDataset, context: CheckContext) -> Iterator[Problem]:
    """SPT would refuse the dataset class, or the class puts one cloud in two splits.

    SPT refuses an id that is in both training and validation, or in both validation and test, unless the class mixes
    those splits. It also refuses an empty split, a `num_classes` that differs between the class and the config, and
    a dataloader that torch cannot build. It accepts an id that is in both training and test, but the test score then
    flatters the model.
    """
    lock, config = context.lock, context.config
    assert lock and config
    repeated = list(_repeated_ids(lock))
    yield from repeated
    for refusal in lock.refusals:
        if not (repeated and _REPEATED_ID in refusal):
            yield Problem(f"SPT raises as it sets up the run: {refusal.rstrip('.')}.")
    for split, clouds in lock.splits.items():
        if not clouds and lock.behaviour.needs_raw_files:
            remedy = " To train with no validation clouds, set val_on_test." if split == "val" else ""
            yield Problem(f"The {split} split is empty, so SPT finds no raw file and tries to download.{remedy}", split)
    if lock.num_classes is not None and config.num_classes != lock.num_classes:
        message = f"The class has {lock.num_classes} classes, but datamodule.num_classes is {config.num_classes}."
        yield Problem(message, "num_classes")


def _repeated_ids(lock: Lock) -> Iterator[Problem]:
    """Ids are compared by the split whose folder holds them, since `trainval` and the like share clouds on purpose."""
    ids: dict[str, set[str]] = {split: set() for split in SPLITS}
    for cloud in (cloud for clouds in lock.splits.values() for cloud in clouds):
        ids[cloud.split].add(cloud.id)
    with_train, with_test = lock.behaviour.val_mixed_in_train, lock.behaviour.test_mixed_in_val
    mixed = (with_train, with_train or with_test, with_test)
    for (first, second), allowed in zip(combinations(SPLITS, 2), mixed, strict=True):
        if (both := sorted(ids[first] & ids[second])) and not allowed:
            names = f"{counted(len(both), 'id')} in both {first} and {second}: {joined(both, _NAMES_SHOWN)}"
            yield Problem(f"The dataset class has {names}.", f"{first}, {second}")

"""Checks of what the user's own `read_single_raw_cloud` makes of each tile. They need `--spt`, or a lock."""

from collections.abc import Iterator
from pathlib import Path

from lidaraudit.checks.context import CheckContext, Scanned, ScannedDataset, ScannedTile
from lidaraudit.checks.facts import Facts, ReaderError
from lidaraudit.checks.registry import Check, Problem, unless_lock
from lidaraudit.spt.transforms.preprocessing import PointFeatures
from lidaraudit.wording import counted

_LABEL_TYPES = ("uint8", "int32", "int64")  # that SPT can count
_STORED = ("pos", "rgb", "hsv", "lab", "intensity")  # SPT never computes these from the geometry


def _unless_spt(context: CheckContext) -> str:
    return "" if context.reader else "it needs --spt"


@Check(
    "tile",
    "error",
    together=True,
    essential=True,
    advice="Correct the reader or the tile. For an IndexError on a class code, extend the label map.",
    skip=_unless_spt,
)
def reader_failure(scanned: ScannedDataset, context: CheckContext) -> Iterator[Problem]:
    """The dataset's own reader raises, crashes or hangs on a tile.

    SPT's preprocessing would stop there. The finding has the reader's traceback. A reader is stopped after 60 s, and
    ten more seconds for each megabyte of the tile.
    """
    file: Scanned[Facts]
    for file in scanned.files:
        if isinstance(file.facts, ReaderError) and not file.linked:
            yield Problem(f"Your reader fails on this tile: {file.facts}.", path=file.path)


@Check(
    "dataset",
    "error",
    essential=True,
    advice="In the dataset's reader, give `y` as `torch.long`, with one label for each point.",
    skip=unless_lock,
)
def reader_labels(scanned: ScannedDataset, context: CheckContext) -> Iterator[Problem]:
    """The dataset's own reader gives labels of a type that SPT cannot count, or none for training.

    SPT 2 counts the labels of a voxel and of a superpoint in the labels' own type. With `uint8`, a count wraps round
    at 256, which gives wrong labels or `AssertionError: Indices must be dense`. Every SPT refuses types other than
    `uint8`, `int32` and `int64`. Without `--spt`, the type is the one that `init` saw.
    """
    assert context.lock
    read = [(tile, tile.facts.reader.get("y")) for tile in scanned.tiles if tile.facts.reader]
    types: dict[str, Path | None] = {labels.type: tile.path for tile, labels in reversed(read) if labels}
    if not read and context.lock.reader.label_type:
        types = {context.lock.reader.label_type: None}
    for kind, path in types.items():
        if kind not in _LABEL_TYPES:
            yield Problem(f"Your reader gives labels as {kind}, which SPT refuses to count.", "y", path=path)
        elif kind == "uint8" and not context.lock.behaviour.widens_labels:
            harm = "so their count overflows in a voxel or a superpoint that has 256 points of one class"
            yield Problem(f"Your reader gives labels as uint8, {harm}.", "y", path=path)
    for tile, labels in read:
        if not labels and tile.split != "test":
            yield Problem(f"Your reader gives no labels for this {tile.split} tile.", "y", path=tile.path)


@Check(
    "tile",
    "error",
    essential=True,
    advice="In the dataset's reader, replace or leave out these values, and keep every array as long as `pos`.",
    skip=_unless_spt,
)
def reader_values(tile: ScannedTile, context: CheckContext) -> Iterator[Problem]:
    """The dataset's own reader gives NaN or infinity, or a feature with another length than `pos`.

    NaN in a feature of `partition_hf` collapses the partition to one node, and NaN in a feature of the model makes the
    loss NaN. It is a warning in a key that the config does not use, or that `PointFeatures` computes again.
    """
    arrays = tile.facts.reader or {}
    for key, array in arrays.items():
        setting = context.feature_settings.get(key)
        if array.non_finite:
            harmful = key == "pos" or (setting and (key in _STORED or not _is_computed(key, context)))
            use = f", and {setting} names {key}" if setting else ""
            message = f"Your reader gives NaN or infinity in {key} for {counted(array.non_finite, 'point')}{use}."
            yield Problem(message, key, severity=None if harmful else "warning")
        if array.rows != arrays["pos"].rows and (setting or key == "y"):
            yield Problem(f"Your reader gives {array.rows:,} rows of {key} for {arrays['pos'].rows:,} points.", key)


def _is_computed(key: str, context: CheckContext) -> bool:
    step = context.step(PointFeatures.__name__)
    return bool(step.get("overwrite")) and key in (step.get("keys") or ())

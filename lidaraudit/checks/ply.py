"""Checks of the faults that a PLY tile can have and a LAS tile cannot."""

from collections.abc import Iterator

from lidaraudit.checks.context import CheckContext, ScannedDataset
from lidaraudit.checks.registry import Check, Problem
from lidaraudit.formats.tiles import is_ply
from lidaraudit.wording import counted

_VALUE_NAMES = {"labels": "label", "intensity": "intensity", "rgb": "colour"}


@Check("tile", "error", together=True, advice="Write the header in ASCII alone. A comment can simply be deleted.")
def non_ascii_header(scanned: ScannedDataset, context: CheckContext) -> Iterator[Problem]:
    """The header of a PLY tile has a character that is not ASCII, such as an accent in a comment.

    SPT's stock readers use plyfile, which raises `UnicodeDecodeError` on it. It is a warning for a tile that already
    has a cloud, since your reader then copes with it.
    """
    for tile, severity in scanned.tiles_by_severity(context.config):
        if tile.facts.decoder_fault and is_ply(tile.path):
            yield Problem(tile.facts.decoder_fault, "header", severity=severity, path=tile.path)


@Check("tile", "error", together=True, advice="Give these points a value, or delete them.")
def non_finite_field(scanned: ScannedDataset, context: CheckContext) -> Iterator[Problem]:
    """A tile's labels, intensity or colour hold NaN or infinity.

    CloudCompare uses NaN for a point that has no value in a field. Such a label raises `IndexError` in the label map,
    and such a feature makes the loss NaN. It is a warning for a feature that the config is not known to read, and for a
    tile that already has a cloud, which `non-finite` judges.
    """
    for tile, severity in scanned.tiles_by_severity(context.config):
        for dimension, count in tile.facts.non_finite.items():
            used = dimension == "labels" or dimension in context.stored_features
            message = f"The {_VALUE_NAMES[dimension]} of {counted(count, 'point')} is NaN or infinite."
            yield Problem(message, dimension, severity=severity if used else "warning", path=tile.path)

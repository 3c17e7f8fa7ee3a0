"""Checks of the faults that a PLY tile can have and a LAS tile cannot."""

from collections.abc import Iterator

from lidaraudit.checks.context import CheckContext, ScannedTile
from lidaraudit.checks.registry import Check, Problem
from lidaraudit.formats.tiles import is_ply
from lidaraudit.wording import counted

_VALUE_NAMES = {"labels": "label", "intensity": "intensity", "rgb": "colour"}


@Check("tile", "warning", advice="Write the header in ASCII alone. A comment can simply be deleted.")
def non_ascii_header(tile: ScannedTile, context: CheckContext) -> Iterator[Problem]:
    """The header of a PLY tile has a character that is not ASCII, such as an accent in a comment.

    SPT's stock readers use plyfile, which raises `UnicodeDecodeError` on it. A reader of your own may not.
    """
    if tile.facts.decoder_fault and is_ply(tile.path):
        yield Problem(tile.facts.decoder_fault, "header")


@Check("tile", "error", advice="Give these points a value, or delete them.")
def non_finite_field(tile: ScannedTile, context: CheckContext) -> Iterator[Problem]:
    """A tile's labels, or the intensity or colour that the config's features are read from, hold NaN or infinity.

    CloudCompare writes NaN where a point has no value, as after merging clouds with different fields. Such a label
    raises `IndexError` in the label map, and such a feature makes the loss NaN. A feature that the config is not known
    to read is a warning.
    """
    for dimension, count in tile.facts.non_finite.items():
        used = dimension == "labels" or dimension in context.stored_features
        message = f"The {_VALUE_NAMES[dimension]} of {counted(count, 'point')} is NaN or infinite."
        yield Problem(message, dimension, severity=None if used else "warning")

"""Checks of a raw tile's labels, features and repeated points. They leave a nearly empty tile to `empty-tile`."""

from collections.abc import Iterator

from lidaraudit.checks.context import CheckContext, ScannedDataset, ScannedTile
from lidaraudit.checks.facts import FEWEST_POINTS
from lidaraudit.checks.registry import Check, Problem, unless
from lidaraudit.wording import commonest, counted

_DIMENSION_NAMES = {"rgb": "colour", "intensity": "intensity"}


def _unless_label_map(context: CheckContext) -> str:
    return "" if context.label_map else "it needs --label-map, or ID2TRAINID in the config"


@Check("tile", "error", advice="Extend the label map, or reclassify these points.", skip=_unless_label_map)
def unmapped_label(tile: ScannedTile, context: CheckContext) -> Iterator[Problem]:
    """A class code lies beyond the label map.

    The map is `--label-map`, or `ID2TRAINID` in the config. Looking the code up raises `IndexError`, or makes the
    label void without a word.
    """
    length = len(context.label_map or ())
    beyond = [f"{code} ({counted(count, 'point')})" for code, count in tile.facts.classes.items() if code >= length]
    if beyond and tile.facts.points >= FEWEST_POINTS:
        codes = f"{'codes' if len(beyond) > 1 else 'code'} {', '.join(beyond[:8])}{', ...' * (len(beyond) > 8)}"
        yield Problem(f"The tile has class {codes}, but the label map ends at {length - 1}.", "classification")


@Check("tile", "warning", advice="Check the label map, or leave the tile out.", skip=_unless_label_map)
def mostly_void(tile: ScannedTile, context: CheckContext) -> Iterator[Problem]:
    """More than `void_share` of a training or validation tile's points map to void.

    There is nothing to learn, and a batch with no labelled point has a NaN loss. Void is any id from `num_classes` up,
    or below 0. Without a config, it is the highest id of the label map.
    """
    facts, most = tile.facts, context.thresholds.void_share
    if tile.split == "test" or facts.points < FEWEST_POINTS:
        return
    mapped = sum(count for code, count in facts.classes.items() if code < len(context.label_map or ()))
    void = (mapped - sum(context.train_ids(facts.classes).values())) / facts.points
    if void > most:
        yield Problem(f"{void:.1%} of the points map to void; the limit is {most:.1%}.", "classification")


@Check(
    "tile",
    "error",
    advice="Export the tile with that dimension, or take the feature out of the config.",
    needs=["config"],
)
def missing_dimension(tile: ScannedTile, context: CheckContext) -> Iterator[Problem]:
    """A tile lacks colour or intensity that the config's features are read from.

    Training stops with `mat1 and mat2 shapes cannot be multiplied`. `rgb`, `hsv` and `lab` need colour, and the other
    point features, apart from `intensity`, are computed. A dimension that has one value throughout is a warning.
    """
    facts = tile.facts
    for dimension, reason in context.stored_features.items() if facts.points >= FEWEST_POINTS else ():
        name = _DIMENSION_NAMES[dimension]
        if dimension not in facts.dimensions:
            yield Problem(f"{facts.format_name} has no {name}, but {reason}.", dimension)
        elif dimension in facts.constant:
            yield Problem(f"Every point has the same {name}, but {reason}.", dimension, severity="warning")


@Check(
    "tile",
    "warning",
    together=True,
    advice="Scale all tiles to one range, in the files or in the dataset's reader.",
    skip=unless(
        lambda context: context.measuring.colour or (context.config and context.config.max_intensity),
        "the config has no max_intensity and uses no colour",
    ),
)
def value_range(scanned: ScannedDataset, context: CheckContext) -> Iterator[Problem]:
    """Intensity goes far beyond `max_intensity`, or tiles mix 8-bit and 16-bit colour.

    Either way a feature saturates. Intensity is far beyond when more than `saturated_share` of a tile's points exceed
    `intensity_factor` times `max_intensity`. Colour is 8-bit when no value passes 255, and the tiles in the minority
    get the finding. Colour is not read when the config uses none.
    """
    tiles = [tile for tile in scanned.tiles if tile.facts.points >= FEWEST_POINTS]
    for tile in tiles:
        share = tile.facts.saturated / tile.facts.points
        if share > context.thresholds.saturated_share and context.config:
            yield Problem(
                f"Intensity reaches {tile.facts.greatest['intensity']:,}, and {share:.1%} of the points are above "
                f"{context.measuring.intensity_limit:,.0f}; max_intensity is {context.config.max_intensity:,g}.",
                "intensity",
                path=tile.path,
            )
    coloured = [tile for tile in tiles if "rgb" in tile.facts.greatest and "rgb" not in tile.facts.constant]
    depths = [8 if tile.facts.greatest["rgb"] <= 255 else 16 for tile in coloured]
    usual, count = commonest(depths) if depths else (0, 0)
    for tile, depth in zip(coloured, depths, strict=True):
        if depth != usual:
            seen = f"Colour is {depth}-bit, up to {tile.facts.greatest['rgb']:,}"
            yield Problem(f"{seen}, but it is {usual}-bit in {counted(count, 'other tile')}.", "rgb", path=tile.path)


@Check("tile", "warning", advice="Remove the copies, and check that no strip was merged in twice.")
def duplicate_points(tile: ScannedTile, context: CheckContext) -> Iterator[Problem]:
    """More than `duplicate_share` of the points repeat another's position.

    Coinciding points give NaN features, and can crash the partition. Every point is hashed. A tile whose hashes put it
    anywhere near the limit is then counted exactly.
    """
    facts, most = tile.facts, context.thresholds.duplicate_share
    if facts.points >= FEWEST_POINTS and facts.duplicates and facts.duplicates > most * facts.points:
        share = facts.duplicates / facts.points
        yield Problem(f"{facts.duplicates:,} points ({share:.1%}) repeat another's position; the limit is {most:.1%}.")

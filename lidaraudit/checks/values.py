"""Checks of a raw tile's labels, features and repeated points. They leave a nearly empty tile to `empty-tile`."""

from collections.abc import Iterator
from functools import partial

from lidaraudit.checks.context import CheckContext, ScannedDataset, ScannedTile
from lidaraudit.checks.facts import FEWEST_POINTS
from lidaraudit.checks.registry import Check, Problem, unless
from lidaraudit.formats.tiles import is_ply
from lidaraudit.settings.labels import VOID
from lidaraudit.wording import commonest, counted

_DIMENSION_NAMES = {"rgb": "colour", "intensity": "intensity"}


def _unless_label_map(context: CheckContext) -> str:
    return "" if context.label_map else "it needs `lidaraudit init`, --label-map, or ID2TRAINID in the config"


@Check("tile", "error", advice="Extend the label map, or reclassify these points.", skip=_unless_label_map)
def unmapped_label(tile: ScannedTile, context: CheckContext) -> Iterator[Problem]:
    """A class code has no entry in the label map.

    The map is `--label-map`, or else the lock's, or else `ID2TRAINID` in the config. Looking the code up raises
    `IndexError`, or makes the label void without a word. In a map of pairs, `*:void` stands for all other codes.
    """
    labels = context.label_map
    assert labels
    reads_labels = context.lock and context.lock.reader.label_type
    if reads_labels and "labels" not in tile.facts.dimensions and tile.split != "test":
        yield Problem(f"{tile.facts.format_name} has no labels, but your reader takes them from the tiles.", "labels")
    unmapped = [code for code in tile.facts.classes if labels.knows(code) and labels[code] is None]
    if unmapped and tile.facts.points >= FEWEST_POINTS:
        shown = ", ".join(f"{code} ({counted(tile.facts.classes[code], 'point')})" for code in unmapped[:8])
        codes = f"{'codes' if len(unmapped) > 1 else 'code'} {shown}{', ...' * (len(unmapped) > 8)}"
        fault = "but the label map has no id for that"
        if labels.is_list:
            fault = f"but the label map ends at {len(labels.ids) - 1}"
        elif labels.tried is not None:
            fault = "on which your reader raises"
        yield Problem(f"The tile has class {codes}, {fault}.", "classification")


@Check("tile", "warning", advice="Check the label map, or leave the tile out.", skip=_unless_label_map)
def mostly_void(tile: ScannedTile, context: CheckContext) -> Iterator[Problem]:
    """More than `void_share` of a training or validation tile's points map to void.

    There is nothing to learn, and a batch with no labelled point has a NaN loss. Void is any id from `num_classes` up,
    or below 0. Without a config, it is the highest id of a label map that is given as a list.
    """
    facts, most = tile.facts, context.thresholds.void_share
    if tile.split == "test" or (kept := context.kept_points(facts)) < FEWEST_POINTS:
        return
    void = context.train_ids(facts.classes)[VOID] / kept
    if void > most:
        yield Problem(f"{void:.1%} of the points map to void; the limit is {most:.1%}.", "classification")


@Check(
    "tile",
    "error",
    together=True,
    advice="Export the tile with that dimension, or take the feature out of the config.",
    needs=["config"],
)
def missing_dimension(scanned: ScannedDataset, context: CheckContext) -> Iterator[Problem]:
    """A tile, or the dataset's reader, lacks colour or intensity that the config's features are read from.

    Training stops with `mat1 and mat2 shapes cannot be multiplied`. `rgb`, `hsv` and `lab` need colour, and the other
    point features, apart from `intensity`, are computed. A dimension that has one value throughout is a warning. So
    is one that a PLY tile lacks when its cloud exists, since your reader may know it by another name.
    """
    tiles, given = list(scanned.tiles_by_severity(context.config)), context.lock.reader.keys if context.lock else ()
    if given and not context.reader and any(severity == "error" for _, severity in tiles):
        for dimension in context.stored_features.keys() - given:
            message = f"Your reader gives no {_DIMENSION_NAMES[dimension]}, but {context.stored_features[dimension]}."
            yield Problem(message, dimension, "Read it in the dataset class, or take the feature out of the config.")
    for tile, unless_made in tiles:
        facts, severity = tile.facts, unless_made if is_ply(tile.path) else None
        for dimension, reason in context.stored_features.items() if facts.points >= FEWEST_POINTS else ():
            name, problem = _DIMENSION_NAMES[dimension], partial(Problem, place=dimension, path=tile.path)
            if dimension not in facts.dimensions:
                yield problem(f"{facts.format_name} has no {name}, but {reason}.", severity=severity)
            elif dimension in facts.constant:
                yield problem(f"Every point has the same {name}, but {reason}.", severity="warning")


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

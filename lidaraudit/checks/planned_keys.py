"""Makes the `missing-key` check before any cloud exists, on the keys that the config's `pre_transform` would store."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator

from lidaraudit.checks.clouds import config_fault, described_keys
from lidaraudit.checks.context import CheckContext
from lidaraudit.results.findings import Finding, Unknown
from lidaraudit.spt.keys import LoadedKeys, MissingKey
from lidaraudit.spt.preprocess.recipe import COLOURS, SHAPE_COLUMNS, Recipe
from lidaraudit.spt.transforms import bind_loosely
from lidaraudit.spt.transforms.base import SPT_2_1, SPT_3
from lidaraudit.wording import levels_named

CHECK = "missing-key"

# Whether a tile has colour and intensity is for `missing-dimension` to say.
_VOXEL_KEYS = ("pos", "pos_offset", "y", "super_index", "sub", "rgb", "intensity")
_SUPERPOINT_KEYS = ("pos", "y", "super_index", "sub", "edge_index", "edge_attr", "node_size")
_MADE_BY = {"GroundElevation": "elevation", "RoomPosition": "pos_room"}


def planned_key_faults(
    context: CheckContext, recipe: Recipe, splits: Iterable[str], given: Collection[str]
) -> Iterator[Finding | Unknown]:
    """An error for each fault of the config alone, and an unknown for keys that only the user's code could give.

    `given` are the keys that the user's reader is known to give.
    """
    config, top = context.config, len(recipe.cuts)
    assert config
    if recipe.generation == 3 and config.model_nano not in (None, config.nano):
        message = f"datamodule.nano is {config.nano} and model.net.nano is {config.model_nano}; SPT 3 needs them equal."
        yield Finding(CHECK, "error", config.source, message, "level 0", "Choose a nano experiment, or none.")
    if absent := range(top + 1, (config.model_levels or 0) + 1):
        message = f"The partition makes no {levels_named(absent)}, but the model reads up to level {absent[-1]}."
        yield Finding(CHECK, "error", config.source, message, levels_named(absent), "Give the partition more levels.")
    keys, stored = LoadedKeys(config, recipe.generation), _stored_keys(context, recipe, given)
    by_cause: dict[str, list[MissingKey]] = defaultdict(list)
    for need in (need for split in splits for need in keys.unmet(split, stored, context.settings.harmless)):
        by_cause["" if need.may_be_added_by else need.removed_by].append(need)
    if doubted := by_cause.pop("", None):
        reason = f"Only your own code could give the clouds {described_keys(doubted)[0]}."
        yield Unknown(reason, f'If it does, put ignore = ["{CHECK}"] in lidaraudit.toml, and run this again')
    for cause, missing in by_cause.items():
        fault = config_fault(missing, cause, config.source)
        yield Finding(CHECK, "error", config.source, fault.message, fault.place, fault.advice)


def _stored_keys(context: CheckContext, recipe: Recipe, given: Collection[str]) -> dict[int, set[str]]:
    assert context.config
    voxels, superpoints = {*_VOXEL_KEYS, *given}, {*_SUPERPOINT_KEYS, *({"obj"} & set(given))}
    release = SPT_3 if recipe.generation == 3 else SPT_2_1
    for step in (bind_loosely(each, recipe.generation) for each in context.config.pre_transform):
        if step.name in _MADE_BY:
            voxels.add(_MADE_BY[step.name])
        elif step.name == "PointFeatures":
            voxels |= set(step.attributes(release)["keys"]) & {*SHAPE_COLUMNS, *COLOURS, "density"}
        elif step.name == "SegmentFeatures":
            asked = step.attributes(release)
            superpoints |= set(asked["keys"])
            superpoints |= {f"{kind}_{key}" for kind in ("mean", "std") for key in voxels & set(asked[f"{kind}_keys"])}
    return {0: voxels, **dict.fromkeys(range(1, len(recipe.cuts) + 1), superpoints)}

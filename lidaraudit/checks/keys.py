"""The check that a cloud has the keys that training reads."""

import re
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

from lidaraudit.checks.registry import Problem, check
from lidaraudit.checks.settings import Settings, needs
from lidaraudit.checks.survey import Cloud
from lidaraudit.checks.wording import levels_named, place_of
from lidaraudit.config.training import Step, TrainingConfig

_SHAPE_KEYS = ("log_length", "log_surface", "log_volume", "log_size")
_FROM_EDGES = ("mean_off", "std_off", "mean_dist", "angle_source", "angle_target")
_FROM_NORMALS = ("normal_angle", "angle_source", "angle_target")
_MADE = {
    "NodeSize": "node_size",
    "OnTheFlyHorizontalEdgeFeatures": "edge_attr",
    "OnTheFlyVerticalEdgeFeatures": "v_edge_attr",
}
_CHECKED_ELSEWHERE = ("super_index", "sub", "edge_index")

Need = tuple[int, str, str]
"""A level, a key, and what reads it."""


@check(
    "cloud",
    "error",
    advice="Delete the cloud so that SPT makes it again, or take the feature out of the config.",
    skip=needs(lambda settings: settings.config, ""),
)
def missing_key(cloud: Cloud, settings: Settings) -> Iterator[Problem]:
    """A key or a level that the configured chain or model reads is absent.

    The chain reads the keys of `NAGAddKeysTo`, what its edge features are made from, and labels where it samples by
    class. The model reads `point_hf` and `segment_hf`, and labels except in the test split. A key that an earlier step
    makes is not missing.
    """
    config, facts = settings.config, cloud.facts
    if not config:
        return
    stored = {level: keys for level, keys in facts.outline.keys.items() if level or not config.nano}
    first, last = int(config.nano), 0 if config.partition_stage else config.model_levels or 1
    if absent := [level for level in range(first, last + 1) if level not in stored]:
        wanted = f"the model reads levels {first} to {last}"
        yield Problem(f"The cloud has no {levels_named(absent)}, but {wanted}.", levels_named(absent))
        return
    missing: dict[str, dict[int, str]] = defaultdict(dict)
    for level, key, reader in _needs(cloud.split, list(stored), config, settings):
        no_graph = key == "edge_attr" and not facts.edges.get(level)
        if level in stored and key not in stored[level] and key not in _CHECKED_ELSEWHERE and not no_graph:
            missing[key].setdefault(level, reader)
    if missing:
        clauses = (
            f"{key} at {levels_named(sorted(levels))}, which {next(iter(levels.values()))} reads"
            for key, levels in missing.items()
        )
        levels = sorted({level for levels in missing.values() for level in levels})
        yield Problem(f"The cloud lacks {'; and '.join(clauses)}.", place_of(levels, missing))


def loads(config: TrainingConfig | None, level: int, key: str) -> bool:
    """Whether SPT reads a key from the file."""
    if not config:
        return True
    keys = config.segment_load_keys if level else config.point_load_keys
    return (level > 0 or not config.nano) and (keys is None or key in keys or key == "pos")


def _needs(split: str, levels: list[int], config: TrainingConfig, settings: Settings) -> Iterator[Need]:
    stages = {split, *["train"] * (split == "val" and (config.trainval or config.train_on_val))}
    stages |= {"val"} if split == "test" and config.val_on_test else set()
    for stage in sorted(stages):
        made: set[str] = set()
        for step in settings.bound((*config.cloud_transforms.get(stage, ()), *config.chains.get(stage, ()))):
            yield from (need for need in _step_needs(step, levels) if need[1] not in made)
            made.update(_names(step.params.get("to") or _MADE.get(step.name)))
        for level in levels:
            features = config.segment_hf if level else (*config.point_hf, *config.post_cnn_point_hf)
            yield from ((level, key, "the model") for key in features if key not in made)
    if split != "test":
        yield from ((level, "y", "the loss") for level in levels if level or config.partition_stage)
        if "obj" in (config.segment_load_keys or ()):
            yield 1, "obj", "the panoptic model"


def _step_needs(step: Step, levels: list[int]) -> Iterator[Need]:
    params, upper = step.params, [level for level in levels if level]
    normal = "mean_normal" if params.get("use_mean_normal") else "normal"
    keys: list[str] = []
    if step.name == "NAGAddKeysTo" and params.get("strict"):
        levels, keys = _named_levels(params.get("level"), levels), _names(params.get("keys"))
    elif step.name in ("OnTheFlyHorizontalEdgeFeatures", "OnTheFlyVerticalEdgeFeatures"):
        features = (
            [*_FROM_EDGES, *_FROM_NORMALS, *_SHAPE_KEYS] if params.get("keys") is None else _names(params["keys"])
        )
        keys = [key for key in _SHAPE_KEYS if key in features]
        if "Horizontal" in step.name:
            levels = upper
            keys += [normal] * any(f in features for f in _FROM_NORMALS)
            keys += ["edge_attr"] * any(f in features for f in _FROM_EDGES)
        else:
            keys += [normal] * ("normal_angle" in features)
    elif params.get("by_class"):
        levels, keys = upper, ["y"]
    return ((level, key, step.name) for level in levels for key in keys)


def _named_levels(written: Any, levels: list[int]) -> list[int]:
    if not (match := re.fullmatch(r"(\d{1,4})([+-]?)", str(written))):
        return levels if written == "all" else []
    bound = int(match[1])
    return [level for level in levels if {"": level == bound, "+": level >= bound, "-": level < bound}[match[2]]]


def _names(value: Any) -> list[str]:
    return [str(name) for name in (value if isinstance(value, list | tuple) else [value] if value else [])]

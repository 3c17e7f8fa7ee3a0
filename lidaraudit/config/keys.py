"""Which keys of a cloud SPT loads, and which of them its chains and its model need. Every command asks here."""

import re
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from lidaraudit.config.signatures import SIGNATURES
from lidaraudit.config.training import Step, TrainingConfig
from lidaraudit.config.transforms import UnknownTransformError, bind

_HORIZONTAL, _VERTICAL = "OnTheFlyHorizontalEdgeFeatures", "OnTheFlyVerticalEdgeFeatures"
_SHAPE_KEYS = ("log_length", "log_surface", "log_volume", "log_size")
_FROM_EDGES = ("mean_off", "std_off", "mean_dist", "angle_source", "angle_target")
_FROM_NORMALS = ("normal_angle", "angle_source", "angle_target")
_MADE = {"NodeSize": "node_size", _HORIZONTAL: "edge_attr", _VERTICAL: "v_edge_attr"}

Place = tuple[int, str]
"""A level and a key."""


@dataclass(frozen=True)
class Need:
    """A key that is not there when something reads it."""

    level: int
    key: str
    reader: str
    removed_by: str = ""
    """The setting that leaves it out, or the step that removes it. Empty when the file lacks it."""
    may_be_added_by: str = ""
    """An earlier step that lidaraudit does not run."""


@dataclass(frozen=True)
class Keys:
    """The keys of one config, in one generation of SPT."""

    config: TrainingConfig
    generation: int

    @property
    def bottom(self) -> int:
        """The lowest level that is loaded. SPT 2's nano models load every level."""
        return int(self.config.nano and self.generation == 3)

    def loads(self, level: int, key: str) -> bool:
        listed = getattr(self.config, self._setting(level))
        return level >= self.bottom and (listed is None or key in listed)

    def _setting(self, level: int) -> str:
        """With no list of its own, level 0 takes that of the other levels."""
        return "segment_load_keys" if level or self.config.point_load_keys is None else "point_load_keys"

    def unmet(self, stage: str, stored: Mapping[int, Collection[str]], harmless: Collection[str]) -> Iterator[Need]:
        """What a stage would not find in a cloud that has the `stored` keys, by level."""
        config, levels = self.config, [level for level in stored if level >= self.bottom]
        gone = {(at, key): self._setting(at) for at in levels for key in stored[at] if not self.loads(at, key)}
        present = {(level, key) for level in levels for key in stored[level]} - gone.keys()
        gathered: set[Place] = set()
        unrun = ""

        def lacking(places: Iterable[Place], reader: str, adder: str = "") -> list[Need]:
            return [Need(*place, reader, gone.get(place, ""), adder) for place in places if place not in present]

        for place in (place for place in _structure(levels) if place in gone):
            rebuilt = place[1] == "sub" and self.generation == 3
            yield from lacking([place], "the hierarchy", "A selection" if rebuilt else "")
        per_cloud = config.cloud_transforms.get(stage, ())
        for number, written in enumerate((*per_cloud, *config.chains.get(stage, ()))):
            step = self._bound(written)
            # Only preprocessing makes what the edge features read.
            yield from lacking(_read_by(step, levels), step.name, "" if step.name == _HORIZONTAL else unrun)
            removed = set(_removed_by(step, levels)) & present
            gathered |= removed if step.name == "NAGAddKeysTo" else set()
            gone |= dict.fromkeys(removed, step.name)
            present = (present - removed) | {(level, key) for level in levels for key in _made_by(step)}
            if number < len(per_cloud) or step.name in harmless or step.name not in SIGNATURES[self.generation]:
                unrun = step.name
        present |= gathered
        point_features = (*config.point_hf, *config.post_cnn_point_hf)
        features = ((at, key) for at in levels for key in (config.segment_hf if at else point_features))
        yield from lacking(features, "the model", unrun)
        if stage != "test":
            yield from lacking(((level, "y") for level in levels if level or config.partition_stage), "the loss")
            if "obj" in (config.segment_load_keys or ()) and 1 in levels:
                yield from lacking([(1, "obj")], "the panoptic model")

    def _bound(self, step: Step) -> Step:
        """With its defaults, as far as they are known."""
        with suppress(UnknownTransformError):
            return bind(step, self.generation, harmless=step.params) or step
        return step


def _structure(levels: list[int]) -> Iterator[Place]:
    """The keys that make the levels a hierarchy of graphs."""
    for level in levels:
        keys = ["pos", *["super_index"] * (level < levels[-1]), *["sub", "edge_index"] * (level > 0)]
        yield from ((level, key) for key in keys)


def _read_by(step: Step, levels: list[int]) -> Iterator[Place]:
    params, upper = step.params, [level for level in levels if level]
    normal = "mean_normal" if params.get("use_mean_normal") else "normal"
    keys: list[str] = []
    if step.name in ("NAGAddKeysTo", "NAGRemoveKeys") and params.get("strict"):
        levels, keys = _named_levels(params.get("level"), levels), _names(params.get("keys"))
    elif step.name in (_HORIZONTAL, _VERTICAL):
        every = [*_FROM_EDGES, *_FROM_NORMALS, *_SHAPE_KEYS]
        features = every if params.get("keys") is None else _names(params["keys"])
        keys = [key for key in _SHAPE_KEYS if key in features]
        if step.name == _HORIZONTAL:
            levels = upper
            keys += [normal] * any(each in features for each in _FROM_NORMALS)
            keys += ["edge_attr"] * any(each in features for each in _FROM_EDGES)
        else:
            keys += [normal] * ("normal_angle" in features)
    elif params.get("by_class"):
        levels, keys = upper, ["y"]
    return ((level, key) for level in levels for key in keys)


def _removed_by(step: Step, levels: list[int]) -> Iterator[Place]:
    if step.name == "NAGRemoveKeys" or (step.name == "NAGAddKeysTo" and step.params.get("delete_after")):
        for level in _named_levels(step.params.get("level"), levels):
            yield from ((level, key) for key in _names(step.params.get("keys")))


def _made_by(step: Step) -> list[str]:
    if step.name == "NAGSaveNodeIndex":
        return _names(step.params.get("key") or "node_id")
    return _names(step.params.get("to") or _MADE.get(step.name))


def _named_levels(written: Any, levels: list[int]) -> list[int]:
    if not (match := re.fullmatch(r"(\d{1,4})([+-]?)", str(written))):
        return levels if written == "all" else []
    bound = int(match[1])
    return [level for level in levels if {"": level == bound, "+": level >= bound, "-": level < bound}[match[2]]]


def _names(value: Any) -> list[str]:
    return [str(name) for name in (value if isinstance(value, list | tuple) else [value] if value else [])]

"""Which keys of a cloud SPT loads, and which of them its chains and its model need. Every command asks here."""

from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass

from lidaraudit.results.findings import Place
from lidaraudit.skeleton import MASK
from lidaraudit.spt.config.training import TrainingConfig
from lidaraudit.spt.transforms import bind_loosely, signature_of
from lidaraudit.spt.transforms.splits import on_device_steps, selects_by_mask


@dataclass(frozen=True)
class MissingKey:
    """A key that is not there when something reads it."""

    level: int
    key: str
    reader: str
    removed_by: str = ""
    """The setting that leaves it out, or the step that removes it. Empty when the file lacks it."""
    may_be_added_by: str = ""
    """An earlier step that lidaraudit does not run."""


@dataclass(frozen=True)
class LoadedKeys:
    """Tells which keys SPT loads and needs, for one config and one generation of SPT."""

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
        """The setting that lists a level's keys. With no list of its own, level 0 takes that of the other levels."""
        return "segment_load_keys" if level or self.config.point_load_keys is None else "point_load_keys"

    def unmet(
        self, split: str, stored: Mapping[int, Collection[str]], harmless: Collection[str]
    ) -> Iterator[MissingKey]:
        """The keys that a split's chain and the model would not find in a cloud with the `stored` keys, by level."""
        config, levels = self.config, [level for level in stored if level >= self.bottom]
        gone = {(at, key): self._setting(at) for at in levels for key in stored[at] if not self.loads(at, key)}
        present = {(level, key) for level in levels for key in stored[level]} - gone.keys()
        gathered: set[Place] = set()  # removed as keys, but their values still reach the model
        unrun = ""  # the last step that lidaraudit does not run, and that may therefore add any key

        def lacking(places: Iterable[Place], reader: str, adder: str = "") -> list[MissingKey]:
            return [MissingKey(*place, reader, gone.get(place, ""), adder) for place in places if place not in present]

        for place in (place for place in _structure(levels) if place in gone):
            rebuilt = place[1] == "sub" and self.generation == 3
            yield from lacking([place], "the hierarchy", "A selection" if rebuilt else "")
        per_cloud = config.cloud_transforms.get(split, ())
        on_device = on_device_steps(config, split, stores_mask=MASK in stored.get(0, ()))
        for number, written in enumerate((*per_cloud, *on_device)):
            step = bind_loosely(written, self.generation)
            yield from lacking(step.reads(levels), step.name, "" if step.needs_edges else unrun)
            removed = set(step.removes(levels)) & present
            gathered |= removed if step.keeps_removed_values else set()
            gone |= dict.fromkeys(removed, step.name)
            present = (present - removed) | {(level, key) for level in levels for key in step.adds()}
            declared = step.name in harmless and not selects_by_mask(written)
            if number < len(per_cloud) or declared or signature_of(step.name, self.generation) is None:
                unrun = step.name
        present |= gathered
        point_features = (*config.point_hf, *config.post_cnn_point_hf)
        features = ((at, key) for at in levels for key in (config.segment_hf if at else point_features))
        yield from lacking(features, "the model", unrun)
        if split != "test":
            yield from lacking(((level, "y") for level in levels if level or config.partition_stage), "the loss")
            if "obj" in (config.segment_load_keys or ()) and 1 in levels:
                yield from lacking([(1, "obj")], "the panoptic model")


def _structure(levels: list[int]) -> Iterator[Place]:
    """The keys that make the levels a hierarchy of graphs."""
    for level in levels:
        keys = ["pos", *["super_index"] * (level < levels[-1]), *["sub", "edge_index"] * (level > 0)]
        yield from ((level, key) for key in keys)

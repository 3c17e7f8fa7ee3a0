"""What a check is given: the measured files, and the answers that it needs from the config and the options."""

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, Generic, TypeVar

from lidaraudit.checks.facts import CloudFacts, TileFacts
from lidaraudit.errors import AuditError
from lidaraudit.results.findings import Finding
from lidaraudit.results.lock import Lock
from lidaraudit.results.scan import PreprocessingTrials
from lidaraudit.settings.labels import DROPPED, VOID, LabelMap
from lidaraudit.settings.options import USUAL_RADIUS, Settings
from lidaraudit.settings.thresholds import Thresholds
from lidaraudit.settings.values import Severity
from lidaraudit.spt.config.training import SPLITS, Step, Tiling, TrainingConfig
from lidaraudit.spt.dataset.files import Dataset
from lidaraudit.spt.dataset.unmade import unmade_parts
from lidaraudit.spt.keys import LoadedKeys
from lidaraudit.spt.process import LiveDataset
from lidaraudit.spt.transforms import UnknownTransformError, bind, bind_loosely
from lidaraudit.spt.transforms.base import Transform, positive
from lidaraudit.spt.transforms.colour import NAGColorAutoContrast
from lidaraudit.spt.transforms.preprocessing import GroundElevation, GroundFilter
from lidaraudit.spt.transforms.sampling import CropShape, SampleRadiusSubgraphs

if TYPE_CHECKING:
    from lidaraudit.spt.preprocess.recipe import Recipe

MAX_SUBTILES = 10_000  # of one tile; stock configs have up to 16
USUAL_VOXEL = 0.1  # metres, as in SPT's configs for aerial data. It is assumed when there is no config

_HIGHEST_CODE = 65_535  # that a partition's oracle counts; higher ones are void there
_COLOUR_FEATURES = frozenset({"rgb", "hsv", "lab"})
FactsT = TypeVar("FactsT", covariant=True)


@dataclass(frozen=True)
class Scanned(Generic[FactsT]):
    """One file of the dataset, with its facts."""

    path: Path
    split: str
    id: str
    facts: FactsT
    linked: bool = False
    """It is another split's cloud, seen through a link or the user's list. Its own faults are reported there."""


ScannedTile = Scanned[TileFacts]
ScannedCloud = Scanned[CloudFacts]


@dataclass(frozen=True)
class ScannedDataset:
    """Every file that the scan got to. `tiles` and `clouds` are those that could be read."""

    dataset: Dataset
    files: Sequence[Scanned[Any]]
    interrupted: bool = False
    findings: list[Finding] = field(default_factory=list)
    """Those made so far, so that one fault need not be reported twice."""
    trials: PreprocessingTrials = field(default_factory=PreprocessingTrials)

    @cached_property
    def tiles(self) -> list[ScannedTile]:
        return [file for file in self.files if isinstance(file.facts, TileFacts)]

    @cached_property
    def clouds(self) -> list[ScannedCloud]:
        return [file for file in self.files if isinstance(file.facts, CloudFacts)]

    def tiles_by_severity(self, config: TrainingConfig | None) -> Iterator[tuple[ScannedTile, Severity]]:
        """SPT does not read a tile whose clouds exist, so what would stop its reader is then a warning."""
        unread = unmade_parts(self.dataset, config)
        return ((tile, "error" if tile.path in unread else "warning") for tile in self.tiles if not tile.linked)


@dataclass(frozen=True)
class MeasureSettings:
    """All that measuring a file depends on. It is part of the key of the file's cache entry."""

    tiling: Tiling
    crop: CropShape | None
    ground: GroundFilter | None
    voxel: float
    structure: bool
    colour: bool
    intensity: bool
    intensity_limit: float
    island_share: float
    duplicate_share: float


@dataclass(frozen=True)
class CheckContext:
    """The config and the options, and what the checks ask of them."""

    config: TrainingConfig | None
    settings: Settings
    lock: Lock | None = None
    reader: LiveDataset | None = None
    """The user's own dataset class, through which the tiles are read."""

    @property
    def thresholds(self) -> Thresholds:
        return self.settings.thresholds

    def loads(self, generation: int, level: int, key: str) -> bool:
        """Whether SPT reads a key from a cloud. With no config, it may read any."""
        return not self.config or LoadedKeys(self.config, generation).loads(level, key)

    @cached_property
    def measuring(self) -> MeasureSettings:
        config, limits = self.config, self.thresholds
        tiling = (config and config.tiling) or Tiling()
        if (math.prod(tiling.xy) if tiling.xy else 2 ** min(tiling.pc or 0, 64)) > MAX_SUBTILES:
            raise AuditError(f"{tiling} cuts each tile into more than {MAX_SUBTILES:,} pieces, which is the limit.")
        voxel = positive(self.step("GridSampling3D").get("size")) or positive(config and config.voxel) or 0.0
        most_intense = positive(config and config.max_intensity)
        return MeasureSettings(
            tiling=tiling,
            crop=self._crop() if config else CropShape(USUAL_RADIUS),
            ground=self._ground(),
            voxel=voxel if config else USUAL_VOXEL,
            structure=bool(config and config.pre_transform),
            colour=not config or "rgb" in self.stored_features,
            intensity=bool(most_intense) or "intensity" in self.stored_features,
            intensity_limit=most_intense * limits.intensity_factor if most_intense else math.inf,
            island_share=limits.island_share,
            duplicate_share=limits.duplicate_share,
        )

    @cached_property
    def label_map(self) -> LabelMap | None:
        if self.reader:  # It has mapped the labels itself.
            return LabelMap({label: label for label in range(self.num_classes or 0)}, others=VOID)
        disproved = self.lock and self.lock.reader.codes_tried  # The reader's labels do not follow from the codes.
        listed = self.config.label_map if self.config and not disproved else None
        return self.settings.label_map or (LabelMap.from_list(listed) if listed else None)

    @cached_property
    def num_classes(self) -> int | None:
        stated = (self.lock and self.lock.num_classes) or (self.config and self.config.num_classes)
        return stated or (self.label_map.num_classes if not self.reader and self.label_map else None)

    def train_ids(self, classes: dict[int, int]) -> Counter[int]:
        """Turn counts by class code into counts by training id, or `VOID`. Unmapped and dropped points are left out."""
        counts: Counter[int] = Counter()
        for code, count in classes.items():
            label = self.label_map[code] if self.label_map and self.label_map.knows(code) else None
            if label is not None and label != DROPPED:
                counts[label if 0 <= label < (self.num_classes or 0) else VOID] += count
        return counts

    def kept_points(self, facts: TileFacts) -> int:
        """A tile's points, less those that the user's reader leaves out."""
        labels = self.label_map
        return facts.points - sum(
            n for code, n in facts.classes.items() if labels and labels.knows(code) and labels[code] == DROPPED
        )

    def class_name(self, label: int) -> str:
        """The user's name for a training id, where there is one. Void is marked."""
        names = dict(enumerate(self.settings.class_names))
        if 0 <= label < (self.num_classes or math.inf):
            return names.get(label, "")
        name = names.get(self.num_classes or 0, "void")
        return name if "void" in name.lower() else f"{name} [void]"

    @cached_property
    def feature_settings(self) -> dict[str, str]:
        """Each point feature that the config uses, with the first setting that names it."""
        settings = ("point_hf", "partition_hf", "post_cnn_point_hf", "segment_mean_hf", "segment_std_hf")
        found: dict[str, str] = {}
        for setting in settings:
            for feature in getattr(self.config, setting, ()):
                found.setdefault(feature, setting)
        return found

    @cached_property
    def stored_features(self) -> dict[str, str]:
        """The dimensions that the features are read from, each with a setting that asks for it."""
        found: dict[str, str] = {}
        for feature, setting in self.feature_settings.items():
            if feature in _COLOUR_FEATURES or feature == "intensity":
                found.setdefault("rgb" if feature in _COLOUR_FEATURES else feature, f"{setting} names {feature}")
        return found

    @cached_property
    def autocontrast_stages(self) -> set[str]:
        """The stages whose chain may run `NAGColorAutoContrast` on the colour keys."""
        return {
            split
            for split in SPLITS
            for transform in self._transforms(split)
            if isinstance(transform, NAGColorAutoContrast) and transform.stretches_keys
        }

    @cached_property
    def generation(self) -> int:
        """The SPT generation that the config fits best. Where there are clouds, prefer that of their layout."""
        return min((3, 2), key=lambda generation: len(list(self.misfits(generation))))

    def recipe(self, made_by: int | None = None, *, is_current: bool = True) -> "Recipe | str":
        """How SPT would preprocess the raw tiles, or a sentence on why that is not known. It needs a config.

        `made_by` is the generation of the dataset's clouds, where it has some. `is_current`: this run reads those.
        """
        from lidaraudit.spt.preprocess.from_config import recipe_for

        assert self.config
        labels, lock = replace(self, reader=None).label_map, self.lock  # The partition reads the files' own codes.
        ids = [labels[code] for code in range(min(max(255, *labels.ids, 0), _HIGHEST_CODE) + 1)] if labels else []
        return recipe_for(
            replace(self.config, label_map=None),
            self._likeliest_generation(made_by, is_current=is_current),
            self.settings.harmless,
            squared_distances=not lock or lock.behaviour.squared_graph_distances is not False,
            label_ids=[VOID if label is None else label for label in ids],
            num_classes=self.num_classes,
            scale=(lock and lock.reader.position_scale) or 1.0,
            dropped_codes=[code for code, label in enumerate(ids) if label == DROPPED],
        )

    def _likeliest_generation(self, made_by: int | None, *, is_current: bool) -> int:
        """The SPT that would make the clouds. It decides how batches fail, too."""
        older, newer = (len(list(self.misfits(generation))) for generation in (2, 3))
        if made_by and (is_current or older == newer):
            return made_by
        if older != newer:
            return self.generation
        # Every stock config of SPT 3 has parameters that SPT 2 lacks, and only SPT 3 loses links.
        return 3 if self.lock and self.lock.behaviour.keeps_links is False else 2

    def misfits(self, generation: int) -> Iterator[tuple[str, Step, str]]:
        """Each step that SPT could not build, with the config's key for its chain and the reason."""
        if not self.config:
            return
        chains = {
            **{f"on_device_{split}_transform": steps for split, steps in self.config.chains.items()},
            **{f"{split}_transform": steps for split, steps in self.config.cloud_transforms.items()},
            "pre_transform": self.config.pre_transform,
        }
        for key, steps in chains.items():
            for step in steps:
                try:
                    bind(step, generation, self.settings.harmless)
                except UnknownTransformError as error:
                    yield key, step, str(error)

    def step(self, name: str) -> dict[str, Any]:
        """The parameters, with defaults, of the first step of this name in `pre_transform`. Empty when it has none."""
        return self._preprocessing.get(name, {})

    @cached_property
    def _preprocessing(self) -> dict[str, dict[str, Any]]:
        steps = self.config.pre_transform if self.config else ()
        return {step.name: {**bind_loosely(step, self.generation).params, **step.params} for step in reversed(steps)}

    def _transforms(self, split: str) -> list[Transform]:
        """A stage's on-device chain, with defaults as far as they are known. `unknown-transform` reports the rest."""
        steps = self.config.chains.get(split, ()) if self.config else ()
        return [bind_loosely(step, self.generation) for step in steps]

    def _crop(self) -> CropShape | None:
        shapes = (step.shape() for step in self._transforms("train") if isinstance(step, SampleRadiusSubgraphs))
        return next(filter(None, shapes), None)

    def _ground(self) -> GroundFilter | None:
        for step in self.config.pre_transform if self.config else ():
            if isinstance(transform := bind_loosely(step, self.generation), GroundElevation):
                return transform.ransac_filter(step.params)
        return None

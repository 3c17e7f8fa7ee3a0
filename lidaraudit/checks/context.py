"""The config and the options, boiled down to what the checks ask of them."""

import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from lidaraudit.errors import AuditError
from lidaraudit.parallel.executor import Executor
from lidaraudit.settings.options import USUAL_RADIUS, Settings
from lidaraudit.settings.thresholds import Thresholds
from lidaraudit.spt.config.training import Step, Tiling, TrainingConfig
from lidaraudit.spt.keys import LoadedKeys
from lidaraudit.spt.transforms import UnknownTransformError, bind, bind_loosely
from lidaraudit.spt.transforms.base import Transform

MAX_SUBTILES = 10_000  # of one tile; stock configs have up to 16
USUAL_VOXEL = 0.1  # metres, as in SPT's configs for aerial data. It is assumed when there is no config
NEEDS_CONFIG = "it needs --config"

_COLOUR_FEATURES = frozenset({"rgb", "hsv", "lab"})


@dataclass(frozen=True)
class CropShape:
    radius: float
    flat: bool = False
    """A cylinder, which takes in every height."""


@dataclass(frozen=True)
class GroundFilter:
    threshold: float
    grid: float | None


@dataclass(frozen=True)
class MeasureSettings:
    """All that measuring a file depends on, and so what its cache entry is keyed on."""

    tiling: Tiling
    crop: CropShape | None
    ground: GroundFilter | None
    voxel: float
    colour: bool
    intensity: bool
    intensity_limit: float
    island_share: float
    duplicate_share: float


@dataclass(frozen=True)
class CheckContext:
    config: TrainingConfig | None
    settings: Settings
    executor: Executor = field(default_factory=Executor)

    @property
    def thresholds(self) -> Thresholds:
        return self.settings.thresholds

    def loads(self, generation: int, level: int, key: str) -> bool:
        """Whether SPT reads a key from a cloud. With no config, it may read any."""
        return not self.config or LoadedKeys(self.config, generation).loads(level, key)

    @cached_property
    def probe(self) -> MeasureSettings:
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
            colour=not config or "rgb" in self.stored_features,
            intensity=bool(most_intense) or "intensity" in self.stored_features,
            intensity_limit=most_intense * limits.intensity_factor if most_intense else math.inf,
            island_share=limits.island_share,
            duplicate_share=limits.duplicate_share,
        )

    @cached_property
    def label_map(self) -> tuple[int, ...] | None:
        return self.settings.label_map or (self.config.label_map if self.config else None)

    @cached_property
    def num_classes(self) -> int | None:
        """Without a config, the label map's highest id is taken to be void, as it is in SPT's own maps."""
        stated = self.config.num_classes if self.config else None
        return stated or (max(self.label_map) if self.label_map else None)

    def train_ids(self, classes: dict[int, int]) -> dict[int, int]:
        """Counts by LAS code as counts by training id. Void and unmapped points are left out."""
        counts: dict[int, int] = {}
        for code, label in enumerate(self.label_map or ()):
            if code in classes and 0 <= label < (self.num_classes or 0):
                counts[label] = counts.get(label, 0) + classes[code]
        return counts

    @cached_property
    def stored_features(self) -> dict[str, str]:
        """The dimensions that the features are read from, each with a setting that asks for it."""
        found: dict[str, str] = {}
        for setting in ("point_hf", "partition_hf", "post_cnn_point_hf", "segment_mean_hf", "segment_std_hf"):
            for feature in getattr(self.config, setting, ()):
                if feature in _COLOUR_FEATURES or feature == "intensity":
                    found.setdefault("rgb" if feature in _COLOUR_FEATURES else feature, f"{setting} names {feature}")
        return found

    @cached_property
    def stretches_contrast(self) -> frozenset[str]:
        """The stages whose chain may run `NAGColorAutoContrast` on the colour keys."""
        return frozenset(
            stage
            for stage, chain in (self.config.chains if self.config else {}).items()
            for step in self.bound(step for step in chain if step.name == "NAGColorAutoContrast")
            if positive(step.params.get("p")) and step.params.get("x_idx") is None
        )

    @cached_property
    def generation(self) -> int:
        """The SPT generation that the config fits best. Where there are clouds, their layout knows better."""
        return min((3, 2), key=lambda generation: len(list(self.misfits(generation))))

    def misfits(self, generation: int) -> Iterator[tuple[str, Step, str]]:
        """Each step that SPT could not build, with the config's key for its chain and the reason."""
        if not self.config:
            return
        chains = {
            **{f"on_device_{stage}_transform": steps for stage, steps in self.config.chains.items()},
            **{f"{stage}_transform": steps for stage, steps in self.config.cloud_transforms.items()},
            "pre_transform": self.config.pre_transform,
        }
        for key, steps in chains.items():
            for step in steps:
                try:
                    bind(step, generation, self.settings.harmless)
                except UnknownTransformError as error:
                    yield key, step, str(error)

    def bound(self, steps: Iterable[Step]) -> Iterator[Transform]:
        """Steps with their defaults, as far as they are known. `unknown-transform` reports the rest."""
        return (bind_loosely(step, self.generation) for step in steps)

    def step(self, name: str) -> dict[str, Any]:
        """The parameters of a step of `pre_transform`. Empty when there is no such step."""
        return self._preprocessing.get(name, {})

    @cached_property
    def _preprocessing(self) -> dict[str, dict[str, Any]]:
        found: dict[str, dict[str, Any]] = {}
        written = self.config.pre_transform if self.config else ()
        for step, bound in zip(written, self.bound(written), strict=True):
            params = found.setdefault(step.name, {**bound.params, **step.params})
            # Up to 2.0, `z_threshold` is called `threshold`.
            if step.name == "GroundElevation" and "threshold" in params and "z_threshold" not in step.params:
                params["z_threshold"] = params["threshold"]
        return found

    def _crop(self) -> CropShape | None:
        chain = self.config.chains.get("train", ()) if self.config else ()
        for step in self.bound(step for step in chain if step.name == "SampleRadiusSubgraphs"):
            radius = positive(step.params.get("r"))
            if radius and positive(step.params.get("k")) and step.params.get("i_level") is not None:
                return CropShape(radius, bool(step.params.get("cylindrical")))
        return None

    def _ground(self) -> GroundFilter | None:
        params = self.step("GroundElevation")
        skipped = self.generation == 3 and not positive(params.get("scale"))
        if not params or skipped or params.get("model", "ransac") != "ransac":
            return None
        threshold = params.get("z_threshold")
        if not isinstance(threshold, int | float) or math.isnan(threshold):
            threshold = math.inf
        return GroundFilter(max(0.0, threshold), positive(params.get("xy_grid")))


def positive(value: Any) -> float | None:
    """The value, or the first of a list that has one for each level, when it is a usable number above 0."""
    if isinstance(value, list | tuple) and value:
        value = value[0]
    return float(value) if isinstance(value, int | float) and 1e-12 < value < 1e12 else None


def needs(what: Callable[[CheckContext], Any], otherwise: str) -> Callable[[CheckContext], str]:
    """A check's `skip`: it runs when `what` finds something in the settings."""
    return lambda context: "" if what(context) else otherwise if context.config else NEEDS_CONFIG

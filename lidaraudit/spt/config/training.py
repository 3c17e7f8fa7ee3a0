"""What lidaraudit needs of an SPT training config, resolved into plain values."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

SPLITS = ("train", "val", "test")
WHOLE_CONFIG = (
    "Give SPT's configs folder with your overrides (such as --set experiment=semantic/dales), "
    "or the .hydra/config.yaml of a run."
)

# Fields that have the name of their datamodule key.
SWITCHES = ("trainval", "val_on_test", "train_on_val", "mini", "nano", "prepare_only_test")
MIXED_SPLITS = ("val_mixed_in_train", "test_mixed_in_val")
FEATURE_LISTS = ("point_hf", "post_cnn_point_hf", "partition_hf", "segment_hf", "segment_mean_hf", "segment_std_hf")
LOAD_KEYS = ("point_load_keys", "segment_load_keys")


@dataclass(frozen=True)
class Step:
    """One transform of a chain, as written. `transforms.bind` fills in its defaults."""

    name: str
    params: Mapping[str, Any] = field(default_factory=dict)
    lparams: tuple[Any, ...] = ()


@dataclass(frozen=True)
class Tiling:
    """How SPT cuts each raw tile into sub-tiles: `xy_tiling` or `pc_tiling`. With both None, tiles stay whole."""

    xy: tuple[int, int] | None = None
    pc: int | None = None

    def __str__(self) -> str:
        if self.xy:
            return f"xy_tiling=[{self.xy[0]},{self.xy[1]}]"
        return f"pc_tiling={self.pc}" if self.pc else "no tiling"


@dataclass(frozen=True)
class TrainingConfig:
    """The settings of one training run. Two are equal when their values are, whichever files they came from."""

    source: Path = field(compare=False)
    overrides: tuple[str, ...] = field(default=(), compare=False)
    chains: Mapping[str, tuple[Step, ...]] = field(default_factory=dict)
    """The on-device chain of each split that has one."""
    cloud_transforms: Mapping[str, tuple[Step, ...]] = field(default_factory=dict)
    """The steps that a split runs on each cloud before batching, where there are any."""
    pre_transform: tuple[Step, ...] = ()
    batch_size: int = 1
    max_epochs: int | None = None
    endless: bool = False
    """`trainer.max_epochs` is -1."""
    validates: bool = True
    tests: bool = True
    """The test chain runs once training has ended."""
    processes: int = 1
    all_devices: bool = False
    """Training takes every device of its machine, so `processes` is not known, and is set to 1."""
    partition_stage: bool = False
    """The config trains EZ-SP's partition, on clouds that have no hierarchy yet."""
    trainval: bool = False
    val_on_test: bool = False
    train_on_val: bool = False
    mini: bool = False
    prepare_only_test: bool = False
    """The run is inference alone: SPT builds only its test dataset."""
    val_mixed_in_train: bool | None = None
    """Training and validation share clouds, whose points `is_val` tells apart. None when the config does not say,
    since a dataset class may set it in Python."""
    test_mixed_in_val: bool | None = None
    keeps_links: bool = False
    """The checkout's `NAG.select` keeps every link between levels, although its clouds are SPT 3's."""
    nano: bool = False
    """Level 0 is not loaded. Only SPT 3 has this key: SPT 2's nano models load every level."""
    model_nano: bool | None = None
    tiling: Tiling | None = None
    """None when the config has neither tiling key."""
    num_classes: int | None = None
    label_map: tuple[int, ...] | None = None
    max_intensity: float | None = None
    voxel: float | None = None
    point_hf: tuple[str, ...] = ()
    post_cnn_point_hf: tuple[str, ...] = ()
    partition_hf: tuple[str, ...] = ()
    segment_hf: tuple[str, ...] = ()
    segment_mean_hf: tuple[str, ...] = ()
    segment_std_hf: tuple[str, ...] = ()
    point_load_keys: tuple[str, ...] | None = None
    """None when SPT loads every key."""
    segment_load_keys: tuple[str, ...] | None = None
    model_levels: int | None = None
    """The highest level that the model uses."""
    data_dir: str | None = None
    custom_hash: str | None = None
    unresolved: tuple[str, ...] = field(default=(), compare=False)
    """The keys whose values only training can resolve, and that were taken as absent."""

    @property
    def main_split(self) -> str:
        """The split that the run cannot do without."""
        return "test" if self.prepare_only_test else "train"

    def to_yaml(self) -> str:
        """The settings as one config file, which loads to an equal config."""
        from omegaconf import OmegaConf

        datamodule: dict[str, Any] = {"dataloader": {"batch_size": self.batch_size}, "ID2TRAINID": self.label_map}
        stated = {name: getattr(self, name) for name in ("custom_hash", *MIXED_SPLITS)}
        datamodule |= {name: value for name, value in stated.items() if value is not None}
        for name in ("data_dir", "num_classes", "max_intensity", "voxel", *SWITCHES, *FEATURE_LISTS, *LOAD_KEYS):
            datamodule[name] = getattr(self, name)
        if self.tiling is not None:
            datamodule.update(xy_tiling=self.tiling.xy, pc_tiling=self.tiling.pc)
        chains = {
            "pre_transform": self.pre_transform,
            **{f"{split}_transform": steps for split, steps in self.cloud_transforms.items()},
            **{f"on_device_{split}_transform": steps for split, steps in self.chains.items()},
        }
        datamodule.update({key: [_step_entry(step) for step in steps] for key, steps in chains.items()})
        model: dict[str, Any] = {"training_partition_stage": self.partition_stage}
        if self.model_levels is not None:
            model["net"] = {"down_dim": [None] * self.model_levels}  # Only its length matters.
        if self.model_nano is not None:
            model["net"] = {**model.get("net", {}), "nano": self.model_nano}
        trainer = {
            "max_epochs": -1 if self.endless else self.max_epochs,
            "devices": "auto" if self.all_devices else self.processes,
            **({} if self.validates else {"limit_val_batches": 0}),
        }
        sections = {"trainer": trainer, "model": model, "datamodule": datamodule}
        if self.keeps_links:
            sections["lidaraudit"] = {"keeps_links": True}
        content = sections if self.tests else {"test": False, **sections}
        return OmegaConf.to_yaml(map_text(content, _escape_interpolations))


def map_text(value: Any, function: Callable[[str], str]) -> Any:
    """A copy of a nested value, made of lists and dicts, with `function` applied to each string."""
    if isinstance(value, Mapping):
        return {key: map_text(item, function) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [map_text(item, function) for item in value]
    return function(value) if isinstance(value, str) else value


def _step_entry(step: Step) -> dict[str, Any]:
    arguments = {"params": step.params, "lparams": step.lparams}
    return {"transform": step.name, **{key: value for key, value in arguments.items() if value}}


def _escape_interpolations(text: str) -> str:
    return re.sub(r"(?<!\\)(\\*)\$\{", r"\1\1\\${", text)

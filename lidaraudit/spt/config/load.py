"""Reads a training config into a `TrainingConfig`, resolving only the keys that it needs."""

import math
import reprlib
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeVar

from lidaraudit.errors import AuditError
from lidaraudit.spt.config import training
from lidaraudit.spt.config.compose import compose
from lidaraudit.spt.config.interpolation import AbsentError, ConfigTree, ConfigValueError, Key, UnsetError, dotted
from lidaraudit.spt.config.training import SPLITS, WHOLE_CONFIG, Step, Tiling, TrainingConfig
from lidaraudit.spt.transforms import signature_of, whole

T = TypeVar("T")
MAX_COUNT = 1_000_000
MAX_PROCESSES = 4096
MAX_XY_TILING = 1000
MAX_PC_TILING = 20
# These say where and with which weights SPT computes. Like a user's own parameters, they may stay unset.
_MAY_STAY_UNSET = ("device", "ckpt_path", "first_stage")
_TRAIN_CHAIN_KEYS = ("on_device_train_transform", "on_device_train_transforms")


class _ValueReader:
    """Reads the values of a config and checks their types. It remembers the last key, for error messages."""

    def __init__(self, tree: ConfigTree) -> None:
        self.tree = tree
        self.unresolved: list[str] = []
        self._key: Key = ("datamodule",)

    def explain(self, problem: object) -> str:
        """The problem on one line that starts with the key."""
        name, text = dotted(self._key), " ".join(str(problem).split())
        if text.startswith("must "):
            return f"{name} {text}"
        return text if text.startswith(f"{name} ") else f"{name}: {text}"

    def required(self, key: Key, convert: Callable[[Any], T]) -> T:
        self._key = key
        return convert(self.tree.value(key))

    def optional(self, key: Key, convert: Callable[[Any], T]) -> T | None:
        """None when the key is absent or null."""
        self._key = key
        value = self.tree.value(key) if self.tree.has(key) else None
        return None if value is None else convert(value)

    def if_set(self, key: Key, convert: Callable[[Any], T]) -> T | None:
        """As `optional`, but None also when the value is unset. For values that a replay can do without."""
        try:
            return self.optional(key, convert)
        except UnsetError:
            self.unresolved.append(dotted(key))
            return None

    def if_known(self, key: Key, convert: Callable[[Any], T]) -> T | None:
        """As `if_set`, but None also when the value refers to a section that a single file leaves out."""
        with suppress(AbsentError):
            return self.if_set(key, convert)
        return None

    def children(self, key: Key, kind: type, wanted: str) -> Any:
        """The keys inside a list or a mapping. Null counts as an empty one."""
        self._key = key
        if not self.tree.has(key):
            return kind()
        children = self.tree.children(key)
        if children is None and self.tree.value(key) is None:
            return kind()
        _expect(isinstance(children, kind), wanted, children or self.tree.value(key))
        return children


def load_config(path: Path, overrides: Sequence[str] = ()) -> TrainingConfig:
    """Load a Hydra folder, an SPT checkout, a run's folder or one YAML file, with overrides as training takes them."""
    return read_config(compose(Path(path), overrides), Path(path), overrides)


def read_config(tree: dict[Any, Any], path: Path, overrides: Sequence[str]) -> TrainingConfig:
    """The config in a tree that was composed from this path and these overrides."""
    reader = _ValueReader(ConfigTree(tree))
    try:
        return _training_config(reader, path, tuple(overrides))
    except AbsentError as error:
        problem = f"{reader.explain(error)}, so this is only a part of a config"
        raise AuditError(f"{path}: {problem}. {WHOLE_CONFIG}") from error
    except UnsetError as error:
        raise AuditError(f"{path}: {reader.explain(error)}. Give its value with --set.") from error
    except ConfigValueError as error:
        raise AuditError(f"{path}: {reader.explain(error)}.") from error
    except RecursionError as error:
        raise AuditError(f"{path}: {reader.explain('its references are circular or nested too deeply')}.") from error


def override_for(config: TrainingConfig, generation: int, step: int, parameter: str, value: float) -> str:
    """The override that sets a parameter of a training step. If it refers to another key, that key is set."""
    return f"{_parameter_key(config, _TRAIN_CHAIN_KEYS, config.chains['train'], generation, step, parameter)}={value:g}"


def pre_transform_key(config: TrainingConfig, generation: int, step: int, parameter: str) -> str:
    """As `override_for`, for a step of `pre_transform`: the part of the override before its equals sign."""
    names = ("pre_transform", "pre_transforms")
    return _parameter_key(config, names, config.pre_transform, generation, step, parameter)


def _parameter_key(
    config: TrainingConfig, names: Sequence[str], steps: Sequence[Step], generation: int, step: int, parameter: str
) -> str:
    tree, written = ConfigTree(compose(config.source, config.overrides)), steps[step]
    chains = [key for name, key in dict(tree.children(("datamodule",)) or ()).items() if name in names]
    entry = tree.source((*[key for key in chains if tree.children(key) is not None][-1], step))
    by_position = list(signature_of(written.name, generation) or ())[: len(written.lparams)]
    if parameter in by_position:
        return dotted(tree.source((*entry, "lparams", by_position.index(parameter))))
    if parameter in written.params:
        return dotted(tree.source((*entry, "params", parameter)))
    return f"++{dotted((*entry, 'params', parameter))}"


def _training_config(reader: _ValueReader, path: Path, overrides: tuple[str, ...]) -> TrainingConfig:
    keys = reader.children(("datamodule",), dict, "a mapping")
    reader.children(("trainer",), dict, "a mapping")
    batch_size = reader.required(("datamodule", "dataloader", "batch_size"), _count)
    # SPT also takes each chain's name in the plural, and keeps the last that is not null.
    chains = {}
    names = ["pre_transform", *(f"{place}{split}_transform" for place in ("", "on_device_") for split in SPLITS)]
    for written, key in keys.items():
        name = str(written).replace("transforms", "transform")
        if name in names and (steps := _chain(reader, key)) is not None:
            chains[name] = steps

    named: dict[str, Any] = {name: bool(reader.optional(("datamodule", name), _switch)) for name in training.SWITCHES}
    named |= {name: reader.optional(("datamodule", name), _switch) for name in training.MIXED_SPLITS}
    named |= {name: reader.if_set(("datamodule", name), _names) or () for name in training.FEATURE_LISTS}
    named |= {name: reader.if_set(("datamodule", name), _names) for name in training.LOAD_KEYS}
    processes, epochs = _processes(reader), reader.if_set(("trainer", "max_epochs"), _epochs)
    return TrainingConfig(
        source=path,
        overrides=overrides,
        chains={split: chains[name] for split in SPLITS if (name := f"on_device_{split}_transform") in chains},
        cloud_transforms={split: steps for split in SPLITS if (steps := chains.get(f"{split}_transform"))},
        pre_transform=chains.get("pre_transform", ()),
        batch_size=batch_size,
        max_epochs=None if epochs == -1 else epochs,
        endless=epochs == -1,
        validates=reader.if_set(("trainer", "limit_val_batches"), bool) is not False,
        tests=reader.if_set(("test",), bool) is not False,
        processes=processes or 1,
        all_devices=processes is None,
        partition_stage=bool(reader.if_known(("model", "training_partition_stage"), _switch)),
        keeps_links=bool(reader.optional(("lidaraudit", "keeps_links"), _switch)),
        tiling=_tiling(reader) if "xy_tiling" in keys or "pc_tiling" in keys else None,
        num_classes=reader.if_set(("datamodule", "num_classes"), _count),
        label_map=reader.if_set(("datamodule", "ID2TRAINID"), _label_map),
        max_intensity=reader.if_set(("datamodule", "max_intensity"), _positive),
        voxel=reader.if_set(("datamodule", "voxel"), _positive),
        model_levels=reader.if_known(("model", "net", "down_dim"), lambda dims: len(dims) if type(dims) is list else 1),
        model_nano=reader.if_known(("model", "net", "nano"), _switch),
        data_dir=reader.if_known(("datamodule", "data_dir"), str),
        custom_hash=reader.if_set(("datamodule", "custom_hash"), _text),
        unresolved=tuple(reader.unresolved),
        **named,
    )


def _chain(reader: _ValueReader, key: Key) -> tuple[Step, ...] | None:
    entries = reader.children(key, list, "a list of transforms")
    if not entries and reader.tree.value(key) is None:
        return None
    return tuple(_step(reader, entry) for entry in entries)


def _step(reader: _ValueReader, key: Key) -> Step:
    wanted = "a step such as {transform: NodeSize}"
    if "transform" not in reader.children(key, dict, wanted):
        raise ConfigValueError(f"must be {wanted}")
    name = reader.required((*key, "transform"), _text)
    params = {}
    for parameter, place in reader.children((*key, "params"), dict, "a mapping").items():
        try:
            params[str(parameter)] = reader.required(place, _plain_data)
        except UnsetError:
            stock = any(parameter in (signature_of(name, generation) or ()) for generation in (2, 3))
            if stock and parameter not in _MAY_STAY_UNSET:
                raise
            params[str(parameter)] = "???"
    lparams = tuple(reader.required(place, _plain_data) for place in reader.children((*key, "lparams"), list, "a list"))
    return Step(name, params, lparams)


def _processes(reader: _ValueReader) -> int | None:
    """How many processes share an epoch, as Lightning counts them. None when that depends on the machine."""
    if reader.optional(("trainer", "use_distributed_sampler"), _switch) is False:
        return 1
    on_cpu = reader.if_set(("trainer", "accelerator"), str) in ("cpu", "mps")
    devices = reader.optional(("trainer", "devices"), _devices) or 1
    if devices == -1 and not on_cpu:
        return None
    processes = max(devices, 1) * (reader.optional(("trainer", "num_nodes"), _count) or 1)
    if processes > MAX_PROCESSES:
        raise ConfigValueError(f"with trainer.devices, it gives more than {MAX_PROCESSES:,} processes")
    return processes


def _devices(value: Any) -> int:
    """The number of devices, or -1 for all of them. In text, "2" is a number and "2," is a list."""
    if isinstance(value, str):
        parts = [part.strip() for part in value.split(",") if part.strip()]
        if parts in (["auto"], ["-1"]):
            return -1
        if parts and all(part.isdecimal() and len(part) < 10 for part in parts):
            value = parts if "," in value else int(parts[0])
    count = len(value) if isinstance(value, list) else whole(value)
    _expect(type(count) is int and (count == -1 or count > 0), "a number of devices, a list of them, or auto", value)
    return count


def _tiling(reader: _ValueReader) -> Tiling:
    xy = reader.optional(("datamodule", "xy_tiling"), _grid)
    pc = reader.optional(("datamodule", "pc_tiling"), lambda value: _count(value, 0, MAX_PC_TILING))
    if xy is not None and pc is not None:
        raise ConfigValueError("SPT refuses it together with xy_tiling, so one of them must be null")
    return Tiling(xy if xy != (1, 1) else None, pc or None)


def _grid(value: Any) -> tuple[int, int]:
    if not isinstance(value, list):
        cells = max(_count(value, 0, MAX_XY_TILING), 1)
        return cells, cells
    _expect(len(value) == 2, "a number or [nx, ny]", value)
    return _count(value[0], 1, MAX_XY_TILING), _count(value[1], 1, MAX_XY_TILING)


def _count(value: Any, low: int = 1, high: int = MAX_COUNT) -> int:
    count = whole(value)
    _expect(type(count) is int and low <= count <= high, f"a whole number from {low} to {high:,}", value)
    return count


def _epochs(value: Any) -> int:
    """Lightning's -1 trains without end."""
    return -1 if value == -1 else _count(value, 0, 1000 * MAX_COUNT)


def _label_map(value: Any) -> tuple[int, ...]:
    _expect(isinstance(value, list), "a list with one class for each LAS code", value)
    return tuple(_count(label, -MAX_COUNT) for label in value)


def _positive(value: Any) -> float:
    _expect(type(value) in (int, float) and 0 < value < math.inf, "a number above 0", value)
    return float(value)


def _switch(value: Any) -> bool:
    """Text is refused, since SPT would take a quoted "false" as true."""
    _expect(value in (0, 1), "true or false, without quotes", value)
    return bool(value)


def _text(value: Any) -> str:
    _expect(isinstance(value, str), "a name", value)
    return value


def _names(value: Any) -> tuple[str, ...]:
    return tuple(map(_text, value if isinstance(value, list) else [value]))


def _plain_data(value: Any) -> Any:
    """YAML's tags can also give bytes and paths, which no transform takes and no report can hold."""
    if isinstance(value, list | dict):
        for item in value.values() if isinstance(value, dict) else value:
            _plain_data(item)
    else:
        _expect(isinstance(value, int | float | str | None), "a number, text, a list or a mapping", value)
    return value


def _expect(condition: bool, wanted: str, value: Any) -> None:
    if not condition:
        seen = "a mapping" if isinstance(value, dict) else "a list" if isinstance(value, list) else reprlib.repr(value)
        raise ConfigValueError(f"must be {wanted}, not {seen}")

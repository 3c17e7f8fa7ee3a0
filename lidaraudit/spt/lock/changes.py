"""Takes checksums of the sources and settings that a lock came from, and finds those that have changed since."""

import hashlib
import json
import os
import re
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from lidaraudit.results.lock import Lock, Sources
from lidaraudit.spt.config.interpolation import ConfigTree, ConfigValueError, Key, dotted
from lidaraudit.spt.lock.file import from_home, located

DATA_DIR = "data_dir"
DATAMODULE_CLASS = "_target_"
ABSENT = "absent"

_MAX_HASHED_BYTES = 16_000_000  # a larger file is data, and goes by its size
_MAX_VALUE_LENGTH = 80
# lidaraudit reads these from the config on every run, and they change neither the clouds' names nor their labels.
_READ_AFRESH = re.compile(
    r"(on_device_)?(train|val|test)_transforms?|(point|segment)_\w*(load|save)_keys|(load|save)_\w+"
    r"|nano|in_memory|non_blocking|tta_\w+|dataloader\.(batch_size|pin_memory)"
)


def sources_of(paths: Iterable[str], variables: Mapping[str, str | None], checkout: Path, data: Path) -> Sources:
    sources = Sources()
    for path in map(Path, paths):
        # The data folder is usually inside the checkout, so it is tried first.
        for home, checksums in ((data, sources.data_folder), (checkout, sources.checkout)):
            if path.is_relative_to(home):
                checksums[path.relative_to(home).as_posix()] = _checksum(path)
                break
        else:
            sources.elsewhere[from_home(path)] = _checksum(path)
    # A variable that holds a path says where things are, which may differ between machines.
    named = {name: value for name, value in sorted(variables.items()) if not (value and os.path.isabs(value))}  # noqa: PTH117
    sources.environment.update({name: _variable_checksum(value) for name, value in named.items()})
    return sources


def split_settings(
    config: dict[str, Any], names_in_code: Collection[str], *, with_batch_size: bool
) -> tuple[dict[str, str], tuple[str, ...]]:
    """The datamodule's keys that may change the lock, with their values, and the others.

    Every key is passed to the dataset class, but one that its code never names can have no effect there.
    """
    values = _settings(config)
    named = {key for key in values if key == DATAMODULE_CLASS or key.partition(".")[0] in names_in_code}
    named |= values.keys() & {"pre_transform", "pre_transforms", DATA_DIR}
    counted = {key for key in named if not _READ_AFRESH.fullmatch(key)}
    counted |= {"dataloader.batch_size"} if with_batch_size else set()
    return {key: values[key] for key in sorted(counted)}, tuple(sorted(values.keys() - counted))


def changed_settings(lock: Lock, config: dict[str, Any]) -> list[str]:
    """Keys that differ from the lock's. A new key counts, since the lock cannot know whether the class reads it."""
    now = _settings(config, skipped=lock.other_settings)
    keys = lock.settings.keys() | {key for key in now if not _READ_AFRESH.fullmatch(key)}
    return sorted(key for key in keys if now.get(key) != lock.settings.get(key))


def changed_files(checksums: Mapping[str, str], home: Path) -> list[Path]:
    return [located(name, home) for name, checksum in checksums.items() if _checksum(located(name, home)) != checksum]


def changed_variables(lock: Lock) -> Iterator[str]:
    """One that is not set here says nothing, since training may run in another shell or on another machine."""
    for name, checksum in lock.sources.environment.items():
        if name in os.environ and _variable_checksum(os.environ[name]) != checksum:
            yield name


def _checksum(path: Path) -> str:
    """Of a folder's names or a file's content. Git may change line ends as it checks a file out."""
    with suppress(OSError, ValueError):
        if path.is_dir():
            return _digest(b"/".join(sorted(os.fsencode(each.name) for each in path.iterdir() if each.name[0] != ".")))
        if path.is_file():
            size = path.stat().st_size
            content = str(size).encode() if size > _MAX_HASHED_BYTES else path.read_bytes()
            return _digest(content.removeprefix(b"\xef\xbb\xbf").replace(b"\r\n", b"\n"))
    return ABSENT


def _variable_checksum(value: str | None) -> str:
    return ABSENT if value is None else _digest(os.fsencode(value))


def _digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:16]


def _settings(config: dict[str, Any], skipped: Collection[str] = ()) -> dict[str, str]:
    """Each key of the datamodule, with its value as JSON, or a checksum where that is long."""
    tree, values = ConfigTree(config), {}
    keys: dict[Any, Key] = dict(tree.children(("datamodule",)) or {})
    keys |= {
        f"dataloader.{name}": ("datamodule", "dataloader", name) for name in tree.children(keys.pop("dataloader")) or ()
    }
    for name, key in keys.items():
        if str(name) not in skipped:
            try:
                values[str(name)] = tree.value(key)
            except ConfigValueError:
                values[str(name)] = _as_written(config, dotted(key))
    # The number of workers matters only in that torch refuses persistent workers when there are none.
    if values.pop("dataloader.num_workers", None) == 0 and values.get("dataloader.persistent_workers"):
        values["dataloader.num_workers"] = 0
    texts = {name: value if type(value) is str else json.dumps(value, default=str) for name, value in values.items()}
    return {
        name: text if len(text) <= _MAX_VALUE_LENGTH else _digest(os.fsencode(text)) for name, text in texts.items()
    }


def _as_written(config: dict[str, Any], key: str) -> str:
    """A value that only training can resolve, as it is written, followed by the values that it refers to."""
    keys, texts = [key], []
    for each in keys:
        node: Any = config
        for name in each.split("."):
            node = node.get(name) if isinstance(node, dict) else None
        texts.append(str(node))
        keys += [found for found in dict.fromkeys(re.findall(r"\$\{([\w.]+)\}", texts[-1])) if found not in keys]
    return " <- ".join(texts)

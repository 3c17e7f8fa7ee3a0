"""Takes checksums of the sources and settings that a lock came from, and finds those that have changed since."""

import hashlib
import json
import os
import re
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from lidaraudit.errors import AuditError
from lidaraudit.results.lock import Lock, Sources
from lidaraudit.spt.config.interpolation import ConfigTree, ConfigValueError, Key, dotted
from lidaraudit.spt.lock.file import from_home, located

DATA_DIR = "data_dir"
DATAMODULE_CLASS = "_target_"
ABSENT = "absent"

_MAX_HASHED_BYTES = 16_000_000  # a larger file is data, and goes by its size
_MAX_VALUE_LENGTH = 80
_FROM_DOTENV = " in .env"
# lidaraudit reads these from the config on every run, and they change neither the clouds' names nor their labels.
_READ_AFRESH = re.compile(
    r"(on_device_)?(train|val|test)_transforms?|(point|segment)_(load|save|no_save)_keys"
    r"|save_(y_to_csr|pos_dtype|fp_dtype|rgb_to_byte)|load_(non_fp_to_long|rgb_to_float|full_res_idx)"
    r"|nano|in_memory|non_blocking|tta_(runs|val)|dataloader\.(batch_size|pin_memory)"
)


def sources_of(paths: Iterable[str], variables: Mapping[str, str | None], checkout: Path, data: Path) -> Sources:
    sources = Sources()
    # The data folder is usually inside the checkout, so it is tried first. The user's code may have resolved links.
    places = ((data, sources.data_folder), (checkout, sources.checkout))
    homes = [(home, checksums) for folder, checksums in places for home in (folder, folder.resolve())]
    for path in map(Path, paths):
        for home, checksums in homes:
            if path.is_relative_to(home):
                checksums[path.relative_to(home).as_posix()] = _checksum(path)
                break
        else:
            sources.elsewhere[from_home(path)] = _checksum(path)
    # A variable that holds a path says where things are, which may differ between machines.
    named = {name: value for name, value in sorted(variables.items()) if not (value and os.path.isabs(value))}  # noqa: PTH117
    in_file = _dotenv(checkout) or {}
    for name, value in named.items():
        mark = _FROM_DOTENV if value is not None and in_file.get(name) == value else ""
        sources.environment[name] = _variable_checksum(value) + mark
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


def counted_settings(lock: Lock, config: dict[str, Any]) -> dict[str, str]:
    """The keys that could change this lock. A new key counts, since the lock cannot know whether the class reads it."""
    values = _settings(config, skipped=lock.other_settings)
    return {key: value for key, value in values.items() if key in lock.settings or not _READ_AFRESH.fullmatch(key)}


def changed_settings(lock: Lock, config: dict[str, Any]) -> list[str]:
    now = counted_settings(lock, config)
    return sorted(key for key in lock.settings.keys() | now.keys() if now.get(key) != lock.settings.get(key))


def changed_files(checksums: Mapping[str, str], home: Path) -> list[Path]:
    return [located(name, home) for name, checksum in checksums.items() if _checksum(located(name, home)) != checksum]


def changed_variables(lock: Lock, checkout: Path) -> Iterator[str]:
    """One that is not set here says nothing, since training may run in another shell or on another machine."""
    in_file = _dotenv(checkout) if lock.sources.environment else None
    for name, checksum in lock.sources.environment.items():
        value = os.environ.get(name, (in_file or {}).get(name))
        is_known = value is not None or (in_file is not None and checksum.endswith(_FROM_DOTENV))
        if is_known and _variable_checksum(value) != checksum.removesuffix(_FROM_DOTENV):
            yield name


def _dotenv(checkout: Path) -> dict[str, str | None] | None:
    """The variables of the checkout's `.env`, which SPT loads. None when it has none, as is usual in CI."""
    from dotenv import dotenv_values

    if not os.path.isfile(file := checkout / ".env"):  # noqa: PTH113 (Path.is_file can raise)
        return None
    try:
        return dotenv_values(file)
    except (OSError, UnicodeDecodeError) as error:
        raise AuditError(f"Cannot read {file}: {error}.") from None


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

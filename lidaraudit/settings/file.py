"""Finds, reads and writes `lidaraudit.toml`, and merges it with what the user gave directly."""

import os
import re
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from lidaraudit.errors import AuditError
from lidaraudit.settings.options import OPTIONS, read_values
from lidaraudit.storage import write_whole

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

SETTINGS_FILE = "lidaraudit.toml"
MAX_FILE_BYTES = 4_000_000
_SIGNATURE = "# Written by `lidaraudit init`, which keeps any settings that you add."
_OUTPUTS = ("out", "geojson")
# Python's `True` is accepted for TOML's `true`. Strings and comments are matched too, to skip any inside them.
_PYTHON_BOOLEAN = re.compile(
    r'''"""(?:\\.|[^\\])*?"""|\'\'\'.*?\'\'\'|"(?:\\.|[^"\\\n])*"?|'[^'\n]*'?|#[^\n]*'''
    r"|(?P<boolean>=[ \t]*(?i:true|false)\b)",
    re.DOTALL,
)


@dataclass(frozen=True)
class SettingsFile:
    """The clean values of one settings file."""

    path: Path
    values: Mapping[str, Any]


def find_settings() -> Path | None:
    """The nearest settings file at or above the working folder, as a path relative to it."""
    for depth in range(len(Path.cwd().parts)):
        own, shared = (Path(*[".."] * depth, name) for name in (SETTINGS_FILE, "pyproject.toml"))
        if os.path.lexists(own):
            return own
        if os.path.isfile(shared) and _section(shared) is not None:  # noqa: PTH113 (is_file can raise)
            return shared
    return None


def own_settings() -> Path | None:
    """The settings file of the working folder itself."""
    found = find_settings()
    return found if found and found.parent == Path() else None


def load_settings(file: Path) -> SettingsFile:
    """The file's settings, with its paths taken from its own folder."""
    section = _section(file)
    if section is None:
        raise AuditError(f"{file} has no [tool.lidaraudit] table.")
    if "scheduler" in section:
        raise AuditError(f"{file} cannot name a scheduler, since a scheduler can run code here. Give --scheduler.")
    try:
        values = read_values(section, {name: each for name, each in OPTIONS.items() if each.in_file})
    except AuditError as error:
        raise AuditError(f"{file}: {error}") from None
    if "paths" in values:
        values["paths"] = tuple(file.parent / each for each in values["paths"])
    values |= {name: file.parent / value for name, value in values.items() if isinstance(value, Path)}
    # The file may come with a pull request. Links are followed, since it can bring those too.
    home = os.path.realpath(file.parent)
    for name in _OUTPUTS:
        if name in values and not Path(os.path.realpath(values[name])).is_relative_to(home):
            raise AuditError(f"{file}: {name} leads out of the file's folder. To write elsewhere, give --{name}.")
    return SettingsFile(file, values)


def merge_settings(stored: Mapping[str, Any], given: Mapping[str, Any], *, is_locked: bool = False) -> dict[str, Any]:
    """A file's values with those given directly, which win. Tables, harmless names and overrides merge by entry."""
    merged = {**stored, **given}
    for name in stored.keys() & given.keys():
        if isinstance(stored[name], dict):
            merged[name] = {**stored[name], **given[name]}
    merged["harmless"] = (*stored.get("harmless", ()), *given.get("harmless", ()))
    if "ignore" not in given:
        merged["ignore"] = tuple(name for name in stored.get("ignore", ()) if name not in given.get("select", ()))
    # The file's overrides were written for the file's config, and would quietly change another.
    same_config = "config" not in stored or stored["config"].resolve() == merged["config"].resolve()
    # With a lock, another folder is the same checkout at another place. The lock itself finds out if it is not.
    same_config = same_config or (is_locked and _is_config_folder(merged["config"]))
    replaced = {override_key(override) for override in given.get("overrides", ())}
    kept = [each for each in stored.get("overrides", ()) if same_config and override_key(each) not in replaced]
    merged["overrides"] = (*kept, *given.get("overrides", ()))
    return merged


def write_run_settings(file: Path, config: str, overrides: Sequence[str]) -> bool:
    """Set the config and the overrides, and keep the rest. False for a file that the user wrote, which is left."""
    import tomlkit

    source = file.read_text(encoding="utf-8-sig") if os.path.lexists(file) else f"{_SIGNATURE}\n"
    if _SIGNATURE not in source:
        return False
    document = tomlkit.parse(_with_toml_booleans(source))
    section: Any = document.get("tool", {}).get("lidaraudit", document)
    section["config"], section["overrides"] = config, tomlkit.item(list(overrides)).multiline(True)
    write_whole(file, tomlkit.dumps(document).encode(), signature=_SIGNATURE.encode())
    return True


def _with_toml_booleans(source: str) -> str:
    return _PYTHON_BOOLEAN.sub(lambda hit: hit[0].lower() if hit["boolean"] else hit[0], source)


def _is_config_folder(path: Path) -> bool:
    return any(os.path.lexists(folder / "train.yaml") for folder in (path, path / "configs"))


def override_key(override: str) -> str:
    return override.partition("=")[0].strip()


def _section(file: Path) -> dict[str, Any] | None:
    """Our table in the file. None for a `pyproject.toml` that has none."""
    shared = file.name == "pyproject.toml"
    try:
        if file.stat().st_size > MAX_FILE_BYTES or not file.is_file():
            raise AuditError(f"{file} is not a settings file: that is a text file of at most {MAX_FILE_BYTES:,} bytes.")
        source = file.read_text(encoding="utf-8-sig")
        if shared and "lidaraudit" not in source:
            return None
        document = tomllib.loads(_with_toml_booleans(source))
    except OSError as error:
        raise AuditError(f"Cannot read {file}: {error.strerror}.") from None
    except UnicodeDecodeError:
        raise AuditError(f"{file} is not UTF-8 text. Save it as UTF-8.") from None
    except (ValueError, RecursionError) as error:
        raise AuditError(f"{file} is not valid TOML: {error}.") from None
    tools = document.get("tool")
    if not isinstance(tools, dict) or "lidaraudit" not in tools:
        return None if shared else document
    if not isinstance(tools["lidaraudit"], dict) or (not shared and len(document) > 1):
        raise AuditError(f"{file}: the settings must all be in the [tool.lidaraudit] table, or all at the top.")
    return tools["lidaraudit"]

"""The tool's own settings: one declaration serves `lidaraudit.toml`, the flags and the API's keywords.

A setting that is absent takes the default of the code that uses it.
"""

import os
import re
import sys
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Literal, TypedDict, cast, get_args, get_type_hints

from lidaraudit.config.values import (
    choice,
    count,
    hyphenated,
    listed,
    number,
    path,
    several,
    share,
    size,
    switch,
    table,
    text,
)
from lidaraudit.errors import AuditError
from lidaraudit.findings import Severity
from lidaraudit.spelling import unknown_name

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

Batching = Literal["shuffle", "sequential", "bucket"]
PathLike = str | os.PathLike[str]
Paths = PathLike | Iterable[PathLike]

MAX_FILE_BYTES = 4_000_000

_WRITTEN = ("out", "geojson")
_severity = choice(*get_args(Severity))


class CommonSettings(TypedDict, total=False):
    config: Annotated[PathLike | None, path]
    overrides: Annotated[Collection[str], several(text)]
    hash: Annotated[str | None, text]
    clouds: Annotated[PathLike | None, path]
    harmless: Annotated[Collection[str], listed(text)]
    fail_on: Annotated[Severity, _severity]
    workers: Annotated[int | None, count(1)]
    cache: Annotated[bool, switch]


class ScanSettings(CommonSettings, total=False):
    select: Annotated[Collection[str], listed(text)]
    ignore: Annotated[Collection[str], listed(text)]
    label_map: Annotated[Collection[int] | None, listed(count(0))]
    thresholds: Annotated[Mapping[str, float], table(hyphenated, number)]
    severities: Annotated[Mapping[str, Severity], table(hyphenated, _severity)]
    per_path_ignores: Annotated[Mapping[str, Collection[str]], table(str, listed(text))]
    baseline: Annotated[PathLike | None, path]


class EpochSettings(CommonSettings, total=False):
    epochs: Annotated[int | None, count(1)]
    seed: Annotated[int, count(0)]
    device: Annotated[str, text]
    batching: Annotated[Batching, choice(*get_args(Batching))]
    drop_last: Annotated[bool, switch]
    bucket_batches: Annotated[int, count(1)]
    pool_buckets: Annotated[int, count(1)]
    memory: Annotated[int | str | None, size]


class ReplaySettings(EpochSettings, total=False):
    fail_fast: Annotated[bool, switch]
    max_cases: Annotated[int, count(0)]
    out: Annotated[PathLike | None, path]
    full: Annotated[bool, switch]
    max_batch_points: Annotated[int | None, count(1)]


class LimitSettings(EpochSettings, total=False):
    max_risk: Annotated[float | str, share]
    effort: Annotated[float, number]


class FixSettings(LimitSettings, total=False):
    drop_level: Annotated[int | None, count(2)]


class RiskSettings(LimitSettings, total=False):
    remedies: Annotated[bool, switch]
    geojson: Annotated[PathLike | None, path]


class GateSettings(ScanSettings, ReplaySettings, RiskSettings, total=False):
    scan_only: Annotated[bool, switch]


class RetileSettings(TypedDict, total=False):
    min_points: Annotated[int | None, count(0)]
    max_points: Annotated[int | None, count(1)]
    drop_islands: Annotated[bool, switch]
    island_radius: Annotated[float | None, number]
    workers: Annotated[int | None, count(1)]


class FileSettings(GateSettings, total=False):
    paths: Annotated[Paths, several(path)]


@dataclass(frozen=True)
class SettingsFile:
    path: Path
    values: Mapping[str, Any]


def read_values(given: Mapping[str, Any], schema: type) -> dict[str, Any]:
    """Clean values under their Python names. None counts as not given."""
    readers = {name: hint.__metadata__[0] for name, hint in get_type_hints(schema, include_extras=True).items()}
    values = {}
    for key, value in given.items():
        name = key.replace("-", "_")
        if name not in readers:
            raise AuditError(unknown_name("setting", key, [hyphenated(known) for known in readers]))
        if name in values:
            raise AuditError(f"{key} is set twice.")
        if value is None:
            continue
        try:
            values[name] = readers[name](value)
        except ValueError as wanted:
            raise AuditError(f"{hyphenated(name)} is {value!r}; it must be {wanted}.") from None
    return values


def find_settings() -> Path | None:
    """The nearest settings file at or above the working folder, as a path relative to it."""
    for depth in range(len(Path.cwd().parts)):
        own, shared = (Path(*[".."] * depth, name) for name in ("lidaraudit.toml", "pyproject.toml"))
        if os.path.lexists(own):
            return own
        if os.path.isfile(shared) and _section(shared) is not None:  # noqa: PTH113 (is_file can raise)
            return shared
    return None


def load_settings(file: Path) -> SettingsFile:
    """The file's settings, with its paths taken from its own folder."""
    section = _section(file)
    if section is None:
        raise AuditError(f"{file} has no [tool.lidaraudit] table.")
    if "scheduler" in section:
        raise AuditError(f"{file} cannot name a scheduler, since a scheduler can run code here. Give --scheduler.")
    try:
        values = read_values(section, FileSettings)
    except AuditError as error:
        raise AuditError(f"{file}: {error}") from None
    if "paths" in values:
        values["paths"] = tuple(file.parent / each for each in values["paths"])
    values |= {name: file.parent / value for name, value in values.items() if isinstance(value, Path)}
    # The file may come with a pull request. Links are followed, since it can bring those too.
    home = os.path.realpath(file.parent)
    for name in _WRITTEN:
        if name in values and not Path(os.path.realpath(values[name])).is_relative_to(home):
            raise AuditError(f"{file}: {name} leads out of the file's folder. To write elsewhere, give --{name}.")
    return SettingsFile(file, values)


def merge(stored: Mapping[str, Any], given: Mapping[str, Any]) -> dict[str, Any]:
    """What was given wins. Tables, harmless names and overrides are merged entry by entry."""
    merged = {**stored, **given}
    for name in stored.keys() & given.keys():
        if isinstance(stored[name], dict):
            merged[name] = {**stored[name], **given[name]}
    merged["harmless"] = (*stored.get("harmless", ()), *given.get("harmless", ()))
    if "ignore" not in given:
        merged["ignore"] = tuple(name for name in stored.get("ignore", ()) if name not in given.get("select", ()))
    # The file's overrides were written for the file's config, and would quietly change another.
    same_config = "config" not in stored or stored["config"].resolve() == merged["config"].resolve()
    replaced = {_override_key(override) for override in given.get("overrides", ())}
    kept = [each for each in stored.get("overrides", ()) if same_config and _override_key(each) not in replaced]
    merged["overrides"] = (*kept, *given.get("overrides", ()))
    return merged


def _override_key(override: str) -> str:
    return override.partition("=")[0].strip()


# Strings and comments are matched too, so that a `True` inside one is stepped over.
_PYTHON_BOOLEAN = re.compile(
    r'''"""(?:\\.|[^\\])*?"""|\'\'\'.*?\'\'\'|"(?:\\.|[^"\\\n])*"?|'[^'\n]*'?|#[^\n]*'''
    r"|(?P<boolean>=[ \t]*(?i:true|false)\b)",
    re.DOTALL,
)


def _section(file: Path) -> dict[str, Any] | None:
    """Our table in the file. None for a `pyproject.toml` that has none."""
    shared = file.name == "pyproject.toml"
    try:
        if file.stat().st_size > MAX_FILE_BYTES or not file.is_file():
            raise AuditError(f"{file} is not a settings file: that is a text file of at most {MAX_FILE_BYTES:,} bytes.")
        source = file.read_text(encoding="utf-8-sig")
        if shared and "lidaraudit" not in source:
            return None
        document = tomllib.loads(_PYTHON_BOOLEAN.sub(lambda hit: hit[0].lower() if hit["boolean"] else hit[0], source))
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
    return cast(dict[str, Any], tools["lidaraudit"])

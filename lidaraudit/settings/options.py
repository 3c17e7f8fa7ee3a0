"""Every option of the tool, each declared once.

One field of `Settings` gives an option its flag, its help, its key in `lidaraudit.toml`, its keyword in the API, its
reader and its default.
"""

from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, Literal, get_args

import attrs

from lidaraudit.errors import AuditError
from lidaraudit.settings.labels import LabelMap, read_label_map
from lidaraudit.settings.thresholds import Thresholds
from lidaraudit.settings.values import (
    Reader,
    Severity,
    choice,
    count,
    device_name,
    effort_factor,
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
from lidaraudit.wording import unknown_name

Batching = Literal["shuffle", "sequential", "bucket"]
CASES_FOLDER = "lidaraudit-cases"
USUAL_RADIUS = 50.0
"""The crop radius of SPT's configs for aerial data, in metres."""

# The commands that take an option.
_SCAN, _REPLAY, _FORECAST = ("scan", "gate"), ("replay", "gate"), ("risk", "gate")
_LIMIT = (*_FORECAST, "fix")
_EPOCHS = (*_LIMIT, "replay")
_INPUT = (*_EPOCHS, "scan")
_FILES, _LABELS = (*_INPUT, "partition"), (*_SCAN, "partition")
_CONFIG = (*_FILES, "init")
_RETILE = ("retile",)

_severity = choice(*get_args(Severity))


@attrs.frozen
class Option:
    """How users give one field of `Settings`."""

    read: Reader
    commands: tuple[str, ...]
    usage: str
    """The flag as the help shows it, such as "--epochs N". A switch has no second word. Empty for no flag."""
    help: str
    in_file: bool
    """Whether a settings file may hold it."""
    write: Callable[[Any], list[str]]
    """Turns a value back into what follows its flag, once for each time that the flag is given."""


def option(
    default: Any,
    read: Reader,
    commands: tuple[str, ...],
    usage: str = "",
    help: str = "",
    *,
    shown: object = None,
    in_file: bool = True,
    write: Callable[[Any], list[str]] = lambda value: list(map(str, value if isinstance(value, tuple) else [value])),
    convert: Reader | None = None,
) -> Any:
    """Declare a field. `shown` is its default as the help gives it, when the value itself would not say enough."""
    if shown is None and not (default is None or default is False or isinstance(default, tuple | dict)):
        shown = "on" if default is True else write(default)[0]
    help = help if shown is None else f"{help}  [default: {shown}]".strip()
    converter = attrs.converters.optional(convert or read)
    return attrs.field(
        default=default, converter=converter, metadata={Option: Option(read, commands, usage, help, in_file, write)}
    )


@attrs.frozen(kw_only=True)
class Settings:
    """The options in force for one run. Every value has been read and checked."""

    paths: tuple[Path, ...] = option((), several(path), ())
    config: Path | None = option(
        None, path, _CONFIG, "--config PATH", "A YAML file, a Hydra config folder or an SPT checkout."
    )
    overrides: tuple[str, ...] = option(
        (), several(text), _CONFIG, "--set KEY=VALUE", "A Hydra override, as passed to training. Repeatable."
    )
    hash: str | None = option(
        None, text, _FILES, "--hash NAME", "The hash folder to use.", shown="SPT's hash of the config"
    )
    clouds: Path | None = option(None, path, _FILES, "--clouds FILE", "The training clouds, one id per line.")
    harmless: tuple[str, ...] = option(
        (),
        listed(text),
        _FILES,
        "--harmless NAME",
        "Your own transform or parameter, which neither selects nor moves nodes.",
    )

    scan_only: bool = option(False, switch, ("gate",), "--scan-only", "Pass without a replay, as before preprocessing.")
    select: tuple[str, ...] = option((), listed(text), _SCAN, "--select CHECK,...", "Run only these checks.")
    ignore: tuple[str, ...] = option((), listed(text), _SCAN, "--ignore CHECK,...", "Do not run these checks.")
    # These two are short forms of the thresholds of the same names.
    min_points: int | None = option(
        None,
        count(0),
        (*_SCAN, *_RETILE),
        "--min-points N",
        "The smallest healthy tile. retile moves smaller ones to rejected/.",
        shown=Thresholds.min_points,
        in_file=False,
    )
    max_points: int | None = option(
        None,
        count(1),
        (*_SCAN, *_RETILE),
        "--max-points N",
        "The largest healthy tile. retile cuts larger ones.",
        shown=Thresholds.max_points,
        in_file=False,
    )
    thresholds: Thresholds = option(
        {},
        table(hyphenated, number),
        _SCAN,
        "--threshold NAME=VALUE",
        "Set any other limit of a check. Repeatable.",
        write=lambda limits: [f"{name}={limit:.15g}" for name, limit in limits.items()],
        convert=Thresholds.of,
    )
    label_map: LabelMap | None = option(
        None,
        read_label_map,
        _LABELS,
        "--label-map MAP",
        "The training id of each class code: pairs such as 2:0,6:1,*:void, or a list of ids from code 0.",
    )
    class_names: tuple[str, ...] = option(
        (),
        listed(text),
        _LABELS,
        "--class-names NAME,...",
        "From training id 0.",
        write=lambda names: [",".join(names)],
        convert=several(text),
    )
    baseline: Path | None = option(
        None, path, _SCAN, "--baseline FILE", "Findings that are accepted; only new ones count."
    )
    severities: Mapping[str, Severity] = option({}, table(hyphenated, _severity), _SCAN)
    per_path_ignores: Mapping[str, tuple[str, ...]] = option({}, table(str, listed(text)), _SCAN)

    epochs: int | None = option(None, count(1), _EPOCHS, "--epochs N", shown="the config's trainer.max_epochs")
    seed: int = option(0, count(0), _EPOCHS, "--seed N", "The same seed gives the same batches.")
    device: str = option(
        "auto", device_name, _EPOCHS, "--device auto|cpu|cuda[:N]", "auto takes CUDA when there is one."
    )
    batching: Batching = option(
        "shuffle",
        choice(*get_args(Batching)),
        _EPOCHS,
        "--batching shuffle|sequential|bucket",
        "How clouds are put into batches.",
    )
    bucket_batches: int = option(
        100, count(1), _EPOCHS, "--bucket-batches N", "Batches in each bucket that is sorted by size."
    )
    pool_buckets: int = option(
        100, count(1), _EPOCHS, "--pool-buckets N", "Buckets whose batches are shuffled together."
    )
    drop_last: bool = option(False, switch, _EPOCHS, "--drop-last", "Leave out each epoch's short last batch.")
    keeps_links: bool = option(False, switch, _EPOCHS, "--keeps-links", "Your SPT 3 has the patch to NAG.select.")
    memory: int | None = option(
        None,
        size,
        (*_EPOCHS, "partition"),
        "--memory SIZE",
        "The workspace's budget, such as 4GB.",
        shown="from the machine",
    )

    full: bool = option(False, switch, _REPLAY, "--full", "Run every step of every batch on the real tensors.")
    max_batch_points: int | None = option(
        None, count(1), _REPLAY, "--max-batch-points N", "Fail when a batch has more points than this."
    )
    fail_fast: bool = option(False, switch, _REPLAY, "--fail-fast", "Stop at the first failed batch.")
    max_cases: int = option(10, count(0), _REPLAY, "--max-cases N", "The most case folders to write.")
    # No verdict depends on it, so the commands that a report prints leave it out.
    out: Path | None = option(
        None, path, _REPLAY, "--out DIR", "Where case folders go.", shown=CASES_FOLDER, write=lambda _: []
    )

    max_risk: float = option(
        0.01,
        share,
        _LIMIT,
        "--max-risk SHARE",
        "Fail when a crash over the whole run is likelier than this.",
        write=lambda limit: [f"{100 * limit:.12g}%"],
    )
    effort: float = option(
        1, effort_factor, _LIMIT, "--effort N", "Spend up to N times the usual work on the forecast."
    )
    precision: float = 0.03
    """The standard error that a forecast aims for, as a share of its estimate. Users do not set it."""
    remedies: bool = option(
        True, switch, _FORECAST, "--remedies", "When the risk may be too high, measure what would lower it."
    )
    geojson: Path | None = option(
        None, path, _FORECAST, "--geojson FILE", "Also write the dangerous crop centres as GeoJSON."
    )

    drop_level: int | None = option(
        None,
        count(2),
        ("fix",),
        "--drop-level N",
        "Remove this level and those above it from every split.",
        in_file=False,
    )
    drop_islands: bool = option(
        False,
        switch,
        _RETILE,
        "--drop-islands",
        "Move small groups of points that lie far from the rest to rejected/.",
        in_file=False,
    )
    island_radius: float | None = option(
        None,
        number,
        _RETILE,
        "--island-radius METRES",
        "How far that is: the radius of training's crops.",
        shown=f"{USUAL_RADIUS:g}",
        in_file=False,
    )

    fail_on: Severity = option(
        "error", _severity, _INPUT, "--fail-on error|warning", "The least severity that fails the run."
    )
    workers: int | None = option(
        None, count(1), (*_FILES, *_RETILE), "--workers N", "Files to work on at once.", shown="one per core"
    )
    cache: bool = option(True, switch, _FILES, "--cache", "Reuse what earlier runs read from unchanged files.")


OPTIONS: dict[str, Option] = {each.name: each.metadata[Option] for each in attrs.fields(Settings) if each.metadata}


def options_of(command: str) -> dict[str, Option]:
    return {name: each for name, each in OPTIONS.items() if command in each.commands}


def read_values(given: Mapping[str, Any], options: Mapping[str, Option]) -> dict[str, Any]:
    """Clean values under their Python names. None counts as not given."""
    values = {}
    for key, value in given.items():
        name = key.replace("-", "_")
        if name not in options:
            raise AuditError(unknown_name("setting", key, [hyphenated(known) for known in options]))
        if name in values:
            raise AuditError(f"{key} is set twice.")
        if value is None:
            continue
        try:
            values[name] = options[name].read(value)
        except ValueError as wanted:
            raise AuditError(f"{hyphenated(name)} is {value!r}; it must be {wanted}.") from None
    return values


def flag_words(values: Mapping[str, Any]) -> Iterator[str]:
    """Clean values as the words of a command that the user can paste."""
    for name, value in values.items():
        flag = OPTIONS[name].usage.partition(" ")[0]
        if isinstance(value, bool):
            yield flag if value else f"--no-{flag[2:]}"
        elif flag:
            yield from (word for each in OPTIONS[name].write(value) for word in (flag, each))

"""The flags that several commands share.

They have no types or defaults of their own. Their values go to the API as typed, where they are read like any other
setting, and a flag that was not given leaves the settings file's value in place.
"""

import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import click

from lidaraudit.errors import AuditError

Decorator = Callable[[Callable[..., Any]], Callable[..., Any]]

CASES_FOLDER = "lidaraudit-cases"


def together(*decorators: Decorator) -> Decorator:
    def apply(function: Callable[..., Any]) -> Callable[..., Any]:
        for decorator in reversed(decorators):
            function = decorator(function)
        return function

    return apply


def flag(usage: str, help: str, *name: str, repeat: bool = False) -> Decorator:
    """`usage` is as the help shows it: "--epochs N", or "--full" for a switch, which also gets `--no-full`."""
    option, _, metavar = usage.partition(" ")
    if not metavar:
        return click.option(f"{option}/--no-{option[2:]}", *name, default=None, help=help)
    return click.option(option, *name, metavar=metavar, multiple=repeat, help=help)


device_flag = flag("--device auto|cpu|cuda[:N]", "auto takes CUDA when there is one.  [default: auto]")

scheduler_flag = flag("--scheduler ADDRESS", "Run on this Dask cluster, such as tcp://10.0.0.1:8786.")

input_flags = together(
    click.argument("paths", nargs=-1, metavar="PATH..."),
    flag("--config PATH", "A YAML file, a Hydra config folder or an SPT checkout."),
    flag("--set KEY=VALUE", "A Hydra override, as passed to training. Repeatable.", "overrides", repeat=True),
    flag("--hash NAME", "The hash folder to use.  [default: SPT's hash of the config]"),
    flag("--clouds FILE", "The training clouds, one id per line."),
    flag("--harmless NAME", "Your own transform or parameter, which neither selects nor moves nodes.", repeat=True),
)

scan_flags = together(
    flag("--select CHECK,...", "Run only these checks.", repeat=True),
    flag("--ignore CHECK,...", "Do not run these checks.", repeat=True),
    flag("--min-points N", "The smallest healthy tile.  [default: 150000]"),
    flag("--max-points N", "The largest healthy tile.  [default: 2000000]"),
    flag("--threshold NAME=VALUE", "Set any other limit of a check. Repeatable.", repeat=True),
    flag("--label-map ID,...", "The training id of each LAS class code, from code 0."),
    flag("--baseline FILE", "Findings that are accepted; only new ones count."),
    click.option(
        "--update-baseline", is_flag=True, help="Accept this scan's findings, and write them to the baseline."
    ),
)

epoch_flags = together(
    flag("--epochs N", "[default: the config's trainer.max_epochs]"),
    flag("--seed N", "The same seed gives the same batches.  [default: 0]"),
    device_flag,
    flag("--batching shuffle|sequential|bucket", "How clouds are put into batches.  [default: shuffle]"),
    flag("--bucket-batches N", "Batches in each bucket that is sorted by size.  [default: 100]"),
    flag("--pool-buckets N", "Buckets whose batches are shuffled together.  [default: 100]"),
    flag("--drop-last", "Leave out each epoch's short last batch."),
    flag("--memory SIZE", "The workspace's budget, such as 4GB.  [default: from the machine]"),
)

limit_flags = together(
    flag("--max-risk SHARE", "Fail when a crash over the whole run is likelier than this.  [default: 1%]"),
    flag("--effort N", "Spend up to N times the usual work on the forecast.  [default: 1]"),
)

risk_flags = together(
    limit_flags,
    flag("--remedies", "When the risk may be too high, measure what would lower it.  [default: on]"),
    flag("--geojson FILE", "Also write the dangerous crop centres as GeoJSON."),
)

replay_flags = together(
    epoch_flags,
    flag("--full", "Run every step of every batch on the real tensors."),
    flag("--max-batch-points N", "Fail when a batch has more points than this."),
    flag("--fail-fast", "Stop at the first failed batch."),
    flag("--max-cases N", "The most case folders to write.  [default: 10]"),
    flag("--out DIR", f"Where case folders go.  [default: {CASES_FOLDER}]"),
)

settings_flags = together(
    flag("--settings FILE", "[default: the nearest lidaraudit.toml or pyproject.toml]"),
    click.option("--no-settings", is_flag=True, help="Read no settings file."),
)

run_flags = together(
    flag("--fail-on error|warning", "The least severity that fails the run.  [default: error]"),
    flag("--workers N", "Processes that read files.  [default: one per core]"),
    flag("--cache", "Reuse what earlier runs read from unchanged files.  [default: on]"),
    settings_flags,
)


def keywords(flags: dict[str, Any]) -> dict[str, Any]:
    """The flags that were given, and the settings file, as keywords of the API."""
    from lidaraudit.config.settings import find_settings, load_settings

    given = {name: value for name, value in flags.items() if value is not None and value != ()}
    file, isolated = given.pop("settings", None), given.pop("no_settings")
    if file is not None and isolated:
        raise AuditError("Give --settings or --no-settings, not both.")
    if file is None and not isolated:
        file = find_settings()
    given["settings"] = None if file is None else load_settings(Path(file))
    thresholds = dict(pair.partition("=")[::2] for pair in given.pop("threshold", ()))
    thresholds |= {name: given.pop(name) for name in ("min_points", "max_points") if name in given}
    if thresholds:
        given["thresholds"] = thresholds
    if "out" in flags:
        stored = given["settings"].values if given["settings"] else {}
        given.setdefault("out", stored.get("out", CASES_FOLDER))
        given["command_line"] = ("lidaraudit", *sys.argv[1:])
    return given

"""Declares each command's flags and help. Most commands pass their flags to the function of that name in `api.py`.

Flags have no types or defaults of their own. Their values go to the API as typed, where they are read like any other
setting, and a flag that was not given leaves the settings file's value in place.
"""

import sys
from pathlib import Path
from typing import Any

import attrs
import click

from lidaraudit.cli.console import write
from lidaraudit.errors import Status
from lidaraudit.settings.options import OPTIONS, Settings, options_of


def flag(usage: str, help: str, *name: str, repeat: bool = False) -> click.Option:
    """`usage` is as the help shows it: "--epochs N", or "--full" for a switch, which also gets `--no-full`."""
    option, _, metavar = usage.partition(" ")
    if not metavar:
        return click.Option([f"{option}/--no-{option[2:]}", *name], default=None, help=help)
    return click.Option([option, *name], metavar=metavar, multiple=repeat, help=help)


def option_flag(name: str) -> click.Option:
    declared, default = OPTIONS[name], attrs.fields_dict(Settings)[name].default
    return flag(declared.usage, declared.help, name, repeat=isinstance(default, tuple | dict))


def options(command: str) -> list[click.Parameter]:
    """The paths, and the flag of every option that `Settings` declares for the command."""
    return [
        click.Argument(["paths"], nargs=-1, metavar="PATH..."),
        *(option_flag(name) for name, declared in options_of(command).items() if declared.usage),
        flag("--settings FILE", "[default: the nearest lidaraudit.toml or pyproject.toml]"),
        click.Option(["--no-settings"], is_flag=True, help="Read no settings file."),
    ]


def format_flag(*formats: str, help: str | None = None) -> click.Option:
    choice = click.Choice(formats, case_sensitive=False)
    return click.Option(["--format", "style"], type=choice, default="text", help=help)


def api_command(name: str, help: str, *parameters: click.Parameter) -> click.Command:
    """The command for one function of `api.py`. It also takes `--format` and `--html`."""

    def run(**flags: Any) -> Status:
        from lidaraudit.cli.reporting import run_and_report

        return run_and_report(name, **flags)

    style = format_flag("text", "json", "junit", "github", help="The report on standard output.  [default: text]")
    html = flag("--html FILE", "Also write the report as one HTML page.")
    return click.Command(name, help=help, params=[*parameters, style, html], callback=run)


# These ask for an action, or run code, so no settings file may hold them.
_SCHEDULER = flag("--scheduler ADDRESS", "Run on this Dask cluster, such as tcp://10.0.0.1:8786.")
_UPDATE_BASELINE = click.Option(
    ["--update-baseline"], is_flag=True, help="Accept this scan's findings, and write them to the baseline."
)
_PYTHON = flag("--python INTERPRETER", "The Python that you train with, for --spt.  [default: this one]")
_SPT = (
    flag("--spt CHECKOUT", "Run your own datamodule and transforms, from this checkout. It runs your code."),
    _PYTHON,
)
_ASK_SPT = (
    flag("--spt CHECKOUT", "Ask your dataset class afresh, and read raw tiles with its reader. It runs your code."),
    _PYTHON,
)

init = api_command(
    "init",
    """Ask your SPT what it would train on, so that the other commands need no arguments.

    Runs your dataset class once, without downloading or preprocessing anything. Writes lidaraudit.toml and
    lidaraudit.lock in the working folder. Commit both.
    """,
    click.Option(["--spt"], required=True, metavar="CHECKOUT", help="Your checkout of SPT. It runs your code."),
    _PYTHON,
    *map(option_flag, options_of("init")),
    flag("--settings FILE", "The settings file of an earlier init.  [default: the one in the working folder]"),
)

scan = api_command(
    "scan",
    """Check raw tiles, preprocessed clouds and the config.

    PATH is a dataset tree, a folder or a file. Without --config, the checks that need it are listed as skipped.
    """,
    *options("scan"),
    *_ASK_SPT,
    _UPDATE_BASELINE,
    _SCHEDULER,
)

partition = api_command(
    "partition",
    """Run SPT's preprocessing on every raw tile, and score the superpoints.

    Finds the tiles on which it would fail, and gives nodes, edges, shrink ratios and the oracle mIoU of each level.
    Stored clouds get the same figures. A run that was stopped resumes from the cache.
    """,
    *options("partition"),
    click.Option(
        ["--tune"],
        is_flag=True,
        help="Search for the pcp_regularization, pcp_cutoff and graph_gap that suit the tiles.",
    ),
    _SCHEDULER,
)

replay = api_command(
    "replay",
    """Find the batches that would crash training.

    Draws batches from the preprocessed clouds under PATH as training does, and saves a case folder for each distinct
    failure.
    """,
    *options("replay"),
    *_SPT,
    _SCHEDULER,
)

reproduce = api_command(
    "reproduce",
    """Run a saved case again, step by step.

    CASE is a folder that replay, gate or the guard wrote; the dataset is not needed. Exits 1 when the batch
    fails again, and 0 when it no longer does.
    """,
    click.Argument(["case"]),
    option_flag("device"),
    *_SPT,
)

risk = api_command(
    "risk",
    """Forecast the chance that training crashes, and what would lower it.

    Gives the chance per epoch and over the whole run with a 95% interval, the clouds and crop centres that it comes
    from, and remedies with the risk measured after each. Exits 1 when the risk is above --max-risk.
    """,
    *options("risk"),
    *_ASK_SPT,
)

gate = api_command(
    "gate",
    """Scan, replay and forecast, with one verdict, for CI.

    Replays as many epochs as the config trains for, and fails when the run's risk of a crash is above --max-risk. With
    nothing to replay it exits 2, unless --scan-only is given.
    """,
    *options("gate"),
    *_ASK_SPT,
    _UPDATE_BASELINE,
    _SCHEDULER,
)

fix = api_command(
    "fix",
    """Write a copy of the clouds that trains without crashing.

    Prunes the dangerous superpoints from the training clouds, and measures the risk again. Exits 1 when that is
    still above --max-risk, and lists the clouds to exclude. The copy stands alone and can be moved. Unchanged files
    are reflinks or hard links where the disk allows.
    """,
    *options("fix"),
    *_ASK_SPT,
    flag("--out DIR", "A new or empty folder, outside the input. It becomes the data_dir."),
    click.Option(["--dry-run"], is_flag=True, help="Report what would be done, and write nothing."),
)

retile = api_command(
    "retile",
    """Cut raw tiles to within a range of sizes.

    Writes compact LAS or LAZ tiles with every field, the CRS and the split folders of those under PATH. No point is
    lost: what does not fit goes to rejected/.
    """,
    *options("retile"),
    click.Option(["--out"], required=True, metavar="DIR", help="A new or empty folder, outside the input."),
)


@click.command
@click.option(
    "--write", "folder", metavar="DIR", help="Copy the guard there, as one file. Give the root of your SPT checkout."
)
def guard(folder: str | None) -> None:
    """Keep a live training run going past a failed batch.

    Prints the Hydra override to add to your training command. Without --write, it is the override for an environment
    that has lidaraudit installed.
    """
    from lidaraudit.spt.process import GUARD_MODULE, guard_override, write_guard

    if folder is not None:
        file = write_guard(Path(folder).expanduser())
        advice = "Its folder must be SPT's root, or on PYTHONPATH. Add this to your training command:"
        write(f"Wrote {file}. {advice}\n", sys.stderr)
    write(f"{guard_override('lidaraudit.guard' if folder is None else GUARD_MODULE)}\n", sys.stdout)


@click.command(params=[click.Argument(["name"], required=False), format_flag("text", "json")])
def checks(name: str | None, style: str) -> None:
    """List the checks, or explain one."""
    from lidaraudit.cli.reporting import show_checks

    show_checks(name, style)


COMMANDS = (init, scan, partition, replay, reproduce, risk, gate, guard, fix, retile, checks)

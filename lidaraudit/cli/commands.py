"""The commands. Each passes its flags to the function of the same name in `api.py`.

Flags have no types or defaults of their own. Their values go to the API as typed, where they are read like any other
setting, and a flag that was not given leaves the settings file's value in place.
"""

from __future__ import annotations

import sys
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

import attrs
import click

from lidaraudit.cli.output import terminal, write
from lidaraudit.cli.reporting import reports
from lidaraudit.errors import AuditError
from lidaraudit.progress import Progress
from lidaraudit.settings.options import CASES_FOLDER, OPTIONS, Settings, options_of

if TYPE_CHECKING:
    from lidaraudit.results.audit import Audit

Decorator = Callable[[Callable[..., Any]], Callable[..., Any]]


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


def option_flag(name: str) -> Decorator:
    declared, default = OPTIONS[name], attrs.fields_dict(Settings)[name].default
    return flag(declared.usage, declared.help, name, repeat=isinstance(default, tuple | dict))


def options(command: str) -> Decorator:
    """The paths, and the flag of every option that `Settings` declares for the command."""
    return together(
        click.argument("paths", nargs=-1, metavar="PATH..."),
        *(option_flag(name) for name, declared in options_of(command).items() if declared.usage),
        flag("--settings FILE", "[default: the nearest lidaraudit.toml or pyproject.toml]"),
        click.option("--no-settings", is_flag=True, help="Read no settings file."),
    )


def _keywords(flags: dict[str, Any]) -> dict[str, Any]:
    """The flags that were given, and the settings file, as keywords of the API."""
    from lidaraudit.settings.file import find_settings, load_settings

    given = {name: value for name, value in flags.items() if value is not None and value != ()}
    file, isolated = given.pop("settings", None), given.pop("no_settings")
    if file is not None and isolated:
        raise AuditError("Give --settings or --no-settings, not both.")
    if file is None and not isolated:
        file = find_settings()
    given["settings"] = None if file is None else load_settings(Path(file))
    if "thresholds" in given:
        given["thresholds"] = dict(pair.partition("=")[::2] for pair in given.pop("thresholds"))
    if "out" in flags:  # the API writes no case unless it is asked to, and the command line always does
        stored = given["settings"].values if given["settings"] else {}
        given.setdefault("out", stored.get("out", CASES_FOLDER))
        given["command_line"] = ("lidaraudit", *sys.argv[1:])
    return given


# These ask for an action, or run code, so no settings file may hold them.
_scheduler = flag("--scheduler ADDRESS", "Run on this Dask cluster, such as tcp://10.0.0.1:8786.")
_update_baseline = click.option(
    "--update-baseline", is_flag=True, help="Accept this scan's findings, and write them to the baseline."
)
_spt = together(
    flag("--spt CHECKOUT", "Run your own datamodule and transforms, from this checkout. It runs your code."),
    flag("--python INTERPRETER", "The Python that you train with, for --spt.  [default: this one]"),
)


@click.command
@options("scan")
@_update_baseline
@_scheduler
@reports
def scan(progress: Progress, **flags: Any) -> Audit:
    """Check raw tiles, preprocessed clouds and the config.

    PATH is a dataset tree, a folder or a file. Without --config, the checks that need it are listed as skipped.
    """
    from lidaraudit import api

    return api.scan(progress=progress, **_keywords(flags))


@click.command
@options("replay")
@_spt
@_scheduler
@reports
def replay(progress: Progress, **flags: Any) -> Audit:
    """Find the batches that would crash training.

    Draws batches from the preprocessed clouds under PATH as training does, and saves a case folder for each distinct
    failure.
    """
    from lidaraudit import api

    return api.replay(progress=progress, **_keywords(flags))


@click.command
@click.argument("case")
@option_flag("device")
@_spt
@reports
def reproduce(progress: Progress, case: str, device: str | None, spt: str | None, python: str | None) -> Audit:
    """Run a saved case again, step by step.

    CASE is a folder that replay, gate or the guard wrote; the dataset is not needed. Exits 1 when the batch
    fails again, and 0 when it no longer does.
    """
    from lidaraudit import api

    return api.reproduce(case, device=device or "auto", spt=spt, python=python)


@click.command
@options("risk")
@reports
def risk(progress: Progress, **flags: Any) -> Audit:
    """Forecast the chance that training crashes, and what would lower it.

    Gives the chance per epoch and over the whole run with a 95% interval, the clouds and crop centres that it comes
    from, and remedies with the risk measured after each. Exits 1 when the risk is above --max-risk.
    """
    from lidaraudit import api

    return api.risk(progress=progress, **_keywords(flags))


@click.command
@options("gate")
@_update_baseline
@_scheduler
@reports
def gate(progress: Progress, **flags: Any) -> Audit:
    """Scan, replay and forecast, with one verdict, for CI.

    Replays as many epochs as the config trains for, and fails when the run's risk of a crash is above --max-risk. With
    nothing to replay it exits 2, unless --scan-only is given.
    """
    from lidaraudit import api

    return api.gate(progress=progress, **_keywords(flags))


@click.command
@flag("--write DIR", "Copy the guard there, as one file. Give the root of your SPT checkout.", "folder")
def guard(folder: str | None) -> None:
    """Keep a live training run going past a failed batch.

    Prints the Hydra override to add to your training command. Without --write, it is the override for an environment
    that has lidaraudit installed.
    """
    from lidaraudit.spt.process import MODULE, override, write_guard

    if folder is not None:
        file = write_guard(Path(folder).expanduser())
        advice = "Its folder must be SPT's root, or on PYTHONPATH. Add this to your training command:"
        write(f"Wrote {file}. {advice}\n", sys.stderr)
    write(f"{override('lidaraudit.guard' if folder is None else MODULE)}\n", sys.stdout)


@click.command
@options("fix")
@click.option("--out", metavar="DIR", help="A new or empty folder, outside the input. It becomes the data_dir.")
@click.option("--dry-run", is_flag=True, help="Report what would be done, and write nothing.")
@reports
def fix(progress: Progress, out: str | None, **flags: Any) -> Audit:
    """Write a copy of the clouds that trains without crashing.

    Prunes the dangerous superpoints from the training clouds, and measures the risk again. Exits 1 when that is
    still above --max-risk, and lists the clouds to exclude. The copy stands alone and can be moved. Unchanged files
    are reflinks or hard links where the disk allows.
    """
    from lidaraudit import api

    return api.fix(out=out, progress=progress, **_keywords(flags))


@click.command
@options("retile")
@click.option("--out", required=True, metavar="DIR", help="A new or empty folder, outside the input.")
@reports
def retile(progress: Progress, out: str, **flags: Any) -> Audit:
    """Cut raw tiles to within a range of sizes.

    Writes compact LAS or LAZ tiles with every field, the CRS and the split folders of those under PATH. No point is
    lost: what does not fit goes to rejected/.
    """
    from lidaraudit import api

    return api.retile(out=out, progress=progress, **_keywords(flags))


@click.command
@click.argument("name", required=False)
@click.option("--format", "style", type=click.Choice(["text", "json"], case_sensitive=False), default="text")
def checks(name: str | None, style: str) -> None:
    """List the checks, or explain one."""
    from lidaraudit.checks.registry import all_checks, find_check
    from lidaraudit.report import catalogue

    chosen = all_checks() if name is None else (find_check(name),)
    if style == "json":
        write(catalogue.checks_json(chosen), sys.stdout)
    else:
        sections = catalogue.listing(chosen) if name is None else [catalogue.explanation(*chosen)]
        write("\n".join(map(terminal().section, sections)), sys.stdout)


COMMANDS = (scan, replay, reproduce, risk, gate, guard, fix, retile, checks)

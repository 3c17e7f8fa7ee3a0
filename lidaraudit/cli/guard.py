import sys
from pathlib import Path

import click

from lidaraudit.cli import flags
from lidaraudit.cli.output import write

spt_flags = flags.together(
    flags.flag("--spt CHECKOUT", "Run your own datamodule and transforms, from this checkout. It runs your code."),
    flags.flag("--python INTERPRETER", "The Python that you train with, for --spt.  [default: this one]"),
)


@click.command
@flags.flag("--write DIR", "Copy the guard there, as one file. Give the root of your SPT checkout.", "folder")
def guard(folder: str | None) -> None:
    """Keep a live training run going past a failed batch.

    Prints the Hydra override to add to your training command. Without --write, it is the override for an environment
    that has lidaraudit installed.
    """
    from lidaraudit.live.export import MODULE, override, write_guard

    if folder is not None:
        file = write_guard(Path(folder).expanduser())
        advice = "Its folder must be SPT's root, or on PYTHONPATH. Add this to your training command:"
        write(f"Wrote {file}. {advice}\n", sys.stderr)
    write(f"{override('lidaraudit.guard' if folder is None else MODULE)}\n", sys.stdout)

"""The command line: flags in, a report and an exit status out.

Commands import what they need when they run, so that `--help` answers at once.
"""

import sys
from typing import NoReturn

import click

from lidaraudit import __version__
from lidaraudit.cli.commands import COMMANDS
from lidaraudit.cli.console import clean_interrupts, complain, write
from lidaraudit.errors import AuditError, Status


@click.group(
    commands=COMMANDS,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110},
    epilog="Exit status: 0 passed; 1 findings or failed batches; 2 incomplete, or an error; 130 interrupted.",
    invoke_without_command=True,
    subcommand_metavar="COMMAND [ARGS]...",
)
@click.version_option(__version__, prog_name="lidaraudit")
@click.pass_context
def lidaraudit(context: click.Context) -> None:
    """Find the LiDAR tile that would crash Superpoint Transformer training, before you train."""
    if context.invoked_subcommand is None:
        write(f"{context.get_help()}\n", sys.stderr)
        context.exit(Status.ERROR)


def main() -> NoReturn:
    """Run the command line and exit. Click alone would exit 1 on Ctrl-C and on a bug, which would read as findings."""
    try:
        with clean_interrupts():
            status = lidaraudit.main(prog_name="lidaraudit", standalone_mode=False)
    except click.UsageError as error:
        command = error.ctx.command_path if error.ctx else "lidaraudit"
        complain(AuditError(f"{error.format_message()} See '{command} --help'."))
        status = Status.ERROR
    except (click.Abort, KeyboardInterrupt):
        status = Status.INTERRUPTED
    except SystemExit:
        raise
    except BaseException as error:
        complain(error)
        status = Status.ERROR
    sys.exit(int(status or 0))

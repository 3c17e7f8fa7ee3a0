from typing import Any

import click

from lidaraudit.cli import flags
from lidaraudit.cli.reporting import reports
from lidaraudit.progress import Progress
from lidaraudit.results.audit import Audit


@click.command
@flags.input_flags
@click.option("--out", metavar="DIR", help="A new or empty folder, outside the input. It becomes the data_dir.")
@flags.flag("--drop-level N", "Remove this level and those above it from every split.")
@click.option("--dry-run", is_flag=True, help="Report what would be done, and write nothing.")
@flags.epoch_flags
@flags.limit_flags
@flags.run_flags
@reports
def fix(progress: Progress, out: str | None, **given: Any) -> Audit:
    """Write a copy of the clouds that trains without crashing.

    Prunes the dangerous superpoints from the training clouds, and measures the risk again. Exits 1 when that is
    still above --max-risk, and lists the clouds to exclude. The copy stands alone and can be moved. Unchanged files
    are reflinks or hard links where the disk allows.
    """
    from lidaraudit import api

    return api.fix(out=out, progress=progress, **flags.keywords(given))

import click

from lidaraudit.cli import flags
from lidaraudit.cli.guard import spt_flags
from lidaraudit.cli.reporting import reports
from lidaraudit.progress import Progress
from lidaraudit.results.audit import Audit


@click.command
@click.argument("case")
@flags.device_flag
@spt_flags
@reports
def reproduce(progress: Progress, case: str, device: str | None, spt: str | None, python: str | None) -> Audit:
    """Run a saved case again, step by step.

    CASE is a folder that replay, gate or the guard wrote; the dataset is not needed. Exits 1 when the batch
    fails again, and 0 when it no longer does.
    """
    from lidaraudit import api

    return api.reproduce(case, device=device or "auto", spt=spt, python=python)

import click

from lidaraudit.cli import flags
from lidaraudit.cli.reporting import reports
from lidaraudit.progress import Progress
from lidaraudit.results.audit import Audit


@click.command
@click.argument("case")
@flags.device_flag
@reports
def reproduce(progress: Progress, case: str, device: str | None) -> Audit:
    """Run a saved case again, step by step.

    CASE is a folder that replay or gate wrote; the dataset is not needed. Exits 1 when the batch fails again, and 0
    when it no longer does.
    """
    from lidaraudit import api

    return api.reproduce(case, device=device or "auto")

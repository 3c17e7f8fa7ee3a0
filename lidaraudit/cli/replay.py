from typing import Any

import click

from lidaraudit.cli import flags
from lidaraudit.cli.guard import spt_flags
from lidaraudit.cli.reporting import reports
from lidaraudit.progress import Progress
from lidaraudit.results.audit import Audit


@click.command
@flags.input_flags
@flags.replay_flags
@spt_flags
@flags.scheduler_flag
@flags.run_flags
@reports
def replay(progress: Progress, **given: Any) -> Audit:
    """Find the batches that would crash training.

    Draws batches from the preprocessed clouds under PATH as training does, and saves a case folder for each distinct
    failure.
    """
    from lidaraudit import api

    return api.replay(progress=progress, **flags.keywords(given))

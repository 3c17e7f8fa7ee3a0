from typing import Any

import click

from lidaraudit.cli import flags
from lidaraudit.cli.reporting import reports
from lidaraudit.progress import Progress
from lidaraudit.results.audit import Audit


@click.command
@flags.input_flags
@flags.scan_flags
@flags.scheduler_flag
@flags.run_flags
@reports
def scan(progress: Progress, **given: Any) -> Audit:
    """Check raw tiles, preprocessed clouds and the config.

    PATH is a dataset tree, a folder or a file. Without --config, the checks that need it are listed as skipped.
    """
    from lidaraudit import api

    return api.scan(progress=progress, **flags.keywords(given))

from typing import Any

import click

from lidaraudit.cli import flags
from lidaraudit.cli.reporting import reports
from lidaraudit.progress import Progress
from lidaraudit.results.audit import Audit


@click.command
@flags.input_flags
@flags.flag("--scan-only", "Pass without a replay, as before preprocessing.")
@flags.scan_flags
@flags.replay_flags
@flags.risk_flags
@flags.scheduler_flag
@flags.run_flags
@reports
def gate(progress: Progress, **given: Any) -> Audit:
    """Scan, replay and forecast, with one verdict, for CI.

    Replays as many epochs as the config trains for, and fails when the run's risk of a crash is above --max-risk. With
    nothing to replay it exits 2, unless --scan-only is given.
    """
    from lidaraudit import api

    return api.gate(progress=progress, **flags.keywords(given))

from typing import Any

import click

from lidaraudit.cli import flags
from lidaraudit.cli.reporting import reports
from lidaraudit.progress import Progress
from lidaraudit.results.audit import Audit


@click.command
@flags.input_flags
@flags.epoch_flags
@flags.risk_flags
@flags.run_flags
@reports
def risk(progress: Progress, **given: Any) -> Audit:
    """Forecast the chance that training crashes, and what would lower it.

    Gives the chance per epoch and over the whole run with a 95% interval, the clouds and crop centres that it comes
    from, and remedies with the risk measured after each. Exits 1 when the risk is above --max-risk.
    """
    from lidaraudit import api

    return api.risk(progress=progress, **flags.keywords(given))

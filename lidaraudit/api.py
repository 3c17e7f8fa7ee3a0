"""Every command as a function, for notebooks and scripts.

Each returns an `Audit`, and raises `AuditError` where the command line would exit with status 2 having found nothing.
The keywords are the settings of `lidaraudit.toml`, with underscores. A settings file is read only when `settings`
names one, and keywords win over it.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

from lidaraudit.audit.devices import run_job_on_device, run_on_device
from lidaraudit.audit.job import open_job, output_folder, start_job
from lidaraudit.audit.runs import run_fix, run_gate, run_replay, run_retile, run_risk, run_scan
from lidaraudit.errors import AuditError, Status
from lidaraudit.progress import Progress, quiet
from lidaraudit.report.formats import render, write_html
from lidaraudit.results.audit import Audit, Verdict
from lidaraudit.results.replay import Reproduction
from lidaraudit.settings.file import SettingsFile
from lidaraudit.settings.values import PathLike, Paths
from lidaraudit.spt.process import SptCheckout

__all__ = [
    "Audit",
    "AuditError",
    "Status",
    "Verdict",
    "fix",
    "gate",
    "render",
    "replay",
    "reproduce",
    "retile",
    "risk",
    "scan",
    "write_html",
]


def scan(
    paths: Paths = (),
    *,
    settings: PathLike | SettingsFile | None = None,
    update_baseline: bool = False,
    progress: Progress = quiet,
    scheduler: str | None = None,
    **options: Any,
) -> Audit:
    """Check raw tiles, preprocessed clouds and the config."""
    with open_job("scan", paths, settings, options, progress, scheduler) as job:
        return run_scan(job, update_baseline=update_baseline)


def replay(
    paths: Paths = (),
    *,
    settings: PathLike | SettingsFile | None = None,
    progress: Progress = quiet,
    command_line: Sequence[str] = (),
    spt: PathLike | None = None,
    python: PathLike | None = None,
    scheduler: str | None = None,
    **options: Any,
) -> Audit:
    """Draw batches as training would, and count those that fail. Cases are saved only when `out` is given.

    With `spt`, the code of that checkout runs them, in the interpreter `python`. No settings file can ask for that.
    """
    checkout = SptCheckout.given(spt, python)
    if checkout and scheduler is not None:
        raise AuditError("--spt runs on this machine alone. Leave out --scheduler.")
    with open_job("replay", paths, settings, options, progress, scheduler) as job:
        work = partial(run_replay, command_line=command_line, spt=checkout)
        return work(job) if checkout else run_job_on_device(job, work)


def risk(
    paths: Paths = (),
    *,
    settings: PathLike | SettingsFile | None = None,
    progress: Progress = quiet,
    **options: Any,
) -> Audit:
    """Forecast the chance that training crashes. The audit fails when it is above `max_risk`."""
    with open_job("risk", paths, settings, options, progress) as job:
        return run_job_on_device(job, run_risk)


def gate(
    paths: Paths = (),
    *,
    settings: PathLike | SettingsFile | None = None,
    update_baseline: bool = False,
    progress: Progress = quiet,
    command_line: Sequence[str] = (),
    scheduler: str | None = None,
    **options: Any,
) -> Audit:
    """Scan, replay and forecast, with one verdict. If the replay cannot run, the audit has the scan and an `error`."""
    with open_job("gate", paths, settings, options, progress, scheduler) as job:
        return run_job_on_device(job, partial(run_gate, command_line=command_line, update_baseline=update_baseline))


def fix(
    paths: Paths = (),
    *,
    out: PathLike | None = None,
    dry_run: bool = False,
    settings: PathLike | SettingsFile | None = None,
    progress: Progress = quiet,
    **options: Any,
) -> Audit:
    """Write a repaired copy of the clouds under `out`. The audit fails when the risk left is above `max_risk`."""
    with open_job("fix", paths, settings, options, progress) as job:
        folder = None if out is None else output_folder(out)
        return run_job_on_device(job, partial(run_fix, out=folder, dry_run=dry_run))


def retile(
    paths: Paths = (),
    *,
    out: PathLike,
    settings: PathLike | SettingsFile | None = None,
    progress: Progress = quiet,
    **options: Any,
) -> Audit:
    """Write the raw tiles under `out`, cut to between `min_points` and `max_points`."""
    return run_retile(start_job("retile", paths, settings, options, progress), output_folder(out))


def reproduce(
    case: PathLike, *, device: str = "auto", spt: PathLike | None = None, python: PathLike | None = None
) -> Audit:
    """Run a saved case again. The audit passes when the batch no longer fails."""
    checkout = SptCheckout.given(spt, python)
    from lidaraudit.replay.reproduce import reproduce_case, reproduce_live

    if checkout:
        return _reproduced(reproduce_live(Path(case), checkout, device))
    return run_on_device(device, lambda name: _reproduced(reproduce_case(Path(case), name)))


def _reproduced(result: Reproduction) -> Audit:
    return Audit("reproduce", reproduction=result, not_checked=result.not_checked)

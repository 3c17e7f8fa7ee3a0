"""Every command as a function, for notebooks and scripts.

Each returns an `Audit`, and raises `AuditError` where the command line would exit with status 2 having found nothing.
The keywords are the settings of `lidaraudit.toml`, with underscores. A settings file is read only when `settings`
names one, and keywords win over it. The lock beside it is read too.

With `spt`, the dataset class of that checkout is asked afresh, in the interpreter `python`. No settings file can ask
for that.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from lidaraudit.audit.devices import run_job_on_device, run_on_device
from lidaraudit.audit.init import for_checkout, run_init
from lidaraudit.audit.job import Job, output_folder, start_job
from lidaraudit.audit.locks import stored_lock
from lidaraudit.audit.opening import open_job, with_data_named
from lidaraudit.audit.runs import run_fix, run_gate, run_replay, run_retile, run_risk, run_scan
from lidaraudit.errors import AuditError, Status
from lidaraudit.progress import Progress, quiet
from lidaraudit.report.formats import render, write_html
from lidaraudit.results.audit import Audit, Verdict
from lidaraudit.results.replay import Reproduction
from lidaraudit.settings.file import SettingsFile, own_settings
from lidaraudit.settings.values import PathLike, Paths
from lidaraudit.spt.process import SptCheckout

__all__ = [
    "Audit",
    "AuditError",
    "Status",
    "Verdict",
    "fix",
    "gate",
    "init",
    "partition",
    "render",
    "replay",
    "reproduce",
    "retile",
    "risk",
    "scan",
    "write_html",
]


def init(
    *,
    spt: PathLike,
    python: PathLike | None = None,
    settings: PathLike | SettingsFile | None = None,
    progress: Progress = quiet,
    **options: Any,
) -> Audit:
    """Ask the user's SPT what it would train on, and write `lidaraudit.toml` and `lidaraudit.lock`.

    They go in the working folder, unless `settings` names the file of an earlier `init`.
    """
    job = start_job("init", (), settings or own_settings(), options, progress)
    with open_job(for_checkout(job), spt=SptCheckout.given(spt, python)) as job:
        return run_init(job)


def scan(
    paths: Paths = (),
    *,
    settings: PathLike | SettingsFile | None = None,
    update_baseline: bool = False,
    progress: Progress = quiet,
    spt: PathLike | None = None,
    python: PathLike | None = None,
    scheduler: str | None = None,
    **options: Any,
) -> Audit:
    """Check raw tiles, preprocessed clouds and the config."""
    job = start_job("scan", paths, settings, options, progress)
    return _run(job, partial(run_scan, update_baseline=update_baseline), spt, python, scheduler, on_device=False)


def partition(
    paths: Paths = (),
    *,
    tune: bool = False,
    settings: PathLike | SettingsFile | None = None,
    progress: Progress = quiet,
    scheduler: str | None = None,
    **options: Any,
) -> Audit:
    """Partition every raw tile, and measure every stored cloud. With `tune`, search for better settings instead."""
    # These load numpy and cut-pursuit, which a scan that only reads its cache does without.
    from lidaraudit.audit.partition import run_partition
    from lidaraudit.audit.tuning import run_tuning

    job = start_job("partition", paths, settings, options, progress)
    return _run(job, run_tuning if tune else run_partition, None, None, scheduler, on_device=False)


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

    With `spt`, the code of that checkout runs the batches too.
    """
    job = start_job("replay", paths, settings, options, progress)
    return _run(job, partial(run_replay, command_line=command_line), spt, python, scheduler, on_device=spt is None)


def risk(
    paths: Paths = (),
    *,
    settings: PathLike | SettingsFile | None = None,
    progress: Progress = quiet,
    spt: PathLike | None = None,
    python: PathLike | None = None,
    **options: Any,
) -> Audit:
    """Forecast the chance that training crashes. The audit fails when it is above `max_risk`."""
    return _run(start_job("risk", paths, settings, options, progress), run_risk, spt, python)


def gate(
    paths: Paths = (),
    *,
    settings: PathLike | SettingsFile | None = None,
    update_baseline: bool = False,
    progress: Progress = quiet,
    command_line: Sequence[str] = (),
    spt: PathLike | None = None,
    python: PathLike | None = None,
    scheduler: str | None = None,
    **options: Any,
) -> Audit:
    """Scan, replay and forecast, with one verdict. If the replay cannot run, the audit has the scan and an `error`."""
    job = start_job("gate", paths, settings, options, progress)
    work = partial(run_gate, command_line=command_line, update_baseline=update_baseline)
    return _run(job, work, spt, python, scheduler)


def fix(
    paths: Paths = (),
    *,
    out: PathLike | None = None,
    dry_run: bool = False,
    settings: PathLike | SettingsFile | None = None,
    progress: Progress = quiet,
    spt: PathLike | None = None,
    python: PathLike | None = None,
    **options: Any,
) -> Audit:
    """Write a repaired copy of the clouds under `out`. The audit fails when the risk left is above `max_risk`."""
    job = start_job("fix", paths, settings, options, progress)
    return _run(job, partial(run_fix, out=None if out is None else output_folder(out), dry_run=dry_run), spt, python)


def retile(
    paths: Paths = (),
    *,
    out: PathLike,
    settings: PathLike | SettingsFile | None = None,
    progress: Progress = quiet,
    **options: Any,
) -> Audit:
    """Write the raw tiles under `out`, cut to between `min_points` and `max_points`."""
    job = start_job("retile", paths, settings, options, progress)
    return run_retile(
        with_data_named(job, None if job.typed_paths else stored_lock(job.settings_file)), output_folder(out)
    )


def reproduce(
    case: PathLike, *, device: str = "auto", spt: PathLike | None = None, python: PathLike | None = None
) -> Audit:
    """Run a saved case again. The audit passes when the batch no longer fails."""
    checkout = SptCheckout.given(spt, python)
    from lidaraudit.replay.reproduce import reproduce_case, reproduce_live

    if checkout:
        return _reproduced(reproduce_live(Path(case), checkout, device))
    return run_on_device(device, lambda name: _reproduced(reproduce_case(Path(case), name)))


def _run(
    job: Job,
    work: Callable[[Job], Audit],
    spt: PathLike | None,
    python: PathLike | None,
    scheduler: str | None = None,
    *,
    on_device: bool = True,
) -> Audit:
    with open_job(job, scheduler, SptCheckout.given(spt, python)) as job:
        if job.stale:
            return job.audit()
        return run_job_on_device(job, work) if on_device else work(job)


def _reproduced(result: Reproduction) -> Audit:
    return Audit("reproduce", reproduction=result, not_checked=result.not_checked)

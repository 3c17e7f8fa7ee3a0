"""Scan, replay, risk and gate, each from a job to its audit. Each imports only the engine that it uses."""

from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import replace
from typing import TYPE_CHECKING

from lidaraudit.audit.forecasting import with_forecast
from lidaraudit.audit.job import Job
from lidaraudit.audit.policy import Policy, worst_first
from lidaraudit.audit.scanning import CloudCheck, lacks_clouds, scan_files
from lidaraudit.dataset.stages import stage_clouds
from lidaraudit.errors import AuditError
from lidaraudit.findings import Unknown
from lidaraudit.live.process import Spt
from lidaraudit.progress import Progress
from lidaraudit.replay.options import ReplayOptions
from lidaraudit.results.audit import Audit

if TYPE_CHECKING:
    from lidaraudit.replay.store import SkeletonStore

_NOT_PREPROCESSED = Unknown(
    "The gate replayed nothing: there are no preprocessed clouds.",
    "Let SPT preprocess the tiles, then run this again. Until then, you can gate the raw tiles alone",
    ("--scan-only",),
)


def run_scan(job: Job, progress: Progress, *, update_baseline: bool) -> Audit:
    policy = Policy(job, update_baseline=update_baseline)
    audit = policy.judge(scan_files(job, progress))
    if job.command == "gate":
        return audit.leaving_out("No batch was replayed, because of --scan-only.")
    if job.dataset.clouds:
        return audit.leaving_out("No batch was replayed, so training may still crash. `lidaraudit gate` does both.")
    return audit


def run_replay(job: Job, progress: Progress, command_line: Sequence[str], spt: Spt | None = None) -> Audit:
    from lidaraudit.replay.store import SkeletonStore

    config, options = job.needed_config(), job.replay_options(command_line)
    if lacks_clouds(job):
        return job.audit().leaving_out(*job.dataset.not_checked)
    options.epochs_of(config)  # A bad value is refused before the long work.
    with SkeletonStore(job.dataset, config, options) as store:
        check = CloudCheck(job, store, progress)
        audit = check.added_to(_replay(job, job.audit(), options, progress, store, spt), own_code=bool(spt))
    if audit.passed and audit.replay and not audit.replay.train.batches:
        return replace(audit, error="There was no training batch to replay.")
    return audit


def run_risk(job: Job, progress: Progress) -> Audit:
    from lidaraudit.replay.store import SkeletonStore

    config, options = job.needed_config(), job.replay_options(())
    if lacks_clouds(job):
        return job.audit().leaving_out(*job.dataset.not_checked)
    options.epochs_of(config)  # Bad values are refused before the long work.
    job.risk_options()
    with SkeletonStore(job.dataset, config, options) as store:
        check = CloudCheck(job, store, progress)
        audit = with_forecast(job, job.audit(), options, progress, store)
    risk = audit.risk
    assert risk is not None
    audit = check.added_to(replace(audit, findings=worst_first(dict.fromkeys((*job.dataset.findings, *risk.findings)))))
    audit = audit.leaving_out(*job.dataset.not_checked, *risk.not_checked, *_idle_chains(job))
    if not risk.training_clouds:
        return replace(audit, risk=None, error="There is nothing to forecast: no training cloud is usable.")
    return audit


def run_gate(job: Job, progress: Progress, command_line: Sequence[str], *, update_baseline: bool) -> Audit:
    if job.settings.get("scan_only"):
        return run_scan(job, progress, update_baseline=update_baseline)
    from lidaraudit.replay.store import SkeletonStore

    config, options = job.needed_config(), job.replay_options(command_line)
    policy = Policy(job, update_baseline=update_baseline)
    job.risk_options()  # A bad value is refused before the long work.
    if lacks_clouds(job) or not job.dataset.clouds:
        audit = scan_files(job, progress).leaving_out("No training batch was replayed.")
        return policy.judge(audit if job.dataset.unknowns else replace(audit, input_unknowns=(_NOT_PREPROCESSED,)))
    with ExitStack() as stack:
        store, obstacle = None, ""
        try:
            store = stack.enter_context(SkeletonStore(job.dataset, config, options))
        except AuditError as error:
            obstacle = str(error)
        audit = scan_files(job, progress, store)
        # Whatever stops the replay, the scan's findings are still worth having, and often explain it.
        try:
            if store and not audit.interrupted:
                audit = _replay(job, audit, options, progress, store)
            if store and audit.replay and audit.replay.train.batches and not audit.replay.stopped:
                audit = with_forecast(job, audit, options, progress, store)
        except AuditError as error:
            obstacle = str(error)
            audit = replace(audit, error=f"The risk could not be forecast. {error}") if audit.replay else audit
        except KeyboardInterrupt:
            audit = replace(audit, interrupted=True)
    if not (audit.replay and audit.replay.train.batches):
        audit = audit.leaving_out("No training batch was replayed.")
        # Damaged clouds are findings, which no setting can accept. That is a verdict on the data, as in a replay.
        damaged = audit.replay and any(finding.severity == "error" for finding in audit.replay.findings)
        if not (audit.interrupted or damaged):
            audit = replace(audit, error=f"The gate replayed nothing. {obstacle or 'No training cloud is usable.'}")
    return policy.judge(audit)


def _replay(
    job: Job, audit: Audit, options: ReplayOptions, progress: Progress, store: "SkeletonStore", spt: Spt | None = None
) -> Audit:
    config = job.needed_config()
    if spt:
        from lidaraudit.live.run import replay_live

        result = replay_live(store, config, options, spt, progress)
        flags = ("--spt", str(spt.checkout), "--python", spt.python)
        audit = replace(audit, case_flags=flags, rerun=(*audit.rerun, *flags))
    else:
        from lidaraudit.replay.run import replay_dataset

        result = replay_dataset(store, config, options, progress)
    findings = worst_first(dict.fromkeys((*job.dataset.findings, *result.findings)))
    result = replace(result, findings=findings)
    audit = replace(audit, replay=result, findings=findings, interrupted=result.stopped == "interrupted")
    if config.max_epochs and result.epochs_planned < config.max_epochs:
        shortfall = f"The config trains for {config.max_epochs:,} epochs; {result.epochs_planned:,} were asked for."
        audit = audit.leaving_out(shortfall)
    return audit.leaving_out(*job.dataset.not_checked, *result.not_checked, *_idle_chains(job))


def _idle_chains(job: Job) -> list[str]:
    """In a dataset tree these are unknowns. Loose clouds stand for training alone."""
    config = job.needed_config()
    stages = stage_clouds(job.dataset, config)
    return [f"The {split} chain was not run: it has no clouds." for split in config.chains if not stages.get(split)]

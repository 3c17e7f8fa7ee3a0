"""Runs scan, replay, risk and gate, each from a job to its audit. Each imports only the engine that it uses."""

from __future__ import annotations

import time
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import replace
from typing import TYPE_CHECKING

from attrs import evolve

from lidaraudit.audit.job import Job, path_words
from lidaraudit.audit.policy import Policy, worst_first
from lidaraudit.audit.scanning import CloudCheck, scan_files
from lidaraudit.errors import AuditError, UnreadableError
from lidaraudit.repair.output import free_output
from lidaraudit.report.geojson import write_geojson
from lidaraudit.results.audit import Audit
from lidaraudit.results.findings import LIST_FLAGS, Unknown
from lidaraudit.results.risk import RiskResult
from lidaraudit.settings.options import flag_words, options_of
from lidaraudit.spt.dataset.files import split_id
from lidaraudit.spt.process import SptCheckout

if TYPE_CHECKING:
    from lidaraudit.replay.inputs import RunInputs

_NOT_PREPROCESSED = Unknown(
    "The gate replayed nothing: there are no preprocessed clouds.",
    "Let SPT preprocess the tiles, then run this again. Until then, you can gate the raw tiles alone",
    ("--scan-only",),
)
_NOT_FOR_FIX = ("device", "memory", "workers", "cache", "fail_on")  # they do not change what it would prune


def run_scan(job: Job, *, update_baseline: bool) -> Audit:
    policy = Policy(job, update_baseline=update_baseline)
    audit = policy.judge(scan_files(job))
    if job.command == "gate":
        return audit.leaving_out("No batch was replayed, because of --scan-only.")
    if job.dataset.clouds:
        return audit.leaving_out("No batch was replayed, so training may still crash. `lidaraudit gate` does both.")
    return audit


def run_replay(job: Job, command_line: Sequence[str], spt: SptCheckout | None = None) -> Audit:
    if job.lacks_clouds:
        return job.audit().leaving_out(*job.dataset.not_checked)
    with job.open_run() as run:
        check = CloudCheck(job, run)
        audit = check.added_to(_with_replay(job.audit(), run, command_line, spt), own_code=bool(spt))
    if audit.passed and audit.replay and not audit.replay.train.batches:
        return replace(audit, error="There was no training batch to replay.")
    return audit


def run_risk(job: Job) -> Audit:
    if job.lacks_clouds:
        return job.audit().leaving_out(*job.dataset.not_checked)
    with job.open_run() as run:
        check = CloudCheck(job, run)
        audit = _with_forecast(job, job.audit(), run)
    risk = audit.risk
    assert risk is not None
    audit = check.added_to(replace(audit, findings=worst_first(dict.fromkeys((*job.dataset.findings, *risk.findings)))))
    audit = audit.leaving_out(*job.dataset.not_checked, *risk.not_checked, *_idle_chains(run))
    if not risk.training_clouds:
        return replace(audit, risk=None, error="There is nothing to forecast: no training cloud is usable.")
    return audit


def run_gate(job: Job, command_line: Sequence[str], *, update_baseline: bool) -> Audit:
    if job.settings.scan_only:
        return run_scan(job, update_baseline=update_baseline)
    unmade, policy = job.lacks_clouds, Policy(job, update_baseline=update_baseline)
    if unmade or not job.dataset.clouds:
        audit = scan_files(job).leaving_out("No training batch was replayed.")
        return policy.judge(audit if job.dataset.unknowns else replace(audit, input_unknowns=(_NOT_PREPROCESSED,)))
    with ExitStack() as stack:
        run, obstacle = None, ""
        try:
            run = stack.enter_context(job.open_run())
        except AuditError as error:
            obstacle = str(error)
        audit = scan_files(job, run)
        # Whatever stops the replay, the scan's findings are still worth having, and often explain it.
        try:
            if run and not audit.interrupted:
                audit = _with_replay(audit, run, command_line)
            if run and audit.replay and audit.replay.train.batches and not audit.replay.stopped:
                # A gate's --epochs shortens its replay, and not the training that it guards.
                settings = evolve(run.settings, epochs=max(run.epochs, run.config.max_epochs or 0))
                audit = _with_forecast(job, audit, replace(run, settings=settings))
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


def _with_replay(audit: Audit, run: RunInputs, command_line: Sequence[str], spt: SptCheckout | None = None) -> Audit:
    from lidaraudit.replay.run import replay_run

    began, epochs = time.perf_counter(), run.epochs
    with ExitStack() as stack:
        if spt:
            from lidaraudit.replay.spt_runner import SptRunner

            result = replay_run(run, SptRunner(run, spt, stack), command_line)
            flags = ("--spt", str(spt.checkout), "--python", spt.python)
            audit = replace(audit, case_flags=flags, rerun=(*audit.rerun, *flags))
        else:
            from lidaraudit.replay.model_runner import ModelRunner
            from lidaraudit.replay.prepare import prepare_run
            from lidaraudit.report.casemap import draw_map

            result = replay_run(run, ModelRunner(prepare_run(run), draw_map), command_line)
    findings = worst_first(dict.fromkeys((*run.dataset.findings, *result.findings)))
    result = replace(result, findings=findings, seconds=time.perf_counter() - began)
    audit = replace(audit, replay=result, findings=findings, interrupted=result.stopped == "interrupted")
    if epochs < (trained := run.config.max_epochs or 0):
        audit = audit.leaving_out(f"The config trains for {trained:,} epochs; {epochs:,} were asked for.")
    return audit.leaving_out(*run.dataset.not_checked, *result.not_checked, *_idle_chains(run))


def _idle_chains(run: RunInputs) -> list[str]:
    """In a dataset tree these are unknowns. Loose clouds stand for training alone."""
    return [f"The {split} chain was not run: it has no clouds." for split in run.config.chains if not run.clouds[split]]


def _with_forecast(job: Job, audit: Audit, run: RunInputs) -> Audit:
    from lidaraudit.repair.remedies import forecast_with_remedies

    result = forecast_with_remedies(run, _fix_arguments(job, run))
    result = replace(result, crs=_crs(job, result))
    if audit.replay and result.other_last_batch:  # The forecast says the same of the last batch, with the risk.
        unknowns = tuple(each for each in audit.replay.unknowns if each.flags != LIST_FLAGS)
        audit = replace(audit, replay=replace(audit.replay, unknowns=unknowns))
    audit = replace(audit, risk=result, interrupted=result.interrupted)
    try:
        if job.settings.geojson and result.training_clouds:
            write_geojson(result, job.settings.geojson)
    except AuditError as error:
        return replace(audit, error=str(error))
    return audit


def _fix_arguments(job: Job, run: RunInputs) -> list[str]:
    """What gives `lidaraudit fix` the same clouds and config, and a folder to write."""
    chosen = {**job.chosen, "epochs": None if run.epochs == run.config.max_epochs else run.epochs}
    shared = {
        name: chosen[name] for name in options_of("fix") if chosen.get(name) is not None and name not in _NOT_FOR_FIX
    }
    out = free_output("repaired", [*job.settings.paths, *filter(None, [job.dataset.root])], job.dataset)
    return [*path_words(job.settings.paths), *flag_words(shared), "--out", str(out)]


def _crs(job: Job, result: RiskResult) -> str | None:
    """A cloud has none of its own. This is the one that the raw tiles of all the mapped clouds share."""
    from lidaraudit.formats.las import open_tile

    mapped = {cloud.path for cloud in result.clouds if cloud.centres}
    wanted = {split_id(cloud.id)[0] for cloud in job.dataset.clouds if cloud.path in mapped}
    names = set()
    for file in (tile for tile in job.dataset.tiles if tile.id in wanted):
        try:
            with open_tile(file.path) as tile:
                # A tile in feet may have been converted on its way into SPT.
                names.add(tile.crs.name if tile.crs.horizontal and tile.crs.horizontal.metres == 1 else None)
        except UnreadableError:
            return None
    return names.pop() if len(names) == 1 else None

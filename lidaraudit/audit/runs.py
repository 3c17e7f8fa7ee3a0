"""Runs each command, from its job to its audit. Each imports only the engine that it uses."""

from __future__ import annotations

import importlib
import time
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, nullcontext
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from attrs import evolve

from lidaraudit.audit.job import Job, path_words
from lidaraudit.audit.policy import Policy, worst_first
from lidaraudit.audit.raw_tiles import run_with_partitions
from lidaraudit.checks.reading import CloudHook
from lidaraudit.checks.registry import all_checks, choose_checks, essential_checks
from lidaraudit.errors import AuditError, UnreadableError
from lidaraudit.repair.output import check_output, free_output
from lidaraudit.repair.tree import RECORD, CopyPlan, is_dataset_tree
from lidaraudit.report.json_report import as_json, write_geojson
from lidaraudit.results.audit import Audit
from lidaraudit.results.findings import LIST_FLAGS, Unknown
from lidaraudit.results.repair import FixResult, RetileResult
from lidaraudit.results.risk import RiskResult
from lidaraudit.settings.options import USUAL_RADIUS, Settings, flag_words, options_of
from lidaraudit.spt.dataset.discover import discover_tiles
from lidaraudit.spt.dataset.files import clouds_by_chain, parse_cloud_id
from lidaraudit.spt.dataset.layout import absolute
from lidaraudit.spt.dataset.unmade import tiles_to_preprocess
from lidaraudit.spt.process import SptCheckout
from lidaraudit.storage import new_folder
from lidaraudit.wording import counted

if TYPE_CHECKING:
    from lidaraudit.repair.cuts import Limits
    from lidaraudit.replay.inputs import RunInputs

_NOT_PREPROCESSED = Unknown(
    "The gate replayed nothing: there are no preprocessed clouds.",
    "Let SPT preprocess the tiles, then run this again. Until then, you can gate the raw tiles alone",
    ("--scan-only",),
)
_NOT_FOR_FIX = ("device", "memory", "workers", "cache", "fail_on")  # they do not change what it would prune


def run_scan(job: Job, *, update_baseline: bool) -> Audit:
    policy = Policy(job, update_baseline=update_baseline)
    audit = policy.judge(scan_job(job))
    if job.command == "gate":
        return _with_unmapped_labels(job, audit).leaving_out("No batch was replayed, because of --scan-only.")
    if job.dataset.clouds:
        return audit.leaving_out("No batch was replayed, so training may still crash. `lidaraudit gate` does both.")
    return audit


def run_replay(job: Job, command_line: Sequence[str]) -> Audit:
    spt = job.live.spt if job.live else None

    def replay(job: Job) -> Audit:
        return _run_checked(
            job, lambda run: _with_replay(job, job.audit(), run, command_line, spt), user_code=bool(spt)
        )

    audit = run_with_partitions(job, replay)
    if audit.passed and audit.replay and not _has_replayed(job, audit):
        return replace(audit, error="There was no training batch to replay.")
    return audit


def run_risk(job: Job) -> Audit:
    _refuse_inference(job)
    return run_with_partitions(job, _risk)


def _risk(job: Job) -> Audit:
    audit = _run_checked(job, lambda run: _with_forecast(job, job.audit(), run))
    if not (risk := audit.risk):
        return audit
    audit = audit.leaving_out(*job.dataset.not_checked, *risk.not_checked, *_idle_chains(job))
    if not risk.training_clouds:
        return replace(audit, risk=None, error="There is nothing to forecast: no training cloud is usable.")
    return audit


def run_gate(job: Job, command_line: Sequence[str], *, update_baseline: bool) -> Audit:
    """Scan, replay and forecast, and judge all three together."""
    if job.settings.scan_only:
        return run_scan(job, update_baseline=update_baseline)
    job.needed_config()
    if not (job.dataset.clouds or job.dataset.unknowns):  # It stands unless the tiles are partitioned.
        job = replace(job, dataset=replace(job.dataset, unknowns=(_NOT_PREPROCESSED,)))
    policy = Policy(job, update_baseline=update_baseline)
    return policy.judge(run_with_partitions(job, lambda job: _gate(job, command_line)))


def _gate(job: Job, command_line: Sequence[str]) -> Audit:
    dataset = job.dataset
    if job.lacks_clouds or not dataset.clouds:
        audit = scan_job(job).leaving_out("No training batch was replayed.")
        if dataset.partitioned:  # No setting can accept the failures that left nothing to replay.
            audit = replace(audit, findings=dataset.findings)
        return _with_unmapped_labels(job, audit)
    with ExitStack() as stack:
        run, obstacle = None, ""
        try:
            run = stack.enter_context(job.open_run())
        except AuditError as error:
            obstacle = str(error)
        audit = scan_job(job, run)
        # If the replay stops, the scan's findings are still reported. They often explain why.
        try:
            if run and not audit.interrupted:
                audit = _with_replay(job, audit, run, command_line, spt=None)
            if run and audit.replay and audit.replay.train.batches and not audit.replay.stopped:
                # A gate's --epochs shortens its replay, and not the training that it guards.
                settings = evolve(run.settings, epochs=max(run.epochs, run.config.max_epochs or 0))
                audit = _with_forecast(job, audit, replace(run, settings=settings))
        except AuditError as error:
            obstacle = str(error)
            audit = replace(audit, error=f"The risk could not be forecast. {error}") if audit.replay else audit
        except KeyboardInterrupt:
            audit = replace(audit, interrupted=True)
    if not _has_replayed(job, audit):
        audit = audit.leaving_out("No training batch was replayed.")
        # Damaged clouds are findings, which no setting can accept. That is a verdict on the data, as in a replay.
        damaged = audit.replay and any(finding.severity == "error" for finding in audit.replay.findings)
        if not (audit.interrupted or damaged):
            audit = replace(audit, error=f"The gate replayed nothing. {obstacle or 'No training cloud is usable.'}")
    return _with_unmapped_labels(job, audit) if dataset.partitioned else audit


def run_fix(job: Job, out: Path | None, *, dry_run: bool) -> Audit:
    _refuse_inference(job)
    lacks_clouds, dataset, in_tree = job.lacks_clouds, job.dataset, is_dataset_tree(job.dataset)
    if out:
        check_output(out, [*job.settings.paths, *([dataset.root] if in_tree and dataset.root else [])], dataset)
    elif not dry_run:
        raise AuditError("No folder was named to write to. Give one with --out, or pass --dry-run.")
    audit = _run_checked(job, lambda run: _repair(job, run, None if dry_run else out))
    if lacks_clouds:
        audit = audit.leaving_out("Nothing was written.")
        audit = replace(audit, rerun=(*audit.rerun, "--out", str(out))) if out else audit
    return replace(audit, rerun=(*audit.rerun, "--dry-run")) if dry_run else audit


def run_retile(job: Job, out: Path) -> Audit:
    from lidaraudit.repair.retile import Retiling

    paths = job.settings.paths
    dataset, limits = discover_tiles(paths), _limits(job.settings)
    check_output(out, [*paths, *([dataset.root / "raw"] if dataset.root else [])], dataset)
    with new_folder(out) as draft:
        retiling = Retiling(draft, out, limits)
        retiling.run(dataset, paths, job.executor, job.progress)
        result = RetileResult(out, limits.least, limits.most, tuple(retiling.pieces))
        (draft / "retile.json").write_text(as_json(result), encoding="utf-8")
    return Audit(
        "retile",
        findings=worst_first((*dataset.findings, *retiling.findings)),
        retiling=result,
        not_checked=(*dataset.not_checked, *retiling.not_checked),
        settings_file=job.settings_file,
    )


def _run_checked(job: Job, work: Callable[[RunInputs], Audit], *, user_code: bool = False) -> Audit:
    """Open the training run, make the essential checks of its clouds, and do `work`. For replay, risk and fix.

    Their audits have the findings of those checks, but no scan. When SPT has yet to make the clouds, `work` is not
    done. `user_code` says that it runs the user's own steps, so the keys that those may add are not unknown.
    """
    if job.lacks_clouds and not (job.lock or job.dataset.partitioned):
        return job.audit().leaving_out(*job.dataset.not_checked)
    with nullcontext() if job.lacks_clouds else job.open_run() as run:
        _ = run and run.epochs  # a bad value is refused before the long work
        policy, used = Policy(job), {cloud.path for clouds in (run.clouds.values() if run else ()) for cloud in clouds}
        clouds = tuple(cloud for cloud in job.dataset.clouds if cloud.path in used)
        through_reader, partitioned = job.live and job.dataset.lock, job.dataset.partitioned
        tiles = [
            tile for tile in tiles_to_preprocess(job.dataset, job.config) if through_reader or tile.path in partitioned
        ]
        dataset = replace(job.dataset, tiles=tuple(tiles), clouds=clouds, findings=())
        scanned = scan_job(replace(job, dataset=dataset, settings=evolve(job.settings, select=essential_checks())), run)
        if scanned.interrupted:
            raise KeyboardInterrupt
        audit = work(run) if run else job.audit().leaving_out(*job.dataset.not_checked)
    findings = dict.fromkeys((*job.dataset.findings, *audit.findings, *(audit.risk.findings if audit.risk else ())))
    audit = policy.judge(replace(audit, findings=tuple(findings), scan=scanned.scan, checks=scanned.checks))
    baseline = audit.baseline and replace(audit.baseline, stale=())  # the tiles' entries were not looked for
    unknowns = (*audit.input_unknowns, *(scanned.scan.unknowns if scanned.scan and not user_code else ()))
    audit = replace(audit, scan=None, checks=(), baseline=baseline, input_unknowns=unknowns)
    return audit.leaving_out(*_switched_off(essential_checks(), scanned.checks))


def scan_job(job: Job, run: RunInputs | None = None) -> Audit:
    """Scan the job's files. A `run` is handed the skeletons that it lacks, so that no cloud is read twice."""
    from lidaraudit.checks.scan import scan_dataset

    settings = job.settings
    if run and settings.select:  # A selection narrows the scan, and not what a run needs.
        settings = evolve(settings, select=(*settings.select, *essential_checks()))
    checks = tuple(check.name for check in choose_checks(settings.select, settings.ignore))
    hook = CloudHook(*run.cache.hook) if run and run.cache.hook else None
    lock = job.lock.lock if job.lock else None
    # A partitioned cloud has no values to check, so the checks of its tile stand in.
    findings = (*job.dataset.findings, *job.raw_findings)
    dataset = replace(job.dataset, clouds=job.dataset.stored_clouds, findings=findings)
    with ThreadPoolExecutor(1) as importer:
        # torch and torch_geometric take seconds to load, which they can do while workers read the clouds.
        loading = importer.submit(importlib.import_module, "torch_geometric") if run else None
        result = scan_dataset(dataset, job.config, settings, job.progress, hook, job.executor, lock, job.live)
        if loading:
            loading.result()  # a second import would meet a half-loaded package, and hide the cause
    reasons: dict[str, list[str]] = {}
    for each in result.skipped:
        reasons.setdefault(each.reason, []).append(each.check)
    skipped = [f"Skipped {', '.join(names)}: {reason}." for reason, names in reasons.items()]
    off = _switched_off((check.name for check in all_checks()), checks)
    audit = replace(job.audit(), scan=result, checks=checks, interrupted=bool(result.stopped))
    return audit.leaving_out(*skipped, *off, *result.not_checked)


def _with_unmapped_labels(job: Job, audit: Audit) -> Audit:
    """Labels that no map covers leave a gate incomplete, where SPT has yet to read them."""
    unmapped = set(audit.scan.unmapped if audit.scan and "unmapped-label" in audit.checks else ())
    if not (tiles := [tile.path for tile in tiles_to_preprocess(job.dataset, job.config) if tile.path in unmapped]):
        return audit
    reason = (
        f"No label map covers {counted(len(tiles), 'raw tile')}, such as {tiles[0]}, so your reader may raise on them."
    )
    unknown = Unknown(reason, "Pass them through that reader", needs_spt=True)
    if not job.lock:
        remedy = "Run `lidaraudit init`, which finds your map. Or write pairs of code and id in place of MAP"
        unknown = Unknown(reason, remedy, ("--label-map", "MAP"))
    return replace(audit, input_unknowns=(*audit.input_unknowns, unknown))


def _has_replayed(job: Job, audit: Audit) -> bool:
    tally = audit.replay and audit.replay.tallies.get(job.needed_config().main_split)
    return bool(tally and tally.batches)


def _refuse_inference(job: Job) -> None:
    if job.needed_config().prepare_only_test:
        raise AuditError(
            f"{job.command} is about training, and prepare_only_test leaves that out. Use `lidaraudit gate`."
        )


def _switched_off(names: Iterable[str], chosen: Sequence[str]) -> list[str]:
    off = [name for name in names if name not in chosen]
    return [f"Switched off: {', '.join(off)}."] if off else []


def _with_replay(job: Job, audit: Audit, run: RunInputs, command_line: Sequence[str], spt: SptCheckout | None) -> Audit:
    from lidaraudit.replay.run import replay_run

    began, epochs = time.perf_counter(), run.epochs
    with ExitStack() as stack:
        if spt:
            from lidaraudit.replay.spt_runner import SptRunner

            result = replay_run(run, SptRunner(run, spt, stack), command_line)
            audit = replace(audit, case_flags=job.spt_flags)
        else:
            from lidaraudit.replay.model_runner import ModelRunner
            from lidaraudit.replay.prepare import prepare_run
            from lidaraudit.report.casemap import draw_map

            result = replay_run(run, ModelRunner(prepare_run(run), draw_map), command_line)
    findings = worst_first(dict.fromkeys((*run.dataset.findings, *result.findings)))
    result = replace(result, findings=findings, seconds=time.perf_counter() - began, partitioned=run.partitioned)
    audit = replace(audit, replay=result, findings=findings, interrupted=result.stopped == "interrupted")
    if run.config.prepare_only_test:
        audit = audit.leaving_out("Only inference was judged, since prepare_only_test builds no training set.")
    elif epochs < (trained := run.config.max_epochs or 0):
        audit = audit.leaving_out(f"The config trains for {trained:,} epochs; {epochs:,} were asked for.")
    return audit.leaving_out(*run.dataset.not_checked, *result.not_checked, *_idle_chains(job))


def _idle_chains(job: Job) -> list[str]:
    """A note for each chain that has no clouds, as when all clouds are loose and so count as training clouds."""
    config = job.needed_config()
    clouds = clouds_by_chain(job.dataset, config)
    idle = [split for split in config.chains if not clouds[split] and not config.prepare_only_test]
    return [f"The {split} chain was not run: it has no clouds." for split in idle]


def _with_forecast(job: Job, audit: Audit, run: RunInputs) -> Audit:
    from lidaraudit.repair.remedies import forecast_with_remedies

    result = forecast_with_remedies(run, _fix_arguments(job, run))
    result = replace(result, crs=_crs(job, result), partitioned=run.partitioned)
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
    """The arguments that give `lidaraudit fix` the same clouds and config, and a free folder to write to."""
    chosen = {**job.chosen, "epochs": None if run.epochs == run.config.max_epochs else run.epochs}
    shared = {
        name: chosen[name] for name in options_of("fix") if chosen.get(name) is not None and name not in _NOT_FOR_FIX
    }
    out = free_output("repaired", [*job.settings.paths, *filter(None, [job.dataset.root])], job.dataset)
    return [*path_words(job.typed_paths), *flag_words(shared), *job.spt_flags, "--out", str(out)]


def _crs(job: Job, result: RiskResult) -> str | None:
    """The CRS that the raw tiles of all the mapped clouds share, if any. A cloud stores no CRS."""
    from lidaraudit.formats.tiles import open_tile

    mapped = {cloud.path for cloud in result.clouds if cloud.centres}
    wanted = {parse_cloud_id(cloud.id)[0] for cloud in job.dataset.clouds if cloud.path in mapped}
    names = set()
    for file in (tile for tile in job.dataset.tiles if tile.id in wanted):
        try:
            with open_tile(file.path) as tile:
                # A tile in feet may have been converted on its way into SPT.
                names.add(tile.crs.name if tile.crs.horizontal and tile.crs.horizontal.metres == 1 else None)
        except UnreadableError:
            return None
    return names.pop() if len(names) == 1 else None


def _repair(job: Job, run: RunInputs, out: Path | None) -> Audit:
    """Choose the repairs, and write the copy to `out`. With no `out`, only count what would be pruned."""
    from lidaraudit.repair.copy import CopyWriter
    from lidaraudit.repair.fix import plan_repairs

    repairs, dataset, drop_level = plan_repairs(run), job.dataset, job.settings.drop_level
    plan = CopyPlan(dataset, job.settings.paths, repairs.removed)
    with new_folder(out) if out else nullcontext() as draft:
        writer = CopyWriter(plan, repairs.top, out or Path(), job.executor, job.progress)
        pruned, failed = writer.write(draft) if draft else writer.count_losses()
        if path := next(filter(run.cache.changed, repairs.removed), None):
            raise AuditError(f"{path} changed while it was being repaired. Run fix again.")
        result = FixResult(
            out=out,
            dataset=out and out / plan.home,
            data_dir=absolute(out) if out and is_dataset_tree(dataset) else None,
            pruned=tuple(pruned),
            kept_share=1 - sum(each.voxels for each in pruned) / repairs.voxels,
            dropped_level=drop_level,
            excluded=repairs.excluded,
            risk_before=repairs.before.per_run,
            risk_after=repairs.after.per_run,
        )
        if draft:
            (draft / RECORD).write_text(as_json(result), encoding="utf-8")
    known = {finding.path for finding in repairs.after.findings}
    findings = (*plan.findings, *repairs.after.findings, *(each for each in failed if each.path not in known))
    notes = [*dataset.not_checked, *repairs.after.not_checked, *plan.not_copied]
    if drop_level and run.config.model_levels is None:
        notes.append(f"{run.config.source} does not say which levels the model uses. It must stop below {drop_level}.")
    if unrepaired := sum(finding.path in repairs.removed for finding in failed):
        notes.append(f"The risk that is left counts {unrepaired:,} cloud(s) as pruned that could not be.")
    audit = replace(job.audit(), findings=findings, repair=result, risk=repairs.after, not_checked=tuple(notes))
    if result.dataset:  # The copy is written, so any unknown is settled by a gate on the copy.
        options = {name: value for name, value in job.given.items() if name != "drop_level"}
        return replace(audit, rerun=(*job.command_line("gate", [result.dataset], options), *job.spt_flags))
    return audit


def _limits(settings: Settings) -> Limits:
    from lidaraudit.repair.cuts import Limits

    thresholds, radius = settings.thresholds, USUAL_RADIUS if settings.island_radius is None else settings.island_radius
    if thresholds.max_points < 1:
        raise AuditError(f"max-points is {thresholds.max_points}; it must be at least 1.")
    if radius <= 0:
        raise AuditError(f"island-radius is {radius:g}; it must be above 0.")
    if settings.island_radius is not None and not settings.drop_islands:
        raise AuditError("--island-radius does nothing without --drop-islands.")
    least, most = int(thresholds.min_points), int(thresholds.max_points)
    return Limits(least, most, radius if settings.drop_islands else None, thresholds.island_share)

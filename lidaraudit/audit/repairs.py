"""Runs `fix` and `retile`, each from a job to its audit."""

from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from lidaraudit.audit.job import Job
from lidaraudit.audit.policy import worst_first
from lidaraudit.audit.runs import run_checked
from lidaraudit.errors import AuditError
from lidaraudit.repair.copy import CopyWriter
from lidaraudit.repair.cuts import Limits
from lidaraudit.repair.output import check_output
from lidaraudit.repair.retile import Retiling
from lidaraudit.repair.tree import RECORD, CopyPlan, is_dataset_tree
from lidaraudit.report.json_report import as_json
from lidaraudit.results.audit import Audit
from lidaraudit.results.repair import FixResult, RetileResult
from lidaraudit.settings.options import USUAL_RADIUS, Settings
from lidaraudit.spt.dataset.discover import discover_tiles
from lidaraudit.spt.dataset.layout import absolute
from lidaraudit.storage import new_folder

if TYPE_CHECKING:
    from lidaraudit.replay.inputs import RunInputs


def run_fix(job: Job, out: Path | None, *, dry_run: bool) -> Audit:
    lacks_clouds, dataset, in_tree = job.lacks_clouds, job.dataset, is_dataset_tree(job.dataset)
    if out:
        check_output(out, [*job.settings.paths, *([dataset.root] if in_tree and dataset.root else [])], dataset)
    elif not dry_run:
        raise AuditError("No folder was named to write to. Give one with --out, or pass --dry-run.")
    audit = run_checked(job, lambda run: _repair(job, run, None if dry_run else out))
    if lacks_clouds:
        audit = audit.leaving_out("Nothing was written.")
        audit = replace(audit, rerun=(*audit.rerun, "--out", str(out))) if out else audit
    return replace(audit, rerun=(*audit.rerun, "--dry-run")) if dry_run else audit


def run_retile(job: Job, out: Path) -> Audit:
    paths = job.settings.paths
    dataset, limits = discover_tiles(paths), _limits(job.settings)
    check_output(out, [*paths, *([dataset.root / "raw"] if dataset.root else [])], dataset)
    with new_folder(out) as draft:
        retiling = Retiling(draft, out, limits)
        retiling.run(dataset, paths, job.settings.workers, job.progress)
        result = RetileResult(out, limits.least, limits.most, tuple(retiling.pieces))
        (draft / "retile.json").write_text(as_json(result), encoding="utf-8")
    return Audit(
        "retile",
        findings=worst_first((*dataset.findings, *retiling.findings)),
        retiling=result,
        not_checked=(*dataset.not_checked, *retiling.not_checked),
        settings_file=job.settings_file,
    )


def _repair(job: Job, run: "RunInputs", out: Path | None) -> Audit:
    """Choose the repairs, and write the copy to `out`. With no `out`, only count what would be pruned."""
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
        return replace(audit, rerun=job.command_line("gate", [result.dataset], options))
    return audit


def _limits(settings: Settings) -> Limits:
    thresholds, radius = settings.thresholds, USUAL_RADIUS if settings.island_radius is None else settings.island_radius
    if thresholds.max_points < 1:
        raise AuditError(f"max-points is {thresholds.max_points}; it must be at least 1.")
    if radius <= 0:
        raise AuditError(f"island-radius is {radius:g}; it must be above 0.")
    if settings.island_radius is not None and not settings.drop_islands:
        raise AuditError("--island-radius does nothing without --drop-islands.")
    least, most = int(thresholds.min_points), int(thresholds.max_points)
    return Limits(least, most, radius if settings.drop_islands else None, thresholds.island_share)

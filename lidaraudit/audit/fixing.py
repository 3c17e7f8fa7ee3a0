"""`fix`, from a job to its audit."""

from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path

from lidaraudit.audit.job import Job
from lidaraudit.audit.policy import worst_first
from lidaraudit.audit.scanning import CloudCheck, lacks_clouds
from lidaraudit.dataset.layout import absolute
from lidaraudit.errors import AuditError
from lidaraudit.progress import Progress
from lidaraudit.repair.copy import write_copy
from lidaraudit.repair.output import check_output
from lidaraudit.repair.tree import RECORD, is_dataset_tree, plan_tree
from lidaraudit.report.json_report import as_json
from lidaraudit.results.audit import Audit
from lidaraudit.results.repair import FixResult
from lidaraudit.storage import new_folder


def run_fix(job: Job, out: Path | None, progress: Progress, *, dry_run: bool) -> Audit:
    config, dataset, paths = job.needed_config(), job.dataset, job.settings["paths"]
    options, drop_level, in_tree = job.replay_options(()), job.settings.get("drop_level"), is_dataset_tree(dataset)
    if out:
        check_output(out, [*paths, *([dataset.root] if in_tree and dataset.root else [])], dataset)
    elif not dry_run:
        raise AuditError("No folder was named to write to. Give one with --out, or pass --dry-run.")
    if lacks_clouds(job):
        audit = job.audit().leaving_out(*dataset.not_checked, "Nothing was written.")
        return replace(audit, rerun=(*audit.rerun, *(("--out", str(out)) if out else ()), *["--dry-run"] * dry_run))
    from lidaraudit.replay.store import SkeletonStore

    options.epochs_of(config)  # Bad values are refused before the long work.
    risk = job.risk_options()
    with SkeletonStore(dataset, config, options) as store:
        check = CloudCheck(job, store, progress)
        from lidaraudit.repair.fix import plan_repairs

        repairs = plan_repairs(dataset, config, options, risk, drop_level, store, progress)
    tree, out = plan_tree(dataset, paths, repairs.removed), None if dry_run else out
    with new_folder(out) if out else nullcontext() as draft:
        pruned, failed = write_copy(
            tree,
            repairs.removed,
            repairs.top,
            draft=draft,
            out=out or Path(),
            workers=options.workers,
            progress=progress,
        )
        if path := next(filter(store.changed, repairs.removed), None):
            raise AuditError(f"{path} changed while it was being repaired. Run fix again.")
        result = FixResult(
            out=out,
            dataset=out and out / tree.home,
            data_dir=absolute(out) if out and in_tree else None,
            pruned=tuple(pruned),
            kept_share=1 - sum(each.voxels for each in pruned) / repairs.voxels,
            dropped_level=drop_level,
            excluded=repairs.excluded,
            risk_before=repairs.before.per_run,
            risk_after=repairs.after.per_run,
        )
        if draft:
            (draft / RECORD).write_text(as_json(result), encoding="utf-8")
    told = {finding.path for finding in repairs.after.findings}
    found = (*dataset.findings, *tree.findings, *repairs.after.findings, *(f for f in failed if f.path not in told))
    notes = [*dataset.not_checked, *repairs.after.not_checked, *tree.not_copied]
    if drop_level and config.model_levels is None:
        notes.append(f"{config.source} does not say which levels the model uses. It must stop below {drop_level}.")
    if unrepaired := sum(finding.path in repairs.removed for finding in failed):
        notes.append(f"The risk that is left counts {unrepaired:,} cloud(s) as pruned that could not be.")
    findings = worst_first(dict.fromkeys(found))
    audit = replace(job.audit(), findings=findings, repair=result, risk=repairs.after, not_checked=tuple(notes))
    if result.dataset:  # The copy is written, so what is unknown is settled on that.
        given = {name: value for name, value in job.given.items() if name != "drop_level"}
        audit = replace(audit, rerun=job.words("gate", [result.dataset], given))
    return check.added_to(audit if result.dataset else replace(audit, rerun=(*audit.rerun, "--dry-run")))

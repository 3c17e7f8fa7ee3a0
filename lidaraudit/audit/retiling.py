"""`retile`, from its settings to its audit."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from lidaraudit.audit.job import Job
from lidaraudit.audit.policy import worst_first
from lidaraudit.checks.settings import USUAL_RADIUS
from lidaraudit.dataset.discover import discover_tiles
from lidaraudit.errors import AuditError
from lidaraudit.progress import Progress
from lidaraudit.repair.cuts import Limits
from lidaraudit.repair.output import check_output
from lidaraudit.repair.retile import Retiling
from lidaraudit.report.json_report import as_json
from lidaraudit.results.audit import Audit
from lidaraudit.results.repair import RetileResult
from lidaraudit.storage import new_folder

RECORD = "retile.json"


def run_retile(settings: Mapping[str, Any], settings_file: Path | None, out: Path, progress: Progress) -> Audit:
    paths = settings["paths"]
    given = {name.replace("_", "-"): float(settings[name]) for name in ("min_points", "max_points") if name in settings}
    settings = {**settings, "thresholds": {**settings.get("thresholds", {}), **given}}
    job = Job("retile", settings, settings_file, None, discover_tiles(paths))
    limits, dataset = _limits(job), job.dataset
    check_output(out, [*paths, *([dataset.root / "raw"] if dataset.root else [])], dataset)
    with new_folder(out) as draft:
        retiling = Retiling(draft, out, limits)
        retiling.run(dataset, paths, settings.get("workers"), progress)
        result = RetileResult(out, limits.least, limits.most, tuple(retiling.pieces))
        (draft / RECORD).write_text(as_json(result), encoding="utf-8")
    return Audit(
        "retile",
        findings=worst_first((*dataset.findings, *retiling.findings)),
        retiling=result,
        not_checked=(*dataset.not_checked, *retiling.not_checked),
        settings_file=settings_file,
    )


def _limits(job: Job) -> Limits:
    thresholds, radius = job.scan_options().thresholds, job.settings.get("island_radius", USUAL_RADIUS)
    if thresholds.max_points < 1:
        raise AuditError(f"max-points is {thresholds.max_points}; it must be at least 1.")
    if radius <= 0:
        raise AuditError(f"island-radius is {radius:g}; it must be above 0.")
    if "island_radius" in job.settings and not job.settings.get("drop_islands"):
        raise AuditError("--island-radius does nothing without --drop-islands.")
    least, most = int(thresholds.min_points), int(thresholds.max_points)
    return Limits(least, most, radius if job.settings.get("drop_islands") else None, thresholds.island_share)

"""The scan as a part of an audit: all of it, or the checks that every run makes of its clouds."""

import importlib
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import replace
from typing import TYPE_CHECKING

from lidaraudit.audit.job import Job
from lidaraudit.audit.policy import Policy
from lidaraudit.checks.options import CloudHook
from lidaraudit.checks.registry import all_checks, choose_checks, essential_checks
from lidaraudit.dataset.stages import clouds_by_stage
from lidaraudit.progress import Progress
from lidaraudit.results.audit import Audit

if TYPE_CHECKING:
    from lidaraudit.replay.store import SkeletonStore


def scan_files(job: Job, progress: Progress, store: "SkeletonStore | None" = None) -> Audit:
    """A `store` is handed the skeletons that it lacks, so that no cloud is read twice."""
    from lidaraudit.checks.scan import scan_dataset

    options = job.scan_options()
    if store and options.select:  # A selection narrows the scan, and not what a run needs.
        options = replace(options, select=(*options.select, *essential_checks()))
    checks = tuple(check.name for check in choose_checks(options.select, options.ignore))
    hook = CloudHook(*store.hook) if store and store.hook else None
    with _importing_engine(wanted=store is not None):
        result = scan_dataset(job.dataset, job.config, options, progress, hook)
    reasons: dict[str, list[str]] = {}
    for each in result.skipped:
        reasons.setdefault(each.reason, []).append(each.check)
    skipped = [f"Skipped {', '.join(names)}: {reason}." for reason, names in reasons.items()]
    if off := [check.name for check in all_checks() if check.name not in checks]:
        skipped.append(f"Switched off: {', '.join(off)}.")
    audit = replace(job.audit(), scan=result, checks=checks, interrupted=bool(result.stopped))
    return audit.leaving_out(*skipped, *result.not_checked)


@contextmanager
def _importing_engine(*, wanted: bool) -> Iterator[None]:
    """torch and torch_geometric take seconds to load, which they can do while workers read the clouds."""
    with ThreadPoolExecutor(1) as importer:
        loading = importer.submit(importlib.import_module, "torch_geometric") if wanted else None
        yield
        if loading:
            loading.result()  # a second try would meet a half-loaded package, and hide the cause


class CloudCheck:
    """The essential checks of every cloud of a run, for the commands that report no scan."""

    def __init__(self, job: Job, store: "SkeletonStore", progress: Progress) -> None:
        self._policy = Policy(job, update_baseline=False)
        used = {cloud.path for clouds in store.stages.values() for cloud in clouds}
        clouds = tuple(cloud for cloud in job.dataset.clouds if cloud.path in used)
        dataset = replace(job.dataset, tiles=(), clouds=clouds, findings=())
        essential = replace(job, dataset=dataset, settings={**job.settings, "select": essential_checks()})
        self._scanned = scan_files(essential, progress, store)
        if self._scanned.interrupted:
            raise KeyboardInterrupt

    def added_to(self, audit: Audit, *, own_code: bool = False) -> Audit:
        """With `own_code`, the user's steps have run, so what they add is no longer unknown."""
        scan, checks = self._scanned.scan, self._scanned.checks
        assert scan is not None
        judged = self._policy.judge(replace(audit, scan=scan, checks=checks))
        baseline = judged.baseline and replace(judged.baseline, stale=())  # the tiles' entries were not looked for
        unknowns = (*audit.input_unknowns, *(() if own_code else scan.unknowns))
        judged = replace(judged, scan=None, checks=(), baseline=baseline, input_unknowns=unknowns)
        off = [name for name in essential_checks() if name not in checks]
        return judged.leaving_out(f"Switched off: {', '.join(off)}.") if off else judged


def lacks_clouds(job: Job) -> bool:
    """Whether SPT has yet to make the training clouds, as the dataset's unknowns say."""
    return bool(job.dataset.unknowns) and not clouds_by_stage(job.dataset, job.needed_config())["train"]

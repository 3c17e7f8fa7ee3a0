"""The scan as a part of an audit: all of it, or the checks that every run makes of its clouds."""

import importlib
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import replace
from typing import TYPE_CHECKING

from attrs import evolve

from lidaraudit.audit.job import Job
from lidaraudit.audit.policy import Policy
from lidaraudit.checks.reading import CloudHook
from lidaraudit.checks.registry import all_checks, choose_checks, essential_checks
from lidaraudit.results.audit import Audit

if TYPE_CHECKING:
    from lidaraudit.replay.inputs import RunInputs


def scan_files(job: Job, run: "RunInputs | None" = None) -> Audit:
    """A `run` is handed the skeletons that it lacks, so that no cloud is read twice."""
    from lidaraudit.checks.scan import scan_dataset

    settings = job.settings
    if run and settings.select:  # A selection narrows the scan, and not what a run needs.
        settings = evolve(settings, select=(*settings.select, *essential_checks()))
    checks = tuple(check.name for check in choose_checks(settings.select, settings.ignore))
    hook = CloudHook(*run.cache.hook) if run and run.cache.hook else None
    with _importing_engine(wanted=run is not None):
        result = scan_dataset(job.dataset, job.config, settings, job.progress, hook, job.executor)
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

    def __init__(self, job: Job, run: "RunInputs") -> None:
        _ = run.epochs  # a bad value is refused before the long work
        self._policy = Policy(job, update_baseline=False)
        used = {cloud.path for clouds in run.clouds.values() for cloud in clouds}
        clouds = tuple(cloud for cloud in job.dataset.clouds if cloud.path in used)
        dataset = replace(job.dataset, tiles=(), clouds=clouds, findings=())
        essential = replace(job, dataset=dataset, settings=evolve(job.settings, select=essential_checks()))
        self._scanned = scan_files(essential, run)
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

"""Runs a job on the device that was asked for. When the GPU fails, `auto` runs the job again on the CPU."""

import warnings
from collections.abc import Callable
from dataclasses import replace

from attrs import evolve

from lidaraudit.audit.job import Job
from lidaraudit.errors import device_fault, unusable_device
from lidaraudit.results.audit import Audit


def run_job_on_device(job: Job, work: Callable[[Job], Audit]) -> Audit:
    """Do `work` through `run_on_device`. On a cluster, the client and each worker fall back on their own."""
    if job.settings.scan_only or not (job.config and (job.dataset.clouds or job.dataset.planned)):  # no batch will run
        return work(job)
    name = job.settings.device
    if job.executor.is_remote and name != "cpu":  # a GPU that is asked of the workers need not be on the client
        name = "auto"
    audit = run_on_device(name, lambda device: work(replace(job, settings=evolve(job.settings, device=device))))
    return replace(audit, not_checked=(*sorted(job.executor.notes), *audit.not_checked))


def run_on_device(name: str, work: Callable[[str], Audit]) -> Audit:
    """Call `work` with a device's name. After a GPU fault its results are dropped, as they may be corrupt."""
    if name == "cpu":
        return work(name)
    try:
        from lidaraudit.skeleton.device import choose_device

        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # torch warns at length of what it then raises
            choose_device(name)  # try it first, so that a gate does not find a bad GPU only after its scan
        return work(name)
    except Exception as error:
        if not (cause := device_fault(error)):
            raise
        if name != "auto":
            raise unusable_device(name, cause) from error
    audit = work("cpu")  # outside the handler, whose traceback holds the first try's memory
    note = f"The GPU could not be used, so the CPU did the job: {cause}."
    return replace(audit, not_checked=(note, *audit.not_checked))

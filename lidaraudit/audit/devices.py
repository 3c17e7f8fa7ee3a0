"""Run a job on the device that was asked for. When the GPU fails, `auto` runs the job again on the CPU."""

import warnings
from collections.abc import Callable
from dataclasses import replace

from attrs import evolve

from lidaraudit.audit.job import Job
from lidaraudit.errors import device_fault, unusable_device
from lidaraudit.results.audit import Audit


def run_on_device(name: str, work: Callable[[str], Audit]) -> Audit:
    """`work` takes a device's name. Nothing that it found is kept after a fault, which may have spoilt it."""
    if name == "cpu":
        return work(name)
    try:
        _try_first(name)
        return work(name)
    except Exception as error:
        if not (cause := device_fault(error)):
            raise
        if name != "auto":
            raise unusable_device(name, cause) from error
    # Outside the handler, so that the traceback no longer holds the first run's memory.
    return _noting(work("cpu"), f"The GPU could not be used, so the CPU did the job: {cause}.")


def run_job_on_device(job: Job, work: Callable[[Job], Audit]) -> Audit:
    """`run_on_device` for a job. On a cluster, the client and each worker fall back on their own."""
    if job.settings.scan_only or not (job.config and job.dataset.clouds):  # no batch will run
        return work(job)
    name = job.settings.device
    if job.executor.is_remote and name != "cpu":  # a GPU that is asked of the workers need not be on the client
        name = "auto"
    audit = run_on_device(name, lambda device: work(replace(job, settings=evolve(job.settings, device=device))))
    return _noting(audit, *sorted(job.executor.notes))


def _try_first(name: str) -> None:
    """So that a gate does not find out after its scan."""
    from lidaraudit.skeleton.device import choose_device

    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # torch warns at length of what it then raises
        choose_device(name)


def _noting(audit: Audit, *notes: str) -> Audit:
    return replace(audit, not_checked=(*notes, *audit.not_checked))

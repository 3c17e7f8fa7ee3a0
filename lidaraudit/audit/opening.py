"""Opens a job: loads its config, takes its lock or asks the user's SPT for one, and finds its files."""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

from attrs import evolve

from lidaraudit.audit import locks
from lidaraudit.audit.job import Job
from lidaraudit.audit.locks import PlacedLock
from lidaraudit.checks.context import CheckContext
from lidaraudit.errors import AuditError
from lidaraudit.results.findings import Unknown
from lidaraudit.settings.file import own_settings
from lidaraudit.settings.options import flag_words, options_of
from lidaraudit.spt.dataset.discover import discover
from lidaraudit.spt.dataset.files import for_inference
from lidaraudit.spt.dataset.layout import absolute
from lidaraudit.spt.dataset.locked import locked_dataset, locked_place
from lidaraudit.spt.process import LiveDataset, SptCheckout


@contextmanager
def open_job(job: Job, scheduler: str | None = None, spt: SptCheckout | None = None) -> Iterator[Job]:
    """Load a job's config and find its files. Its tasks run on the Dask `scheduler`, or else locally."""
    if spt and scheduler is not None:
        raise AuditError("--spt runs on this machine alone. Leave out --scheduler.")
    with ExitStack() as stack:
        job = _with_config(job, spt, stack)
        job = job if job.stale else _with_dataset(job)
        if scheduler is not None and not job.stale:
            from lidaraudit.parallel.cluster import connect

            job = replace(
                job, executor=stack.enter_context(connect(scheduler, job.settings.workers, job.settings.device))
            )
        yield job


def with_data_named(job: Job, lock: PlacedLock | None) -> Job:
    """The job with the lock's data folder as its path, where it has none."""
    if job.typed_paths:
        return job
    if lock is None:
        raise AuditError("No data was named. Give a folder or files, or run `lidaraudit init` in this folder first.")
    return replace(job, settings=evolve(job.settings, paths=(lock.data_folder,)))


def init_command(job: Job, stored: PlacedLock, options: dict[str, Any]) -> tuple[str, ...]:
    """The command that writes the job's lock again, with these options."""
    file = () if job.settings_file == own_settings() else ("--settings", str(job.settings_file))
    return ("lidaraudit", "init", *stored.spt_flags(job.settings.config), *flag_words(options), *file)


def _with_config(job: Job, spt: SptCheckout | None, stack: ExitStack) -> Job:
    """The job with its config and its lock. With `spt`, that is a new lock, and not the stored one."""
    settings, stored = job.settings, None if spt else locks.stored_lock(job.settings_file)
    checkout = spt.checkout if spt else stored.checkout(None) if stored else None
    settings = evolve(settings, config=settings.config or checkout)
    if not settings.config:
        if settings.overrides:
            raise AuditError("Overrides (--set) change a config, and none was given. Give it with --config.")
        return job
    if stored and "config" not in job.given and not os.path.lexists(settings.config):
        raise AuditError(
            f"{settings.config} does not exist. The lock needs the files of your SPT checkout, though not its "
            "environment. Check it out there, or give its place with --config."
        )
    live = stack.enter_context(LiveDataset(spt)) if spt else None
    if live and _must_ask(job):
        live.start()
    # Importing Hydra takes longer than scanning a small tile.
    from lidaraudit.spt.config.compose import compose
    from lidaraudit.spt.config.load import read_config

    tree = compose(settings.config, settings.overrides)
    job = replace(job, settings=settings, config=read_config(tree, settings.config, settings.overrides))
    if live is not None:
        live.config = tree
        return _asking(replace(job, live=live)) if _must_ask(job) else replace(job, live=live)
    if stored and not ("config" in job.given and locks.is_for_another_dataset(stored, tree)):
        return replace(job, lock=stored, stale=_staleness(job, stored, tree))
    return job


def _must_ask(job: Job) -> bool:
    """With `--spt`, only a replay of files that are named one by one needs no new lock."""
    return job.command != "replay" or not job.typed_paths or any(map(os.path.isdir, job.typed_paths))


def _asking(job: Job) -> Job:
    """The job with a new lock."""
    assert job.live
    from lidaraudit.spt.lock.ask import ask_spt

    job.progress("Asking your SPT", 0, 1)
    home = job.settings_file.parent if job.settings_file else Path()
    lock, doubted = ask_spt(job.live, home, try_reader=job.command != "replay")
    return replace(job, lock=PlacedLock(lock, home, doubted=doubted))


def _staleness(job: Job, stored: PlacedLock, tree: dict[str, Any]) -> Unknown | None:
    place = locked_place(stored.lock, stored.data_folder, job.typed_paths)
    if not (reason := locks.changes_since(stored, tree, job.settings, place.root if place else None)):
        return None
    options = {name: job.given[name] for name in options_of("init") if name in job.given}
    if "overrides" in options:  # `init` stores them, so one such as a short max_epochs must not come along.
        options["overrides"] = tuple(locks.overrides_that_count(stored.lock, job.settings, options["overrides"]))
    if place and absolute(place.root) != absolute(stored.data_folder):
        options["overrides"] = (*options.get("overrides", ()), f"datamodule.data_dir='{absolute(place.root).parent}'")
    return Unknown(reason, "Refresh it, on a machine that can run your SPT", command=init_command(job, stored, options))


def _with_dataset(job: Job) -> Job:
    """The job with its files: those that the lock lists or, for other data, those that are on disk."""
    placed, whole_run = job.lock, job.judges_training
    job = with_data_named(job, placed)
    settings, config = job.settings, job.config
    if config and settings.keeps_links:
        config = replace(config, keeps_links=True)
    if placed and config:
        settings = locks.locked_settings(settings, job.chosen, placed.lock)
        config = locks.locked_config(config, placed.lock)
    choices: dict[str, Any] = {"hash_name": settings.hash, "cloud_list": settings.clouds, "whole_run": whole_run}
    if job.takes_raw_tiles:
        _ = CheckContext(config, settings).measuring  # It refuses a tiling that makes too many clouds.
        choices["plans"] = True
    if placed and config and (place := locked_place(placed.lock, placed.data_folder, settings.paths)):
        if not os.path.isdir(place.root) and job.command != "init":  # noqa: PTH112 (Path.is_dir can raise)
            raise AuditError(f"The dataset's folder, {place.root}, does not exist. If it is elsewhere, give its path.")
        dataset = locked_dataset(placed.lock, place, config, any_format=bool(job.live), **choices)
        dataset = dataset.noting(*locks.unverified(placed.lock, config))
    else:
        dataset = discover(settings.paths, config=config, **choices)
        if not placed and not job.live and job.settings_file and (unused := locks.lock_beside(job.settings_file)):
            dataset = dataset.noting(f"{unused} was not used, since this config names another datamodule.")
        if placed and whole_run:
            dataset = dataset.noting("These files were given in place of those that your dataset class lists.")
        if config and config.prepare_only_test and job.command != "scan":
            dataset = for_inference(dataset)
    return replace(job, settings=settings, config=config, dataset=dataset)

"""The `init` command: stores what the user's SPT said, and reports what it would refuse."""

from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from attrs import evolve

from lidaraudit.audit.job import Job
from lidaraudit.audit.locks import stored_lock
from lidaraudit.audit.policy import Policy
from lidaraudit.audit.runs import scan_job
from lidaraudit.errors import AuditError
from lidaraudit.results.audit import Audit
from lidaraudit.results.findings import Unknown
from lidaraudit.results.lock import InitResult
from lidaraudit.settings.file import SETTINGS_FILE, load_settings, write_run_settings
from lidaraudit.spt.lock.file import LOCK_FILE, portable, write_lock

_CHECKS = ("missing-tile", "dataset-class", "reader-labels", "reader-failure")


def for_checkout(job: Job) -> Job:
    """The job without the paths of the settings file, and without a config that is only the last lock's checkout."""
    settings = evolve(job.settings, paths=(), hash=None, clouds=None)
    with suppress(AuditError):  # A damaged lock is about to be replaced.
        last = stored_lock(job.settings_file)
        if last and "config" not in job.given and settings.config == last.checkout(None):
            settings = evolve(settings, config=None)
    return replace(job, settings=settings, typed_paths=())


def run_init(job: Job) -> Audit:
    placed, settings = job.lock, job.settings
    assert placed and settings.config
    # The reader failed on small copies of this tile. Only the tile itself can tell whether that matters.
    doubted = tuple(tile for tile in job.dataset.tiles if placed.doubted and tile.path.samefile(placed.doubted))
    narrowed = replace(
        job, dataset=replace(job.dataset, tiles=doubted, clouds=()), settings=evolve(settings, select=_CHECKS)
    )
    scanned = Policy(job).judge(scan_job(narrowed))
    if scanned.interrupted:
        raise KeyboardInterrupt

    file, config = job.settings_file or Path(SETTINGS_FILE), portable(settings.config, placed.home)
    written = [file.with_name(LOCK_FILE)]
    write_lock(placed.lock, written[0])
    is_ours = write_run_settings(file, config, settings.overrides)
    gate = replace(job, settings_file=file).command_line("gate", (), {})
    kept = tuple(each for each in settings.overrides if each not in job.given.get("overrides", ()))
    result = InitResult(placed.lock, (file, *written) if is_ours else tuple(written), settings.overrides, kept, gate)
    unknowns = () if is_ours or _has_run_settings(file, job) else (_lines_to_add(file, config, job, gate),)
    audit = Audit("init", scanned.findings, settings.fail_on, init=result, input_unknowns=unknowns)
    if placed.lock.label_map is None:
        return audit.leaving_out(
            "No label map was found, so it takes --spt to check the labels of raw tiles. A map is found for LAS, LAZ "
            "and PLY tiles whose labels follow from the class code alone."
        )
    return audit


def _has_run_settings(file: Path, job: Job) -> bool:
    """Whether the user's own file already gives the run that was asked about."""
    values = load_settings(file).values
    assert job.live and job.settings.config
    same_config = values.get("config", job.live.spt.checkout).resolve() == job.settings.config.resolve()
    return same_config and set(values.get("overrides", ())) == set(job.settings.overrides)


def _lines_to_add(file: Path, config: str, job: Job, gate: tuple[str, ...]) -> Unknown:
    import tomlkit

    lines = [
        tomlkit.dumps({key: value}).strip()
        for key, value in (("config", config), ("overrides", job.settings.overrides))
    ]
    reason = f"You wrote {file} yourself, so it was left as it is, and it does not give this run."
    return Unknown(reason, f"Put `{lines[0]}` and `{lines[1]}` in it. Then judge the run", command=gate)

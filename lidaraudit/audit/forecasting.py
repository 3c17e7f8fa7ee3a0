"""The forecast, from a job to its part of an audit."""

from collections.abc import Iterator
from dataclasses import replace
from typing import TYPE_CHECKING

from lidaraudit.audit.commands import flag_words, path_words
from lidaraudit.audit.job import Job
from lidaraudit.dataset.tiles import split_id
from lidaraudit.errors import AuditError, UnreadableError
from lidaraudit.progress import Progress
from lidaraudit.repair.output import free_output
from lidaraudit.replay.options import ReplayOptions
from lidaraudit.report.geojson import write_geojson
from lidaraudit.results.audit import Audit
from lidaraudit.results.risk import RiskResult
from lidaraudit.results.unknowns import LIST_FLAGS

if TYPE_CHECKING:
    from lidaraudit.replay.store import SkeletonStore

_SHARED_WITH_FIX = (
    *("config", "overrides", "hash", "clouds", "harmless"),
    *("epochs", "seed", "batching", "bucket_batches", "pool_buckets", "drop_last", "max_risk", "effort"),
)


def with_forecast(job: Job, audit: Audit, options: ReplayOptions, progress: Progress, store: "SkeletonStore") -> Audit:
    config, risk = job.needed_config(), job.risk_options()
    from lidaraudit.risk.run import forecast_dataset

    # A gate's --epochs shortens its replay, and not the training that it guards.
    if job.command == "gate" and (epochs := max(options.epochs or 0, config.max_epochs or 0)):
        job, options = replace(job, settings={**job.settings, "epochs": epochs}), replace(options, epochs=epochs)
    result = forecast_dataset(store, config, options, risk, progress, list(_fix_arguments(job)))
    result = replace(result, crs=_crs(job, result))
    if audit.replay and result.other_last_batch:  # The forecast says the same of the last batch, with the risk.
        unknowns = tuple(each for each in audit.replay.unknowns if each.flags != LIST_FLAGS)
        audit = replace(audit, replay=replace(audit.replay, unknowns=unknowns))
    audit = replace(audit, risk=result, interrupted=result.interrupted)
    try:
        if "geojson" in job.settings and result.training_clouds:
            write_geojson(result, job.settings["geojson"])
    except AuditError as error:
        return replace(audit, error=str(error))
    return audit


def _fix_arguments(job: Job) -> Iterator[str]:
    shared = {name: job.settings[name] for name in _SHARED_WITH_FIX if job.settings.get(name) is not None}
    if shared.get("epochs") == job.needed_config().max_epochs:
        shared.pop("epochs", None)
    yield from (*path_words(job.settings["paths"]), *flag_words(shared))
    inputs = [*job.settings["paths"], *filter(None, [job.dataset.root])]
    yield from ("--out", str(free_output("repaired", inputs, job.dataset)))


def _crs(job: Job, result: RiskResult) -> str | None:
    """A cloud has none of its own. This is the one that the raw tiles of all the mapped clouds share."""
    from lidaraudit.formats.las import open_tile

    mapped = {cloud.path for cloud in result.clouds if cloud.centres}
    wanted = {split_id(cloud.id)[0] for cloud in job.dataset.clouds if cloud.path in mapped}
    names = set()
    for file in (tile for tile in job.dataset.tiles if tile.id in wanted):
        try:
            with open_tile(file.path) as tile:
                # A tile in feet may have been converted on its way into SPT.
                names.add(tile.crs.name if tile.crs.horizontal and tile.crs.horizontal.metres == 1 else None)
        except UnreadableError:
            return None
    return names.pop() if len(names) == 1 else None

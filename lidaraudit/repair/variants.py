"""Makes a run as it would be after some change, from the skeletons that were already read, and forecasts it."""

from collections.abc import Collection
from dataclasses import replace
from pathlib import Path
from typing import Any

from attrs import evolve

from lidaraudit.replay.prepare import PreparedRun
from lidaraudit.results.risk import RiskResult
from lidaraudit.risk.forecast import forecast
from lidaraudit.skeleton.archive import SkeletonArchive
from lidaraudit.skeleton.engine import Engine

ROUGH_PRECISION = 0.2
"""Enough to compare two changes, or to give a remedy's order of magnitude."""

_ROUGH_EFFORT = 0.1


def variant(
    run: PreparedRun, *, archive: SkeletonArchive | None = None, without: Collection[Path] = (), **inputs: Any
) -> PreparedRun:
    """The run with other skeletons, without some clouds, or with other fields of its `RunInputs`."""
    changed = PreparedRun(replace(run.inputs, **inputs), run.device)
    for split, prepared in run.by_split.items():
        if sources := [source for source in prepared.sources if source.path not in without]:
            changed.add(split, sources, archive or run.inputs.cache.load())
    return changed


def up_to_level(run: PreparedRun, top: int, archive: SkeletonArchive | None = None) -> PreparedRun:
    """The run without the levels above `top`."""
    archive, entries = archive or run.inputs.cache.load(), {}
    for key, entry in archive.entries.items():
        nodes, edges = entry.summary.nodes[: top + 1], entry.summary.edges[: top + 1]
        entries[key] = replace(entry, summary=replace(entry.summary, nodes=nodes, edges=edges))
    return variant(run, archive=replace(archive, entries=entries))


def keeping_links(run: PreparedRun) -> PreparedRun:
    """The run with SPT 2's selections. A few edgeless batches that SPT 3 would let through then count as crashes."""
    changed = variant(run)
    for split, prepared in changed.by_split.items():
        engine, traits = prepared.engine, prepared.engine.chain.traits
        chain = replace(engine.chain, traits=replace(traits, rules=replace(traits.rules, loses_links=False)))
        changed.by_split[split] = replace(prepared, engine=Engine(chain, engine.skeletons, engine.budget))
    return changed


def rough_forecast(run: PreparedRun, precision: float = ROUGH_PRECISION) -> RiskResult:
    """With a tenth of the work, and no map of the centres."""
    settings = evolve(run.inputs.settings, precision=precision, effort=run.inputs.settings.effort * _ROUGH_EFFORT)
    return uninterrupted(forecast(replace(run, inputs=replace(run.inputs, settings=settings)), map_centres=False))


def uninterrupted(result: RiskResult) -> RiskResult:
    """A forecast that Ctrl-C cut short is no ground for a repair, so this passes the interrupt on."""
    if result.interrupted:
        raise KeyboardInterrupt
    return result

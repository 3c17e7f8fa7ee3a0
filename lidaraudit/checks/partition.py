"""Words the failures of SPT's preprocessing as findings: the exception, its cause, and the remedies that were tried."""

from collections.abc import Iterable, Sequence
from typing import Any

from lidaraudit.results.findings import Finding
from lidaraudit.results.partition import (
    PartitionRemedy,
    PreprocessingCause,
    PreprocessingFailure,
    SubtilePartition,
    TilePartition,
)
from lidaraudit.spt.config.training import TrainingConfig
from lidaraudit.spt.dataset.files import subtile_ids
from lidaraudit.spt.preprocess.overrides import OverrideWriter
from lidaraudit.spt.preprocess.recipe import Recipe
from lidaraudit.wording import counted, shell

_CHECK_OF: dict[PreprocessingCause, str] = {
    "no-candidates": "sparse-tile",
    "one-node": "sparse-tile",
    "single-thread": "sparse-tile",
    "no-points": "empty-subtile",
    "missing-feature": "missing-dimension",
    "few-ground-points": "ground-fit",
    "no-ground-plane": "ground-fit",
}
_ANY_OTHER = "partition-crash"
_NOT_OVERRIDES = {
    "squared_distances": "`in_gap_range = distances.sqrt() <= r_max_edge` in place of `in_gap_range = distances <= "
    "r_max_edge`, in SPT's src/utils/neighbors.py",
    "pcp_threads": "two threads for cut-pursuit (OMP_NUM_THREADS=2), though that is a close call",
}
_MERGE = "Merge it into a neighbour, or take it out of the dataset's list."
_WITHOUT_REMEDY = {
    "no-points": "Remove the far points that stretch the tile, or cut it with `lidaraudit retile` and turn tiling off.",
    "missing-feature": "Take the feature out of partition_hf, or export the tile with it.",
}


def partition_findings(results: Iterable[TilePartition], recipe: Recipe, config: TrainingConfig) -> list[Finding]:
    """One error for each sub-tile on which SPT would stop. Windows give none, since SPT never meets one."""
    failed = [
        (tile.path, subtile, subtile.part, subtile.failure)
        for tile in results
        for subtile in tile.subtiles
        if subtile.failure and isinstance(subtile.part, int)
    ]
    names, overrides = subtile_ids("", recipe.tiling), OverrideWriter(config, recipe.generation)
    widest = _widest_gaps([subtile for _, subtile, _, _ in failed])
    return [
        Finding(
            _CHECK_OF.get(failure.cause, _ANY_OTHER),
            "error",
            path,
            f"{_cause(failure, subtile, recipe)} SPT stops in {failure.step} with {failure.raises.rstrip('.')}.",
            names[number].lstrip("_"),
            _advice(subtile, failure, overrides, widest),
        )
        for path, subtile, number, failure in failed
    ]


def _quoted(overrides: OverrideWriter, settings: Iterable[tuple[str, Any]]) -> str:
    return f"`{shell(overrides.words(settings))}`"


def _cause(failure: PreprocessingFailure, subtile: SubtilePartition, recipe: Recipe) -> str:
    level, count, points = failure.level or 0, failure.count or 0, counted(subtile.points, "point")
    nodes = counted(count, "superpoint" if level else "voxel")
    if failure.cause == "no-candidates":
        gap = f"graph_gap {recipe.graphs[level - 1].gap:g}"
        why = ", because SPT compares their squared distances with that length" * recipe.squared_distances
        return f"Its {points} make {nodes} at level {level}, and no two are near enough for an edge with {gap}{why}."
    collapsed = f"Its {points} collapse into one {'superpoint' if level else 'voxel'} at level {level}"
    causes: dict[PreprocessingCause, str] = {
        "one-node": f"{collapsed}; every level needs two.",
        "single-thread": f"{collapsed} when cut-pursuit has one thread; every level needs two.",
        "no-points": "It has no points.",
        "missing-feature": "The partition reads a feature that the tile lacks.",
        "few-ground-points": f"The ground fit has only {counted(count, 'candidate')}.",
        "no-ground-plane": f"No plane fits the {counted(count, 'candidate')} for the ground.",
        "no-adjacency": f"None of its {nodes} has a neighbour within knn_r={recipe.voxels.knn_r:g}.",
        "two-edges": f"The graph of its {nodes} at level {level} has just two edges, which pygrid-graph misreads.",
        "few-neighbours": f"Level {level} has only {nodes}, and SPT links an isolated one to a node that is not there.",
        "segmentation-fault": f"Native code crashed on its {points}.",
    }
    return causes[failure.cause]


def _advice(
    subtile: SubtilePartition, failure: PreprocessingFailure, overrides: OverrideWriter, widest: Sequence[float]
) -> str:
    if failure.cause in _WITHOUT_REMEDY:
        return _WITHOUT_REMEDY[failure.cause]
    if not subtile.remedies:
        return _MERGE if subtile.remedies is None else f"On {subtile.id}, no setting that was tried helps. {_MERGE}"
    ways = []
    for remedy in subtile.remedies:
        name = remedy.settings[0][0]
        way = _NOT_OVERRIDES.get(name) or _quoted(overrides, remedy.settings)
        if _gaps(remedy) not in ((), widest):
            way += f" ({_quoted(overrides, [('graph_gap', widest)])} covers every tile here that a gap cures)"
        ways.append(way)
    return f"{subtile.id} was preprocessed to the end with {'; or with '.join(ways)}."


def _widest_gaps(subtiles: Iterable[SubtilePartition]) -> tuple[float, ...]:
    """A wider gap only adds candidates for an edge, so the widest at each level cures all that any of them cures."""
    gaps = [found for subtile in subtiles for remedy in subtile.remedies or () if (found := _gaps(remedy))]
    return tuple(map(max, zip(*gaps, strict=True)))


def _gaps(remedy: PartitionRemedy) -> tuple[float, ...]:
    """Those of a remedy that changes nothing else."""
    settings = dict(remedy.settings)
    return tuple(settings["graph_gap"]) if set(settings) == {"graph_gap"} else ()

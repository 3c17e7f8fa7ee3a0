"""Checks that report what happened when SPT's preprocessing was tried on the raw tiles."""

from collections.abc import Iterator

from lidaraudit.checks.context import CheckContext, ScannedDataset
from lidaraudit.checks.registry import Check, Problem, unless
from lidaraudit.wording import percent

_FINE_VOXEL = 0.01  # metres: half of the finest in SPT's configs
_UNLESS_PREPROCESSED = unless(
    lambda context: context.config and context.config.pre_transform, "the config has no pre_transform"
)


@Check(
    "tile",
    "error",
    together=True,
    needs=["every file"],
    skip=_UNLESS_PREPROCESSED,
    advice="Use one of the remedies in the finding, each of which was tried on that tile, or merge the tile into a "
    "neighbour.",
)
def sparse_tile(scanned: ScannedDataset, context: CheckContext) -> Iterator[Problem]:
    """SPT's partition leaves a level with one node, or with no two superpoints near enough for an edge.

    Preprocessing stops with `torch.cat(): expected a non-empty list of Tensors` or `Input NAG only has 1 node`. The
    scan does not guess: it runs the partition, as docs/partition.md describes, on tiles that lack a cloud. That takes
    a core about a second for 25,000 points, so it chooses the sub-tiles where it could fail, likeliest first:

    - small: under 40,000 voxels, or about 40 superpoints at some level;
    - sparse: about 30 pairs or fewer within reach of an edge at some level, by the density and `graph_gap`;
    - flat: the same, counting on as few as a fifth of the superpoints where heights differ by under 2 m within 10 m;
    - split: an empty band sets apart groups that make over 1% of the spread of the positions.

    `partition_margin` multiplies these limits, and 1e9 takes every sub-tile. The estimates leave out
    `pcp_regularization`, so four other sub-tiles are tried too, on windows of 80,000 voxels. A window is never a
    finding: if it fails or nearly fails, its whole sub-tile is partitioned. `lidaraudit partition` does every tile, and
    later scans use its results.

    The scan is incomplete when `pre_transform` is not modelled, when a chosen tile cannot be partitioned, and when a
    sub-tile that looked ordinary fails or nearly fails while others like it are left. To run no partition, ignore both
    this check and `partition-crash`. The threshold sparse-share of earlier versions is accepted, and has no effect.
    """
    return _found_by("sparse-tile", scanned)


@Check(
    "tile",
    "error",
    together=True,
    needs=["every file"],
    skip=_UNLESS_PREPROCESSED,
    advice="Use one of the remedies in the finding, or merge the tile into a neighbour.",
)
def partition_crash(scanned: ScannedDataset, context: CheckContext) -> Iterator[Problem]:
    """SPT's partition itself crashes on a tile, as with a segmentation fault in cut-pursuit.

    It happens when a level has very few nodes or edges. The same runs of the partition find it as find `sparse-tile`.
    When they fail in the ground fit or for want of a feature, that is reported as `ground-fit` or `missing-dimension`.
    """
    return _found_by("partition-crash", scanned)


@Check(
    "tile",
    "warning",
    together=True,
    needs=["every file"],
    skip=_UNLESS_PREPROCESSED,
    advice="Raise voxel to about the spacing of the points, or to the finest detail that the model must see.",
)
def tiny_voxel(scanned: ScannedDataset, context: CheckContext) -> Iterator[Problem]:
    """The voxel size is far finer than any of SPT's own, and merges hardly any points.

    Every point then costs time and GPU memory, and a neighbourhood is too small to show a shape. The check fires when
    voxels under 1 cm merge less than `merged_share` of the points that were partitioned for `sparse-tile`. Coarser
    voxels never fire it, since SPT's aerial settings merge as few in a sparse survey.
    """
    trials, voxel, least = scanned.trials, context.measuring.voxel, context.thresholds.merged_share
    if voxel < _FINE_VOXEL and trials.points - trials.voxels < least * trials.points:
        yield Problem(
            f"voxel={voxel:g} keeps {trials.voxels:,} of {trials.points:,} points as voxels; it should merge at least "
            f"{percent(least)}.",
            path=context.config.source if context.config else None,
        )


def _found_by(check: str, scanned: ScannedDataset) -> Iterator[Problem]:
    found = (each for each in scanned.trials.findings if each.check == check)
    return (Problem(each.message, each.place, each.advice, path=each.path) for each in found)

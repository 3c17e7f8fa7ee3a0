"""Checks of one preprocessed cloud."""

from collections.abc import Iterator, Sequence
from itertools import pairwise

from lidaraudit.checks.context import CheckContext, needs
from lidaraudit.checks.registry import Problem, check
from lidaraudit.checks.survey import ScannedCloud
from lidaraudit.checks.terrain import NEEDS_CROP
from lidaraudit.checks.wording import island_problem
from lidaraudit.results.findings import Fault
from lidaraudit.settings.values import Severity
from lidaraudit.spt.dataset.files import stages_of
from lidaraudit.wording import counted, levels_named, place_of

_REMAKE = "Delete the cloud, so that SPT makes it again."


def _as_one(faults: Sequence[Fault], severity: Severity | None = None) -> Iterator[Problem]:
    """One bad value spreads to the levels above it, so a cloud's faults of one kind make one finding."""
    if faults:
        place = place_of(sorted({fault.level for fault in faults}), dict.fromkeys(f.key for f in faults if f.key))
        yield Problem(
            " ".join(f"Level {f.level}: {f.message}" if f.key else f.message for f in faults), place, severity=severity
        )


def _by_loading(
    faults: Sequence[Fault], cloud: ScannedCloud, context: CheckContext, doubtful: Sequence[Fault] = ()
) -> Iterator[Problem]:
    """An error for the faults that SPT loads or, when it loads none of them, a warning."""
    generation = cloud.facts.generation
    loaded = [fault for fault in faults if not fault.key or context.loads(generation, fault.level, fault.key)]
    return _as_one(loaded) if loaded else _as_one([*faults, *doubtful], "warning")


@check("cloud", "error", advice="Merge the tile into a neighbour, raise graph_gap, or leave the cloud out.")
def edgeless_level(cloud: ScannedCloud, context: CheckContext) -> Iterator[Problem]:
    """A level from 1 up has no edges, or fewer than 2 nodes.

    When no other cloud of the batch gives that level an edge, training stops with
    `TypeError: 'NoneType' object is not subscriptable`, even if the model does not use the level.
    """
    nodes, edges = cloud.facts.nodes, cloud.facts.edges
    if bare := [level for level in edges if nodes[level] < 2 or not edges[level]]:
        seen = (f"level {n} has {counted(nodes[n], 'node')} and {counted(edges[n] or 0, 'edge')}" for n in bare)
        yield Problem(f"Each level needs 2 nodes and an edge, but {'; '.join(seen)}.", place_of(bare, ["edge_index"]))


@check("cloud", "error", essential=True, advice=_REMAKE)
def unloadable_cloud(cloud: ScannedCloud, context: CheckContext) -> Iterator[Problem]:
    """SPT's loader raises on the file, although it is sound HDF5.

    Tools that copy or edit a cloud leave such faults: an extra dataset or group at the root, or an array that is
    big-endian or has no axis. SPT 3 also raises on lists with no `is_index_value`, and on `uint16`, `uint32` or
    `uint64` arrays. SPT 2 takes those from torch 2.3 on, so there they are a warning. So is any fault in a key that the
    config does not load.
    """
    return _by_loading(cloud.facts.rejections, cloud, context, doubtful=cloud.facts.needs_newer_torch)


@check("cloud", "error", essential=True, advice=_REMAKE)
def broken_hierarchy(cloud: ScannedCloud, context: CheckContext) -> Iterator[Problem]:
    """`super_index` and `sub` are absent, out of range or at odds, or leave a parent childless.

    So is a level whose labels or features do not have one row for each node. Selecting nodes then raises an index
    error, or gives them each other's values without a word.
    """
    return _as_one(cloud.facts.hierarchy_faults)


@check("cloud", "error", essential=True, advice=_REMAKE)
def bad_edges(cloud: ScannedCloud, context: CheckContext) -> Iterator[Problem]:
    """Edges have ends out of range, loops or repeated pairs, or `edge_attr` has another length.

    `OnTheFlyHorizontalEdgeFeatures` asserts that each pair of nodes appears once, in one direction.
    """
    return _as_one(cloud.facts.edge_faults)


@check(
    "cloud", "error", essential=True, advice="Scale the feature, or save it as float32, and preprocess the tile again."
)
def non_finite(cloud: ScannedCloud, context: CheckContext) -> Iterator[Problem]:
    """An array holds NaN or infinity.

    One such value makes the loss NaN. SPT saves features as `float16`, where anything above 65,504 becomes infinite.
    In a key that the config does not load, it is a warning.
    """
    return _by_loading(cloud.facts.non_finite, cloud, context)


@check(
    "cloud",
    "error",
    essential=True,
    advice="Export the tile with its colours and preprocess it again, or set the chain's autocontrast to 0.",
    skip=needs(lambda context: context.config, ""),
)
def constant_colour(cloud: ScannedCloud, context: CheckContext) -> Iterator[Problem]:
    """A colour channel has one value throughout, and the chain has `NAGColorAutoContrast`.

    That step divides by the range of each channel. When a batch holds such clouds alone, every colour becomes NaN, and
    so does the loss. Tiles that were exported without colour are the usual cause.
    """
    config, facts = context.config, cloud.facts
    if config and context.stretches_contrast.intersection(stages_of(cloud.split, config)):
        yield from _as_one([f for f in facts.constant_colours if context.loads(facts.generation, f.level, f.key)])


@check(
    "cloud",
    "error",
    essential=True,
    advice="Correct num_classes, or delete the cloud so that SPT makes it again.",
    skip=needs(lambda context: context.config and context.config.num_classes, "the config has no num_classes"),
)
def label_width(cloud: ScannedCloud, context: CheckContext) -> Iterator[Problem]:
    """Label histograms do not have `num_classes + 1` columns.

    The last column is void. With another width the loss raises an error, or takes a real class for void.
    """
    classes = context.num_classes or 0
    if wrong := {level: width for level, width in cloud.facts.label_widths.items() if width != classes + 1}:
        widths = " or ".join(map(str, sorted(set(wrong.values()))))
        message = f"Labels at {levels_named(wrong)} have {widths} columns; num_classes={classes} needs {classes + 1}."
        yield Problem(message, place_of(wrong, ["y"]))


@check(
    "cloud",
    "warning",
    advice="`lidaraudit risk` gives the chance of a crash, and `lidaraudit fix` repairs the cloud.",
    skip=NEEDS_CROP,
)
def isolated_superpoints(cloud: ScannedCloud, context: CheckContext) -> Iterator[Problem]:
    """A small group of level-1 superpoints lies farther than the crop radius from the rest.

    This is `isolated-island` on the positions that crops are drawn from. A crop that is centred there can have no edge.
    """
    if cloud.facts.islands and context.probe.crop:
        yield island_problem([cloud.facts.islands], context.probe.crop, "superpoint")


@check("cloud", "warning", advice="Tune pcp_regularization and pcp_cutoff: higher values give fewer, larger nodes.")
def poor_partition(cloud: ScannedCloud, context: CheckContext) -> Iterator[Problem]:
    """A level barely shrinks, or collapses.

    SPT's author aims at 30 to 50 times fewer nodes from level 0 to 1, and 3 to 10 times after that. The limits are
    wider: `min_first_shrink` and `max_first_shrink` for the first step, `min_shrink` and `max_shrink` for the others.
    """
    limits, nodes, poor = context.thresholds, cloud.facts.nodes, {}
    for below, level in pairwise(nodes):
        first = limits.min_first_shrink, limits.max_first_shrink
        least, most = (limits.min_shrink, limits.max_shrink) if below else first
        if nodes[level] > 1 and not least <= nodes[below] / nodes[level] <= most:
            poor[level] = (
                f"Level {level} has {nodes[level]:,} nodes for the {nodes[below]:,} of level {below}, a ratio of "
                f"{nodes[below] / nodes[level]:,.1f}; it should be from {least:g} to {most:g}."
            )
    if poor:
        yield Problem(" ".join(poor.values()), levels_named(poor))


@check(
    "cloud",
    "warning",
    advice="In the dataset's reader, subtract pos_offset in float64 before casting, and preprocess again.",
    skip=needs(lambda context: context.probe.voxel, "the config has no voxel size"),
)
def coarse_positions(cloud: ScannedCloud, context: CheckContext) -> Iterator[Problem]:
    """Positions were rounded to `float32` more coarsely than the voxel size.

    At a northing of 5,000,000, `float32` has steps of half a metre, so points collapse into rows. The check finds
    positions that are stored so large, and those that were rounded before the offset was taken away. Without a config,
    the voxel size is 0.1 m.
    """
    if cloud.facts.rounding:
        axis, step = cloud.facts.rounding
        yield Problem(
            f"Positions along {axis} come in steps of {step:g} m; voxels are {context.probe.voxel:g} m.",
            place_of([min(cloud.facts.nodes)], ["pos"]),
        )

"""Checks of one preprocessed cloud."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from functools import cache
from itertools import pairwise
from pathlib import Path

from lidaraudit.checks.context import CheckContext, ScannedCloud, ScannedDataset
from lidaraudit.checks.registry import Check, Problem, unless
from lidaraudit.checks.tiles import UNLESS_CROP, island_problem
from lidaraudit.results.findings import Fault, Unknown
from lidaraudit.settings.values import Severity
from lidaraudit.spt.config.training import TrainingConfig
from lidaraudit.spt.dataset.files import chains_run_on
from lidaraudit.spt.keys import LoadedKeys, MissingKey
from lidaraudit.wording import counted, levels_named, place_of

_REMAKE = "Delete the cloud, so that SPT makes it again."

_StoredKeys = tuple[tuple[int, frozenset[str]], ...]


@Check("cloud", "error", advice="Merge the tile into a neighbour, raise graph_gap, or leave the cloud out.")
def edgeless_level(cloud: ScannedCloud, context: CheckContext) -> Iterator[Problem]:
    """A level from 1 up has no edges, or fewer than 2 nodes.

    When no other cloud of the batch gives that level an edge, training stops with
    `TypeError: 'NoneType' object is not subscriptable`, even if the model does not use the level.
    """
    nodes, edges = cloud.facts.nodes, cloud.facts.edges
    if bare := [level for level in edges if nodes[level] < 2 or not edges[level]]:
        seen = (f"level {n} has {counted(nodes[n], 'node')} and {counted(edges[n] or 0, 'edge')}" for n in bare)
        yield Problem(f"Each level needs 2 nodes and an edge, but {'; '.join(seen)}.", place_of(bare, ["edge_index"]))


@Check("cloud", "error", essential=True, advice=_REMAKE)
def unloadable_cloud(cloud: ScannedCloud, context: CheckContext) -> Iterator[Problem]:
    """SPT's loader raises on the file, although it is sound HDF5.

    Tools that copy or edit a cloud leave such faults: an extra dataset or group at the root, or an array that is
    big-endian or has no axis. SPT 3 also raises on lists with no `is_index_value`, and on `uint16`, `uint32` or
    `uint64` arrays. SPT 2 takes those from torch 2.3 on, so there they are a warning. So is any fault in a key that the
    config does not load.
    """
    return _by_loading(cloud.facts.loader_faults, cloud, context, doubtful=cloud.facts.needs_newer_torch)


@Check("cloud", "error", essential=True, advice=_REMAKE)
def broken_hierarchy(cloud: ScannedCloud, context: CheckContext) -> Iterator[Problem]:
    """`super_index` and `sub` are absent, out of range or at odds, or leave a parent childless.

    So is a level whose labels or features do not have one row for each node. Selecting nodes then raises an index
    error, or gives them each other's values without a word.
    """
    return _as_one(cloud.facts.hierarchy_faults)


@Check("cloud", "error", essential=True, advice=_REMAKE)
def bad_edges(cloud: ScannedCloud, context: CheckContext) -> Iterator[Problem]:
    """Edges have ends out of range, loops or repeated pairs, or `edge_attr` has another length.

    `OnTheFlyHorizontalEdgeFeatures` asserts that each pair of nodes appears once, in one direction.
    """
    return _as_one(cloud.facts.edge_faults)


@Check(
    "cloud", "error", essential=True, advice="Scale the feature, or save it as float32, and preprocess the tile again."
)
def non_finite(cloud: ScannedCloud, context: CheckContext) -> Iterator[Problem]:
    """An array holds NaN or infinity.

    One such value makes the loss NaN. SPT saves features as `float16`, where anything above 65,504 becomes infinite.
    In a key that the config does not load, it is a warning.
    """
    return _by_loading(cloud.facts.non_finite, cloud, context)


@Check(
    "cloud",
    "error",
    essential=True,
    advice="Export the tile with its colours and preprocess it again, or set the chain's autocontrast to 0.",
    needs=["config"],
)
def constant_colour(cloud: ScannedCloud, context: CheckContext) -> Iterator[Problem]:
    """A colour channel has one value throughout, and the chain has `NAGColorAutoContrast`.

    That step divides by the range of each channel. When a batch holds such clouds alone, every colour becomes NaN, and
    so does the loss. Tiles that were exported without colour are the usual cause.
    """
    config, facts = context.config, cloud.facts
    if config and context.autocontrast_stages.intersection(chains_run_on(cloud.split, config)):
        yield from _as_one([f for f in facts.constant_colours if context.loads(facts.generation, f.level, f.key)])


@Check(
    "cloud",
    "error",
    essential=True,
    advice="Correct num_classes, or delete the cloud so that SPT makes it again.",
    skip=unless(lambda context: context.config and context.config.num_classes, "the config has no num_classes"),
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


@Check(
    "cloud",
    "warning",
    advice="`lidaraudit risk` gives the chance of a crash, and `lidaraudit fix` repairs the cloud.",
    skip=UNLESS_CROP,
)
def isolated_superpoints(cloud: ScannedCloud, context: CheckContext) -> Iterator[Problem]:
    """A small group of level-1 superpoints lies farther than the crop radius from the rest.

    This is `isolated-island` on the positions that crops are drawn from. A crop that is centred there can have no edge.
    """
    if cloud.facts.islands and context.measuring.crop:
        yield island_problem([cloud.facts.islands], context.measuring.crop, "superpoint")


@Check("cloud", "warning", advice="Tune pcp_regularization and pcp_cutoff: higher values give fewer, larger nodes.")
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


@Check(
    "cloud",
    "error",
    together=True,
    essential=True,
    advice="Delete the cloud so that SPT makes it again, or take the feature out of the config.",
    needs=["config"],
)
def missing_key(scanned: ScannedDataset, context: CheckContext) -> Iterator[Problem | Unknown]:
    """A key or a level that the configured chain or model reads is absent, or is not loaded.

    The chain reads the keys of `NAGAddKeysTo`, what its edge features are made from, and labels where it samples by
    class. The model reads the hierarchy, `point_hf` and `segment_hf`, and labels in training and validation. A key
    counts only if `point_load_keys` or `segment_load_keys` loads it and no earlier step removes it. With
    `point_load_keys: null`, level 0 takes `segment_load_keys`. Only SPT 3's nano models leave level 0 out,
    and the datamodule must agree with the model on that.

    A key that an earlier step makes is not missing. If that step may be one of your own, and no cloud has the key, the
    verdict is incomplete.
    """
    config = context.config
    assert config is not None

    @cache
    def unmet(generation: int, split: str, stored: _StoredKeys) -> list[MissingKey]:
        keys, harmless = LoadedKeys(config, generation), context.settings.harmless
        return [need for split in _chains(split, scanned, config) for need in keys.unmet(split, dict(stored), harmless)]

    if config.model_nano not in (None, config.nano) and any(each.facts.generation == 3 for each in scanned.clouds):
        message = f"datamodule.nano is {config.nano} and model.net.nano is {config.model_nano}; SPT 3 needs them equal."
        yield Problem(message, "level 0", "Choose a nano experiment, or none.", path=config.source)
    anywhere = {
        (at, key) for cloud in scanned.clouds for at, keys in cloud.facts.key_layout.keys.items() for key in keys
    }
    config_faults: dict[str, Problem] = {}
    reported: set[tuple[str, str]] = set()
    for cloud in scanned.clouds:
        facts, problem = cloud.facts, None
        first = LoadedKeys(config, facts.generation).bottom
        last = 0 if config.partition_stage else config.model_levels or 1
        if absent := [level for level in range(first, last + 1) if level not in facts.nodes]:
            message = f"The cloud has no {levels_named(absent)}, but the model reads levels {first} to {last}."
            problem = Problem(message, levels_named(absent), path=cloud.path)
        else:
            stored = tuple((level, frozenset(keys)) for level, keys in facts.key_layout.keys.items())
            by_cause = defaultdict(list)
            for need in unmet(facts.generation, cloud.split, stored):
                if need.key == "edge_attr" and not facts.edges.get(need.level):
                    continue  # `edgeless-level` reports a level that has no edges
                if need.may_be_added_by and (need.removed_by or (need.level, need.key) not in anywhere):
                    yield _doubt(need)
                else:
                    by_cause[need.removed_by].append(need)
            if lacking := by_cause.pop("", None):
                keys, place = described_keys(lacking)
                problem = Problem(f"The cloud lacks {keys}.", place, path=cloud.path)
            for cause, missing in by_cause.items():
                fault = config_fault(missing, cause, config.source)
                config_faults.setdefault(fault.message, fault)
        # A split that links to another's folder may need more of its clouds.
        if problem and not (cloud.linked and (cloud.id, problem.message) in reported):
            reported.add((cloud.id, problem.message))
            yield problem
    yield from config_faults.values()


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


def _chains(split: str, scanned: ScannedDataset, config: TrainingConfig) -> list[str]:
    """A cloud that no chain reads in this run is checked for the chain of its own split."""
    listed = ["train"] * (scanned.dataset.listed and split == "train")
    return listed or chains_run_on(split, config) or [split]


def described_keys(missing: Iterable[MissingKey]) -> tuple[str, str]:
    """A clause that lists the keys with their levels and readers, and the place for the finding."""
    by_key: dict[str, dict[int, str]] = defaultdict(dict)
    for need in missing:
        by_key[need.key].setdefault(need.level, need.reader)
    clauses = (
        f"{key} at {levels_named(sorted(levels))}, which {next(iter(levels.values()))} reads"
        for key, levels in by_key.items()
    )
    return "; and ".join(clauses), place_of(sorted({level for levels in by_key.values() for level in levels}), by_key)


def config_fault(missing: list[MissingKey], cause: str, config: Path) -> Problem:
    """The fault is the config's, so it is reported once for all the clouds."""
    keys, place = described_keys(missing)
    if cause.endswith("_load_keys"):
        return Problem(f"datamodule.{cause} leaves out {keys}.", place, f"Add it to datamodule.{cause}.", path=config)
    return Problem(f"{cause} removes {keys} later.", place, "Keep the key until it has been read.", path=config)


def _doubt(need: MissingKey) -> Unknown:
    reason = (
        f"The clouds, as loaded, have no {need.key}, which {need.reader} reads. {need.may_be_added_by} may add it, "
        "but that was not checked."
    )
    remedy = (
        "Check that with `lidaraudit replay --spt CHECKOUT`. If it holds, put "
        'ignore = ["missing-key"] in lidaraudit.toml, and run this again'
    )
    return Unknown(reason, remedy)

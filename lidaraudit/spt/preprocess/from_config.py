"""Turns a config's `pre_transform` into a `Recipe`, or says what in it is not modelled."""

import math
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from lidaraudit.errors import AuditError
from lidaraudit.spt.config.training import Step, Tiling, TrainingConfig
from lidaraudit.spt.preprocess.recipe import (
    COLOURS,
    SHAPE_COLUMNS,
    STOCK_MAX_INTENSITY,
    CutSettings,
    GraphSettings,
    GroundSettings,
    ReaderSettings,
    Recipe,
    VoxelSettings,
)
from lidaraudit.spt.transforms import bind
from lidaraudit.spt.transforms.base import Parameters, RefusedError, Transform, UnmodelledError, listed
from lidaraudit.spt.transforms.graph import EDGE_OFFSETS
from lidaraudit.spt.transforms.preprocessing import GroundElevation

MAX_NEIGHBOURS = 1000  # stock configs ask for 50 at most, and FRNN itself is not made for more

_PARTITION, _GRAPH = "CutPursuitPartition", "RadiusHorizontalGraph"
_REQUIRED = ("GridSampling3D", "KNN", "AdjacencyGraph", _PARTITION, _GRAPH)
# Each modelled step, with the steps that must come before it.
_AFTER = {
    "GridSampling3D": (),
    "KNN": ("GridSampling3D",),
    "PointFeatures": ("KNN",),
    "GroundElevation": ("GridSampling3D",),
    "RoomPosition": ("GridSampling3D",),
    "AdjacencyGraph": ("KNN",),
    "ConnectIsolated": ("AdjacencyGraph",),
    "AddKeysTo": ("GridSampling3D",),
    _PARTITION: ("AdjacencyGraph",),
    "SegmentFeatures": (_PARTITION,),
    _GRAPH: (_PARTITION,),
}
_LEARNED = ("PretrainedCNN", "GreedyContourPriorPartition")
_WITHOUT_EFFECT = ("DataTo", "NAGTo", "SaveNodeIndex", "NAGSaveNodeIndex")
_SKELETON_KEYS = {"pos", "super_index", "sub", "edge_index", "y", "node_size"}
_FROM_READER = ("rgb", "intensity")
_START_PGEOF = {"linearity", "planarity", "scattering", "verticality", "normal"}  # in SPT 2, no other key does


def recipe_for(
    config: TrainingConfig,
    generation: int,
    harmless: Collection[str] = (),
    *,
    squared_distances: bool = True,
    label_ids: Sequence[int] | None = None,
    num_classes: int | None = None,
    scale: float | Sequence[float] = 1.0,
    dropped_codes: Collection[int] = (),
) -> Recipe | str:
    """The recipe, or a sentence that says why there is none.

    The last four tell what the dataset's reader does: the training id of each class code, how many classes there
    are, the factor on positions (or one for each axis), and the codes whose points it drops. The first two of these
    are the config's when they are None.
    """
    label_ids = config.label_map if label_ids is None else label_ids
    classes = num_classes or config.num_classes or max(label_ids or (0,))
    x, y, z = map(float, scale if isinstance(scale, Sequence) else (scale,) * 3)
    reader = ReaderSettings(
        label_ids=tuple(map(int, label_ids)) if label_ids and classes > 0 else None,
        num_classes=classes,
        scale=(x, y, z),
        dropped_codes=tuple(sorted(set(dropped_codes))),
        max_intensity=config.max_intensity or STOCK_MAX_INTENSITY,
    )
    try:
        learned = config.partition_stage or any(step.name in _LEARNED for step in config.pre_transform)
        _require(not learned, "it is EZ-SP's, whose partition is learned")
        steps, features = _modelled_steps(config.pre_transform, generation, harmless)
        cuts = _cuts(steps[_PARTITION])
        voxels = _voxels(steps, features, config.pre_transform, reader)
        graphs = _graphs(steps[_GRAPH], len(cuts))
    except UnmodelledError as reason:
        return f"The pre_transform cannot be modelled: {reason}."
    except AuditError as error:
        return f"In pre_transform, {error}"
    return Recipe(generation, reader, config.tiling or Tiling(), voxels, cuts, graphs, squared_distances)


def _modelled_steps(
    written: Sequence[Step], generation: int, harmless: Collection[str]
) -> tuple[dict[str, Transform], list[str]]:
    """The steps that shape the skeleton, by name, and the features that the partition reads."""
    steps: dict[str, Transform] = {}
    features: list[str] = []
    made = set(_FROM_READER)
    for each in written:
        step, name = bind(each, generation, harmless), each.name
        if step is None or _has_no_effect(step, partitioned=_PARTITION in steps):
            continue
        if name not in _AFTER:
            _require(name in harmless, f"lidaraudit has no model of {name}")
            continue
        _require(name not in steps or name == "AddKeysTo", f"it has {name} twice")
        for earlier in _AFTER[name]:
            _require(earlier in steps, f"{name} does not follow {earlier}")
        _require(_PARTITION not in steps or _PARTITION in _AFTER[name], f"{name} follows {_PARTITION}")
        steps[name] = step
        if name == "AddKeysTo":
            features += _added_features(step, made)
        elif name == "GroundElevation" and step["verticality_threshold"]:
            _require("verticality" in made, f"{name} reads verticality, which no earlier step makes")
        elif name == "SegmentFeatures" and step["strict"]:
            wanted = _attributes(step)
            missing = {*wanted["mean_keys"], *wanted["std_keys"]} - made
            _require(not missing, f"{name} is strict, and no step makes {', '.join(sorted(missing))}")
        made |= _features_made(step)
    _require(bool(written), "the config has none")
    for name in _REQUIRED:
        _require(name in steps, f"it has no {name}")
    return steps, features


def _has_no_effect(step: Transform, *, partitioned: bool) -> bool:
    if step.name == "NAGRemoveKeys":
        return partitioned and _SKELETON_KEYS.isdisjoint(step.names("keys"))
    return step.name in _WITHOUT_EFFECT


def _added_features(step: Transform, made: set[str]) -> list[str]:
    keys = step.names("keys")
    _require(step["to"] == "x", f"AddKeysTo writes to {step['to']}, not to x")
    for key in keys:
        _require(key in made, f"the partition reads {key}, which the dataset's reader may give")
        _require(step["strict"] or key not in (*_FROM_READER, *COLOURS), f"AddKeysTo is not strict about {key}")
    if step.flag("delete_after"):
        made -= set(keys)
    return keys


def _features_made(step: Transform) -> set[str]:
    if step.name == "PointFeatures":
        keys = set(_attributes(step)["keys"]) & {*SHAPE_COLUMNS, *COLOURS, "density"}
        if step.generation == 2 and not keys & _START_PGEOF:
            keys -= set(SHAPE_COLUMNS)
        return keys if step.flag("overwrite") else keys - {"normal"}  # readers have normals of their own
    if step.name == "RoomPosition":
        return set() if step.flag("elevation") else {"pos_room"}
    return {"elevation"} if isinstance(step, GroundElevation) and step.fits else set()


def _voxels(
    steps: Mapping[str, Transform], features: Sequence[str], written: Sequence[Step], reader: ReaderSettings
) -> VoxelSettings:
    grid, knn, adjacency = steps["GridSampling3D"], steps["KNN"], steps["AdjacencyGraph"]
    _require(grid["mode"] == "mean", "GridSampling3D keeps a random point of each voxel")
    _require(not reader.label_ids or "y" in grid.names("hist_key"), "GridSampling3D makes no histograms of y")
    for name in ("oversample", "self_is_neighbor", "save_as_csr"):
        _require(not knn.flag(name), f"KNN has {name}")
    shapes = steps.get("PointFeatures") or Parameters("", {"k_min": 1, "k_step": -1, "k_min_search": 1}, 0)
    _require(shapes["add_self_as_neighbor"] in (None, True), "PointFeatures leaves each voxel out of its neighbours")
    _require(shapes.integer("k_step") != 0, "PointFeatures has k_step=0")
    reduce = steps[_PARTITION].params.get("edge_reduce", "mean")
    _require(reduce in ("mean", "add", "sum", "min", "max"), f"{_PARTITION} has edge_reduce={reduce}")
    ground, isolated = steps.get("GroundElevation"), steps.get("ConnectIsolated")
    given = next((step.params for step in written if step.name == "GroundElevation"), {})
    k = knn.integer("k", 1, MAX_NEIGHBOURS)
    return VoxelSettings(
        size=_above_zero(grid, "size"),
        knn=k,
        knn_r=_above_zero(knn, "r_max"),
        features=tuple(features),
        k_min=shapes.integer("k_min", 1),
        k_step=shapes.integer("k_step"),
        k_min_search=shapes.integer("k_min_search", 1),
        ground=_ground(ground, given, "elevation" in features) if isinstance(ground, GroundElevation) else None,
        k_adjacency=adjacency.integer("k", 1, k),
        w_adjacency=adjacency.number("w"),
        k_isolated=isolated.integer("k", 1, MAX_NEIGHBOURS) if isolated else 0,
        edge_reduce="add" if reduce == "sum" else reduce,
    )


def _ground(step: GroundElevation, written: Mapping[str, Any], needed: bool) -> GroundSettings | None:
    _attributes(step)
    _require(step["model"] != "mlp" or not needed, "GroundElevation trains a network, which differs on every run")
    if not step.fits or step["model"] == "mlp":
        return None
    defaults = {"random_state": 0, "residual_threshold": 1e-3, "k": 3, "r_max": 1}
    model, low = Parameters(step.name, {**defaults, **step.params}, step.generation), step.candidates(written)
    return GroundSettings(
        model=step["model"],
        threshold=low.threshold,
        grid=low.grid,
        verticality=step["verticality_threshold"],
        scale=_above_zero(step, "scale") if needed else 1.0,
        random_state=model.integer("random_state", 0, 2**32 - 1),
        residual_threshold=model.number("residual_threshold"),
        k=model.integer("k", 2, MAX_NEIGHBOURS),
        r_max=_above_zero(model, "r_max"),
    )


def _cuts(step: Transform) -> tuple[CutSettings, ...]:
    names, levels = ("regularization", "spatial_weight", "cutoff"), len(listed(step["regularization"]))
    _require(levels > 0, f"{step.name} has no level")
    for name in names:
        if isinstance(step[name], list | tuple) and len(step[name]) != levels:
            raise step.wrong(name, f"one value or, like regularization, {levels}")
    return tuple(
        CutSettings(
            regularization=_above_zero(level, "regularization"),
            spatial_weight=level.number("spatial_weight"),
            cutoff=level.integer("cutoff", 0),
            iterations=level.integer("iterations", 1, 10_000),
            k_adjacency=level.integer("k_adjacency", 1, MAX_NEIGHBOURS),
            parallel=level.flag("parallel"),
        )
        for level in _by_level(step, names, levels)
    )


def _graphs(step: Transform, levels: int) -> tuple[GraphSettings, ...]:
    _require(set(EDGE_OFFSETS) <= set(_attributes(step)["keys"]), f"{step.name} lacks a key that SPT insists on")
    names = ("gap", "k_min", "k_max", "cycles", "chunk_size", "se_ratio", "se_min", "margin")
    return tuple(
        GraphSettings(
            gap=level.number("gap"),
            k_min=level.integer("k_min", 1, MAX_NEIGHBOURS),
            k_max=level.integer("k_max", 1, MAX_NEIGHBOURS),
            cycles=level.integer("cycles", 1, 1000),
        )
        for level in _by_level(step, names, levels)
    )


def _by_level(step: Transform, names: Sequence[str], levels: int) -> list[Parameters]:
    """The step's parameters at each level. Those in `names` may be lists."""
    lists = {name: step[name] for name in names if isinstance(step[name], list | tuple)}
    for name, values in lists.items():
        if len(values) < levels:
            raise step.wrong(name, f"one value, or one for each of the {levels} levels")
    chosen = ({name: values[level] for name, values in lists.items()} for level in range(levels))
    return [Parameters(step.name, {**step.params, **values}, step.generation) for values in chosen]


def _attributes(step: Transform) -> dict[str, Any]:
    try:
        return step.attributes("3" if step.generation == 3 else "2.1")
    except (RefusedError, TypeError):
        raise UnmodelledError(f"SPT could not build {step.name} from its parameters") from None


def _above_zero(step: Parameters, name: str) -> float:
    if not 0 < step.number(name) < math.inf:
        raise step.wrong(name, "a number above 0")
    return step.number(name)


def _require(condition: object, reason: str) -> None:
    if not condition:
        raise UnmodelledError(reason)

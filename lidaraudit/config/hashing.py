"""Work out the name of SPT's hash folder from a config's `pre_transform`.

The name is the MD5 of the built transforms as Python prints them. A transform prints its attributes in the order
that its constructor sets them. Mostly these are its parameters, and the tables here hold the exceptions.
"""

# ruff: noqa: SIM905

import hashlib
import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

from lidaraudit.config.signatures import PASSED_ON, REQUIRED, SIGNATURES, Signature
from lidaraudit.config.training import Step

Attributes = dict[str, Any]

# The constructors changed twice: in the commit bd4d6fa, shortly before 2.1.0, and with EZ-SP. Newest first.
_SPT3, _SPT21, _SPT20 = "3", "2.1", "2.0"
_GROUND = SIGNATURES[2]["GroundElevation"]
_RELEASES: dict[str, dict[str, Signature]] = {
    _SPT3: SIGNATURES[3],
    _SPT21: SIGNATURES[2] | {"GroundElevation": {name: _GROUND[name] for name in SIGNATURES[3]["GroundElevation"]}},
    _SPT20: SIGNATURES[2] | {"GroundElevation": {name: _GROUND[name] for name in ("threshold", "scale")}},
}
# After 2.0, these go into `kwargs`. The old `threshold` does too, so a config for 2.0 still builds.
_GROUND_KWARGS = (*PASSED_ON["GroundElevation"], "threshold")

# These print a network or a tensor of floats, whose text depends on the installed libraries.
_NOT_MODELLED = ("PretrainedCNN", "RandomAnisotropicScale")


def _table(rows: dict[str, str]) -> dict[str, list[str]]:
    return {name: attributes.split() for names, attributes in rows.items() for name in names.split()}


_NOT_PRINTED = _table(
    {
        "AddKeysTo NAGAddKeysTo RemoveKeys NAGRemoveKeys": "strict",
        "NAGPropagatePointInstances NAGSelectByKey SegmentFeatures": "strict",
        "CutPursuitPartition": "parallel verbose",
        "GreedyContourPriorPartition": "sharding verbose",
        "GridSampling3D": "size hist_key hist_size inplace verbose",
        "KNN": "verbose",
        "QuantizePointCoordinates": "size",
        "RadiusHorizontalGraph": "chunk_size",
    }
)
_PRINTED_FIRST = _table(
    {
        "ColorAutoContrast ColorDrop ColorNormalize NAGColorAutoContrast NAGColorDrop NAGColorNormalize": "x_idx",
        "GreedyContourPriorPartition": """spatial_weight edge_weight_mode d_0 edge_reduce k w_adjacency max_iterations
            feature_fusion""",
        "GridSampling3D QuantizePointCoordinates": "grid_size quantize_coords allow_negative_coords mode bins",
        "RadiusHorizontalGraph": "k_max",
        "SampleKHopSubgraphs SampleRadiusSubgraphs": "i_level k by_size by_class use_batch disjoint",
        "SampleRecursiveMainXYAxisTiling": "steps",
        "SampleXYTiling": "tiling",
    }
)

# What a null list of features stands for.
_SHAPE = "linearity planarity scattering verticality curvature normal".split()
_EXTENT = "length surface volume".split()
_LOG_EXTENT = "log_length log_surface log_volume log_size".split()
_POINT = [*_SHAPE, *_EXTENT, *"rgb hsv lab intensity density elevation pos_room".split()]
_SUBEDGE = "mean_off std_off mean_dist".split()
_VERTICAL = [*_LOG_EXTENT, "centroid_dir", "centroid_dist", "normal_angle"]
_HORIZONTAL = [*_VERTICAL, *_SUBEDGE, "angle_source", "angle_target"]

# SPT 3 reads these names of types. The defaults are types already, in every release.
_DEFAULT_TYPES = {"torch.float": "torch.float32", "torch.long": "torch.int64"}
_FLOAT_BITS = {"half": 16, "float16": 16, "float": 32, "float32": 32, "double": 64, "float64": 64}


class _RefusedError(Exception):
    """This release could not build the step. Another one may."""


def spt_hashes(steps: Sequence[Step]) -> tuple[str, ...]:
    """The names that SPT would give the hash folder: one for each release that can build the steps, newest first.

    Empty when they cannot be known, as with a user's own transform or parameter, or an unset value.
    """
    hashes = []
    try:
        if not steps or not all(map(_is_modelled, steps)):
            return ()
        for release in _RELEASES:
            with suppress(_RefusedError):
                lines = ",\n".join(f"  {_printed(step, release)}" for step in steps)
                hashes.append(hashlib.md5(f"Compose([\n{lines}\n])".encode(), usedforsecurity=False).hexdigest())
    except (ArithmeticError, LookupError, RecursionError, TypeError, ValueError):
        # The other releases' names alone would suggest that this release's folder is stale.
        return ()
    return tuple(dict.fromkeys(hashes))


def _is_modelled(step: Step) -> bool:
    return step.name not in _NOT_MODELLED and _is_plain([*step.lparams, *step.params.values()])


def _is_plain(value: Any) -> bool:
    """Whether SPT prints the value as we do. Hydra may build an object from a mapping, and a set has no fixed order."""
    if type(value) is list:
        return all(map(_is_plain, value))
    if type(value) is str:
        return value != "???" and "<" not in value  # torch_geometric cuts text between angle brackets.
    return value is None or type(value) in (bool, int, float)


def _printed(step: Step, release: str) -> str:
    attributes = _arguments(step, release)
    if constructor := _CONSTRUCTORS.get(step.name):
        attributes |= constructor(attributes, release)
    order = dict.fromkeys([*_PRINTED_FIRST.get(step.name, ()), *attributes])
    shown = [name for name in order if name in attributes and name not in _NOT_PRINTED.get(step.name, ())]
    return f"{step.name}({', '.join(f'{name}={attributes[name]}' for name in shown)})"


def _arguments(step: Step, release: str) -> Attributes:
    """Every parameter by name. Unlike `bind`, this keeps 1e6 a float, since 1000000 has another hash."""
    _require(step.name in _RELEASES[release])
    signature = _RELEASES[release][step.name]
    placed = dict(zip(signature, step.lparams, strict=False))
    _require(len(placed) == len(step.lparams) and placed.keys().isdisjoint(step.params))
    arguments = signature | placed | {name: value for name, value in step.params.items() if name in signature}
    _require(all(value is not REQUIRED for value in arguments.values()))
    others = {name: value for name, value in step.params.items() if name not in signature}
    if step.name == "GroundElevation" and release != _SPT20:
        _require(all(name in _GROUND_KWARGS for name in others))
        return arguments | {"kwargs": others}
    _require(not others)
    return arguments


def _require(condition: object) -> None:
    if not condition:
        raise _RefusedError


def _listed(value: Any, single: type = str) -> Any:
    return [value] if isinstance(value, single) else value


def _features(value: Any, default: Sequence[str] = ()) -> tuple[str, ...]:
    names = _listed(value) if isinstance(value, str | list) else default
    _require(all(isinstance(name, str) for name in names))
    return tuple(sorted(set(names)))


def _tensor(values: list[int]) -> str:
    """A few indices as torch prints them, padded to one width. It would break a longer line."""
    if not 0 < len(values) <= 10 or not all(type(value) is int and 0 <= value < 1000 for value in values):
        raise ValueError("not modelled")
    return f"tensor([{', '.join(str(value).rjust(len(str(max(values)))) for value in values)}])"


def _device(given: Attributes, release: str) -> Attributes:
    """Only checks: a bare number, for one, means another device on another machine."""
    _require(re.fullmatch(r"(cpu|cuda|mps)(:(0|[1-9][0-9]?))?", given["device"]))
    return {}


def _cast(given: Attributes, release: str) -> Attributes:
    types = _DEFAULT_TYPES | {name: f"torch.float{n}" if release == _SPT3 else name for name, n in _FLOAT_BITS.items()}
    return {name: types[given[name]] for name in ("fp_dtype", "int_dtype")}


def _voxels(given: Attributes, release: str) -> Attributes:
    keys = [] if given["hist_key"] is None else _listed(given["hist_key"])
    sizes = [] if given["hist_size"] is None else _listed(given["hist_size"], int)
    _require(isinstance(keys, list) and isinstance(sizes, list))
    return {"grid_size": given["size"], "bins": dict(zip(keys, sizes, strict=True))}


def _ground(given: Attributes, release: str) -> Attributes:
    """Only checks, since they tell which releases can take the same `lparams`."""
    if release != _SPT20:
        _require(given["verticality_threshold"] is None or 0 < given["verticality_threshold"] < 1)
        _require(given["xy_grid"] is None or given["xy_grid"] > 0)
        _require(given["model"] in ("ransac", "knn", "mlp"))
    return {}


def _contour_prior(given: Attributes, release: str) -> Attributes:
    reg, sizes = given["reg"], given["min_size"]
    levels = next((len(value) for value in (sizes, reg) if isinstance(value, list)), 1)
    reg = [reg] * levels if isinstance(reg, int | float) else reg
    sizes = [sizes] * levels if isinstance(sizes, int) else sizes
    _require(isinstance(reg, list) and isinstance(sizes, list) and len(reg) == len(sizes))
    return {"feature_fusion": "CatFusion()", "reg": reg, "min_size": sizes}


def _segment_features(given: Attributes, release: str) -> Attributes:
    base = _SHAPE + _LOG_EXTENT + (_EXTENT if release == _SPT3 else [])
    defaults = {"keys": base, "mean_keys": _POINT, "std_keys": _POINT}
    return {name: _features(given[name], default) for name, default in defaults.items()}


def _radius_graph(given: Attributes, release: str) -> Attributes:
    _require(all(k > 0 for k in (given["k_min"] if isinstance(given["k_min"], list) else [given["k_min"]])))
    return {"keys": _features(given["keys"], _SUBEDGE)}


def _instance_graph(given: Attributes, release: str) -> Attributes:
    return {name: str.lower(given[name]) for name in ("adjacency_mode", "centroid_mode")}


def _columns(given: Attributes, release: str) -> Attributes:
    _require(given["key"] is not None)
    return {} if release == _SPT3 or given["idx"] is None else {"idx": _tensor(_listed(given["idx"], int))}


def _xy_tiling(given: Attributes, release: str) -> Attributes:
    return {"tiling": _tensor([given["tiling"]] * 2 if isinstance(given["tiling"], int) else given["tiling"])}


# For each transform that changes its arguments, the attributes that it sets instead.
_CONSTRUCTORS: dict[str, Callable[[Attributes, str], Attributes]] = {
    **dict.fromkeys(("AddKeysTo", "NAGAddKeysTo"), lambda given, _: {"keys": _listed(given["keys"])}),
    **dict.fromkeys(("Cast", "NAGCast"), _cast),
    **dict.fromkeys(("DataTo", "NAGTo"), _device),
    **dict.fromkeys(("RemoveKeys", "NAGRemoveKeys"), lambda given, _: {"keys": _features(given["keys"])}),
    **dict.fromkeys(
        ("SaveNodeIndex", "NAGSaveNodeIndex"), lambda given, _: {"key": "node_id"} if given["key"] is None else {}
    ),
    **dict.fromkeys(
        ("DropoutColumns", "NAGDropoutColumns", "NAGDropoutRows", "NAGJitterKey"),
        lambda given, release: {"key": _listed(given["key"])} if release == _SPT3 else {},
    ),
    "DelaunayHorizontalGraph": lambda given, _: {"keys": _features(given["keys"], _SUBEDGE)},
    "GreedyContourPriorPartition": _contour_prior,
    "GridSampling3D": _voxels,
    "GroundElevation": _ground,
    "OnTheFlyHorizontalEdgeFeatures": lambda given, _: {"keys": _features(given["keys"], _HORIZONTAL)},
    "OnTheFlyInstanceGraph": _instance_graph,
    "OnTheFlyVerticalEdgeFeatures": lambda given, _: {"keys": _features(given["keys"], _VERTICAL)},
    "PointFeatures": lambda given, _: {"keys": _features(given["keys"], _POINT)},
    "QuantizePointCoordinates": lambda given, _: {"grid_size": given["size"]},
    "RadiusHorizontalGraph": _radius_graph,
    "RandomTiltAndRotate": lambda given, _: {name: float(abs(angle)) for name, angle in given.items()},
    "SampleXYTiling": _xy_tiling,
    "SegmentFeatures": _segment_features,
    "SelectColumns": _columns,
}

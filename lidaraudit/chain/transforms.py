"""Each of SPT's on-device transforms, as the actions that it takes on a skeleton."""

from collections.abc import Callable, Iterator

from lidaraudit.chain import actions
from lidaraudit.chain.actions import Action, Raise
from lidaraudit.chain.batches import Setting
from lidaraudit.chain.centres import CentreDraw
from lidaraudit.chain.crops import MAX_RADIUS, Copies, Crop, HopCrop, RadiusCrop
from lidaraudit.chain.params import Params, listed
from lidaraudit.chain.sizes import MAX_BOUND, Quota
from lidaraudit.chain.weights import Weights

EDGE_FEATURES = "OnTheFlyHorizontalEdgeFeatures"
MAX_CROPS = 100_000

Translation = Callable[[Params, Setting], Iterator[Action]]
TRANSLATIONS: dict[str, Translation] = {}

_OUT_OF_RANGE = Raise("IndexError: list index out of range")
_LIST_COMPARED = {
    "NAGRestrictSize": "'>' not supported between instances of 'int' and 'list'",
    "SampleEdges": "'<' not supported between instances of 'list' and 'int'",
}


class UnmodelledError(Exception):
    """The skeleton cannot tell what this step does. The message says why."""


def translates(name: str) -> Callable[[Translation], Translation]:
    return lambda translation: TRANSLATIONS.setdefault(name, translation)


def _no_level(level: int) -> Raise:
    return Raise(f"AssertionError: Level {level} is out of range")


@translates("NodeSize")
def _node_size(params: Params, setting: Setting) -> Iterator[Action]:
    yield actions.RecordSizes(max(params.integer("low", -1), 0))


@translates("SampleSubNodes")
def _sub_nodes(params: Params, setting: Setting) -> Iterator[Action]:
    low, high = params.integer("low"), params.integer("high")
    quota = Quota(params.integer("n_min"), params.integer("n_max", most=MAX_BOUND))
    if low == high and setting.rules.skips_equal_sub_levels:
        return
    if params["mask"] is not None:
        raise UnmodelledError("its mask picks among the nodes")
    if low < 0:
        raise UnmodelledError("it samples the points of the raw tile")
    if not setting.bottom <= low < high <= setting.top:
        yield Raise(f"AssertionError: the clouds, as loaded, have no levels {low} and {high} to sample between")
    elif not 0 <= quota.n_min <= quota.n_max:
        yield Raise("AssertionError: 0 <= n_min <= n_max")
    elif (low, high) == (0, 1) and quota.n_min > 0:
        yield actions.ShrinkSuperpoints(quota)
    else:
        yield actions.SampleDescendants(low, high, quota)


def _weights(params: Params, setting: Setting) -> Weights:
    return Weights(params.flag("by_size"), params.flag("by_class") and setting.has_labels)


def _crop(params: Params, setting: Setting, shape: Callable[[CentreDraw, bool], Crop]) -> Iterator[Action]:
    if params["i_level"] is None or params.integer("k", most=MAX_CROPS) <= 0:
        return
    level = params.integer("i_level")
    if not setting.bottom <= level <= setting.top:
        if level != -1 and not setting.rules.clamps_crop_level:
            yield Raise(f"ValueError: Invalid i_level: {level}")
            return
        level = setting.top
    if level == 0:
        raise UnmodelledError("it crops voxels (i_level=0), and only superpoints are replayed")
    draw = CentreDraw(level, params["k"], _weights(params, setting), params.flag("use_batch"))
    yield shape(draw, params.flag("disjoint"))


@translates("SampleRadiusSubgraphs")
def _radius_crop(params: Params, setting: Setting) -> Iterator[Action]:
    def shape(draw: CentreDraw, disjoint: bool) -> Crop:
        copies = setting.rules.copies_when_uncropped
        if (params["r"] is None and not copies) or params.number("r") <= 0:
            return Copies(draw, disjoint) if disjoint and copies else Crop(draw, disjoint)
        nearest = params.integer("k_max", 1) if "k_max" in params.step.params else None
        return RadiusCrop(draw, disjoint, min(params.number("r"), MAX_RADIUS), nearest, params.flag("cylindrical"))

    return _crop(params, setting, shape)


@translates("SampleKHopSubgraphs")
def _hop_crop(params: Params, setting: Setting) -> Iterator[Action]:
    def shape(draw: CentreDraw, disjoint: bool) -> Crop:
        if not setting.rules.copies_when_uncropped and (params["hops"] is None or params.integer("hops") < 0):
            return Crop(draw, disjoint)
        return HopCrop(draw, disjoint, params.integer("hops"))

    return _crop(params, setting, shape)


@translates("SampleSegments")
def _segments(params: Params, setting: Setting) -> Iterator[Action]:
    ratios = listed(params["ratio"])
    if not all(isinstance(ratio, int | float) and 0 <= ratio < 1 for ratio in ratios):
        raise params.wrong("ratio", "at least 0 and below 1")
    if not isinstance(params["ratio"], list):
        ratios *= setting.top
    if len(ratios) < setting.top:
        yield _OUT_OF_RANGE
        return
    for level in range(setting.top, 0, -1):
        if ratios[level - 1] > 0:
            yield actions.DropNodes(level, ratios[level - 1], _weights(params, setting))


def _per_level(params: Params, setting: Setting, *bounds: int | list[int]) -> dict[int, tuple[int, ...]] | Raise:
    """A step's bounds at each level that it names."""
    levels, lists = params.levels(setting.bottom, setting.top), any(isinstance(each, list) for each in bounds)
    if lists and (not setting.rules.takes_bound_lists or isinstance(params["level"], int)):
        return Raise(f"TypeError: {_LIST_COMPARED[params.step.name]}")
    columns = [each if isinstance(each, list) else [each] * len(levels) for each in bounds]
    by_level = dict(enumerate(zip(*columns, strict=False), levels.start))
    if isinstance(params["level"], int) and levels.start < setting.bottom:
        return _no_level(levels.start)
    if max(by_level, default=0) > setting.top:
        return _OUT_OF_RANGE
    return {level: values for level, values in by_level.items() if level >= setting.bottom}


@translates("NAGRestrictSize")
def _restrict_size(params: Params, setting: Setting) -> Iterator[Action]:
    caps = _per_level(params, setting, params.bounds("num_nodes"), params.bounds("num_edges"))
    if isinstance(caps, Raise):
        yield caps
        return
    for level, (nodes, edges) in caps.items():
        if nodes > 0:
            yield actions.CapNodes(level, nodes)
        if edges > 0 and level > 0:
            yield actions.CapEdges(level, edges)


@translates("SampleEdges")
def _sample_edges(params: Params, setting: Setting) -> Iterator[Action]:
    bounds = _per_level(params, setting, params.bounds("n_min", MAX_BOUND), params.bounds("n_max", MAX_BOUND))
    if isinstance(bounds, Raise):
        yield bounds
        return
    if setting.rules.samples_edges_by_top_bounds and setting.top not in bounds:
        return
    for level, (n_min, n_max) in bounds.items():
        if level > 0 and min(n_min, n_max) >= 0:
            valid = n_min <= n_max
            yield (
                actions.SampleOutgoing(level, Quota(n_min, n_max)) if valid else Raise("AssertionError: n_min > n_max")
            )


@translates(EDGE_FEATURES)
def _edge_features(params: Params, setting: Setting) -> Iterator[Action]:
    return map(actions.MirrorEdges, range(1, setting.top + 1))


@translates("NAGAddSelfLoops")
def _self_loops(params: Params, setting: Setting) -> Iterator[Action]:
    return map(actions.AddLoops, range(1, setting.top + 1))


def _names(value: object) -> set[str]:
    return {name for name in listed(value) if isinstance(name, str)}


def _keys_if_positive(parameter: str) -> Callable[[Params], set[str]]:
    def changed(params: Params) -> set[str]:
        idle = all(isinstance(each, int | float) and each <= 0 for each in listed(params[parameter]))
        return set() if idle else _names(params["key"])

    return changed


_INERT = """NAGCast NAGTo NAGColorAutoContrast NAGColorDrop NAGColorNormalize NAGPropagatePointInstances
NAGSaveNodeIndex OnTheFlyInstanceGraph OnTheFlyVerticalEdgeFeatures"""

VALUE_STEPS: dict[str, Callable[[Params], set[str]]] = {
    **dict.fromkeys(_INERT.split(), lambda params: set()),
    "CenterPosition": lambda params: {"pos"},
    "RandomAnisotropicScale": lambda params: {"pos"} if any(listed(params["delta"])) else set(),
    "RandomAxisFlip": lambda params: {"pos"} if params["p"] else set(),
    "RandomTiltAndRotate": lambda params: {"pos"} if params["phi"] else set(),
    "NAGJitterKey": _keys_if_positive("sigma"),
    "NAGDropoutColumns": _keys_if_positive("p"),
    "NAGDropoutRows": _keys_if_positive("p"),
    "NAGAddKeysTo": lambda params: _names(params["to"]) | (_names(params["keys"]) if params["delete_after"] else set()),
    "NAGRemoveKeys": lambda params: _names(params["keys"]),
    "QuantizePointCoordinates": lambda params: {"sub"} if params.number("size") > 0 else set(),
}
"""The steps that leave the skeleton alone, each with the keys that it changes or removes."""

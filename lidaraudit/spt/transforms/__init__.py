"""SPT's transforms, one class each, and how a step of a config is matched with its class.

Every module of this package is imported, so a new class needs no entry anywhere else.
"""

import importlib
import pkgutil
from collections.abc import Collection
from contextlib import suppress
from typing import Any

from lidaraudit.errors import AuditError
from lidaraudit.spt.config.training import Step
from lidaraudit.spt.transforms.base import REQUIRED, TRANSFORMS, ForeignTransform, Signature, Transform
from lidaraudit.wording import did_you_mean

for _module in pkgutil.iter_modules(__path__):
    importlib.import_module(f"{__name__}.{_module.name}")

# People write a million as 1e6, which YAML reads as a float.
_COUNTS = frozenset(
    """axis chunk_size cutoff cycles high hist_size hops i_level iterations k k_adjacency k_max k_min k_min_search
    k_step level low n_max n_min num_classes num_edges num_nodes se_min""".split()  # noqa: SIM905
)
# SPT looks here for a name that it does not define. The parameters vary with the torch_geometric release.
TORCH_GEOMETRIC = frozenset(
    """AddGPSE AddLaplacianEigenvectorPE AddMetaPaths AddRandomMetaPaths AddRandomWalkPE AddRemainingSelfLoops
    AddSelfLoops Cartesian Center Compose ComposeFilters Constant Delaunay Distance FaceToEdge FeaturePropagation
    FixedPoints GCNNorm GDC GenerateMeshNormals GridSampling HalfHop IndexToMask KNNGraph LaplacianLambdaMax
    LargestConnectedComponents LineGraph LinearTransformation LocalCartesian LocalDegreeProfile MaskToIndex
    NodePropertySplit NormalizeFeatures NormalizeRotation NormalizeScale OneHotDegree Pad PointPairFeatures Polar
    RadiusGraph RandomFlip RandomJitter RandomLinkSplit RandomNodeSplit RandomRotate RandomScale RandomShear
    RandomTranslate RemoveDuplicatedEdges RemoveIsolatedNodes RemoveSelfLoops RemoveTrainingClasses RootedEgoNets
    RootedRWSubgraph SIGN SVDFeatureReduction SamplePoints Spherical TargetIndegree ToDense ToDevice ToSLIC
    ToSparseTensor ToUndirected TwoHop VirtualNode""".split()  # noqa: SIM905
)


class UnknownTransformError(AuditError):
    """SPT could not build the step: it lacks the transform or a parameter, or the arguments do not fit."""


def signature_of(name: str, generation: int) -> Signature | None:
    """None when that generation of SPT has no such transform."""
    return TRANSFORMS[name].signature(generation) if name in TRANSFORMS else None


def bind(step: Step, generation: int, harmless: Collection[str] = ()) -> Transform | None:
    """The step's transform, with every parameter by name, defaults included.

    `harmless` names the user's own transforms, which give None, and their own parameters (`param` or
    `Transform.param`), which are dropped. A transform of torch_geometric comes back as it was written.
    """
    signature = signature_of(step.name, generation)
    if signature is None:
        if step.name in harmless:
            return None
        if step.name in TORCH_GEOMETRIC:
            return ForeignTransform(step.name, step.params, generation)
        names = [name for name in TRANSFORMS if signature_of(name, generation) is not None]
        raise UnknownTransformError(
            f"SPT {generation} has no transform {step.name}.{did_you_mean(step.name, names)}{_declare(step.name)}"
        )

    known = [*signature, *TRANSFORMS[step.name].passed_on]
    for name in step.params:
        if name not in known and name not in harmless and f"{step.name}.{name}" not in harmless:
            raise UnknownTransformError(
                f"{step.name} has no parameter {name} in SPT {generation}.{did_you_mean(name, known)}"
                f"{_declare(f'{step.name}.{name}')}"
            )
    if len(step.lparams) > len(signature):
        raise UnknownTransformError(
            f"{step.name} takes {len(signature)} parameters in SPT {generation}, but lparams has {len(step.lparams)}."
        )
    placed = dict(zip(signature, step.lparams, strict=False))
    if twice := [name for name in placed if name in step.params]:
        raise UnknownTransformError(f"{step.name} is given {twice[0]} twice, in params and in lparams.")

    params = signature | placed | {name: value for name, value in step.params.items() if name in known}
    if missing := [name for name, value in params.items() if value is REQUIRED]:
        raise UnknownTransformError(f"{step.name} needs the parameter {missing[0]}.")
    params = {name: whole(value) if name in _COUNTS else value for name, value in params.items()}
    return TRANSFORMS[step.name](step.name, params, generation)


def bind_loosely(step: Step, generation: int) -> Transform:
    """As `bind`, but it never raises. A step that SPT could not build keeps its parameters as written."""
    with suppress(UnknownTransformError):
        if transform := bind(step, generation, harmless=step.params):
            return transform
    return TRANSFORMS.get(step.name, ForeignTransform)(step.name, step.params, generation)


def whole(value: Any) -> Any:
    """The value, with a float that has no fraction, or a list of them, turned into integers."""
    if isinstance(value, list | tuple):
        return [whole(item) for item in value]
    return int(value) if isinstance(value, float) and value.is_integer() else value


def _declare(name: str) -> str:
    return (
        f" If it is your own, replay it with --spt or, if it neither selects nor moves nodes, pass --harmless {name}."
    )

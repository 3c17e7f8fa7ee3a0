"""Match a step of a config with the transform that SPT would build from it."""

from collections.abc import Collection
from typing import Any

from lidaraudit.config.signatures import PASSED_ON, REQUIRED, SIGNATURES, TORCH_GEOMETRIC
from lidaraudit.config.training import Step
from lidaraudit.errors import AuditError
from lidaraudit.spelling import did_you_mean

# People write a million as 1e6, which YAML reads as a float.
_COUNTS = frozenset(
    """axis chunk_size cutoff cycles high hist_size hops i_level iterations k k_adjacency k_max k_min k_min_search
    k_step level low n_max n_min num_classes num_edges num_nodes se_min""".split()  # noqa: SIM905
)


class UnknownTransformError(AuditError):
    """SPT could not build the step: it lacks the transform or a parameter, or the arguments do not fit."""


def bind(step: Step, generation: int, harmless: Collection[str] = ()) -> Step | None:
    """The step with every parameter by name, defaults included.

    `harmless` names the user's own transforms, which give None, and their own parameters (`param` or
    `Transform.param`), which are dropped. A transform of torch_geometric comes back as it was written.
    """
    signature = SIGNATURES[generation].get(step.name)
    if signature is None:
        if step.name in harmless:
            return None
        if step.name in TORCH_GEOMETRIC:
            return step
        raise UnknownTransformError(
            f"SPT {generation} has no transform {step.name}.{did_you_mean(step.name, SIGNATURES[generation])}"
            f"{_declare(step.name)}"
        )

    known = [*signature, *PASSED_ON.get(step.name, ())]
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
    return Step(step.name, {name: whole(value) if name in _COUNTS else value for name, value in params.items()})


def whole(value: Any) -> Any:
    """The value, with a float that has no fraction, or a list of them, turned into integers."""
    if isinstance(value, list | tuple):
        return [whole(item) for item in value]
    return int(value) if isinstance(value, float) and value.is_integer() else value


def _declare(name: str) -> str:
    return (
        f" If it is your own, replay it with --spt or, if it neither selects nor moves nodes, pass --harmless {name}."
    )

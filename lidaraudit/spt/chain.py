"""Turns a split's on-device transforms into a chain that the skeleton engine can run on that split's clouds."""

from collections.abc import Collection, Sequence
from dataclasses import replace

from lidaraudit.errors import AuditError
from lidaraudit.skeleton import MASK
from lidaraudit.skeleton.batches import CloudTraits, SamplingRules
from lidaraudit.skeleton.chain import Chain, PlannedStep
from lidaraudit.skeleton.masks import SelectSide
from lidaraudit.skeleton.skeletons import Skeletons
from lidaraudit.spt.config.training import Step, TrainingConfig
from lidaraudit.spt.keys import LoadedKeys
from lidaraudit.spt.transforms import bind
from lidaraudit.spt.transforms.base import UnmodelledError
from lidaraudit.spt.transforms.splits import SELECTION, on_device_steps

RULES = {
    2: SamplingRules(
        2,
        shuffles_clouds=False,
        crops_across_clouds=True,
        includes_radius=False,
        loses_links=False,
        weighs_by_node_size=True,
    ),
    3: SamplingRules(
        3,
        shuffles_clouds=True,
        crops_across_clouds=False,
        includes_radius=True,
        loses_links=True,
        weighs_by_node_size=False,
    ),
}


def chain_for(split: str, skeletons: Skeletons, config: TrainingConfig, harmless: Sequence[str]) -> Chain:
    """Raises `AuditError` at a step that cannot be modelled and that `harmless` does not name."""
    summaries, first = skeletons.summaries, skeletons.summaries[0]
    rules = RULES[first.layout.generation]
    if config.keeps_links:
        rules = replace(rules, loses_links=False)
    keys = LoadedKeys(config, rules.generation)
    bottom = max(first.bottom, keys.bottom)
    traits = CloudTraits(
        rules,
        skeletons.top,
        bottom,
        has_labels=first.classes > 0,
        has_instances=all(each.has_instances for each in summaries) and keys.loads(bottom, "obj"),
        has_node_size=all(each.has_node_size for each in summaries) and keys.loads(1, "node_size"),
        stores_mask=any(each.mixes_validation for each in summaries),
        loads_mask=keys.loads(0, MASK),
        casts_mask=SELECTION in harmless,
        loads_raw_points=keys.loads(0, "sub"),
    )
    try:
        return _plan(on_device_steps(config, split, stores_mask=traits.stores_mask), traits, harmless)
    except AuditError as error:
        raise AuditError(f"{config.source}, on_device_{split}_transform: {error}") from error


def _plan(steps: Sequence[Step], traits: CloudTraits, harmless: Collection[str]) -> Chain:
    planned: list[PlannedStep] = []
    trusted: list[str] = []
    changed_by: dict[str, str] = {}
    for written in steps:
        transform = bind(written, traits.rules.generation, harmless)
        try:
            actions = tuple(transform.plan(traits)) if transform else ()
        except UnmodelledError as reason:
            _refuse_unless_harmless(written.name, str(reason), harmless)
            transform = None
        if transform is None:
            trusted.append(written.name)
            planned.append(PlannedStep(written.name))
            continue
        if any(isinstance(action, SelectSide) for action in actions):
            _refuse_unless_first(written.name, planned)
        trusted += [f"{written.name}.{name}" for name in written.params if name not in transform.params]
        for key in sorted(changed_by.keys() & {key for action in actions for key in action.reads(traits.rules)}):
            moved = "moves the nodes" if key == "pos" else f"changes {key}"
            _refuse_unless_harmless(changed_by[key], f"it {moved} before {written.name}", harmless)
            trusted.append(changed_by[key])
        changed_by |= dict.fromkeys(transform.changes(), written.name)
        planned.append(PlannedStep(written.name, actions, transform.apply, transform.needs_edges))
    return Chain(traits, tuple(planned), tuple(dict.fromkeys(trusted)))


def _refuse_unless_first(name: str, earlier: Sequence[PlannedStep]) -> None:
    for step in (step for step in earlier if step.actions):
        raise AuditError(
            f"{name} on {MASK} cannot be replayed after {step.name}. Put it first, or run SPT's own code with "
            "`lidaraudit replay --spt CHECKOUT`."
        )


def _refuse_unless_harmless(name: str, reason: str, harmless: Collection[str]) -> None:
    if name not in harmless:
        raise AuditError(
            f"{name} cannot be replayed: {reason}. Run SPT's own code with `lidaraudit replay --spt CHECKOUT` or, if "
            f"it cannot change which nodes are kept, pass --harmless {name}."
        )

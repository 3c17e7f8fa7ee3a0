"""The selection that tells splits apart when they share their clouds, and the chains that SPT's dataset adds it to."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence

from lidaraudit.results.findings import Place
from lidaraudit.skeleton import MASK
from lidaraudit.spt.config.training import Step, TrainingConfig
from lidaraudit.spt.transforms.base import Transform, UnmodelledError, takes
from lidaraudit.spt.transforms.lazy import actions, engine, masks, tensors

SELECTION = "NAGSelectByKey"


class NAGSelectByKey(Transform):
    """Keeps the nodes that a key marks. Only the selection of voxels by `is_val` is modelled.

    It takes only a boolean key, and SPT stores and loads booleans as integers. So it selects only for a user whose
    own code casts the key, and who says so by declaring this step harmless.
    """

    spt2 = spt3 = takes(key=None, level=0, negation=False, strict=True, delete_after=True)
    not_printed = ("strict",)

    @property
    def _is_modelled(self) -> bool:
        return self["key"] == MASK and self["level"] == 0

    def reads(self, levels: Sequence[int]) -> Iterable[Place]:
        return [(0, MASK)] if self._is_modelled and self["strict"] and 0 in levels else ()

    def removes(self, levels: Sequence[int]) -> Iterable[Place]:
        return self.reads(levels) if self["delete_after"] else ()

    def plan(self, traits: engine.CloudTraits) -> Iterator[actions.Action]:
        if not self._is_modelled:
            raise UnmodelledError(f"it selects by another key than {MASK}, or above level 0")
        if traits.casts_mask and not traits.stores_mask and not traits.bottom:
            raise UnmodelledError(f"no cloud has {MASK}, so only the user's own code can give it")
        is_loaded = traits.stores_mask and traits.loads_mask
        if traits.bottom:
            yield actions.Raise("AssertionError: Level 0 is out of range")
        elif is_loaded and traits.casts_mask:
            yield masks.SelectSide(not self.flag("negation"))
        elif self.flag("strict"):
            loaded_as = "torch.uint8" if self.generation == 3 else "torch.int64"
            yield actions.Raise(masks.NOT_BOOLEAN.format(loaded_as) if is_loaded else masks.NO_MASK)

    def apply(self, batch: tensors.TensorBatch) -> None:
        if batch.trace.chain.steps[batch.step].actions and self.flag("delete_after"):
            del batch.levels[0][MASK]


def on_device_steps(config: TrainingConfig, split: str, *, stores_mask: bool) -> tuple[Step, ...]:
    """A split's chain as SPT runs it, with the selection that its dataset class may put in front.

    Where the config does not say whether training and validation share clouds, they do if the clouds have the mask.
    """
    steps = config.chains.get(split, ())
    if split not in config.chains or any(map(selects_by_mask, steps)):
        return steps
    shared = stores_mask if config.val_mixed_in_train is None else config.val_mixed_in_train
    is_own_stage = {"train": not config.trainval, "val": not config.val_on_test, "test": False}[split]
    if shared and is_own_stage:
        return Step(SELECTION, {"key": MASK, "negation": split == "train"}), *steps
    # SPT's condition lacks brackets, so this flag makes every other stage keep the marked voxels, the test too.
    return (Step(SELECTION, {"key": MASK}), *steps) if config.test_mixed_in_val else steps


def selects_by_mask(step: Step) -> bool:
    return step.name == SELECTION and step.params.get("key", next(iter(step.lparams), None)) == MASK

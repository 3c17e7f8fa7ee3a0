"""The selection by `is_val`, for clouds that hold training and validation points together."""

from collections.abc import Set
from dataclasses import dataclass, replace
from typing import ClassVar

from lidaraudit.skeleton import MASK
from lidaraudit.skeleton.actions import HIERARCHY_KEYS, Action
from lidaraudit.skeleton.batches import Batches, SamplingRules, VoxelCounts
from lidaraudit.skeleton.ragged import pick
from lidaraudit.skeleton.selection import settle_each

NO_MASK = f"ValueError: Input NAG does not have `{MASK}` attribute at level `0`"
NOT_BOOLEAN = f"ValueError: `{MASK}` attribute has dtype={{}} but dtype=torch.bool was expected"
_NOTHING_KEPT = "AssertionError: At least one group index is required."
_NO_RAW_POINTS = "RuntimeError: max(): Expected reduction dim to be specified for input.numel() == 0."


@dataclass(frozen=True)
class SelectSide(Action):
    """Keeps the voxels whose `is_val` equals `side`. It must be the first action of its chain.

    Every batch keeps the same nodes of a cloud, so each side has a skeleton of its own, and the engine works on those.
    What is left to do for each batch is to follow its links and edge lists, and to raise where SPT does.
    """

    side: bool
    keeps_superpoints: ClassVar[bool] = True  # those of the side, which are all that a proof looks at
    is_random: ClassVar[bool] = False

    def __call__(self, batches: Batches) -> Batches:
        whole, kept, cloud = batches.skeletons.whole, batches.skeletons.on_side(self.side), batches.parts.cloud
        voxels = batches.total(pick(kept.voxels, cloud))
        # A stored node_size goes on counting the voxels of both sides.
        after = replace(batches, skeletons=kept, node_size=batches.node_size and VoxelCounts(column="stored_size"))
        after = after.raising(batches.total(pick(kept.lacks_mask, cloud)) > 0, NO_MASK)
        fails_sooner = batches.traits.rules.generation == 3 and batches.traits.loads_raw_points
        after = after.raising(voxels == 0, _NO_RAW_POINTS if fails_sooner else _NOTHING_KEPT)
        loses_voxels = voxels < batches.total(pick(whole.voxels, cloud))
        return settle_each(replace(batches, skeletons=whole), after, 0, happens=True, disturbs=loses_voxels)

    def reads(self, rules: SamplingRules) -> Set[str]:
        return HIERARCHY_KEYS | {MASK}

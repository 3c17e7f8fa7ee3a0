"""Roughly how many nodes a trial handles. It shares out the work, and no estimate's mean depends on it."""

import numpy as np

from lidaraudit.chain.crops import Crop, HopCrop, RadiusCrop
from lidaraudit.replay.stage import Stage

_BATCH = 100
_NODES_PER_SQUARED_HOP = 20
_STEERING = 5  # times the work of a plain trial


class Costs:
    def __init__(self, stage: Stage) -> None:
        chain, summaries = stage.engine.chain, stage.engine.skeletons.summaries
        crop = next((action for _, action in chain.actions() if isinstance(action, Crop)), None)
        nodes = np.array([summary.nodes[1] for summary in summaries], np.float64)
        self._whole, self._cropped, self._crops, self._across = nodes, 0 * nodes, 0, False
        if isinstance(crop, HopCrop):
            self._cropped = np.minimum(nodes, _NODES_PER_SQUARED_HOP * crop.hops**2)
        elif isinstance(crop, RadiusCrop):
            areas = np.array([summary.area for summary in summaries]).clip(1e-9)
            self._cropped = (nodes * np.minimum(np.pi * min(crop.radius, 1e18) ** 2 / areas, 1)).clip(0, crop.nearest)
            self._across = chain.setting.rules.crops_across_clouds
        if isinstance(crop, HopCrop | RadiusCrop):
            self._whole, self._crops = nodes * bool(crop.draw.weights.kinds), crop.draw.k

    def of(self, clouds: np.ndarray) -> int:
        """A row per batch."""
        crops = self._crops / (1 if self._across else clouds.shape[1])
        return int(_BATCH * len(clouds) + self._whole[clouds].sum() + crops * self._cropped[clouds].sum())

    @staticmethod
    def of_steered(batches: int, nodes: int) -> int:
        return _STEERING * (_BATCH * batches + nodes)

    def typical(self, width: int) -> float:
        return self.of(np.repeat(np.arange(len(self._whole))[:, None], width, 1)) / len(self._whole)

    def of_one_crop(self, cloud: int) -> float:
        return _BATCH + (self._cropped[cloud] or self._whole[cloud])

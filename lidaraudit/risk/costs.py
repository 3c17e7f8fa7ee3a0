"""Roughly how many nodes a trial handles. It shares out the work, and no estimate's mean depends on it."""

import numpy as np

from lidaraudit.replay.prepare import PreparedSplit

_BATCH = 100
_FREE_EDGES = 4  # per node, before they take more work than the nodes do
_STEERING = 5  # times the work of a plain trial


class Costs:
    def __init__(self, prepared: PreparedSplit) -> None:
        chain, summaries = prepared.engine.chain, prepared.engine.skeletons.summaries
        crop = next((crop for _, crop in chain.crops()), None)
        nodes = np.array([summary.nodes[1] for summary in summaries], np.float64)
        self._whole, self._cropped, self._crops, self._across = nodes, 0 * nodes, 0, False
        if crop and crop.is_local:
            self._whole, self._crops = nodes * bool(crop.draw.weights.kinds), crop.draw.k
            self._cropped = crop.typical_nodes(nodes, np.array([summary.area for summary in summaries]))
            self._across = crop.spans_clouds(chain.traits.rules)
        edges = np.array([sum(summary.edges[1:]) for summary in summaries])
        self._edge_work = np.maximum(edges / (_FREE_EDGES * nodes), 1)

    def of(self, clouds: np.ndarray) -> int:
        """A row per batch."""
        crops = self._crops / (1 if self._across else clouds.shape[1])
        return int(_BATCH * len(clouds) + self._whole[clouds].sum() + crops * self._cropped[clouds].sum())

    def of_steered(self, clouds: np.ndarray, nodes: np.ndarray) -> int:
        """They list every edge, and `nodes` is what each batch's crops turned out to hold."""
        return int(_STEERING * (_BATCH + nodes * self._edge_work[clouds].mean(1)).sum())

    def typical(self, width: int) -> float:
        return self.of(np.repeat(np.arange(len(self._whole))[:, None], width, 1)) / len(self._whole)

    def typical_steered(self) -> float:
        nodes = self._crops * self._cropped if self._crops else self._whole
        return self.of_steered(np.arange(len(nodes))[:, None], nodes) / len(nodes)

    def of_one_crop(self, cloud: int) -> float:
        return _BATCH + (self._cropped[cloud] or self._whole[cloud])

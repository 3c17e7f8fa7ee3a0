"""One cloud's nodes, out of the skeletons of all."""

import numpy as np
from torch import Tensor

from lidaraudit.chain.ragged import arange
from lidaraudit.chain.skeletons import Skeletons


def nodes_of(skeletons: Skeletons, level: int, cloud: int) -> Tensor:
    start = skeletons.levels[level].start
    return arange(skeletons.summaries[cloud].nodes[level], start) + start[cloud]


def positions_of(skeletons: Skeletons, level: int, cloud: int) -> np.ndarray:
    return skeletons.levels[level].positions(nodes_of(skeletons, level, cloud)).cpu().numpy()

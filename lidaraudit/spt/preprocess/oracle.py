"""The oracle: the best score that any model could reach on a partition."""

import numpy as np

from lidaraudit.formats.cloud import Cloud
from lidaraudit.results.partition import Oracle


def oracle_of(histograms: np.ndarray) -> Oracle:
    """From one row of counts for each superpoint, whose last column is void."""
    counts = histograms[:, :-1].astype(np.int64)
    commonest, classes = counts.argmax(axis=1), counts.shape[1]
    predicted, correct = (np.bincount(commonest, each, classes) for each in (counts.sum(axis=1), counts.max(axis=1)))
    return Oracle(*(tuple(map(int, column)) for column in (counts.sum(axis=0), predicted, correct)))


def cloud_oracle(cloud: Cloud) -> tuple[Oracle, ...]:
    """For each level from 1 up. Empty unless each has its label histograms, `y`."""
    tables = [cloud.array(level, "y") for level in range(1, cloud.top + 1)]
    usable = [table for table in tables if table is not None and table.ndim == 2 and table.shape[1] > 1]
    return tuple(map(oracle_of, usable)) if len(usable) == len(tables) else ()

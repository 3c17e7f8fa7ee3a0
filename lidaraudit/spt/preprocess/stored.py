"""Measures a stored cloud as a partition is measured, and samples it for a picture. Both run in a worker."""

from pathlib import Path

import numpy as np

from lidaraudit.errors import blaming_the_file
from lidaraudit.formats.source import StoredCloud
from lidaraudit.results.partition import SubtilePartition, SuperpointView
from lidaraudit.spt.dataset.files import DataFile
from lidaraudit.spt.preprocess.oracle import cloud_oracle

_MOST_DRAWN = 150_000


def measure_stored(file: DataFile) -> SubtilePartition:
    with blaming_the_file():
        cloud = file.source.read(lambda level, key: level > 0 and key in ("y", "edge_index"))
        nodes = tuple(cloud.counts.get(level, 0) for level in range(cloud.top + 1))
        edges = tuple(cloud.edge_count(level) or 0 for level in range(1, cloud.top + 1))
        return SubtilePartition(file.id, 0, nodes[0], None, nodes=nodes, edges=edges, oracle=cloud_oracle(cloud))


def superpoint_view(named: tuple[str, Path]) -> SuperpointView | None:
    """From a cloud's id and its file. None when it has no superpoints to show."""
    with blaming_the_file():
        cloud = StoredCloud(named[1]).read(lambda level, key: key in ("pos", "super_index"))
        pos = cloud.pos(cloud.bottom)
        drawn = np.random.default_rng(0).permutation(np.flatnonzero(np.isfinite(pos).all(axis=1)))[:_MOST_DRAWN]
        nodes = drawn = drawn[np.argsort(pos[drawn, 2])]
        superpoints = {}
        for level in range(cloud.bottom, cloud.top):
            if (parents := cloud.indices(level, "super_index")) is None:
                break
            nodes = superpoints[level + 1] = parents[nodes]
        return SuperpointView(named[0], pos[drawn, :2], superpoints) if superpoints and len(drawn) else None

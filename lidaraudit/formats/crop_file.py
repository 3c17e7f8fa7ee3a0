"""A sampled batch as a LAZ file, for a point cloud viewer."""

import io
from collections.abc import Sequence
from pathlib import Path

import laspy
import numpy as np

from lidaraudit.formats.cloud import Cloud

_FINEST_SCALE = 0.001
_STEPS = 2e9  # that a LAS coordinate can count


def write_crop(parts: Sequence[Cloud], offsets: Sequence[np.ndarray], sources: Sequence[int], path: Path) -> None:
    """Each part's lowest level in world coordinates, with its training class and, as its source, its cloud."""
    lowest = [min(part.levels) for part in parts]
    world = np.concatenate([part.pos(at) + offset for part, at, offset in zip(parts, lowest, offsets, strict=True)])
    placed = np.isfinite(world).all(1)
    header = laspy.LasHeader(version="1.4", point_format=6)
    if placed.any():
        header.offsets = np.floor(world[placed].min(0))
        header.scales = np.maximum((world[placed].max(0) - header.offsets) / _STEPS, _FINEST_SCALE)
    points = laspy.LasData(header)
    points.xyz = world[placed]
    points.point_source_id = np.repeat(sources, [part.counts[at] for part, at in zip(parts, lowest, strict=True)])[
        placed
    ]
    points.classification = np.concatenate([_classes(part, at) for part, at in zip(parts, lowest, strict=True)])[placed]
    image = io.BytesIO()  # the compressor hides why a write failed
    points.write(image, do_compress=True)
    path.write_bytes(image.getbuffer())


def _classes(cloud: Cloud, level: int) -> np.ndarray:
    labels = cloud.array(level, "y")
    if labels is None or labels.ndim != 2 or len(labels) != cloud.counts[level]:
        return np.zeros(cloud.counts[level], np.uint8)
    return labels.argmax(1).clip(max=255).astype(np.uint8)

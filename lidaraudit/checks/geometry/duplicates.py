"""Count the points that repeat another's position."""

import math

import numpy as np

from lidaraudit.checks.geometry.points import Points

_SCREENED = 40_000  # positions that the screen expects to see: it is then right to about 0.5%
_MARGIN = 0.05
_SORTED_AT_ONCE = 24_000_000
_ODD_32 = np.array([[0x9E3779B1], [0x85EBCA77], [0xC2B2AE3D]], np.uint32)
_ODD_64 = np.uint64(0x9E3779B97F4A7C15)


def count_duplicates(points: Points, share: float) -> int | None:
    """The exact count, or None when it is plainly less than `share` of the points."""
    fraction = _SCREENED / points.count
    if fraction < 0.5 and _distinct_below(points, fraction) / fraction > (1 - share + _MARGIN) * points.count:
        return None
    rounds = math.ceil(points.count / _SORTED_AT_ONCE)
    return points.count - sum(_distinct_in_round(points, turn, rounds) for turn in range(rounds))


def _distinct_below(points: Points, fraction: float) -> int:
    """The distinct positions whose hash is in the lowest `fraction`. Copies share a hash, so none is missed."""
    limit, kept = np.uint32(fraction * 2**32), []
    for xyz in points:
        hashes, y, z = xyz.view(np.uint32) * _ODD_32
        hashes += y
        hashes += z
        kept.append(hashes[hashes < limit])
    return _distinct(np.concatenate(kept))


def _distinct_in_round(points: Points, turn: int, rounds: int) -> int:
    # Only the pages that get filled take memory.
    kept, filled = np.empty(points.count, np.uint64), 0
    for xyz in points:
        x, y, z = xyz.view(np.uint32).astype(np.uint64)
        hashes = (x << np.uint64(32) | y) * _ODD_64
        hashes = ((hashes ^ hashes >> np.uint64(32)) + z) * _ODD_64
        if rounds > 1:
            hashes = np.sort(hashes[(hashes >> np.uint64(40)) % np.uint64(rounds) == turn])
            hashes = np.concatenate([hashes[:1], hashes[1:][hashes[1:] != hashes[:-1]]])
        kept[filled : filled + len(hashes)] = hashes
        filled += len(hashes)
    return _distinct(kept[:filled])


def _distinct(values: np.ndarray) -> int:
    values.sort()
    return int(np.count_nonzero(values[1:] != values[:-1])) + bool(len(values))

"""Counter-based random numbers, which are the same on every device and in any order of work.

A stream is 64 bits, and `branch` derives one from another: seed, split, epoch, batch, step, cloud. A key is the
random number of one node or edge. Only integer arithmetic and correctly rounded float operations reach a key.
"""

import math
from functools import cache

import numpy as np
import torch
from torch import Tensor

from lidaraudit.skeleton.ragged import arange, paired, pick, where

KEYS = 1 << 32
"""Keys are uniform below this."""

SURPRISE = 40 * math.log(2)
"""A draw without replacement overflows its safe share once in `exp(SURPRISE)` times, about 1e12."""


# What a step's random numbers are for, so that no two uses share them.
NODES, EDGES, VOXELS, CENTRES, TURNS = range(5)


def _signed(bits: int) -> int:
    return (bits + 2**63) % 2**64 - 2**63


# SplitMix64's increment and multipliers.
STRIDE, _FIRST, _SECOND = map(_signed, (0x9E3779B97F4A7C15, 0xBF58476D1CE4E5B9, 0x94D049BB133111EB))
_TABLE_BITS = 13


def _fold(bits: Tensor, shift: int) -> Tensor:
    return bits.bitwise_xor_((bits >> shift).bitwise_and_((1 << 64 - shift) - 1))


def root(seed: int) -> Tensor:
    return branch(torch.tensor([_signed(seed)], device="cpu"), 0)


def branch(stream: Tensor, label: Tensor | int) -> Tensor:
    bits = stream + (_signed((label + 1) * STRIDE) if isinstance(label, int) else (label + 1) * STRIDE)
    return _fold(_fold(_fold(bits, 30).mul_(_FIRST), 27).mul_(_SECOND), 31)


def keys(stream: Tensor, counter: Tensor) -> Tensor:
    """One key per counter. `keys(stream + n * STRIDE, counter)` is `keys(stream, counter + n)`."""
    bits = torch.add(stream, counter, alpha=STRIDE)
    return _fold(_fold(bits, 30).mul_(_FIRST), 27).mul_(_SECOND).bitwise_right_shift_(32).bitwise_and_(KEYS - 1)


def distinct(stream: Tensor, counter: Tensor, pool: Tensor, size: Tensor) -> Tensor:
    """Uniform numbers below `size` that differ within each pool. A repeat is drawn again."""
    drawn, again, attempt = torch.empty_like(pool), arange(len(pool), pool), 0
    while len(again):
        bits = branch(branch(pick(stream, again), pick(counter, again)), attempt) & (2**62 - 1)
        drawn[again] = bits % pick(size, again)
        ordered, order = torch.sort(paired(pool, drawn), stable=True)
        again, attempt = pick(order[1:], where(ordered[1:] == ordered[:-1])), attempt + 1
    return drawn


@cache
def _exponential_table(device: torch.device) -> tuple[Tensor, Tensor]:
    """Knots and slopes of `-log(1 - u)`, on a scale where 16 is `KEYS`."""
    survival = np.maximum(1 - np.arange(2**_TABLE_BITS + 1) / 2**_TABLE_BITS, math.exp(-11))
    knots = np.round(-np.log(survival) * (KEYS / 16))
    slopes = np.diff(knots) / 2 ** (32 - _TABLE_BITS)
    return torch.from_numpy(knots).to(device), torch.from_numpy(slopes).to(device)


def race(key: Tensor, weight: Tensor) -> Tensor:
    """Keys whose order is that of a draw by weight without replacement. Weights are float64, and at least 1."""
    knots, slopes = _exponential_table(key.device)
    knot, rest = key >> (32 - _TABLE_BITS), key & (1 << 32 - _TABLE_BITS) - 1
    return pick(slopes, knot).mul_(rest).add_(pick(knots, knot)).div_(weight).long()

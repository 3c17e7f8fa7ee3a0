"""The size of chunks, given made-up timings: a fixed cost for each chunk, and a cost for each batch."""

import random
from collections import deque
from itertools import islice
from types import SimpleNamespace

import pytest

from lidaraudit.replay.epochs import FIRST_CHUNK, Chunker

WANTED = 0.5


def chunk_sizes(seconds, *, in_flight=1, noise=0.0):
    """The first 60, when `seconds(number, batches)` is a chunk's time. A cluster has several chunks in flight."""
    chunker = Chunker(SimpleNamespace(blocks=lambda epochs, size: [(0, range(10**15))]), 1)
    sizes, running, generator = [], deque(), random.Random(0)
    for number, (_, batches) in enumerate(islice(chunker, 60)):
        sizes.append(len(batches))
        running.append((len(batches), seconds(number, len(batches)) * generator.uniform(1 - noise, 1 + noise)))
        if len(running) == in_flight:
            chunker.pace(*running.popleft(), WANTED)
    return sizes


@pytest.mark.parametrize("in_flight", [1, 4])
@pytest.mark.parametrize("noise", [0, 0.2])
@pytest.mark.parametrize("fixed", [0.45, 0.7, 3.0])
def test_slow_synchronisation_makes_chunks_grow(fixed, noise, in_flight):
    sizes = chunk_sizes(lambda _, batches: fixed + batches * 1e-4, in_flight=in_flight, noise=noise)
    assert min(sizes) == FIRST_CHUNK
    assert 0.5 * fixed < sum(sizes[-10:]) / 10 * 1e-4 < 5 * fixed


def test_a_very_slow_first_chunk_is_halved_only_once():
    sizes = chunk_sizes(lambda _, batches: 20 + batches * 1e-3)
    assert sizes[:2] == [64, 32] and min(sizes[2:]) > 64


def test_a_gpu_that_becomes_busy_midway():
    sizes = chunk_sizes(lambda number, batches: (2.0 if number > 20 else 0.01) + batches * 1e-4)
    assert min(sizes[20:]) > 1000 and sizes[-1] > sizes[20]


@pytest.mark.parametrize("noise", [0, 0.2])
@pytest.mark.parametrize("per_batch", [1e-4, 0.02, 0.2, 5.0])
def test_slow_batches_make_chunks_shrink(per_batch, noise):
    sizes = chunk_sizes(lambda _, batches: 0.01 + batches * per_batch, noise=noise)
    assert max(sizes[1:]) * per_batch <= max(64 * per_batch, 16 * WANTED)
    assert 0.5 * WANTED <= sum(sizes[10:]) / 50 * per_batch <= 2 * max(WANTED, per_batch)


def test_a_slow_start_is_not_taken_for_a_fixed_cost():
    sizes = chunk_sizes(lambda number, batches: (0.01 if number else 3.0) + batches * 0.01)
    assert max(sizes[10:]) * 0.01 <= WANTED

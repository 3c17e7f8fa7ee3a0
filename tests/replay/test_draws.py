import itertools
import math

import numpy as np
import pytest
import torch
from scipy import stats

from lidaraudit.skeleton import draws
from lidaraudit.skeleton.actions import CapNodes, DropNodes
from lidaraudit.skeleton.ragged import Workspace, smallest
from lidaraudit.skeleton.sampling import size_score
from lidaraudit.skeleton.skeletons import Ball
from tests.replay.support import city, prepared_split

STREAMS = draws.branch(draws.root(7), torch.arange(60_000))


@pytest.mark.parametrize("seed", range(20))
def test_smallest_is_a_stable_sort(seed):
    rng = np.random.default_rng(seed)
    sizes = rng.integers(0, 10 ** rng.integers(1, 5), 6)
    group, quota = np.repeat(np.arange(6), sizes), rng.integers(0, sizes + 2)
    key = rng.choice(rng.integers(0, draws.KEYS, 10 ** rng.integers(0, 5)), len(group))
    expected = np.zeros(len(group), bool)
    for at in range(6):
        rows = np.flatnonzero(group == at)
        expected[rows[np.argsort(key[rows], kind="stable")[: quota[at]]]] = True
    assert smallest(*map(torch.from_numpy, (key, group, quota))).tolist() == expected.tolist()


def test_a_race_orders_nodes_as_a_draw_by_weight_does():
    weight = [1.0, 1.2, 2.8]
    key = draws.keys(STREAMS[:, None], torch.arange(3)).view(-1)
    order = draws.race(key, torch.tensor(weight, dtype=torch.float64).repeat(len(STREAMS))).view(-1, 3).argsort(1)
    orders = list(itertools.permutations(range(3)))
    seen = [int((order == torch.tensor(each)).all(1).sum()) for each in orders]
    chance = [weight[a] / sum(weight) * weight[b] / (weight[b] + weight[c]) for a, b, c in orders]
    assert stats.chisquare(seen, np.multiply(chance, len(STREAMS))).pvalue > 1e-4


def test_distinct_draws_are_uniform_over_ordered_choices():
    pool = torch.arange(len(STREAMS)).repeat_interleave(3)
    drawn = draws.distinct(STREAMS[pool], torch.arange(3).repeat(len(STREAMS)), pool, torch.full_like(pool, 4))
    selections_of, seen = drawn.view(-1, 3).unique(dim=0, return_counts=True)
    assert selections_of.tolist() == [list(each) for each in itertools.permutations(range(4), 3)]
    assert stats.chisquare(seen).pvalue > 1e-4


@pytest.mark.parametrize("ratio", [0.01, 0.2, 0.5, 0.9])
def test_safe_shares_are_monotonic_and_almost_never_overflow(ratio):
    nodes = torch.arange(1, 20_000)
    cap = int(10_000 * ratio) + 100
    for safe, kept, sign in (
        (DropNodes(1, ratio).safe_key(nodes, nodes), nodes - (nodes.double() * ratio).long(), 1),
        (CapNodes(1, cap).safe_key(nodes, nodes), nodes.clamp(max=cap), -1),
    ):
        assert (sign * safe.diff() >= 0).all()
        overflow = stats.binom.sf(kept, nodes, (safe.double() / draws.KEYS).clamp(0, 1))
        assert overflow.max() <= math.exp(-draws.SURPRISE)


def test_size_scores_do_not_hang_on_the_last_bits_of_pow():
    size = torch.arange(1, 10_000_000)
    exact = size.double() ** 0.333 * 256
    for error in (1 - 1e-14, 1 + 1e-14):
        assert torch.equal((exact * error).round().long(), size_score(size))


@pytest.mark.parametrize("axes", [2, 3])
@pytest.mark.parametrize("level", [1, 3])
def test_the_index_finds_what_a_full_search_does(level, axes):
    skeleton = prepared_split([city("spt3", "city.h5")], []).engine.skeletons.levels[level]
    pos, generator = skeleton.positions(torch.arange(int(skeleton.count))), torch.Generator().manual_seed(0)
    centre = pos[torch.randint(len(pos), (40,), generator=generator)]
    squared = sum((pos[None, :, axis] - centre[:, None, axis]) ** 2 for axis in range(axes))
    limit = squared[torch.arange(40), torch.randint(len(pos), (40,), generator=generator)]  # some node is right on it
    query, node, _ = skeleton.within(Ball(centre, limit, axes), torch.zeros(40, dtype=torch.long), Workspace())
    assert torch.equal(torch.stack([query, node], 1), (squared <= limit[:, None]).nonzero())

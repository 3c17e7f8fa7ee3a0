"""What the bound takes for granted about crops, against the crops themselves."""

import itertools
from dataclasses import replace

import numpy as np
import pytest
import torch

from lidaraudit.risk.patches import patcher_for
from lidaraudit.skeleton.batches import BatchSpecs, Centres
from lidaraudit.skeleton.ragged import Workspace
from lidaraudit.skeleton.shortcut import ChainShape
from tests.replay.support import FEATURES, clouds, step
from tests.risk.support import constructed, prepared_run


def prepared(path, crop):
    engine = prepared_run([path], [crop, FEATURES]).by_split["train"].engine
    return engine, replace(ChainShape.of(engine.chain).crop, disjoint=True)


def centred(engine, level, nodes):
    """A batch of the one cloud for each node."""
    node = torch.tensor(nodes).to(engine.skeletons.device)
    zero, number = 0 * node, torch.arange(len(node), device=node.device)
    return engine.start(BatchSpecs(zero[:, None], zero), Workspace()), Centres(
        level, number, zero, number, zero, zero, node
    )


def members(crops, level):
    """By batch and node, whether the node is there."""
    table = np.zeros((len(crops), crops.skeletons.summaries[0].nodes[level]), bool)
    table[crops.batch_of(level).cpu().numpy(), crops.rows[level].node.cpu().numpy()] = True
    return table


def every_crop(engine, crop, level):
    nodes = np.arange(engine.skeletons.summaries[0].nodes[crop.draw.level])
    return members(crop.around(*centred(engine, crop.draw.level, nodes)), level)


@pytest.mark.parametrize(
    "crop",
    [
        step("SampleKHopSubgraphs", hops=5),
        step("SampleKHopSubgraphs", hops=4, i_level=2),
        step("SampleRadiusSubgraphs", r=30, i_level=2),
    ],
)
@pytest.mark.parametrize(("count", "size"), [(1, 6.0), (3, 8.0), (4, 100.0)])
def test_a_patch_is_in_every_crop_of_its_cell(crop, count, size):
    engine, crop = prepared(*clouds("spt3", "town_a"), crop)
    crops = every_crop(engine, crop, crop.draw.level)
    first = np.arange(0, len(crops) - count, count)
    batches, centres = centred(engine, crop.draw.level, first)
    ones = torch.ones_like(centres.node)
    found = patcher_for(crop).patches(batches, centres, ones * count, ones.double() * size, ones < 0)
    patches, shared = members(found.inside, crop.draw.level), crops[first[:, None] + np.arange(count)].all(1)
    telling = patches.sum(1) > 1  # a lone node has no edge
    assert telling.sum() > 10
    assert not (patches & ~shared)[telling].any()


@pytest.mark.parametrize(
    "crop", [step("SampleKHopSubgraphs", hops=3), step("SampleRadiusSubgraphs", r=30)], ids=["hops", "radius"]
)
@pytest.mark.parametrize("crops", [1, 2, 3])
@pytest.mark.parametrize("too_long", [False, True])
def test_a_row_of_nodes_is_coverable_only_when_the_crops_can_span_it(crop, crops, too_long):
    """A crop holds up to seven nodes."""
    nodes = 7 * crops + 8 * too_long
    row = constructed("a.h5", 3, [(10 * n, 0) for n in range(nodes)], [(n, n + 1) for n in range(nodes - 1)])
    engine, crop = prepared(row, crop)
    covered = any(np.any(each, 0).all() for each in itertools.combinations(every_crop(engine, crop, 2), crops))
    assert patcher_for(crop).coverable(engine, crops)[0] == covered != too_long

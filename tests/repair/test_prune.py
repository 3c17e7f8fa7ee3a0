from pathlib import Path

import h5py
import numpy as np
import pytest

from lidaraudit.formats.cloud import Ragged
from lidaraudit.formats.faults import edge_faults, hierarchy_faults
from lidaraudit.formats.hdf5 import read_cloud, write_cloud
from lidaraudit.repair.prune import drop_levels, prune
from tests.paths import SYNTHETIC

LAYOUTS = ["spt2.0", "spt2.1", "spt3"]


def saved(cloud):
    write_cloud(cloud, Path("new.h5"))
    return read_cloud(Path("new.h5"))


def lists(ragged):
    return [np.split(value, ragged.pointers[1:-1].astype(int)) for value in ragged.values]


def overlaps(instances, owner):
    totals = {}
    for node, thing, count, label in zip(owner[instances.owners], *(v.tolist() for v in instances.values), strict=True):
        totals[node, thing, label] = totals.get((node, thing, label), 0) + count
    return totals


def names_in(path):
    with h5py.File(path) as file:
        names = []
        file.visit(names.append)
        return sorted(names), dict(file.attrs)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("share", [0.02, 0.3, 0.9])
def test_a_pruned_cloud_is_true_to_itself_and_to_its_source(layout, share):
    source = SYNTHETIC / layout / "sliver_panoptic.h5"
    old = read_cloud(source)
    gone = np.random.default_rng(round(100 * share)).random(old.counts[1]) < share
    new = saved(prune(old, np.flatnonzero(gone)))

    assert (new.layout, names_in("new.h5")) == (old.layout, names_in(source))
    assert [*hierarchy_faults(new), *edge_faults(new)] == []
    assert np.array_equal(new.offset, old.offset)
    kept = {0: np.flatnonzero(~gone[old.indices(0, "super_index")]), 1: np.flatnonzero(~gone)}
    for level in (2, 3):
        kept[level] = np.unique(old.indices(level - 1, "super_index")[kept[level - 1]])
    for level, nodes in kept.items():
        for key, value in old.levels[level].items():
            if not isinstance(value, Ragged) and value.dtype.kind == "f" and not key.startswith(("edge", "pos_")):
                assert new.levels[level][key].dtype == value.dtype
                assert np.array_equal(new.levels[level][key], value[nodes]), key
    raw, raw_before = lists(new.children(0))[0], lists(old.children(0))[0]
    assert all(np.array_equal(points, raw_before[voxel]) for points, voxel in zip(raw, kept[0], strict=True))

    owner = np.arange(new.counts[0])
    for level in (1, 2, 3):
        owner = new.indices(level - 1, "super_index")[owner]
        labels = np.zeros_like(new.indices(level, "y"))
        np.add.at(labels, owner, new.indices(0, "y"))
        assert np.array_equal(new.array(level, "y"), labels)
        assert np.array_equal(new.array(level, "node_size"), np.bincount(owner))
        assert overlaps(new.levels[level]["obj"], np.arange(len(labels))) == overlaps(new.levels[0]["obj"], owner)
        alive = np.isin(old.indices(level, "edge_index"), kept[level]).all(axis=0)
        assert np.array_equal(kept[level][new.indices(level, "edge_index")], old.array(level, "edge_index")[:, alive])
        assert np.array_equal(new.array(level, "edge_attr"), old.array(level, "edge_attr")[alive])


def test_stored_neighbours_follow_their_voxels():
    cloud = read_cloud(SYNTHETIC / "spt3" / "sliver.h5")
    neighbours = np.random.default_rng(0).integers(-1, cloud.counts[0], (cloud.counts[0], 3))
    cloud.levels[0]["neighbor_index"] = neighbours
    new, kept = prune(cloud, np.arange(100)), cloud.indices(0, "super_index") >= 100
    before, after = neighbours[kept], new.array(0, "neighbor_index")
    assert np.array_equal(after >= 0, (before >= 0) & kept[before])
    assert np.array_equal(new.pos(0)[after[after >= 0]], cloud.pos(0)[before[after >= 0]])


@pytest.mark.parametrize("layout", LAYOUTS)
def test_the_new_top_level_has_no_parent(layout):
    old = read_cloud(SYNTHETIC / layout / "lake.h5")
    new = saved(drop_levels(old, 2))
    assert new.counts == {level: old.counts[level] for level in range(3)}
    assert (new.stored[1], new.stored[2]) == (old.stored[1], old.stored[2] - {"super_index"})

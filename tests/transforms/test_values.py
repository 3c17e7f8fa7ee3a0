"""The numbers here are SPT's own, from 2.0 and 3 on the same clouds."""

import pytest
import torch
from torch.testing import assert_close

from lidaraudit.formats.hdf5 import read_cloud
from lidaraudit.spt.transforms.base import TRANSFORMS, Transform, UnmodelledError
from tests.transforms.rig import (
    CASES,
    CAST,
    FEATURES,
    LOOPS,
    changed,
    cloud,
    run_batches,
    run_one,
    step,
    with_colours,
)

# fmt: off
RECORDED = {
    2: {
        "edges": [1439, 467, 132],
        "edge": [5, 51],
        "features": [-1.2441, -0.6152, 2.9668, 1.1025, 1.1025, 1.1025, 1.8555, 0.9905, 0.1456, 0.1936, 0.2646, 0.3008,
                     0.2295, 0.078, -0.2022, 0.0297, 0.9789, 2.0033],
        "means": [3.3773, 2.8195, 0.5849, 0.6834, 0.6834, 0.6834, 1.6931, 0.0528, 0.0597, 0.648, 0.1241, 0.089, 0.0764,
                  0.021, 0.4472, 0.3615, 0.0774, 2.0438],
        "sizes": [210, 135, 136, 183, 194],
        "voxel": [0.1484, 0.1152, -0.0109],
        "superpoint": [0.386, 0.0075, -0.0034, 1.0],
    },
    3: {
        "edges": [1462, 479, 115],
        "edge": [5, 49],
        "features": [-0.6641, 2.3574, -0.3081, 0.9482, 1.8965, 0.8706, 1.7471, 0.9704, 0.9272, 0.9768, 0.3706, 0.2686,
                     0.2798, 0.0692, -0.1654, 0.9643, 0.207, 1.5559],
        "means": [3.324, 2.7779, 0.5053, 0.6472, 0.4021, 0.3496, 1.6656, 0.0471, 0.0573, 0.6516, 0.111, 0.0917, 0.0726,
                  0.0197, 0.4513, 0.3691, 0.0707, 2.0437],
        "sizes": [121, 161, 207, 166, 138],
        "voxel": [0.1484, 0.1152, -0.0583],
        "superpoint": [0.3179, 0.0, -1.0, 0.0],
    },
}
# fmt: on


def near(values, expected):
    assert values.tolist() == pytest.approx(expected, abs=2e-4)


def test_every_step_that_a_replay_accepts_can_be_run():
    for name, kind in TRANSFORMS.items():
        if (kind.plan, kind.apply) == (Transform.plan, Transform.apply):
            with pytest.raises(UnmodelledError):
                kind(name, {}, 3).plan(None)


@pytest.mark.parametrize("generation", [2, 3])
def test_deterministic_steps_give_the_values_of_spt(generation):
    voxel_keys = step("NAGAddKeysTo", level=0, keys=["intensity", "linearity", "elevation"])
    upper_keys = step("NAGAddKeysTo", level="1+", keys=["log_size", "normal"], delete_after=False)
    chain = [CAST, step("NodeSize"), FEATURES, LOOPS, voxel_keys, upper_keys]
    (batch,) = run_batches([cloud("sliver", generation), cloud("lake", generation)], chain, 1)
    spt = RECORDED[generation]
    assert [batch[level].edge_index.shape[1] for level in (1, 2, 3)] == spt["edges"]
    assert batch[1].edge_index[:, 5].tolist() == spt["edge"]
    near(batch[1].edge_attr[5], spt["features"])
    near(batch[2].edge_attr.abs().mean(0), spt["means"])
    assert batch[3].node_size[:5].tolist() == spt["sizes"]
    near(batch[0].x[100], spt["voxel"])
    near(batch[2].x[3], spt["superpoint"])
    assert "intensity" not in batch[0]
    assert "normal" in batch[2]
    nodes = len(batch[3].pos)
    assert batch[3].edge_index[:, -nodes:].tolist() == [list(range(nodes))] * 2
    assert not batch[3].edge_attr[-nodes:].any()


def test_an_edge_and_its_mirror_differ_in_the_signed_features_alone():
    forward, back = run_one(cloud("sliver"), CAST, FEATURES)[1].edge_attr.chunk(2)
    assert_close(back, forward * torch.tensor([-1] * 3 + [1] * 7 + [-1] * 7 + [1]))


def test_vertical_features_of_a_nano_model():
    batch = run_one(cloud("sliver"), CAST, step("OnTheFlyVerticalEdgeFeatures"), nano=True)
    near(batch[1].v_edge_attr[4], [0.9981, -0.0624, 0.0, 0.002, 0.9999, 0.0479, 0.0044, -0.0022, 0.0])
    assert list(batch.batch.levels) == [1, 2, 3]


@pytest.mark.parametrize(
    ("generation", "params", "edges", "affinity"),
    [
        (2, {"radius": 1.5}, 23, 0.9873),
        (2, {"radius": 20, "k_max": 20}, 638, 0.9406),
        (3, {"radius": 1.5}, 25, 0.9883),
        (3, {"radius": 20, "k_max": 20}, 664, 0.9427),
        (3, {"radius": 8, "adjacency_mode": "radius-centroid"}, 977, 0.916),
    ],
)
def test_instance_graph(generation, params, edges, affinity):
    level = run_one(cloud("sliver_panoptic", generation), CAST, step("OnTheFlyInstanceGraph", num_classes=7, **params))[
        1
    ]
    assert level.obj_edge_index.shape == (2, edges)
    near(level.obj_edge_affinity.mean(), affinity)
    near(level.obj_pos[7], {2: [-46.0937, 4.2892, -0.388], 3: [-103.1626, 4.55, 19.2796]}[generation])


@pytest.mark.parametrize(
    ("size", "nodes", "edges", "extent"),
    [(1, [2248, 252, 72, 22], [718, 212, 54], [240, 11, 22]), (6, [164, 138, 70, 22], [234, 204, 54], [40, 2, 3])],
)
def test_quantising_drops_voxels_and_even_superpoints(size, nodes, edges, extent):
    batch = run_one(cloud("sliver_panoptic"), CAST, FEATURES, LOOPS, step("QuantizePointCoordinates", size=size))
    assert [len(batch[level].pos) for level in range(4)] == nodes
    assert [len(batch[level].edge_attr) for level in (1, 2, 3)] == edges
    assert batch[0].coords.amax(0).tolist() == extent


@pytest.mark.parametrize("generation", [2, 3])
@pytest.mark.parametrize("crops", [1, 2])
def test_sizes_taken_before_the_sampling_are_those_of_the_whole_cloud(generation, crops):
    path = cloud("town_a", generation)
    sampling = [
        step("SampleSubNodes", n_min=2, n_max=4),
        *(step("SampleRadiusSubgraphs", r=radius, k=2, disjoint=True) for radius in (40, 20)[:crops]),
        step("SampleSegments"),
    ]
    (early,) = run_batches([path], [step("NodeSize"), *sampling], 1)
    stored = read_cloud(path)
    for level in (1, 2, 3):
        sizes = dict(
            zip(map(tuple, stored.pos(level).tolist()), stored.array(level, "node_size").tolist(), strict=True)
        )
        assert early[level].node_size.tolist() == [sizes[tuple(pos)] for pos in early[level].pos.tolist()]


def test_sizes_taken_after_the_sampling_count_what_is_left():
    batch = run_one(cloud("town_a"), *CASES["spt3-birds"]["chain"][:5], step("NodeSize"))
    assert batch[1].node_size.tolist() == batch[0].super_index.bincount().tolist()
    assert batch[3].node_size.sum() == len(batch[0].pos)


def test_edges_that_are_thinned_before_a_crop_stay_thinned():
    chain = [step("SampleEdges", n_min=1, n_max=1), step("SampleRadiusSubgraphs", r=40, k=3, disjoint=True)]
    sources = run_one(cloud("town_a", 2), *chain)[2].edge_index[0]
    assert len(sources) == len(sources.unique()) > 20


def test_a_rotation_moves_positions_normals_and_offsets_alike():
    still = run_one(cloud("sliver"), CAST, FEATURES)[1]
    turned = run_one(cloud("sliver"), CAST, step("RandomTiltAndRotate"), step("RandomAxisFlip", p=1.0), FEATURES)[1]
    assert not torch.allclose(still.pos, turned.pos, atol=0.1)
    assert (turned.normal[:, 2] >= 0).all()
    assert_close(turned.edge_attr[:, 7:10], still.edge_attr[:, 7:10], atol=1e-4, rtol=0)  # the three angles
    assert_close(turned.edge_attr[:, -1], still.edge_attr[:, -1], atol=1e-3, rtol=0)


def test_jitter_is_a_truncated_normal():
    moved = run_one(cloud("town_a"), step("NAGJitterKey", key="pos", sigma=0.05, trunc=0.1))[0].pos
    noise = moved - run_one(cloud("town_a"))[0].pos
    assert 0.099 < noise.abs().max() < 0.1001
    assert noise.std() == pytest.approx(0.05 * 0.8796, rel=0.02)


def test_draws_come_from_the_batch_and_leave_the_global_state_alone():
    path, chain = changed(cloud("town_a"), "a.h5", with_colours), CASES["spt3-birds"]["chain"]
    chain = [*chain, step("NAGColorAutoContrast", p=1.0)]
    state = torch.get_rng_state()
    (first, second), (again, _) = (list(run_batches([path], chain, 2)) for _ in range(2))
    assert torch.equal(torch.get_rng_state(), state)
    for level, key in ((0, "pos"), (0, "rgb"), (1, "edge_attr")):
        assert torch.equal(first[level][key], again[level][key])
        assert not torch.equal(first[level][key], second[level][key])


def test_no_tensor_is_made_on_the_default_device():
    """What would mix devices on CUDA does so here too."""
    path = changed(cloud("sliver_panoptic"), "a.h5", with_colours)
    late = [step("NAGColorNormalize"), step("NAGSaveNodeIndex"), step("NAGDropoutRows", key="rgb")]
    late += [step("OnTheFlyInstanceGraph", radius=1.5), step("QuantizePointCoordinates", size=6)]
    chain = [*CASES["spt3-edge-sampling-and-cap"]["chain"], *late]
    with torch.device("meta"):
        batch = next(run_batches([path], chain, 9))
    assert batch[0].coords.device.type == "cpu"

"""The failures, the remedies and the hierarchy, on generated scenes."""

import colorsys
from dataclasses import replace

import numpy as np
import pytest
from scipy.spatial.distance import cdist

from lidaraudit.formats.faults import edge_faults, hierarchy_faults
from lidaraudit.results.partition import Oracle
from lidaraudit.spt.config.training import Tiling
from lidaraudit.spt.preprocess import preprocessor as stages
from lidaraudit.spt.preprocess.features import colour_feature
from lidaraudit.spt.preprocess.from_config import recipe_for
from lidaraudit.spt.preprocess.oracle import cloud_oracle, oracle_of
from lidaraudit.spt.preprocess.points import points_from_arrays, subtile_numbers
from lidaraudit.spt.preprocess.remedies import SAFE_CANDIDATES, find_remedies, with_least_gaps
from tests.preprocess.recipes import config, dales, hills, preprocessor

SPARSE = hills(1500, 300)
DENSE = hills(4000, 30)
PATCHES = np.concatenate(
    [*(hills(200, 3, at) + np.array([4 * at, 0, 0]) for at in range(3)), hills(30, 1) + np.array([2, 0, 9])]
)


@pytest.mark.parametrize(
    ("xyz", "changes", "step", "cause"),
    [
        (np.zeros((0, 3)), {}, "GridSampling3D", "no-points"),
        (hills(2, 50), {}, "GroundElevation", "few-ground-points"),
        (DENSE, {"AddKeysTo": {"keys": ["rgb"]}}, "AddKeysTo", "missing-feature"),
        (
            PATCHES,
            {"GroundElevation": {"xy_grid": None}, "CutPursuitPartition": {"cutoff": 80}},
            "CutPursuitPartition",
            "few-neighbours",
        ),
        (SPARSE, {}, "RadiusHorizontalGraph", "no-candidates"),
        (DENSE, {"CutPursuitPartition": {"regularization": [1e4] * 3}}, "RadiusHorizontalGraph", "one-node"),
    ],
)
def test_each_failure_has_its_step_and_cause(xyz, changes, step, cause):
    failure = preprocessor(xyz, recipe := dales(**changes)).run(recipe).failure
    assert (failure.step, failure.cause) == (step, cause)


@pytest.mark.parametrize("xyz", [SPARSE, hills(1500, 4)], ids=["sparse", "no ground"])
def test_remedies_work_when_they_are_run_afresh(xyz):
    running = preprocessor(xyz, recipe := dales())
    remedies = find_remedies(running, recipe, running.run(recipe).failure)
    assert remedies
    for remedy in remedies:
        made = preprocessor(xyz, recipe).run(recipe.with_settings(**dict(remedy.settings)))
        assert (made.failure, made.nodes, made.edges) == (None, remedy.nodes, remedy.edges)


def test_a_sparse_tile_is_cured_by_the_least_gap_or_by_the_square_root():
    running = preprocessor(SPARSE, recipe := dales())
    failure = running.run(recipe).failure
    settings = [dict(remedy.settings) for remedy in find_remedies(running, recipe, failure)]
    assert {"squared_distances": False} in settings
    assert min(running.run(recipe.with_settings(**settings[0])).candidates) >= SAFE_CANDIDATES
    least = with_least_gaps(running, recipe, candidates=1)
    gaps = list(least.recipe.setting("graph_gap"))
    gaps[failure.level - 1] *= 0.89
    assert not least.failure
    assert running.run(recipe.with_settings(graph_gap=gaps)).failure == failure


def test_stages_are_reused_and_give_what_a_fresh_run_gives(monkeypatch):
    running = preprocessor(DENSE, recipe := dales())
    first = running.run(recipe)
    other = recipe.with_settings(pcp_cutoff=(10, 30, 50), graph_gap=(1, 30, 60))
    fresh = preprocessor(DENSE, recipe).run(other)
    monkeypatch.setattr(stages, "search_neighbours", None)
    again = running.run(other)
    assert again.levels[1] is first.levels[1] and again.levels[2] is not first.levels[2]
    assert all(np.array_equal(*pair) for pair in zip(again.graphs, fresh.graphs, strict=True))


@pytest.mark.parametrize(("seed", "gap"), [(0, 0.4), (1, 1.0), (2, 3.0)])
def test_edges_are_those_of_a_plain_search(seed, gap):
    recipe = replace(dales(), squared_distances=False).with_settings(graph_gap=[gap, 30, 30], graph_k_max=[1000] * 3)
    made = preprocessor(hills(1200, 20, seed), recipe).run(recipe)
    groups = [made.voxels[made.levels[0].owner == node] for node in range(made.nodes[1])]
    centres = [(each.min(axis=0) + each.max(axis=0)) / 2 for each in groups]
    widths, wanted = [np.ptp(each, axis=0).max() for each in groups], set()
    for a, b in zip(*np.triu_indices(len(groups), 1), strict=True):
        here = groups[a].mean(axis=0)
        for _ in range(3):
            there = groups[b][cdist([here], groups[b]).argmin()]
            here = groups[a][cdist([there], groups[a]).argmin()]
        reach = min((widths[a] + widths[b]) / 2 + 1.732 * gap, max(widths) + gap)
        if np.linalg.norm(centres[a] - centres[b]) <= reach and np.linalg.norm(here - there) <= gap:
            wanted.add((a, b))
    found, linked = set(map(tuple, made.graphs[0].tolist())), {node for pair in wanted for node in pair}
    assert wanted and {pair for pair in found if set(pair) <= linked} == wanted
    assert {node for pair in found for node in pair} == set(range(len(groups)))


def test_the_cloud_is_sound_and_counts_every_point():
    classes = np.where(DENSE[:, 2] > 1, 5, 2)
    classes[:10] = 200  # beyond the map, so void
    made = preprocessor(DENSE, recipe := dales(), classes=classes).run(recipe)
    cloud = made.cloud()
    assert [*hierarchy_faults(cloud), *edge_faults(cloud)] == []
    assert cloud.array(3, "y").sum(axis=0).tolist() == np.bincount(classes.clip(max=8)).tolist()
    assert cloud_oracle(cloud) == made.oracle
    assert cdist(cloud.pos(0)[:50] + cloud.offset, DENSE).min(axis=1).max() < 0.1


def test_the_oracle_leaves_out_void_and_absent_classes():
    oracle = oracle_of(np.array([[3, 1, 0, 9], [0, 2, 0, 0], [0, 0, 0, 5]], np.uint8))
    assert oracle.iou == (3 / 4, 2 / 3, None) and oracle.miou == pytest.approx(17 / 24)
    assert Oracle.pooled([oracle, oracle_of(np.array([[0, 0, 4, 0]]))]).iou == (3 / 4, 2 / 3, 1)
    assert oracle_of(np.array([[0, 0, 7]])).miou is None


def test_the_reader_drops_codes_and_scales_positions():
    recipe = recipe_for(config(), 3, label_ids=[0, -1, 1], scale=0.5, dropped_codes=[0])
    points = points_from_arrays(np.array([[0, 0, 0], [10, 10, 10], [14, 12, 10]]), recipe, np.array([0, 1, 2]))
    assert points.pos.tolist() == [[0, 0, 0], [2, 1, 0]] and points.labels.tolist() == [8, 1]
    assert points.footprint == (10, 10, 14, 12) and len(points.window((13, 0, 20, 20))) == 1


def test_tilings():
    points = points_from_arrays(xyz := hills(1001, 60) * [1, 0.1, 1], dales())
    grid = subtile_numbers(points, Tiling(xy=(3, 2)))
    assert set(np.flatnonzero(grid < 0)) == set(xyz[:, :2].argmax(axis=0))
    assert xyz[grid == 4, 0].min() > 39 and xyz[grid == 4, 1].max() < 3.1
    halves = subtile_numbers(points, Tiling(pc=2))
    assert np.bincount(halves).tolist() == [249, 251, 250, 251]
    assert (np.diff([xyz[halves == part, 0].mean() for part in range(4)]) > 10).all()


def test_colour_spaces():
    rgb = np.random.default_rng(0).uniform(0, 1, (50, 3)).astype(np.float32)
    assert colour_feature("hsv", rgb) == pytest.approx(np.array([colorsys.rgb_to_hsv(*row) for row in rgb]), abs=1e-4)
    assert colour_feature("lab", np.float32([[1, 0, 0]]))[0] == pytest.approx([0.532, 0.801, 0.672], abs=1e-3)

"""The fast measurements against plain ones, on random scenes."""

import numpy as np
import pytest
from scipy.sparse.csgraph import connected_components
from scipy.spatial.distance import cdist

from lidaraudit.checks.context import CheckContext
from lidaraudit.checks.measure import points as storage
from lidaraudit.checks.measure import preprocessing
from lidaraudit.checks.measure.islands import find_islands
from lidaraudit.checks.measure.points import Cells, PointBlock, Points
from lidaraudit.checks.measure.preprocessing import cut_subtiles, failed_ground_fit
from lidaraudit.checks.measure.tile import measure_tile
from lidaraudit.formats.tiles import open_tile
from lidaraudit.settings.options import Settings
from lidaraudit.spt.config.load import load_config
from lidaraudit.spt.config.training import Tiling
from lidaraudit.spt.transforms.preprocessing import GroundFilter
from lidaraudit.spt.transforms.sampling import CropShape
from tests.checks.making import config, ground, plus, tile

STEP = np.array([0.01, 0.01, 0.001])


def scene(seed, spread=150):
    """Clumps of points, as integers and as the same in blocks."""
    rng = np.random.default_rng(seed)
    centres = rng.uniform(-spread, spread, (rng.integers(1, 25), 3)) * (1, 1, rng.uniform())
    clumps = [rng.normal(centre, rng.uniform(0, spread / 15), (rng.integers(3, 30), 3)) for centre in centres]
    xyz = np.rint(np.vstack(clumps) / STEP).astype(np.int32)
    blocks = [PointBlock.of(part.T.copy()) for part in np.array_split(xyz, 3)]
    return xyz.astype(np.int64), Points(blocks, STEP, np.zeros(3), STEP), rng


def measured(path, settings):
    with open_tile(path) as reader:
        return measure_tile(reader, settings)


@pytest.mark.parametrize("flat", [False, True])
def test_islands_are_those_of_single_linkage(flat):
    for seed in range(150):
        xyz, points, rng = scene(seed)
        radius, pos = rng.uniform(5, 80), (xyz * STEP)[:, : 3 - flat]
        sizes = sorted(np.bincount(connected_components(cdist(pos, pos) <= radius)[1]))[-2::-1]
        found = find_islands(points, CropShape(radius, flat), max_share=1, fine=Cells.of(points, (10, 10, 0.5)))
        seen = (found.groups, found.size, [island.size for island in found.largest]) if found else (0, 0, [])
        assert seen == (len(sizes), sum(sizes), sizes[:5]), seed


def test_ground_candidates_are_those_of_the_whole_voxel_grid():
    failures = 0
    for seed in range(400):
        xyz, points, rng = scene(seed, spread=12)
        voxel, fit = rng.choice([0.1, 0.7]), GroundFilter(rng.uniform(0.2, 5), rng.choice([None, 1, 5]))
        pos = ((xyz - xyz[0]) * STEP).astype(np.float32)  # as SPT holds them
        member = np.unique(np.rint(pos / np.float32(voxel)) + 0.0, axis=0, return_inverse=True)[1].ravel()
        voxels = np.array([pos[member == index].mean(axis=0) for index in range(member.max() + 1)])
        low = voxels[voxels[:, 2] - voxels[:, 2].min() < fit.threshold]
        count = len({tuple(row) for row in np.trunc(low[:, :2] / fit.grid)}) if fit.grid else len(low)
        found = failed_ground_fit(points, fit, voxel, xyz[0])
        assert (found.candidates if found else 3) == min(count, 3), seed
        failures += bool(found)
    assert 50 < failures < 350


def test_grid_cells_hold_the_points_that_spt_gives_them():
    for seed in range(50):
        xyz, points, rng = scene(seed)
        nx, ny = rng.integers(1, 20, 2).tolist()
        cell = (xyz - xyz.min(axis=0))[:, :2] * (nx, ny) // np.ptp(xyz[:, :2], axis=0)
        for index, part in enumerate(cut_subtiles(points, Tiling(xy=(nx, ny)))):
            wanted = xyz[(cell == divmod(index, ny)).all(axis=1)]
            assert sorted(row for block in part for row in block.T.tolist()) == sorted(wanted.tolist())


def test_halves_follow_the_main_direction():
    pos = ground(40, 400) @ np.array([[0.8, 0.6, 0], [-0.6, 0.8, 0], [0, 0, 1]])
    parts = cut_subtiles(Points.from_metres(pos, np.zeros(3)), Tiling(pc=2))
    along = [np.array(part.world(np.hstack(list(part)).mean(axis=1))) @ (-0.6, 0.8, 0) for part in parts]
    assert along == pytest.approx([350, 250, 150, 50], abs=3)
    assert [part.count for part in parts] == pytest.approx([8000] * 4, abs=2)


def test_duplicates_are_exact_wherever_they_matter(monkeypatch):
    monkeypatch.setattr(preprocessing, "_HASHES_AT_ONCE", 100_000)
    lattice = np.indices((500, 400, 1)).reshape(3, -1).T * (0.5, 0.25, 0)
    for copies in 0, 20_000, 49_999, 50_001, 200_000:
        found = preprocessing.count_duplicates(Points.from_metres(plus(lattice, lattice[:copies]), np.zeros(3)), 0.2)
        assert found == (copies if copies > 20_000 else None)


@pytest.mark.parametrize("tiling", [{"xy_tiling": 2}, {"pc_tiling": 2}])
def test_a_tile_too_large_for_memory_gives_the_same_facts(monkeypatch, tiling):
    path = tile("a.las", plus(ground(300, 300), [50, 50, 90], [200, 200, -20]))
    settings = CheckContext(load_config(config(**tiling)), Settings()).measuring
    in_memory = measured(path, settings)
    monkeypatch.setattr(storage, "POINTS_IN_MEMORY", 60_000)
    assert measured(path, settings) == in_memory
    assert any(part.islands for part in in_memory.parts) and any(part.failed_fit for part in in_memory.parts)


def test_a_wide_tile_gets_a_coarser_grid_and_a_scattered_one_is_said_to_be_unchecked(monkeypatch):
    path = tile("a.las", plus(ground(600, 600, 0.5), [50, 50, 90]))
    settings = CheckContext(None, Settings()).measuring
    monkeypatch.setattr(storage, "MAX_CELLS", 2000)
    facts = measured(path, settings)
    assert (facts.density, facts.parts[0].islands.size, facts.unmeasured) == (pytest.approx(0.5, rel=0.01), 1, "")
    monkeypatch.setattr(storage, "MAX_CELLS", 1000)
    assert "scattered" in measured(path, settings).unmeasured

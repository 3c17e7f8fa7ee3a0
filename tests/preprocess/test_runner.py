"""Many tiles: the cache, the memory budget, and workers that die."""

import ctypes
import os
import shutil
import signal
from dataclasses import replace
from pathlib import Path

import pytest

from lidaraudit.formats.source import StoredCloud
from lidaraudit.parallel.cluster import connect
from lidaraudit.parallel.executor import Executor
from lidaraudit.skeleton.build import OptionalColumns, read_skeleton
from lidaraudit.spt.config.training import Tiling
from lidaraudit.spt.preprocess import cut_pursuit, runner, work
from lidaraudit.spt.preprocess.memory import WORKER_BYTES
from lidaraudit.spt.preprocess.runner import PartitionRunner
from lidaraudit.spt.preprocess.task import TileTask
from tests.parallel.clusters import loopback_cluster
from tests.paths import SAMPLE
from tests.preprocess.recipes import dales, hills
from tests.repair.tiles import write_tile

HALVES = Tiling(xy=(2, 1))
_work = runner._work


@pytest.fixture
def tile():
    return write_tile(Path("a.las").absolute(), hills(6000, 36) * 100)


def run(tasks, recipe=None, executor=None, **options):
    tasks = [task if isinstance(task, TileTask) else TileTask(task) for task in tasks]
    return list(PartitionRunner(recipe or dales(), executor or Executor(2), **options).run(tasks))


@pytest.mark.parametrize("generation", [2, 3])
def test_each_subtile_has_a_cloud_that_gives_a_skeleton(tile, generation):
    (result,) = run([TileTask(tile, "north/a")], dales(generation, HALVES), clouds=True)
    assert [each.id for each in result.subtiles] == ["north/a__TILE_1-1_OF_2-1", "north/a__TILE_2-1_OF_2-1"]
    for each in result.subtiles:
        summary = read_skeleton(StoredCloud(each.cloud), OptionalColumns(labels=True)).summary
        assert (summary.nodes, summary.edges[1:], summary.classes) == (each.nodes, each.edges, 9)
        assert summary.layout.generation == generation


def test_a_window_holds_the_points_inside_it(tile):
    window = (500_005.0, 4_000_005.0, 500_030.0, 4_000_025.0)
    (alone,), (beside,) = (
        run([TileTask(tile, parts=parts)], folder=Path(str(len(parts)))) for parts in [(window,), (window, 0)]
    )
    assert alone.subtiles[0].footprint == pytest.approx(window, abs=0.2)
    assert replace(alone.subtiles[0], seconds=0) == replace(beside.subtiles[0], seconds=0)


def test_the_cache_goes_by_content_and_recipe(tile):
    sparse = write_tile("sparse.las", hills(1500, 300) * 100)
    first = run([tile, sparse], clouds=True, remedies=True)
    assert first[1].subtiles[0].remedies and not any(each.cached for each in first)
    assert run([tile, sparse], clouds=True, remedies=True) == [replace(each, cached=True) for each in first]
    (copy,) = run([Path(shutil.copy(tile, "b.las"))])
    assert copy.cached and copy.subtiles[0].id == "b"
    assert not run([sparse], dales().with_settings(voxel=0.2))[0].cached
    assert not run([write_tile(sparse, hills(1500, 300, seed=1) * 100)])[0].cached


@pytest.mark.parametrize("damaged", ["*.json", "*.h5"])
def test_a_damaged_entry_is_made_again(tile, damaged):
    (first,) = run([tile], clouds=True, folder=Path("cache"))
    file = next(Path("cache").rglob(damaged))
    file.write_bytes(file.read_bytes().replace(b"6000", b"6001") if damaged == "*.json" else b"short")
    (again,) = run([tile], clouds=True, folder=Path("cache"))
    assert not again.cached and replace(again.subtiles[0], seconds=0) == replace(first.subtiles[0], seconds=0)


def test_a_stopped_run_resumes_and_the_estimate_falls_to_nothing(tile):
    halves, tasks = PartitionRunner(dales(tiling=HALVES), Executor(1)), [TileTask(tile)]
    assert halves.estimate_seconds(tasks) > 0
    (half,) = halves.run([TileTask(tile, parts=(1,))])
    steps = []
    (whole,) = halves.run(tasks, lambda *step: steps.append(step))
    assert whole.subtiles[1] == half.subtiles[0] and not whole.cached
    assert steps == [("Partitioning", 0, 6000), ("Partitioning", 6000, 6000)]
    assert halves.estimate_seconds(tasks) == 0


def test_a_collapse_on_one_thread_is_a_failure_that_has_a_cloud():
    for _ in range(2):  # the second comes from the cache
        (result,) = run([SAMPLE / "raw" / "train" / "lake.laz"], dales(2), clouds=True, remedies=True)
        (lake,) = result.subtiles
        assert (lake.failure.cause, lake.failure.level, len(lake.edges)) == ("single-thread", 1, 3)
        assert lake.cloud.exists() and lake.remedies[0].settings == (("pcp_threads", (2, 2, 2)),)
    assert result.cached


def test_bad_files_do_not_end_the_run(tile):
    Path("cut.las").write_bytes(tile.read_bytes()[:5000])
    empty = write_tile("empty.las", [])
    results = {each.path.name: each for each in run([Path("cut.las"), Path("gone.las"), empty, tile])}
    assert "cut short" in results["cut.las"].unchecked and "missing" in results["gone.las"].unchecked
    assert results["empty.las"].subtiles[0].failure.cause == "no-points"
    assert results["a.las"].subtiles[0].edges


def test_workers_share_the_memory_budget(tile):
    pools = []

    class Counting(Executor):
        def map_files(self, *arguments):
            pools.append(self.workers)
            return super().map_files(*arguments)

    (refused,) = run([tile], executor=Counting(8), memory=WORKER_BYTES + 1_000_000)
    assert "voxels need about 4 MB" in refused.unchecked and not refused.subtiles
    assert not run([tile], executor=Counting(8), memory=3 * WORKER_BYTES)[0].unchecked
    assert pools == [1, 2]


def _dying(how, *arguments):
    """Runs in a worker, whose cut-pursuit dies on every sub-tile but the fourth."""
    real_partition, real_cut = work._partition, cut_pursuit.cp_d0_dist

    def partition(order, content, blank, *rest):
        cut_pursuit.cp_d0_dist = real_cut if blank.part == 3 else lambda *_, **__: how()
        return real_partition(order, content, blank, *rest)

    work._partition = partition
    return _work(*arguments)


def _read_null():
    ctypes.string_at(0)


def _get_killed():
    os.kill(os.getpid(), signal.SIGKILL)


class _Dying(Executor):
    def __init__(self, how):
        super().__init__(1)
        self.how = how

    def map_files(self, function, *rest):
        return super().map_files(type(function)(_dying, self.how, *function.args), *rest)


@pytest.mark.real_workers
def test_a_segmentation_fault_is_a_result_and_the_other_subtiles_go_on(tile):
    (result,) = run([TileTask(tile, parts=(0, 1, 3))], dales(tiling=Tiling(xy=(2, 2))), _Dying(_read_null))
    *crashed, last = result.subtiles
    assert [(each.failure.step, each.failure.raises) for each in crashed] == [
        ("CutPursuitPartition", "Segmentation fault")
    ] * 2
    assert len(last.nodes) > 1 and not result.unchecked


@pytest.mark.real_workers
def test_a_killed_worker_is_not_taken_for_a_crash_of_spt(tile):
    (result,) = run([tile], executor=_Dying(_get_killed))
    assert "died" in result.unchecked and not result.subtiles


def test_dask_gives_the_same_results(tile):
    pytest.importorskip("distributed")
    with loopback_cluster(1) as cluster, connect(cluster.scheduler_address) as executor:
        (remote,) = run([tile], executor=executor, clouds=True, folder=Path("remote"))
    (local,) = run([tile], clouds=True)
    assert remote.subtiles[0].cloud.read_bytes() == local.subtiles[0].cloud.read_bytes()

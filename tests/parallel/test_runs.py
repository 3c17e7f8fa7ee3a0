"""A run on a cluster reports what a local one does."""

import json
import shutil
import time
from pathlib import Path

import pytest

from lidaraudit import api
from lidaraudit.parallel import remote
from lidaraudit.parallel.cluster import Cluster
from lidaraudit.skeleton.engine import Engine
from tests.cli.running import damaged
from tests.paths import SAMPLE
from tests.replay.support import FEATURES, VOXELS, clouds, step, stock_chain, write_config

NAMES = ["town_a", "birds", "sliver", "lake"]
CROP = stock_chain(r=15, k=1)
HOPS = [VOXELS, step("SampleKHopSubgraphs", hops=1, k=1, by_class=True), FEATURES]


def report(audit):
    text = api.render(audit, "json")
    return json.loads(text, object_hook=lambda table: {key: table[key] for key in table.keys() - {"seconds"}})


def replay(chain=CROP, epochs=300, **options):
    return api.replay(clouds("spt2.0", *NAMES), config=write_config(chain), epochs=epochs, **options)


def is_tidy(client):
    """No task is left on the scheduler, nor a reader or an engine on a worker."""
    for _ in range(300):
        if not client.run_on_scheduler(lambda dask_scheduler: len(dask_scheduler.tasks)):
            return not any(client.run(lambda: len(remote._RUNS)).values())
        time.sleep(0.1)
    return False


@pytest.mark.real_workers
def test_the_gate_on_relative_paths_with_a_damaged_file(address, client, monkeypatch):
    shutil.copytree(SAMPLE, "données")
    damaged("données/raw/train/half.laz")
    monkeypatch.setenv("LIDARAUDIT_CACHE_DIR", "cache")
    options = {"config": "données/config.yaml", "epochs": 100, "cache": False, "remedies": False, "effort": 0.05}
    local, spread = api.gate("données", **options), api.gate("données", scheduler=address, **options)
    assert local.replay.causes and "unreadable-file" in {finding.check for finding in local.findings}
    assert report(spread) == report(local)
    assert is_tidy(client) and not list(Path("cache").glob("*/*"))


@pytest.mark.parametrize("options", [{"chain": HOPS}, {"fail_fast": True}, {"full": True, "epochs": 7}])
def test_the_workers_run_the_batches(address, monkeypatch, options):
    local = replay(**options)
    assert local.replay.causes
    monkeypatch.setattr(Engine, "failures", None)
    assert report(replay(scheduler=address, **options)) == report(local)


def test_what_dask_gives_up_on_runs_on_the_client(address, monkeypatch):
    monkeypatch.setattr(Cluster, "result", lambda self, future: None)
    assert report(replay(scheduler=address, epochs=100)) == report(replay(epochs=100))


def test_ctrl_c_withdraws_the_tasks_and_reports(address, client):
    def progress(name, done, total):
        if name == "Replaying train" and done > 200:
            raise KeyboardInterrupt

    audit = replay(scheduler=address, progress=progress, epochs=10**8)
    assert audit.status == 130 and audit.replay.causes and audit.replay.train.batches > 200
    assert is_tidy(client)


# Last, since a worker that replaces a killed one must import torch before it can replay.
@pytest.mark.parametrize("activity", ["Scanning", "Replaying train"])
def test_a_worker_is_killed_midway(address, kill_a_worker, activity):
    killed = []

    def progress(name, done, total):
        if name == activity and 0 < done < total and not killed:
            killed.append(kill_a_worker())

    assert report(replay(scheduler=address, progress=progress)) == report(replay())
    assert killed


def test_a_partition_on_a_cluster_is_the_local_one(address):
    local, remote = (
        api.partition(SAMPLE / "raw/train/sliver.laz", config=SAMPLE / "config.yaml", cache=False, scheduler=scheduler)
        for scheduler in (None, address)
    )
    assert remote.passed and remote.partition.view
    assert report(remote) == report(local)

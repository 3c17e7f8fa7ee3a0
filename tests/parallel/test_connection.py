"""A cluster that cannot do the job is an error of one line: never a pass, a finding or a hang."""

import socket
import sys
from pathlib import Path

import pytest

from lidaraudit import api
from lidaraudit.parallel import remote
from lidaraudit.parallel.cluster import Cluster, connect
from tests.cli.running import CONFIG, clouds, spawn
from tests.paths import SAMPLE

pytest.importorskip("distributed")  # first, as it sets the defaults that `impatient` changes
dask = pytest.importorskip("dask")

HERE = Path("/proc/self/cwd")  # one path that leads each process to a different folder, as /tmp does across machines
needs_proc = pytest.mark.skipif(not HERE.exists(), reason="needs /proc")


@pytest.fixture
def impatient():
    with dask.config.set({"distributed.comm.timeouts.connect": "1s"}):
        yield


@pytest.mark.parametrize("command", ["scan", "replay", "gate"])
def test_without_dask(command):
    arguments = command, SAMPLE, "--config", CONFIG, "--scheduler", "127.0.0.1:1"
    run = spawn(*arguments, prelude="import sys; sys.modules['distributed'] = None")
    assert run.status == 2 and run.err.count("\n") == 1 and "[cluster]" in run.err


@pytest.mark.real_workers
def test_a_local_run_needs_no_dask(monkeypatch):
    for name in ("dask", "distributed"):
        monkeypatch.setitem(sys.modules, name, None)
    assert api.replay(SAMPLE, config=CONFIG, epochs=1, max_cases=0).replay.train.batches


def test_an_address_that_does_not_answer(impatient):
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        for address in (f"127.0.0.1:{deaf.getsockname()[1]}", "carrier-pigeon://127.0.0.1", ""):
            with pytest.raises(api.AuditError, match=r"Cannot reach a Dask scheduler|must be an address"):
                api.scan(SAMPLE, scheduler=address)


def test_no_worker(empty_cluster, impatient):
    with pytest.raises(api.AuditError, match="has had no worker"):
        api.scan(SAMPLE, scheduler=empty_cluster.scheduler_address)


def test_the_scheduler_goes_away(empty_cluster, monkeypatch):
    monkeypatch.setattr(Cluster, "check", lambda self: None)
    with connect(empty_cluster.scheduler_address) as cluster:
        future = cluster.submit(print)
        empty_cluster.close()
        with pytest.raises(api.AuditError, match=r"The Dask cluster at \S+ failed"):
            cluster.result(future)


def test_a_worker_with_other_code(address, client, monkeypatch):
    def install(version):
        remote.__version__ = version
        remote.code_version.cache_clear()

    client.run(install, "0.0.1")
    try:
        with pytest.raises(api.AuditError, match=r"worker \S+ has lidaraudit 0\.0\.1"):
            api.scan(SAMPLE, scheduler=address)
        monkeypatch.setattr(Cluster, "check", lambda self: None)  # as if it had joined later
        with pytest.raises(api.AuditError, match=r"worker \S+ has lidaraudit 0\.0\.1"):
            api.scan(SAMPLE, scheduler=address)
    finally:
        client.run(install, remote.__version__)


@needs_proc
def test_workers_that_see_no_file_or_another(address, client):
    clouds("data", "town_a")
    with pytest.raises(api.AuditError, match=r"cannot read \S+town_a\.h5: No such file"):
        api.replay(HERE / "data", config=CONFIG, scheduler=address)
    theirs = clouds(Path(min(client.run(Path.cwd).values()), "data"), "lake")
    (theirs / "lake.h5").rename(theirs / "town_a.h5")
    with pytest.raises(api.AuditError, match="another size or date"):
        api.scan(HERE / "data", scheduler=address)


@needs_proc
def test_workers_that_cannot_see_the_skeletons(address, monkeypatch):
    monkeypatch.setenv("LIDARAUDIT_CACHE_DIR", str(HERE / "cache"))
    with pytest.raises(api.AuditError, match=r"cannot read the skeletons.*LIDARAUDIT_CACHE_DIR"):
        api.replay(SAMPLE, config=CONFIG, scheduler=address)


def test_a_settings_file_cannot_name_a_scheduler():
    Path("lidaraudit.toml").write_text('scheduler = "127.0.0.1:1"')
    with pytest.raises(api.AuditError, match="cannot name a scheduler"):
        api.scan(SAMPLE, settings="lidaraudit.toml")


def test_spts_own_code_runs_only_locally():
    with pytest.raises(api.AuditError, match="Leave out --scheduler"):
        api.replay(SAMPLE, config=CONFIG, spt=".", scheduler="127.0.0.1:1")

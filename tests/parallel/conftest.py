import os
from contextlib import contextmanager

import psutil
import pytest


@contextmanager
def _on_loopback(workers):
    distributed = pytest.importorskip("distributed")
    with distributed.LocalCluster(
        n_workers=workers,
        threads_per_worker=1,
        host="127.0.0.1",
        memory_limit=0,
        dashboard_address="127.0.0.1:0",
        scheduler_kwargs={"dashboard": False},
        silence_logs=100,
    ) as cluster:
        yield cluster


@pytest.fixture(scope="package")
def _shared(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(tmp_path_factory.mktemp("workers"))  # so that a relative path means something else to them
        with _on_loopback(2) as cluster, cluster.get_client() as client:
            patch.undo()
            yield client


@pytest.fixture
def client(_shared):
    """Of a real cluster of two worker processes. One that is killed is replaced."""
    _shared.wait_for_workers(2, timeout=120)
    return _shared


@pytest.fixture
def address(client):
    return client.scheduler.address


@pytest.fixture
def empty_cluster():
    with _on_loopback(0) as cluster:
        yield cluster


@pytest.fixture
def kill_a_worker(client):
    return lambda: psutil.Process(min(client.run(os.getpid).values())).kill()

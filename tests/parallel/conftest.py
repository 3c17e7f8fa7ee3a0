import os

import psutil
import pytest

from tests.parallel.clusters import loopback_cluster


@pytest.fixture(scope="package")
def _shared(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(tmp_path_factory.mktemp("workers"))  # so that a relative path means something else to them
        with loopback_cluster(2) as cluster, cluster.get_client() as client:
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
    with loopback_cluster(0) as cluster:
        yield cluster


@pytest.fixture
def kill_a_worker(client):
    return lambda: psutil.Process(min(client.run(os.getpid).values())).kill()

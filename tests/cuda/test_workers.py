"""A GPU that fails on a Dask cluster. The worker is a thread, so that it has the pretend device too."""

import pytest

from lidaraudit import api
from tests.cuda.jobs import CLOUDS, REPLAY, on_cpu, outcome
from tests.parallel.clusters import loopback_cluster

BUSY = "CUDA error: CUDA-capable device(s) is/are busy or unavailable"
ON_WORKER, ON_CLIENT = "replay/judging.py:judge_on_worker", "audit/devices.py"


@pytest.fixture(scope="module")
def address():
    with loopback_cluster(1, processes=False) as cluster:
        yield cluster.scheduler_address


def replay(address, device):
    return api.replay(CLOUDS, scheduler=address, device=device, out="out", **REPLAY)


@pytest.mark.parametrize("within", [ON_WORKER, "skeleton/engine.py:_failures"])
def test_with_auto_a_worker_goes_on_with_its_cpu(gpu, address, within):
    expected = on_cpu("replay")
    gpu.fail(RuntimeError(BUSY), within)
    audit = replay(address, "auto")
    found = outcome(audit)
    note = found["not_checked"].pop(0)
    assert note.startswith("The Dask worker tcp://127.0.0.1") and BUSY in note
    assert (found, audit.replay.device, gpu.faults) == (expected, "cpu", 1)


def test_with_cuda_the_error_names_the_worker(gpu, address):
    gpu.fail(RuntimeError(BUSY), ON_WORKER)
    with pytest.raises(api.AuditError, match=r"The Dask worker tcp://.*busy or unavailable\. Use --device cpu"):
        replay(address, "cuda")


@pytest.mark.parametrize("device", ["auto", "cuda"])
def test_the_workers_keep_their_gpus_when_that_of_the_client_fails(gpu, address, device):
    expected = on_cpu("replay")
    gpu.fail(RuntimeError(BUSY), ON_CLIENT)
    audit = replay(address, device)
    found = outcome(audit)
    assert BUSY in found["not_checked"].pop(0)
    assert (found, audit.replay.device) == (expected, "cuda:0")

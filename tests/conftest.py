import os
import pickle
import signal

import pytest

from lidaraudit.parallel import executor, workers

# Each test process has a core to itself, and torch's threads would only wait for each other.
if "PYTEST_XDIST_WORKER" in os.environ:
    os.environ.setdefault("OMP_NUM_THREADS", "1")

# A shell starts background jobs with Ctrl-C ignored, which the processes that we interrupt would inherit.
signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture(autouse=True)
def _isolated(tmp_path, tmp_path_factory, monkeypatch):
    """Each test has its own working folder and cache."""
    monkeypatch.setenv("LIDARAUDIT_CACHE_DIR", str(tmp_path_factory.mktemp("cache")))
    monkeypatch.chdir(tmp_path)


@pytest.fixture(autouse=True)
def _tasks_in_this_process(request, monkeypatch):
    """Starting a worker takes longer than most tests. Tasks are still pickled, and answered as a worker answers."""

    def run_tasks(function, items, **_):
        for item in items:
            failed, value = pickle.loads(workers.answer(pickle.dumps((function, item))))
            if failed:
                raise value
            yield item, value

    if not request.node.get_closest_marker("real_workers"):
        monkeypatch.setattr(executor, "run_tasks", run_tasks)

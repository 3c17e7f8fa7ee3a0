import os
import signal
import time
from pathlib import Path

import psutil
import pytest

from lidaraudit.errors import UnreadableError
from lidaraudit.parallel.cluster import connect

pytestmark = pytest.mark.real_workers


def act(path):
    """Gives the process that started the reader."""
    what, _, spared = path.read_text().partition(" unless under ")
    if what == "hang":
        time.sleep(600)
    if what == "die" and spared != str(os.getppid()):
        os.kill(os.getpid(), signal.SIGKILL)
    if what == "damaged":
        raise UnreadableError("the cause")
    return os.getppid()


act.__module__ = "tests.parallel.test_files"


def test_a_bad_file_costs_only_itself_and_a_bad_worker_blames_no_file(address, client):
    contents = {name: name for name in ("hang", "die", "damaged", "fine")} | {"odd": f"die unless under {os.getpid()}"}
    for name, content in contents.items():
        Path(name).write_text(content)
    workers = set(client.run(os.getpid).values())
    with connect(address) as cluster:
        paths = [Path(name) for name in contents]
        tasks = cluster.map_files(act, paths, Path, timeout=lambda path: 1 if path.name == "hang" else 120)
        results = {path.name: result for path, result in tasks}
    assert results["fine"] in workers and results["odd"] == os.getpid()
    assert "hung" in str(results["hang"]) and "signal 9" in str(results["die"])
    assert str(results["damaged"]) == "the cause"
    assert set(client.run(os.getpid).values()) == workers
    assert not any(psutil.Process(worker).children() for worker in workers)

"""The tasks of an `Executor`, on this machine and on a cluster."""

import os
import signal
import time
from pathlib import Path

import psutil
import pytest

from lidaraudit.errors import UnreadableError
from lidaraudit.parallel.cluster import connect
from lidaraudit.parallel.executor import Executor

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


def length(path):
    if not (content := path.read_text()):
        raise UnreadableError("it is empty")
    return len(content)


def square(state, number):
    return number**2


act.__module__ = length.__module__ = square.__module__ = "tests.parallel.test_executors"


def test_a_cluster_gives_what_this_machine_gives(address):
    paths = [Path(f"{size}.txt") for size in range(12)]
    for size, path in enumerate(paths):
        path.write_text("x" * size)

    def results(executor, here):
        lengths = {path: repr(result) for path, result in executor.map_files(length, paths, Path)}
        return lengths, list(executor.map_in_order(here, square, iter(range(20))))

    lengths, squares = results(Executor(workers=1), lambda number: square(None, number))
    assert [lengths[path] for path in paths] == ["UnreadableError('it is empty')", *map(str, range(1, 12))]
    assert squares == [(number, number**2) for number in range(20)]
    with connect(address, workers=1) as cluster:
        assert results(cluster, here=pytest.fail) == (lengths, squares)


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

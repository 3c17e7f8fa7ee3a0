import os
import signal
import subprocess
import sys
import time
from itertools import count
from pathlib import Path

import psutil
import pytest

from lidaraudit.errors import AuditError, UnreadableError
from lidaraudit.parallel.workers import run_tasks


def act(what):
    """Workers import this module to find it."""
    print("noise on standard output")
    if what == "hang":
        time.sleep(600)
    if what == "die" or (what == "die once" and not Path("died").exists()):
        Path("died").touch()
        os.kill(os.getpid(), signal.SIGKILL)
    failures = {"damaged": UnreadableError, "greedy": MemoryError, "full": AuditError, "bug": KeyError}
    if what in failures:
        raise failures[what]("the cause")
    return os.getpid()


act.__module__ = "tests.parallel.test_workers"


def test_a_bad_task_costs_only_itself():
    items = ["die once", "die", "hang", "damaged", "greedy", "fine"]
    results = dict(run_tasks(act, items, workers=1, timeout=lambda item: 0.5 if item == "hang" else 60))
    causes = {item: str(result) for item, result in results.items() if isinstance(result, UnreadableError)}
    assert set(results) - set(causes) == {"die once", "fine"}
    assert "signal 9" in causes["die"] and "hung" in causes["hang"] and "memory" in causes["greedy"]
    assert causes["damaged"] == "the cause"


@pytest.mark.parametrize(("item", "error"), [("full", AuditError), ("bug", RuntimeError)])
def test_a_fault_of_ours_is_raised(item, error):
    with pytest.raises(error, match="the cause"):
        list(run_tasks(act, [item]))


def test_it_looks_only_a_little_ahead_and_leaves_no_process():
    before, numbers = psutil.Process().children(), count()
    results = run_tasks(act, ("hang" if number else "fine" for number in numbers), workers=2)
    assert next(results)[0] == "fine"
    results.close()
    assert next(numbers) <= 5 and psutil.Process().children() == before


def test_a_script_needs_no_main_guard():
    Path("script.py").write_text(
        "from lidaraudit.parallel.workers import run_tasks\nprint(sorted(run_tasks(abs, [-1, -2])))"
    )
    assert subprocess.run([sys.executable, "script.py"], capture_output=True).stdout == b"[(-2, 2), (-1, 1)]\n"

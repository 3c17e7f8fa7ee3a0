"""A run that is killed, or that runs out of room, leaves its input alone and nothing that looks complete."""

import signal
from contextlib import nullcontext
from pathlib import Path

import laspy
import pytest

from tests.cli.conftest import cli  # noqa: F401
from tests.cli.running import CONFIG, clouds, spawn
from tests.repair.tiles import contents, names_in, square, write_tile

# The signal comes as soon as the first file has been written.
_KILL = """
import os, signal, contextlib, lidaraudit.cli.reporting as reporting
def progress(stage, done, total):
    if stage in ("Cutting tiles", "Writing clouds") and done:
        os.kill(os.getpid(), signal.SIGKILL)
reporting.show_progress = lambda: contextlib.nullcontext(progress)
"""
_SMALL_DISK = "import resource; resource.setrlimit(resource.RLIMIT_FSIZE, (60_000, 60_000))"


@pytest.fixture(params=["fix", "las", "laz"])
def command(request):
    if request.param == "fix":
        clouds("in", "lake")
        return ["fix", "in", "--out", "out", "--config", CONFIG, "--effort", 0.01, "--max-risk", 0.2]
    for name in "ab":
        write_tile(f"in/{name}.{request.param}", square(5800), vlrs=[laspy.VLR("notes", 1, "", bytes(20_000))])
    # A piece's points just fit the small disk. With its header they do not, so LAZ fails as it is compressed.
    return ["retile", "in", "--out", "out", "--min-points", 2000, "--max-points", 2000, "--workers", 1]


def test_a_killed_run_leaves_only_a_hidden_draft(command):
    before = contents("in")
    assert spawn(*command, prelude=_KILL).status == -signal.SIGKILL
    (draft,) = set(names_in()) - {"in"}
    assert (draft.startswith("."), draft.endswith(".partial"), contents("in")) == (True, True, before)
    assert any(path.is_file() for path in Path(draft).rglob("*"))


@pytest.mark.real_workers
def test_an_interrupted_run_leaves_nothing(command, cli, monkeypatch):  # noqa: F811
    def progress(stage, done, total):
        if stage in ("Cutting tiles", "Writing clouds") and done:
            signal.raise_signal(signal.SIGINT)

    monkeypatch.setattr("lidaraudit.cli.reporting.show_progress", lambda: nullcontext(progress))
    assert cli(*command).status == 130
    assert names_in() == ["in"]


def test_a_full_disk_leaves_nothing(command):
    before = contents("in")
    run = spawn(*command, prelude=_SMALL_DISK)
    assert (run.status, names_in(), contents("in")) == (2, ["in"], before)
    assert ("Cannot write out" in run.err, "Traceback" in run.err) == (True, False)

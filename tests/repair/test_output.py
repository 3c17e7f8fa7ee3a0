"""A run that is killed, or that runs out of room, leaves its input alone and nothing that looks complete."""

import signal
from pathlib import Path

import laspy
import pytest

from tests.cli.running import CONFIG, clouds, spawn
from tests.repair.tiles import contents, names_in, square, write_tile

# The signal comes as soon as the first file has been written.
_SIGNAL = """
import os, contextlib, lidaraudit.cli.reporting as reporting
def progress(stage, done, total):
    if stage in ("Cutting tiles", "Writing clouds") and done:
        os.kill(os.getpid(), {})
reporting.show_progress = lambda: contextlib.nullcontext(progress)
"""
_SMALL_DISK = "import resource; resource.setrlimit(resource.RLIMIT_FSIZE, (60_000, 60_000))"


@pytest.fixture(params=["fix", "las", "laz"])
def command(request):
    if request.param == "fix":
        clouds("in", "lake")
        return ["fix", "in", "--out", "out", "--config", CONFIG, "--effort", 0.1, "--max-risk", 0.2]
    for name in "ab":
        write_tile(f"in/{name}.{request.param}", square(5800), vlrs=[laspy.VLR("notes", 1, "", bytes(20_000))])
    # A piece's points just fit the small disk. With its header they do not, so LAZ fails as it is compressed.
    return ["retile", "in", "--out", "out", "--min-points", 2000, "--max-points", 2000, "--workers", 1]


def test_a_killed_run_leaves_only_a_hidden_draft(command):
    before = contents("in")
    assert spawn(*command, prelude=_SIGNAL.format(int(signal.SIGKILL))).status == -signal.SIGKILL
    (draft,) = set(names_in()) - {"in"}
    assert (draft.startswith("."), draft.endswith(".partial"), contents("in")) == (True, True, before)
    assert any(path.is_file() for path in Path(draft).rglob("*"))


def test_an_interrupted_run_leaves_nothing(command):
    assert spawn(*command, prelude=_SIGNAL.format(int(signal.SIGINT))).status == 130
    assert names_in() == ["in"]


def test_a_full_disk_leaves_nothing(command):
    before = contents("in")
    run = spawn(*command, prelude=_SMALL_DISK)
    assert (run.status, names_in(), contents("in")) == (2, ["in"], before)
    assert ("Cannot write out" in run.err, "Traceback" in run.err) == (True, False)

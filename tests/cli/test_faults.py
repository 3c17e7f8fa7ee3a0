"""The machine lets a run down: the answer names the cause, and is never an internal error."""

import errno
import tempfile
from pathlib import Path

import pytest

from lidaraudit import api
from lidaraudit.skeleton.archive import ArchiveWriter
from tests.cli.running import CONFIG, clouds, damaged, spawn


def raising(error):
    def fail(*arguments, **keywords):
        raise error

    return fail


def test_a_page_in_a_folder_that_cannot_be_entered(cli):
    run = cli("scan", clouds("data", "lake"), "--html", f"{'x' * 300}/report.html")
    assert run.status == 2
    assert run.err.startswith("lidaraudit: Cannot write")


def test_a_gate_keeps_its_scan_when_the_skeletons_fill_the_disk(cli, monkeypatch):
    monkeypatch.setattr(ArchiveWriter, "add", raising(OSError(errno.ENOSPC, "No space left on device")))
    damaged(clouds("data", "lake") / "cut.h5")
    run = cli("gate", "data", "--config", CONFIG, "--format", "json")
    assert run.status == 2
    assert "No space left on device. Set LIDARAUDIT_CACHE_DIR" in run.json["error"]
    assert "unreadable-file" in {finding["check"] for finding in run.json["findings"]}


def test_no_temporary_folder(cli, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", "missing")
    run = cli("replay", clouds("data", "lake"), "--config", CONFIG, "--no-cache")
    assert run.status == 2
    assert "Set TMPDIR" in run.err


@pytest.mark.parametrize(
    "error",
    [
        MemoryError(),
        OSError(errno.ENOMEM, "Cannot allocate memory"),
        ImportError("libtorch_cpu.so: failed to map segment from shared object"),
        RuntimeError("can't start new thread"),
        RuntimeError("DefaultCPUAllocator: can't allocate memory"),
    ],
)
def test_a_memory_cap_is_not_called_a_bug(cli, monkeypatch, error):
    monkeypatch.setattr(api, "reproduce", raising(error))
    run = cli("reproduce", "case")
    assert run.status == 2
    assert run.err.startswith("lidaraudit: Out of memory")


INTERRUPTED_IMPORT = """
import signal, time
from lidaraudit import api

def reproduce(*arguments, **keywords):
    try:
        import fragile
        time.sleep(60)
    except KeyboardInterrupt:
        raise AttributeError("a library failed while it unwound")

signal.signal(signal.SIGINT, signal.default_int_handler)
api.reproduce = reproduce
"""


def test_ctrl_c_lets_an_import_finish_and_is_never_read_as_an_error():
    Path("fragile.py").write_text("import signal; signal.raise_signal(signal.SIGINT); open('loaded', 'w').close()")
    assert spawn("reproduce", "case", prelude=INTERRUPTED_IMPORT).status == 130
    assert Path("loaded").exists()

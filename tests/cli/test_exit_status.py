"""Each exit status in each format. A real process gives each of them too: 0 and 1 in the test of a closed pipe."""

import json
import os
import signal
import subprocess
from pathlib import Path

import pytest
from junitparser import JUnitXml

from tests.cli.running import COMMAND, CONFIG, FORMATS, REPORTED, clouds, damaged, spawn
from tests.paths import SYNTHETIC

LABELS = {0: "PASS", 1: "FAIL", 2: "ERROR", 130: "INTERRUPTED"}
each_format = pytest.mark.parametrize("style", FORMATS)


def assert_reports(status, style, out):
    """The report alone, with no exit status, must tell the same story."""
    if style == "text":
        assert out.startswith(LABELS[status]) or (status == 2 and not out)
    elif style == "json":
        assert json.loads(out)["status"] == status
    elif style == "junit":
        cases = [case for suite in JUnitXml.fromstring(out.encode()) for case in suite]
        assert any(case.is_failure for case in cases) == (status == 1)
        assert any(case.is_error for case in cases) == (status in (2, 130))
    else:
        assert out.startswith("::notice " if status == 0 else "::error ")
        assert LABELS[status] in out.splitlines()[0]


@each_format
def test_healthy_data_passes(cli, style):
    run = cli("scan", clouds("data", "town_a"), "--format", style)
    assert run.status == 0
    assert_reports(0, style, run.out)


@each_format
def test_a_damaged_file_fails(cli, style):
    run = cli("scan", damaged("data/a.h5").parent, "--format", style)
    assert run.status == 1
    assert "a.h5" in run.out
    assert_reports(1, style, run.out)


@each_format
def test_an_empty_folder_is_never_a_pass(cli, style):
    Path("unmounted").mkdir()
    run = cli("gate", "unmounted", "--scan-only", "--format", style)
    assert run.status == 2
    assert len(run.err.splitlines()) == 1
    assert "unmounted" in run.err
    assert_reports(2, style, run.out)


@each_format
def test_an_internal_error_is_not_read_as_findings(style):
    prelude = "import lidaraudit.checks.scan as scan; scan.scan_dataset = lambda *_: 1 / 0"
    run = spawn("scan", clouds("data", "lake"), "--format", style, prelude=prelude)
    assert run.status == 2
    assert "Internal error" in run.err
    assert "Traceback" not in run.err
    assert_reports(2, style, run.out)


def interrupt(arguments, stage):
    """Ctrl-C as a terminal sends it, to the whole process group, once the progress log names the stage."""
    with subprocess.Popen(
        [*COMMAND, *map(str, arguments)],
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        start_new_session=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as process:
        assert any(stage in line.lower() for line in process.stderr)
        os.killpg(process.pid, signal.SIGINT)
        out, err = process.communicate(timeout=120)
    assert "Traceback" not in err
    return process.returncode, out


@each_format
def test_ctrl_c_in_a_scan(style):
    Path("data").mkdir()
    for number in range(1500):
        Path(f"data/{number}.laz").symlink_to(SYNTHETIC / "raw" / "town_a.laz")
    status, out = interrupt(["scan", "data", "--no-cache", "--format", style], "scan")
    assert status == 130
    assert_reports(130, style, out)


def test_ctrl_c_in_a_gate_keeps_what_was_found():
    arguments = ["gate", clouds("data", *REPORTED), "--config", CONFIG, "--epochs", "1e9", "--format", "json"]
    status, out = interrupt(arguments, "replay")
    assert status == 130
    assert len(json.loads(out)["files"]) == 5


@each_format
@pytest.mark.parametrize("status", [0, 1])
def test_a_closed_pipe_leaves_the_verdict(cli, style, status):
    clouds("data", "town_a") if status == 0 else damaged("data/a.h5")
    cli("scan", "data")  # fills the cache, so that the process below starts no worker
    reader, writer = os.pipe()
    os.close(reader)
    done = subprocess.run([*COMMAND, "scan", "data", "--format", style], stdout=writer, stderr=subprocess.PIPE)
    os.close(writer)
    assert done.returncode == status
    assert b"pipe" not in done.stderr.lower()


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs /dev/full")
def test_a_report_lost_to_a_full_disk_is_not_a_pass():
    with Path("/dev/full").open("w") as full:
        done = subprocess.run([*COMMAND, "scan", clouds("data", "town_a")], stdout=full, stderr=subprocess.PIPE)
    assert done.returncode == 2
    assert b"Cannot write the report" in done.stderr


@pytest.mark.parametrize(
    ("arguments", "said"),
    [
        (["scna"], "scna"),
        (["scan", "data", "--formt", "json"], "--formt"),
        (["scan"], "No data was named"),
        (["scan", "nowhere"], "nowhere"),
        (["scan", "data", "--select", "empty-tiles"], "empty-tile?"),
        (["scan", "data", "--threshold", "min_pionts=3"], "min-points?"),
        (["scan", "data", "--set", "a=1"], "--config"),
        (["replay", "data"], "--config"),
        (["replay", "data", "--config", CONFIG, "--epochs", "1.5"], "whole number"),
        (["replay", "data", "--config", CONFIG, "--memory", "4"], "unit"),
        (["replay", "data", "--config", CONFIG, "--batching", "sorted"], "shuffle, sequential, bucket"),
        (["gate", "data", "--config", CONFIG, "--device", "gpu"], "auto, cpu, cuda or cuda:N"),
        (["checks", "edgeless"], "edgeless-level?"),
    ],
)
def test_bad_usage_gets_one_line(cli, arguments, said):
    clouds("data", "lake")
    run = cli(*arguments)
    assert (run.status, run.out) == (2, "")
    assert len(run.err.splitlines()) == 1
    assert said in run.err


def test_no_command_is_not_a_pass(cli):
    assert cli().status == 2


@pytest.mark.parametrize(
    ("arguments", "banned"),
    [(["--help"], "numpy"), (["gate", "--help"], "numpy"), (["checks"], "torch"), (["scan", "data"], "torch")],
)
def test_light_commands_import_nothing_heavy(arguments, banned):
    clouds("data", "town_a")
    run = spawn(*arguments, prelude=f"import sys; sys.modules[{banned!r}] = None")
    assert run.status == 0, run.err

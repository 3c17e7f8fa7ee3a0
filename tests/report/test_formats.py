import json
import os
import shutil
import subprocess
from dataclasses import replace
from pathlib import Path

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st
from junitparser import JUnitXml

from lidaraudit.api import AuditError, Status, render, write_html
from lidaraudit.results.findings import Finding
from lidaraudit.results.replay import BatchSizes, Spread
from tests.report.audits import replayed, scanned, tally


def junit_cases(audit):
    return [case for suite in JUnitXml.fromstring(render(audit, "junit").encode()) for case in suite]


def test_a_crash_is_told_verdict_first():
    text = render(replayed(900, crashes=3, case=Path("my cases/case-001")))
    assert text.startswith("FAIL  Training would crash about once in 300 epochs")
    for fact in (
        "lake.h5",
        "x 650012.5, y 6860040.0",
        "level 3 has no edges",
        "raises TypeError: no edge list",
        "5 training clouds in batches of 4; the last batch holds 1",
        "lidaraudit reproduce 'my cases/case-001'",
    ):
        assert fact in text


def test_a_silent_failure_fails_and_is_not_called_a_crash():
    text = render(replayed(silent=9))
    assert text.startswith("FAIL  A level would lose its edges silently about once in 200 batches")
    assert "would crash" not in text


def test_a_validation_failure_fails_though_training_is_clean():
    audit = replayed(evaluation={"val": tally(2, crashes=1)})
    assert render(audit).startswith("FAIL  The validation chain would crash, on 1 of 2 batches.")
    assert json.loads(render(audit, "json"))["replay"]["outcomes"] == {"ok": 1800, "edgeless": 0, "broken": 0}
    assert any(case.is_failure for case in junit_cases(audit))


def test_a_clean_run_says_what_it_rules_out():
    audit = replayed(900)
    assert "1,800 training batches" in render(audit)
    assert "once in 300 epochs" in render(audit)
    rate = json.loads(render(audit, "json"))["replay"]["rules_out"]["per_epoch"]
    assert (1 - rate) ** 900 == pytest.approx(0.05)
    assert "too few epochs" in render(replayed(2))


def test_a_run_stopped_at_its_first_failure_gives_no_rate():
    assert "once in" not in render(replayed(213, crashes=1, stopped="fail-fast"))


def test_batch_sizes_and_device_memory():
    spreads = (Spread(41000, 70500, 90210), Spread(900, 1500, 1777))
    sizes = BatchSizes(64, spreads, (Spread(0, 0, 0), Spread(5000, 8000, 8123)), (Path("a/big.h5"),))
    audit = replayed(sizes={"train": sizes}, peak_device_bytes=3 * 2**20)
    lines = [line.split() for line in render(audit).splitlines()]
    assert ["Largest", "90,210", "1,777", "8,123"] in lines
    assert all(fact in render(audit) for fact in ("over 64 batches", "big.h5", "3 MiB"))
    assert json.loads(render(audit, "json"))["replay"]["sizes"]["train"]["nodes"][0]["p99"] == 70500


def test_1400_tiles_fit_a_screen_and_json_has_them_all():
    audit = scanned(1400)
    text = render(audit)
    assert len(text.splitlines()) < 40
    assert text.index("ground-fit: 140 errors") < text.index("isolated-island: 700 warnings") < text.index("2 (75%)")
    assert len(json.loads(render(audit, "json"))["findings"]) == 840


@pytest.mark.parametrize(("fail_on", "failures"), [("error", 1), ("warning", 6)])
def test_junit_fails_on_what_the_run_fails_on(fail_on, failures):
    audit = replace(scanned(10), fail_on=fail_on)
    assert JUnitXml.fromstring(render(audit, "junit").encode()).failures == failures
    assert [case.is_passed for case in junit_cases(audit) if case.name == "empty-tile"] == [True]


def test_what_was_not_checked_is_in_every_format():
    audit = replace(replayed(), not_checked=("The test chain was left out.",))
    write_html(audit, "report.html")
    reports = [render(audit, style) for style in ("text", "json", "junit", "github")]
    assert all("The test chain was left out." in text for text in [*reports, Path("report.html").read_text("utf-8")])
    assert sum(case.is_skipped for case in junit_cases(audit)) == 1


def test_an_unknown_format():
    with pytest.raises(AuditError, match="Did you mean junit"):
        render(replayed(), "unit")


file_names = st.lists(
    st.one_of(
        st.binary(min_size=1, max_size=3), st.sampled_from([b"::", b"##[", b"\n", b"]]>", b"\xef\xbf\xbe", b"'"])
    ),
    min_size=1,
    max_size=5,
).map(lambda pieces: os.fsdecode(b"".join(pieces).replace(b"\0", b"0").replace(b"/", b"-")) + "x")


@settings(max_examples=100, derandomize=True, deadline=None)
@given(file_names)
def test_no_name_breaks_a_format(name):
    audit = replace(scanned(1), findings=(Finding("ground-fit", "error", Path(name), name, name, name),), error=name)
    assert audit.status is Status.ERROR
    json.dumps(json.loads(render(audit, "json")), ensure_ascii=False).encode()
    assert sum(case.is_failure for case in junit_cases(audit)) == 1
    assert len(render(audit, "github").encode().decode().splitlines()) == 2
    for style in ("text", "json", "junit"):
        for line in render(audit, style).encode().decode().splitlines():
            assert not line.strip().startswith("::")
            assert "##[" not in line
            assert not any(ord(character) < 32 for character in line)


@pytest.mark.skipif(not shutil.which("bash"), reason="needs bash")
@settings(max_examples=40, derandomize=True, deadline=None)
@given(file_names)
@example("$(false) `false` $HOME")
@example("--html")
def test_the_next_command_can_be_pasted(name):
    line = next(line for line in render(replayed(crashes=1, case=Path(name))).split("\n") if "reproduce" in line)
    script = f'lidaraudit() {{ printf "%s|%s" "$#" "$2"; }}\n{line}'
    count, _, argument = subprocess.run(["bash", "-c", script], capture_output=True, check=True).stdout.partition(b"|")
    assert (count, Path(os.fsdecode(argument))) == (b"2", Path(name))
    assert not argument.startswith(b"-")

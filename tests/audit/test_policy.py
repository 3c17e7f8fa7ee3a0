import json
import shutil
from pathlib import Path

import pytest

from lidaraudit.api import AuditError, render, scan
from tests.cli.running import damaged
from tests.paths import SYNTHETIC

STORED = Path(__file__).with_name("baseline-1.json")


@pytest.fixture(autouse=True)
def _dataset(_isolated):
    damaged("data/raw/train/broken.laz")
    shutil.copy(SYNTHETIC / "raw" / "sliver.laz", "data/raw/train")


def run(paths="data", **options):
    return scan(paths, **{"select": ["unreadable-file", "tile-size"], "workers": 1, **options})


def checks(findings):
    return [(finding.check, finding.severity) for finding in findings]


def test_warnings_fail_only_when_asked():
    Path("data/raw/train/broken.laz").unlink()
    assert run(select="tile-size").passed
    assert not run(select="tile-size", fail_on="warning").passed
    assert run(select="tile-size", fail_on="warning", thresholds={"min_points": 10}).passed


def test_severities_are_the_teams_to_set():
    audit = run(severities={"tile-size": "error", "unreadable-file": "warning"})
    assert checks(audit.findings) == [("tile-size", "error"), ("unreadable-file", "warning")]


@pytest.mark.parametrize(
    ("pattern", "names", "hidden"),
    [
        ("broken.laz", ["unreadable-file"], True),
        ("raw/train/*.laz", ["unreadable-file"], True),
        ("data/raw/train/", ["unreadable-file"], True),
        ("./data/**/broken.laz", ["*"], True),
        ("raw/train/**/*.laz", ["unreadable-file"], True),
        ("raw/val/*", ["*"], False),
        ("oken.laz", ["*"], False),
        ("broken.laz", ["empty-tile"], False),
    ],
)
def test_per_path_ignores(pattern, names, hidden):
    audit = run(select="unreadable-file", per_path_ignores={pattern: names})
    assert (audit.passed, len(audit.ignored)) == (hidden, hidden)
    assert ("ignores hide 1 finding" in render(audit)) == hidden


@pytest.mark.parametrize("option", [{"severities": {"tile-sise": "error"}}, {"per_path_ignores": {"*": "tile-sise"}}])
def test_a_misspelt_check_is_refused(option):
    with pytest.raises(AuditError, match="Did you mean tile-size"):
        run(**option)


def test_a_baseline_accepts_todays_findings_and_no_new_one():
    assert run(baseline="base.json", update_baseline=True).passed
    audit = run(baseline="base.json", fail_on="warning")
    assert (audit.passed, len(audit.baseline.accepted)) == (True, 2)
    damaged("data/raw/val/broken.laz")
    assert [finding.path for finding in run(baseline="base.json").findings] == [Path("data/raw/val/broken.laz")]


@pytest.mark.parametrize("tree", [True, False])
def test_a_baseline_survives_a_move(monkeypatch, tree):
    if not tree:
        Path("data/raw/train").rename("data/tiles")
    run(baseline="base.json", update_baseline=True)
    Path("elsewhere").mkdir()
    moved = Path("data").rename("elsewhere/renamed").absolute()
    monkeypatch.chdir("elsewhere")
    audit = run(moved, baseline="../base.json")
    assert (audit.findings, audit.baseline.stale) == ((), ())


def test_files_of_one_name_in_two_folders_are_told_apart():
    damaged("a/x.laz")
    shutil.copy(SYNTHETIC / "raw" / "sliver.laz", damaged("b/x.laz"))
    run(["a", "b"], baseline="base.json", update_baseline=True)
    Path("a").rename("c"), Path("b").rename("a"), Path("c").rename("b")
    assert not run(["a", "b"], baseline="base.json").passed


def test_the_stored_format_is_still_read():
    audit = run(baseline=STORED)
    assert checks(audit.baseline.accepted) == [("unreadable-file", "error")]
    assert audit.passed


def test_a_baseline_saved_on_windows():
    Path("base.json").write_bytes(b"\xef\xbb\xbf" + STORED.read_bytes().replace(b"\n", b"\r\n"))
    assert run(baseline="base.json").passed


def test_stale_entries_are_reported_and_then_removed():
    shutil.copy(STORED, "base.json")
    Path("data/raw/train/broken.laz").unlink()
    audit = run(baseline="base.json")
    assert audit.passed
    assert all("raw/train/broken.laz" in render(audit, style) for style in ("text", "json", "junit", "github"))
    run(baseline="base.json", update_baseline=True)
    assert "broken.laz" not in Path("base.json").read_text()


def test_a_check_that_did_not_run_keeps_its_entries():
    run(baseline="base.json", update_baseline=True)
    before = Path("base.json").read_text()
    assert run(select="unreadable-file", baseline="base.json", update_baseline=True).baseline.stale == ()
    assert Path("base.json").read_text() == before


def test_a_warning_that_becomes_an_error_is_new():
    run(baseline="base.json", update_baseline=True)
    assert not run(baseline="base.json", severities={"tile-size": "error"}).passed


@pytest.mark.parametrize(
    ("content", "said"),
    [
        ("<<<<<<< HEAD", "not valid JSON"),
        ({"name": "mine"}, "not a lidaraudit baseline"),
        ({"lidaraudit_baseline": 2, "findings": []}, "format 2"),
        ({"lidaraudit_baseline": 1, "findings": [{"path": 3}]}, "Finding 1"),
    ],
)
def test_a_bad_baseline_is_refused_and_left_alone(content, said):
    text = content if isinstance(content, str) else json.dumps(content)
    Path("base.json").write_text(text)
    with pytest.raises(AuditError, match=said):
        run(baseline="base.json", update_baseline=True)
    assert Path("base.json").read_text() == text


def test_a_missing_baseline_is_an_error():
    with pytest.raises(AuditError, match="--update-baseline"):
        run(baseline="base.json")

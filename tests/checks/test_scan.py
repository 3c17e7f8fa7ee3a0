import os
import pickle
import shutil
import subprocess
import sys
import zlib
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from operator import attrgetter
from pathlib import Path

import pytest

from lidaraudit.checks import reading
from lidaraudit.checks.context import CheckContext
from lidaraudit.checks.manual import manual
from lidaraudit.checks.reading import CloudHook
from lidaraudit.checks.scan import scan_dataset
from lidaraudit.errors import AuditError, UnreadableError
from lidaraudit.formats.source import StoredCloud
from lidaraudit.settings.options import Settings
from lidaraudit.spt.dataset.discover import discover
from lidaraudit.spt.dataset.files import DataFile, Dataset
from lidaraudit.storage import cache_folder
from tests.checks.making import about, cloud, config, edited, fired, ground, patch, plus, scan, tile
from tests.cli.running import spawn
from tests.paths import ROOT


def test_the_docs_page_is_current():
    assert (ROOT / "docs" / "checks.md").read_text() == manual() + "\n"


def test_a_new_module_of_checks_needs_no_entry_elsewhere():
    shutil.copytree(ROOT / "lidaraudit", "lidaraudit")
    Path("lidaraudit/checks/mine.py").write_text(
        "from lidaraudit.checks.registry import Check, Problem\n"
        "@Check('tile', 'error', advice='Add points.')\n"
        "def my_check(tile, context):\n"
        "    yield Problem(f'It has {tile.facts.points} points.')\n"
    )
    done = spawn("scan", tile("a.las"), "--select", "my-check", "--format", "json")
    assert [(each["check"], each["message"]) for each in done.json["findings"]] == [
        ("my-check", "It has 20000 points.")
    ]


def test_the_summary():
    tile("data/raw/train/a.las", classification=[2, 2, 2, 6] * 5000)
    tile("data/raw/train/b.las", ground(corner=(100, 0)))
    cloud("data/processed/train/h/a.h5")
    tiles, clouds = scan().splits
    assert (tiles.files, tiles.points, tiles.class_shares) == (2, 40_000, {2: 0.875, 6: 0.125})
    assert tiles.density == pytest.approx(2, rel=0.01)
    assert clouds.nodes == {0: 20_017, 1: 1220, 2: 325, 3: 92}


def test_what_needs_a_config_is_listed_as_skipped():
    tile("data/a.las")
    cloud("data/a.h5")
    assert {skipped.check for skipped in scan().skipped if "config" in skipped.reason} == {
        *("empty-subtile", "ground-fit", "uneven-ground", "sparse-tile", "unmapped-label", "mostly-void"),
        *("missing-dimension", "missing-key", "label-width", "unknown-transform", "constant-colour"),
        *("partition-crash", "tiny-voxel"),
    }
    assert not scan(config=config(xy_tiling=2, ID2TRAINID=[0, 0, 0], max_intensity=1000)).skipped


@pytest.mark.parametrize("option", ["select", "ignore"])
def test_an_unknown_check_is_refused_with_the_nearest(option):
    with pytest.raises(AuditError, match="Did you mean ground-fit"):
        scan(tile("a.las"), **{option: ["groundfit"]})


def test_an_ignored_unreadable_file_is_still_said_to_be_unchecked():
    Path("a.las").write_text("text")
    result = scan("a.las", ignore=["unreadable-file"])
    assert not result.findings and "a.las was not checked" in result.not_checked[-1]


def test_an_unreadable_file_does_not_pass_the_selected_checks():
    Path("a.las").write_text("text")
    assert [finding.check for finding in scan("a.las", select=["empty-tile"]).findings] == ["unreadable-file"]


def test_scanning_imports_no_torch_and_listing_no_numpy():
    script = (
        "import sys; from lidaraudit.checks.registry import all_checks; all_checks()\n"
        "assert 'numpy' not in sys.modules\n"
        "import lidaraudit.checks.scan, lidaraudit.checks.measure.tile, lidaraudit.checks.measure.cloud\n"
        "assert 'torch' not in sys.modules"
    )
    assert subprocess.run([sys.executable, "-c", script]).returncode == 0


def test_a_scan_with_no_config_imports_no_hydra():
    tile("data/a.las")
    script = "import sys; from lidaraudit import api; assert api.scan('data').passed and 'hydra' not in sys.modules"
    assert subprocess.run([sys.executable, "-c", script]).returncode == 0


def scan_capped(megabytes):
    command = ["bash", "-c", f'ulimit -v {megabytes << 10}; "$@"', "-", sys.executable, "-m", "lidaraudit"]
    return subprocess.run([*command, "scan", "data", "--workers", "1"], capture_output=True, text=True, timeout=100)


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux enforces ulimit -v")
def test_false_claims_are_refused_and_sound_files_are_read_under_a_memory_cap():
    tile("data/sound.laz", ground(400, 400))
    patch(tile("data/boastful.laz"), 247, "<Q", 2_000_000_000)
    with edited("data/boastful.h5") as file:
        file.create_dataset("level_0/vast", (10**10,), "f4")
    done = scan_capped(600)
    assert done.returncode == 1 and "unreadable-file: 2 errors" in done.stdout
    assert "claims 2,000,000,000 points" in done.stdout and "claims 40,000,000,000 bytes" in done.stdout


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux enforces ulimit -v")
@pytest.mark.parametrize("megabytes", [150, 200])
def test_too_little_memory_is_named_as_the_cause(megabytes):
    tile("data/a.laz", plus(ground(), [500, 0, 0]))
    done = scan_capped(megabytes)
    assert done.returncode in (1, 2) and "memory" in done.stdout + done.stderr and "bug" not in done.stderr


def test_the_cache_serves_only_unchanged_files_and_settings():
    path = tile("data/a.las")
    tile("data/b.las", plus(ground(), [50, 50, 70]))
    first, second = scan(), scan()
    assert (first.cached, second.cached, scan(cache=False).cached) == (0, 2, 0)
    assert (second.findings, second.files) == (first.findings, first.files)

    before = path.stat()
    patch(path, 179, "<d", 1)
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    third = scan()
    assert (third.cached, fired(third)) == (1, {"a": "header-mismatch?", "b": "isolated-island?"})
    assert fired(scan(config=config(crop={"r": 80}))) == {"a": "header-mismatch?"}


class Trap:
    def __reduce__(self):
        return os.mkdir, ("sprung",)


@pytest.mark.parametrize(
    "damage", [lambda b: b[:-9], lambda b: b[:-1] + bytes([b[-1] ^ 1]), lambda b: zlib.compress(pickle.dumps(Trap()))]
)
def test_a_damaged_entry_is_rebuilt(damage):
    first = scan(tile("a.las"))
    (entry,) = cache_folder().glob("scan/*/*")
    entry.write_bytes(damage(entry.read_bytes()))
    again = scan("a.las")
    assert (again.cached, again.files, scan("a.las").cached) == (0, first.files, 1)
    assert not Path("sprung").exists()


@pytest.mark.real_workers
def test_runs_share_the_cache_or_do_without(monkeypatch):
    for number in range(10):
        tile(f"data/{number}.las", ground(20, 20))
    with ThreadPoolExecutor() as threads:
        first, second = threads.map(scan, ["data"] * 2)
    assert first.files == second.files and scan().cached == 10
    monkeypatch.setenv("LIDARAUDIT_CACHE_DIR", "data/0.las/cache")
    assert scan().files == first.files


@pytest.mark.real_workers
def test_the_hook_sees_every_cloud_even_when_it_is_cached():
    cloud("data/a.h5")
    Path("data/b.h5").write_text("text")
    scan()
    seen = {}
    scan_dataset(discover([Path("data")]), None, Settings(), also=CloudHook(attrgetter("top"), seen.__setitem__))
    assert seen[Path("data/a.h5")] == 3 and isinstance(seen[Path("data/b.h5")], UnreadableError)


@dataclass(frozen=True)
class MadeFile(DataFile):
    """A cloud that has no file at its path."""

    @property
    def source(self):
        return StoredCloud(Path("elsewhere.h5"))


def test_a_cloud_is_read_and_stamped_through_its_source():
    dataset = Dataset(clouds=(MadeFile(Path("made.h5"), "train", "made"),))
    cloud("elsewhere.h5")
    first, second = (scan_dataset(dataset, None, Settings()) for _ in range(2))
    assert (first.files[0].path, first.files[0].points, second.cached) == (Path("made.h5"), 20_017, 1)
    cloud("elsewhere.h5", "spt3/sliver")
    assert scan_dataset(dataset, None, Settings()).files[0].points == 3941


@pytest.mark.real_workers
def test_ctrl_c_gives_what_was_found():
    for name in "abcde":
        tile(f"data/{name}.las", [])

    def interrupt(stage, done, total):
        if done == 2:
            raise KeyboardInterrupt

    result = scan(progress=interrupt)
    assert (result.stopped, len(result.files), result.files_planned) == ("interrupted", 2, 5)
    assert list(fired(result).values()) == ["empty-tile"] * 2
    assert {each.check for each in result.skipped if "interrupted" in each.reason} == {
        *("mixed-crs", "class-balance", "sparse-tile", "partition-crash", "tiny-voxel")
    }


@pytest.mark.real_workers
def test_files_that_vanish_or_turn_into_pipes_after_they_were_listed():
    paths = [tile("data/gone.las"), cloud("data/lost.h5"), tile("data/pipe.las"), cloud("data/tube.h5")]
    tile("data/fine.las")
    dataset = discover([Path("data")])
    for path in paths:
        path.unlink()
    for path in paths[2:]:
        os.mkfifo(path)
    result = scan_dataset(dataset, None, Settings(select=("unreadable-file",)))
    assert set(fired(result)) == {"gone", "lost", "pipe", "tube"}
    assert "missing" in about(result, "gone").message and "regular file" in about(result, "tube").message


@pytest.mark.skipif(os.geteuid() == 0, reason="root reads anything")
def test_files_with_no_permission():
    for path in tile("data/a.las"), cloud("data/b.h5"):
        path.chmod(0)
    result = scan(select=["unreadable-file"])
    assert ["permission" in finding.message for finding in result.findings] == [True, True]


def test_a_file_that_changes_while_it_is_read():
    path = cloud("a.h5")
    settings = CheckContext(None, Settings()).measuring
    with pytest.raises(UnreadableError, match="changed while"):
        reading.read(
            settings, lambda _: os.utime(path, (1, 1)), reading.ReadTask(DataFile(path, "train", "a"), "cloud")
        )


@pytest.mark.real_workers
def test_a_reader_that_takes_too_long_is_a_finding_and_is_not_cached(monkeypatch):
    tile("data/a.las", [])
    with monkeypatch.context() as impatient:
        impatient.setattr(reading, "PATIENCE", 0)
        assert "hung" in about(scan(), "a").message
    assert fired(scan()) == {"a": "empty-tile"}

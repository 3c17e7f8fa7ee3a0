"""The repaired copy stands alone, fits the disk, and leaves the original as it was."""

import errno
import json
import os
import re
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest

from lidaraudit import api
from lidaraudit.formats.hdf5 import read_cloud
from tests.cli.conftest import cli  # noqa: F401
from tests.cli.running import COMMAND, CONFIG, clouds, damaged, spawn
from tests.paths import SYNTHETIC
from tests.repair.tiles import contents, names_in

HASH = "5d1c0b7e9a4f4e62b83a7c90f1d26e48"
ALONE = "datamodule.dataloader.batch_size=1"
EFFORT = 0.01
OPTIONS = {"config": CONFIG, "effort": EFFORT, "max_risk": 0.2, "workers": 1, "overrides": [ALONE]}
FLAGS = ["--config", CONFIG, "--set", ALONE, "--hash", HASH, "--effort", EFFORT, "--max-risk", 0.2, "--workers", 1]
ROOT, NEW = Path("data/lidar"), Path("out/lidar")
TRAIN, VAL, TEST = (Path("processed", split, HASH) for split in ("train", "val", "test"))
LAKE, TILE, FILTER = TRAIN / "lake.h5", Path("raw/train/town_a.laz"), Path("processed/pre_filter.pt")


@pytest.fixture(autouse=True)
def _dataset(_isolated):
    """It has nothing to prune, which is much the quicker, until a test calls `add_lake`."""
    for folder, name in ((TRAIN, "town_a"), (VAL, "town_b"), (TEST, "birds")):
        clouds(ROOT / folder, name)
        raw = ROOT / "raw" / folder.parent.name
        raw.mkdir(parents=True)
        os.utime(shutil.copy(SYNTHETIC / "raw" / f"{name}.laz", raw), (1e9, 1e9))
    for name in ("pre_filter.pt", "pre_transform.pt"):
        (ROOT / "processed" / name).write_bytes(b"None")


@pytest.fixture
def _no_reflinks(monkeypatch):
    monkeypatch.setattr("fcntl.ioctl", refusing(errno.EOPNOTSUPP))


def refusing(number):
    def refuse(*arguments, **keywords):
        raise OSError(number, os.strerror(number))

    return refuse


def fix(root=ROOT, out="out", **options):
    return api.fix(root, out=out, hash=HASH, **OPTIONS, **options)


def add_lake():
    clouds(ROOT / TRAIN, "lake")


def link(path, destination):
    (ROOT / path).symlink_to(Path(destination).absolute())


def share_training_folder():
    for folder in (VAL, TEST):
        shutil.rmtree(ROOT / folder)
        link(folder, ROOT / TRAIN)


def files(root):
    paths = (path for path in Path(root).rglob("*") if path.is_file())
    return {path.relative_to(root): (path.read_bytes(), path.stat().st_mtime_ns) for path in paths}


def assert_stands_alone(top):
    for path in Path(top).rglob("*"):
        assert path.resolve(strict=True).is_relative_to(Path(top).resolve())
        assert not (path.is_symlink() and path.readlink().is_absolute())


def free_room(monkeypatch, size):
    usage = shutil.disk_usage(".")._replace(free=size)
    monkeypatch.setattr(shutil, "disk_usage", lambda path: usage)


@pytest.mark.real_workers
def test_the_copy_can_replace_the_original(cli):  # noqa: F811
    add_lake()
    for name in (".notes", "raw/.git/HEAD", "processed/train/log.txt", TRAIN / ".hidden" / "old.h5"):
        damaged(ROOT / name)
    (ROOT / "raw/empty").mkdir()
    before = files(ROOT)
    run = cli("fix", ROOT, *FLAGS, "--out", "repaired")
    assert files(ROOT) == before, run.err

    Path("data").rename("data.old")
    Path("repaired").rename("data")
    shutil.rmtree("data.old")

    assert_stands_alone("data")
    after = files(ROOT)
    (whole, then), (pruned, now) = before.pop(LAKE), after.pop(LAKE)
    assert (pruned != whole, now, after) == (True, then, before)
    assert (names_in(ROOT / "raw/empty"), read_cloud(ROOT / LAKE).top) == ([], 3)


def test_links_lead_inside_the_copy_or_are_replaced_by_what_they_led_to():
    add_lake()
    Path("disk").mkdir()
    link("raw", (ROOT / "raw").rename("disk/raw"))
    link("raw/loop", "disk/raw")
    link("home", ROOT)
    link("labels.txt", damaged("disk/labels.txt"))
    link("latest.txt", damaged(ROOT / "notes.txt"))
    link("tiles", ROOT / "raw/train")
    link(VAL / "lake.h5", ROOT / LAKE)
    link(TEST / "north", ROOT / TRAIN)
    expected = {
        path: (ROOT / path).read_bytes()
        for path in (TILE, "home/raw/loop/train/town_a.laz", "labels.txt", "latest.txt", "tiles/town_a.laz")
    } | dict.fromkeys((VAL / "lake.h5", TEST / "north/lake.h5"), (ROOT / LAKE).read_bytes())
    assert fix().repair.pruned

    Path("out").rename("moved")
    shutil.rmtree("data")
    shutil.rmtree("disk")

    assert_stands_alone("moved")
    assert {path: Path("moved/lidar", path).read_bytes() for path in expected} == expected
    assert Path("moved/lidar/latest.txt").readlink() == Path("notes.txt")


@pytest.mark.usefixtures("_no_reflinks")
def test_shared_splits_stay_whole_on_another_disk_and_through_a_second_repair(monkeypatch):
    add_lake()
    share_training_folder()
    whole = (ROOT / LAKE).read_bytes()
    real_link, other_disk = os.link, refusing(errno.EXDEV)
    monkeypatch.setattr(os, "link", lambda old, new: (other_disk if "data" in old.parts else real_link)(old, new))
    free_room(monkeypatch, sum(map(len, contents(ROOT).values())) + len(whole))  # town_a.h5 is copied once
    assert fix().repair.pruned
    shutil.rmtree("data")
    fix(NEW, "again")
    shutil.rmtree("out")
    assert_stands_alone("again")
    for folder in (VAL, TEST):
        assert Path("again/lidar", folder).readlink() == Path("../.unpruned", HASH)
        assert Path("again/lidar", folder, "lake.h5").read_bytes() == whole


def test_all_that_is_left_out_is_reported(monkeypatch):
    os.mkfifo(ROOT / "raw/pipe")
    link("raw/unmounted", "nowhere")
    link("raw/itself.txt", ROOT / "raw/itself.txt")
    link("raw/above", ".")
    secret, access = damaged(ROOT / "secret.txt"), os.access
    monkeypatch.setattr(os, "access", lambda path, mode: path != secret and access(path, mode))  # root reads anything
    damaged(ROOT / "processed/train/older/a.h5")
    link("processed/val/older", "nowhere")
    damaged("data/kitti/a.txt")

    audit = fix()

    told = {each.path.name: each.severity for each in audit.findings if "not in the copy" in each.message}
    assert told == {
        **dict.fromkeys(("secret.txt", "unmounted"), "error"),
        **dict.fromkeys(("pipe", "itself.txt", "above"), "warning"),
    }
    assert re.findall(r"not in the copy: (\w+)\.", " ".join(audit.not_checked)) == ["older", "kitti"]
    assert (names_in(NEW), names_in(NEW / "raw")) == (["processed", "raw"], ["test", "train", "val"])


def test_an_earlier_record_is_kept_and_not_written_over():
    (clouds("flat", "town_a") / "fix.json").write_text("earlier")
    api.fix("flat", out="out", **OPTIONS)
    assert Path("flat/fix.json").read_text() == Path("out/fix-1.json").read_text() == "earlier"


@pytest.mark.usefixtures("_no_reflinks")
def test_hard_links_take_no_room_and_spt_cannot_write_through_them(monkeypatch):
    (ROOT / FILTER).chmod(0o440)
    free_room(monkeypatch, 100)
    before = contents(ROOT)
    fix()
    assert all((NEW / path).samefile(ROOT / path) for path in (TILE, VAL / "town_b.h5"))
    for name in ("pre_filter.pt", "pre_transform.pt"):
        (NEW / "processed" / name).write_bytes(b"new")
    assert (contents(ROOT), (NEW / FILTER).stat().st_mode & 0o777) == (before, 0o640)


@pytest.mark.skipif(sys.platform != "linux", reason="reflinks are made on Linux only")
def test_a_reflink_comes_before_a_hard_link(monkeypatch):
    monkeypatch.setattr("fcntl.ioctl", lambda new, request, old: new.write(os.read(old, 1 << 24)))
    free_room(monkeypatch, 0)
    fix()
    assert not (NEW / TILE).samefile(ROOT / TILE)
    assert files(NEW) == files(ROOT)


@pytest.mark.usefixtures("_no_reflinks")
def test_files_are_copied_with_progress_when_links_are_refused(monkeypatch):
    monkeypatch.setattr(os, "link", refusing(errno.EPERM))
    steps = []
    fix(progress=lambda *step: steps.append(step))
    assert {path.stat().st_nlink for path in contents(NEW)} == {1}
    assert files(NEW) == files(ROOT)
    assert steps[-1] == ("Copying files (MB)", 3, 3)


@pytest.mark.usefixtures("_no_reflinks")
def test_too_little_room_is_refused_before_any_data_is_written(monkeypatch):
    monkeypatch.setattr(os, "link", refusing(errno.EXDEV))
    free_room(monkeypatch, 1_500_000)
    stages = set()
    with pytest.raises(api.AuditError, match=r"needs 2\.9 MB, and 1\.5 MB is free"):
        fix(progress=lambda stage, *_: stages.add(stage))
    assert (names_in(), "Copying files (MB)" in stages) == (["data"], False)


@pytest.mark.usefixtures("_no_reflinks")
def test_a_copy_that_fails_names_the_file_and_leaves_nothing(monkeypatch):
    monkeypatch.setattr(shutil, "copyfile", refusing(errno.EIO))
    with pytest.raises(api.AuditError, match=r"Input/output error, while copying .*pre_filter\.pt"):
        fix()
    assert names_in() == ["data"]


def test_a_gate_is_not_disturbed_by_new_hard_links():
    stages = set()

    def link_clouds(stage, done, total):
        if stage not in stages:
            stages.add(stage)
            shutil.copytree(ROOT, f"links/{len(stages)}", copy_function=os.link)

    audit = api.gate(ROOT, config=CONFIG, hash=HASH, epochs=2, effort=EFFORT, workers=1, progress=link_clouds)
    assert (audit.replay is not None, [each for each in audit.findings if "changed" in each.message]) == (True, [])


def test_sigterm_while_a_file_is_written_leaves_no_draft():
    prelude = "import pathlib, signal; pathlib.Path.replace = lambda *_: signal.raise_signal(signal.SIGTERM)"
    Path("spt").mkdir()
    assert (spawn("guard", "--write", "spt", prelude=prelude).status, names_in("spt")) == (130, [])


_SIGNALS = """
import os, shutil, signal, contextlib, lidaraudit.cli.reporting as reporting
def progress(stage, done, total):
    if stage == "Linking files":
        shutil.rmtree = lambda *a, remove=shutil.rmtree, **k: (os.kill(os.getpid(), signal.SIGTERM), remove(*a, **k))
        os.kill(os.getpid(), signal.SIGHUP)
reporting.show_progress = lambda: contextlib.nullcontext(progress)
signal.signal(signal.SIGHUP, signal.SIG_DFL)
"""


def test_sighup_removes_the_draft_though_sigterm_follows():
    run = spawn("fix", ROOT, *FLAGS, "--out", "out", "--format", "json", prelude=_SIGNALS)
    assert (run.status, run.json["status"], names_in()) == (130, 130, ["data"])


def test_sigterm_stops_a_background_job_as_ctrl_c_would():
    Path("temporary").mkdir()
    for number in range(400):
        link(TRAIN / f"{number}.h5", ROOT / VAL / "town_b.h5")
    command = [*COMMAND, "risk", ROOT, *FLAGS, "--no-cache", "--format", "json"]
    with subprocess.Popen(
        list(map(str, command)),
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        env=os.environ | {"TMPDIR": str(Path("temporary").absolute())},
        preexec_fn=lambda: [signal.signal(number, signal.SIG_IGN) for number in (signal.SIGINT, signal.SIGHUP)],
    ) as process:
        assert any("Scanning" in line for line in process.stderr)
        while not psutil.Process(process.pid).children():
            time.sleep(0.01)
        workers, folders = psutil.Process(process.pid).children(), list(Path("temporary").glob("lidaraudit-*"))
        process.terminate()
        out, err = process.communicate(timeout=120)
    assert workers and folders
    assert (process.returncode, json.loads(out)["status"], "Traceback" in err) == (130, 130, False)
    assert not any(each.is_running() for each in workers) and not any(map(Path.exists, folders))


def test_an_ignored_sighup_stays_ignored():
    prelude = (
        "import signal, lidaraudit.api as api; signal.signal(signal.SIGHUP, signal.SIG_IGN); scan = api.scan\n"
        "api.scan = lambda *a, **k: signal.raise_signal(signal.SIGHUP) or scan(*a, **k)"
    )
    assert spawn("scan", ROOT / VAL / "town_b.h5", "--select", "unreadable-file", prelude=prelude).status == 0


def test_a_case_file_of_another_tool_does_not_keep_a_level():
    (ROOT / TRAIN / "case.json").write_text('{"survey": 7}')
    fix(drop_level=3)
    cloud = TRAIN / "town_a.h5"
    assert (read_cloud(ROOT / cloud).top, read_cloud(NEW / cloud).top) == (3, 2)

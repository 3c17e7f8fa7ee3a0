"""Reading clouds for a replay: damage, mixtures and the cache."""

import os
import shutil
from pathlib import Path

import h5py
import numpy as np
import pytest

from lidaraudit import api
from lidaraudit.errors import AuditError
from lidaraudit.skeleton.archive import ArchiveWriter
from tests.replay.support import SEGMENTS, city, clouds, replayed, stock_chain, write_config


@pytest.fixture
def data():
    Path("data").mkdir()
    for path in clouds("spt2.0", "town_a", "town_b", "lake"):
        shutil.copy(path, "data")
    return Path("data")


def run(data, **options):
    return api.replay(data, config=write_config(stock_chain(r=14), 2), epochs=50, max_cases=0, **options)


def editing(name, change):
    def edit(path):
        with h5py.File(path, "r+") as file:
            value = change(file[name][()])
            del file[name]
            if value is not None:
                file[name] = value

    return edit


DAMAGE = {
    "empty": ("unreadable-file", lambda path: path.write_bytes(b"")),
    "cut": ("unreadable-file", lambda path: path.write_bytes(path.read_bytes()[:100_000])),
    "dangling": ("unreadable-file", lambda path: (path.unlink(), path.symlink_to("gone"))),
    "half written": ("unreadable-file", editing("partition_3/pos", lambda pos: None)),
    "orphans": ("broken-hierarchy", editing("partition_1/super_index", lambda parent: None)),
    "wrong parents": ("broken-hierarchy", editing("partition_2/super_index", lambda parent: parent[::-1])),
    "stray edges": ("bad-edges", editing("partition_2/edge_index", lambda edges: edges.astype(int) + 500)),
    "nan": ("non-finite", editing("partition_1/pos", lambda pos: pos * np.nan)),
    "other generation": ("collate-mismatch", lambda path: shutil.copy(clouds("spt3", "lake")[0], path)),
}


@pytest.mark.parametrize(("check", "damage"), DAMAGE.values(), ids=DAMAGE)
def test_a_damaged_cloud_fails_the_run_and_the_rest_are_replayed(data, check, damage):
    damage(data / "lake.h5")
    for _ in range(2):  # the second run may come from the cache
        audit = run(data)
        assert [(finding.check, finding.path.name) for finding in audit.findings] == [(check, "lake.h5")]
        assert (audit.replay.train.clouds, audit.replay.train.batches, audit.passed) == (2, 50, False)


def test_a_run_with_no_readable_cloud_fails(data):
    for path in data.iterdir():
        path.write_text("not a cloud")
    audit = run(data)
    assert (len(audit.findings), audit.passed) == (3, False)


def test_clouds_of_the_partition_stage_have_nothing_to_replay():
    with h5py.File("flat.h5", "w") as file:
        file["pos"] = np.zeros((5, 3), np.float32)
    with pytest.raises(AuditError, match=r"nothing to replay in flat\.h5.*EZ-SP"):
        run("flat.h5")


def packs():
    return list(Path(os.environ["LIDARAUDIT_CACHE_DIR"], "skeletons").iterdir())


def test_a_second_run_reads_no_skeleton_and_a_changed_cloud_is_read_again(data, monkeypatch):
    first = run(data).replay
    with monkeypatch.context() as patch:
        patch.setattr(ArchiveWriter, "add", None)
        assert run(data).replay.causes == first.causes
    shutil.copy(clouds("spt2.0", "sliver")[0], data / "lake.h5")
    assert run(data).replay.causes == run(data, cache=False).replay.causes != first.causes
    assert len(packs()) == 1


@pytest.mark.parametrize("damage", [lambda content: content[:40], lambda content: bytes(len(content))])
@pytest.mark.parametrize("name", ["index.json", "1.pos", "2.edge_target"])
def test_a_damaged_cache_is_rebuilt(data, name, damage):
    first = run(data).replay
    file = packs()[0] / name
    file.write_bytes(damage(file.read_bytes()))
    assert run(data).replay.causes == first.causes


def test_old_packs_are_cleared_and_nothing_else_is(data):
    home = Path(os.environ["LIDARAUDIT_CACHE_DIR"], "skeletons")
    old, foreign = home / f"{'a' * 20}-{'b' * 20}", home / "thesis"
    for folder in (old, foreign):
        folder.mkdir(parents=True)
        os.utime(folder, (0, 0))
    run(data)
    assert (old.exists(), foreign.exists()) == (False, True)


def test_a_cache_that_cannot_be_written_costs_nothing_else(data, monkeypatch):
    first = run(data).replay
    Path("file").touch()
    monkeypatch.setenv("LIDARAUDIT_CACHE_DIR", "file/cache")
    assert run(data).replay.causes == first.causes


def test_a_cloud_that_vanishes_midway_is_reported(data):
    def remove(stage, done, total):
        if stage.startswith("Replaying"):
            (data / "town_b.h5").unlink(missing_ok=True)

    assert {(each.check, each.path.name) for each in run(data, progress=remove).findings} == {
        ("unreadable-file", "town_b.h5")
    }


def test_ctrl_c_reports_what_was_found(data):
    def interrupt(stage, done, total):
        if stage.startswith("Replaying"):
            raise KeyboardInterrupt

    result = api.replay(data, config=write_config(stock_chain(r=5)), epochs=10**6, progress=interrupt).replay
    assert result.stopped == "interrupted"
    assert 0 < result.failures <= result.train.batches < 1000


def test_a_budget_too_small_for_one_batch_is_a_clear_error():
    with pytest.raises(AuditError, match="--memory"):
        replayed([city("spt2.0", "city.h5")], [SEGMENTS], memory="1MB")

import os
import random
import shutil
from pathlib import Path

import pytest

from lidaraudit.errors import AuditError
from lidaraudit.spt.config.training import Tiling, TrainingConfig
from lidaraudit.spt.dataset.discover import discover
from lidaraudit.spt.dataset.files import clouds_to_replay
from tests.paths import SAMPLE, SYNTHETIC

TRAIN, VAL, TEST = (f"data/city/processed/{split}/h1" for split in ("train", "val", "test"))
RAW = "data/city/raw"


def make(*names):
    for name in names:
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).touch()


def ids(files):
    return [f"{file.split}:{file.id}" for file in files]


def config(**settings):
    return TrainingConfig(Path("c.yaml"), **{"chains": {"train": ()}, **settings})


def ids_by_chain(path="data", cloud_list=None, **settings):
    dataset = discover([path], config=config(**settings), cloud_list=cloud_list)
    return ["".join(file.id for file in files) for files in clouds_to_replay(dataset, config(**settings)).values()]


@pytest.fixture
def tree():
    make(f"{TRAIN}/b.h5", f"{TRAIN}/a.H5", f"{VAL}/v.h5", f"{TEST}/t.h5", f"{RAW}/train/a.LAZ", f"{RAW}/Val/x/v.las")


def test_the_sample():
    dataset = discover([SAMPLE])
    names = [f"train:{name}" for name in ("birds", "lake", "sliver", "town_a", "town_b")]
    names += ["val:town_c", "test:town_d"]
    assert (ids(dataset.clouds), ids(dataset.tiles), dataset.root) == (names, names, SAMPLE)
    assert dataset.findings == dataset.not_checked == ()


@pytest.mark.parametrize(
    ("path", "clouds", "tiles"),
    [
        ("data", ["train:a", "train:b", "val:v", "test:t"], ["train:a", "val:x/v"]),
        ("data/city", ["train:a", "train:b", "val:v", "test:t"], ["train:a", "val:x/v"]),
        ("data/city/processed", ["train:a", "train:b", "val:v", "test:t"], []),
        ("data/city/processed/train", ["train:a", "train:b"], []),
        (VAL, ["val:v"], []),
        (RAW, [], ["train:a", "val:x/v"]),
        (f"{RAW}/Val/x", [], ["val:x/v"]),
    ],
)
def test_a_tree_from_any_level(tree, monkeypatch, path, clouds, tiles):
    dataset = discover([path])
    assert (ids(dataset.clouds), ids(dataset.tiles), dataset.root) == (clouds, tiles, Path("data/city"))
    assert dataset.hash == ("h1" if clouds else None)
    monkeypatch.chdir(path)
    inside = discover(["."])
    assert (ids(inside.clouds), ids(inside.tiles), inside.root.resolve().name) == (clouds, tiles, "city")


def test_files_and_flat_folders_are_training_clouds_in_the_order_given():
    make("z.h5", "flat/b.h5", "flat/deep/a.h5", "flat/c.copc.laz", f"{VAL}/v.h5")
    dataset = discover(["z.h5", "flat", f"{VAL}/v.h5", Path("flat/b.h5").absolute()])
    assert ids(dataset.clouds) == ["train:z", "train:b", "train:deep/a", "train:v"]
    assert (ids(dataset.tiles), dataset.root) == (["train:c.copc"], None)


def test_equal_names_and_links_stay_distinct_clouds():
    make("one/a.h5", "two/a.h5")
    Path("one/b.h5").symlink_to("a.h5")
    os.link("one/a.h5", "one/c.h5")
    assert ids(discover(["one", "two"]).clouds) == ["train:one/a", "train:b", "train:c", "train:two/a"]


def test_what_is_not_data_is_passed_over():
    make("d/a.h5", "d/._a.h5", "d/.lidaraudit-1.partial/b.h5", "d/out/case-001/batch.h5")
    shutil.copy(SYNTHETIC.parent / "case-format-1" / "case.json", "d/out/case-001")
    assert ids(discover(["d"]).clouds) == ["train:a"]


def test_what_is_left_out_is_said(tree):
    make("data/city/backup/a.h5", "data/city/processed/train/old.h5", "data/city/view.ply")
    dataset = discover(["data"])
    assert len(dataset.clouds) == 4
    assert all(word in " ".join(dataset.not_checked) for word in ("backup/a.h5", "view.ply", "outside any hash"))


def test_raw_tiles_with_no_split_folder():
    make(f"{TRAIN}/a.h5", f"{RAW}/a.laz")
    for path in ("data", "data/city", RAW):
        assert ids(discover([path]).tiles) == ["train:a"]


def test_several_hashes_are_listed_newest_first(tree):
    make("data/city/processed/train/old/a.h5")
    os.utime("data/city/processed/train/old/a.h5", (0, 1_600_000_000))
    with pytest.raises(AuditError, match=r"--hash.*h1 \(.*2 train, 1 val, 1 test\); old \(2020-09-1.*1 train\)"):
        discover(["data"])
    with pytest.raises(AuditError, match="--hash new does not name"):
        discover(["data"], hash_name="new")
    assert ids(discover(["data"], hash_name="old").clouds) == ["train:a"]
    assert discover(["data"], hash_name="h").hash == "h1"


def test_a_renamed_processed_folder_is_still_a_tree():
    make(f"copy/train/{'a' * 32}/x.h5", f"copy/val/{'a' * 32}/y.h5")
    assert ids(discover(["copy"]).clouds) == ["train:x", "val:y"]


def test_no_input_is_an_error(tree):
    make("data/other/raw/train/a.las", "empty/notes.txt")
    for path, message in [
        ("data", "several datasets: data/city, data/other"),
        ("empty", "No .las, .laz, .ply or .h5 file in empty"),
        ("empty/notes.txt", "is not a .las"),
        ("nowhere", "nowhere: No such file"),
    ]:
        with pytest.raises(AuditError, match=message):
            discover([path])


def test_loops_broken_links_and_pipes(tree):
    Path(TRAIN, "up").symlink_to("../..")
    Path(TRAIN, "gone.h5").symlink_to("nowhere")
    Path(TRAIN, "self.h5").symlink_to("self.h5")
    Path(RAW, "test").symlink_to("unmounted")
    os.mkfifo(f"{TRAIN}/pipe.h5")
    dataset = discover(["data"])
    assert ids(dataset.clouds)[:4] == ["train:a", "train:b", "train:gone", "train:self"]
    assert {(f.path.name, f.severity) for f in dataset.findings} == {
        ("up", "warning"),
        ("test", "error"),
        ("pipe.h5", "error"),
    }
    assert ids(discover([f"{TRAIN}/gone.h5"]).clouds) == ["train:gone"]


def test_links_that_fork_without_end_are_refused():
    make("d30/a.h5")
    for depth in range(30):
        Path(f"d{depth}").mkdir()
        for name in "ab":
            Path(f"d{depth}/{name}").symlink_to(f"../d{depth + 1}")
    with pytest.raises(AuditError, match="ways"):
        discover(["d0"])


def test_a_folder_that_cannot_be_listed_is_a_finding(tree, monkeypatch):
    def scandir(path, real=os.scandir):
        if path == Path(VAL):
            raise PermissionError(13, "Permission denied")
        return real(path)

    monkeypatch.setattr(os, "scandir", scandir)
    dataset = discover(["data"])
    assert [(f.path, f.severity) for f in dataset.findings] == [(Path(VAL), "error")]
    assert ids(dataset.clouds) == ["train:a", "train:b", "test:t"]


@pytest.mark.parametrize(
    ("tiling", "kept"),
    [(Tiling(), "a"), (None, "a"), (Tiling(xy=(2, 2)), "a__TILE_1-1_OF_2-2"), (Tiling(pc=1), "a__TILE_1_OF_2")],
)
def test_only_the_configs_tiling_is_trained_on(tiling, kept):
    make(f"{TRAIN}/a.h5", f"{TRAIN}/a__TILE_1-1_OF_2-2.h5", f"{TRAIN}/a__TILE_1_OF_2.h5")
    dataset = discover(["data"], config=config(tiling=tiling))
    assert ids(dataset.clouds) == [f"train:{kept}"]
    assert "left out: 1 with" in dataset.not_checked[0]


def test_a_tiling_that_matches_nothing(tree):
    make("flat/f.h5")
    tiling = Tiling(xy=(3, 3))
    assert ids_by_chain("flat", tiling=tiling)[0] == "f"
    assert ids_by_chain(f"{TRAIN}/b.h5", tiling=tiling)[0] == "b"
    with pytest.raises(AuditError, match=r"nothing to replay.*xy_tiling=\[3,3\].*4 with no tiling"):
        ids_by_chain(tiling=tiling)


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({}, ["ab", "v", "t"]),
        ({"trainval": True}, ["abv", "v", "t"]),
        ({"trainval": True, "val_on_test": True}, ["abv", "t", "t"]),
        ({"train_on_val": True, "trainval": True}, ["v", "v", "t"]),
        ({"train_on_val": True, "val_on_test": True}, ["t", "t", "t"]),
    ],
)
def test_the_clouds_of_each_chain(tree, settings, expected):
    assert ids_by_chain(**settings) == expected


@pytest.mark.parametrize("path", [TRAIN, "data/city/processed/train"])
def test_trainval_reaches_the_validation_clouds_from_the_training_folder(tree, path):
    assert ids_by_chain(path, trainval=True)[0] == "abv"


def test_a_linked_validation_folder_counts_once():
    make(f"{TRAIN}/a.h5", f"{TRAIN}/b.h5")
    Path(VAL).parent.mkdir()
    Path(VAL).symlink_to("../train/h1")
    assert ids_by_chain(trainval=True) == ["ab", "ab", ""]
    assert discover(["data"]).findings == ()


@pytest.mark.parametrize(
    ("setting", "message"), [("mini", "--clouds"), ("all_devices", "trainer.devices=N"), ("partition_stage", "EZ-SP")]
)
def test_an_epoch_that_cannot_be_known_is_refused(tree, setting, message):
    with pytest.raises(AuditError, match=message):
        ids_by_chain(**{setting: True})


def test_a_config_with_no_training_chain_is_refused(tree):
    with pytest.raises(AuditError, match=r"no datamodule\.on_device_train_transform"):
        ids_by_chain(chains={})


def test_a_list_is_the_whole_training_set(tree):
    Path("list.txt").write_bytes("# mine\r\nv\r\n\r\n b.h5 \r\nv\r\nlost\r\n".encode("utf-8-sig"))
    assert ids_by_chain(cloud_list="list.txt", mini=True, trainval=True) == ["vb", "v", "t"]
    dataset = discover(["data"], cloud_list="list.txt")
    assert [(f.severity, "lost.h5" in f.message) for f in dataset.findings] == [("error", True)]
    assert dataset.not_checked == ("Clouds that list.txt does not list were left out: 1.",)


@pytest.mark.parametrize("tiling", [Tiling(pc=1), None])
def test_a_listed_tile_stands_for_its_pieces(tiling):
    make(*(f"{TRAIN}/{name}__TILE_{i}_OF_2.h5" for name in "ab" for i in (1, 2)))
    Path("list.txt").write_text("b\na__TILE_2_OF_2")
    assert ids_by_chain(cloud_list="list.txt", tiling=tiling)[0] == "b__TILE_1_OF_2b__TILE_2_OF_2a__TILE_2_OF_2"


@pytest.mark.parametrize(("content", "message"), [(b"\n", "empty"), (b"x", "None of.*such as a"), (b"\xff", "UTF-8")])
def test_a_bad_list(tree, content, message):
    Path("list.txt").write_bytes(content)
    with pytest.raises(AuditError, match=message):
        discover(["data"], cloud_list="list.txt")


@pytest.mark.parametrize("seed", range(5))
def test_every_cloud_of_a_random_tree_is_found_once(seed):
    rng = random.Random(seed)
    words = ["a", "é b", "train", "raw", "[x]", "v1.2"]
    clouds = {(rng.choice(["train", "val"]), "/".join(rng.choices(words, k=rng.randint(1, 4)))) for _ in range(30)}
    make(*(f"d/processed/{split}/h/{name}.h5" for split, name in clouds))
    assert [(file.split, file.id) for file in discover(["d"]).clouds] == sorted(clouds)

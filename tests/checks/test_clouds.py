from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from lidaraudit.formats.cloud import Layout
from lidaraudit.formats.hdf5 import read_cloud, write_cloud
from lidaraudit.spt.batching import key_layout
from lidaraudit.spt.collate import differences
from tests.checks.making import about, cloud, config, edited, fired, rewrite, scan, step
from tests.paths import SYNTHETIC


@pytest.fixture
def _majority():
    """More healthy clouds than share any one fault."""
    for name in "abcd":
        cloud(f"data/{name}.h5")


@pytest.mark.parametrize("layout", ["spt2.0", "spt2.1", "spt3"])
def test_what_spt_wrote_gives_no_error(layout):
    paths = [path for path in (SYNTHETIC / layout).iterdir() if "panoptic" not in path.name]
    result = scan(paths, config=config())
    islands = {"birds", "islet", "lake"} & {path.stem for path in paths}
    assert fired(result) == dict.fromkeys(islands, "isolated-superpoints?")
    assert "36 superpoints in 16 groups" in about(result, "lake").message
    assert about(result, "lake").place.startswith("at 507")


@pytest.mark.usefixtures("_majority")
def test_edgeless_level():
    for name, kept in ("empty", 0), ("one", 1):
        with edited(f"data/{name}.h5") as file:
            rewrite(file, "level_3/edge_index", lambda edges, kept=kept: edges[:, :kept])
            rewrite(file, "level_3/edge_attr", lambda features, kept=kept: features[:kept])
    with edited("data/absent.h5") as file:
        del file["level_2/edge_index"], file["level_2/edge_attr"]
    result = scan(config=config())
    assert fired(result) == {"empty": "edgeless-level", "absent": "edgeless-level"}
    assert about(result, "absent").place == "level 2, edge_index"


@pytest.mark.usefixtures("_majority")
def test_broken_hierarchy():
    with edited("data/disagree.h5") as file:
        file["level_0/super_index"][-1] = (file["level_0/super_index"][-1] + 1) % 100
    with edited("data/range.h5") as file:
        file["level_2/super_index"][0] = len(file["level_3/pos"])
    with edited("data/childless.h5") as file:
        file["level_2/_cluster_/sub/pointers"][1] = 0
    with edited("data/unlinked.h5") as file:
        del file["level_1/super_index"]
    with edited("data/short.h5") as file:
        rewrite(file, "level_0/intensity", lambda values: values[:-1])
    with edited("data/wider.h5") as file:
        rewrite(file, "level_1/super_index", lambda parents: parents.astype("i8"))
    faulty = ["disagree", "range", "childless", "unlinked", "short"]
    assert fired(scan(config=config())) == dict.fromkeys(faulty, "broken-hierarchy")


@pytest.mark.usefixtures("_majority")
def test_bad_edges():
    changes = {
        "range": lambda edges: np.c_[edges[:, 1:], [0, 1220]],
        "negative": lambda edges: np.c_[edges[:, 1:], [-1, 5]],
        "loop": lambda edges: np.c_[edges[:, 1:], [5, 5]],
        "repeat": lambda edges: np.c_[edges[:, 1:], edges[:, 1]],
        "reverse": lambda edges: np.c_[edges[:, 1:], edges[::-1, 1]],
        "length": lambda edges: edges[:, 1:],
        "shuffled": lambda edges: edges[:, ::-1],
    }
    for name, change in changes.items():
        with edited(f"data/{name}.h5") as file:
            rewrite(file, "level_1/edge_index", change)
    assert fired(scan(config=config())) == dict.fromkeys(set(changes) - {"shuffled"}, "bad-edges")


def test_non_finite():
    values = {
        "nan": ("level_0/linearity", np.nan),
        "overflow": ("level_0/elevation", np.inf),
        "below": ("level_2/edge_attr", -np.inf),
        "position": ("level_1/pos", np.nan),
        "offset": ("level_0/pos_offset", np.inf),
        "largest": ("level_0/elevation", 65_504),
        "least": ("level_0/elevation", -65_504),
    }
    for name, (key, value) in values.items():
        with edited(f"data/{name}.h5") as file:
            file[key][-1] = value
    result = scan()
    assert fired(result) == dict.fromkeys(set(values) - {"largest", "least"}, "non-finite")
    assert about(result, "below").place == "level 2, edge_attr"


@pytest.mark.usefixtures("_majority")
def test_missing_key():
    for name, key in ("feature", "level_0/intensity"), ("normal", "level_2/normal"), ("labels", "level_1/_csr_/y"):
        with edited(f"data/{name}.h5") as file:
            del file[key]
    result = scan(config=config())
    assert fired(result) == dict.fromkeys(["feature", "normal", "labels"], "missing-key")
    assert "normal at level 2, which OnTheFlyHorizontalEdgeFeatures reads" in about(result, "normal").message


def test_a_key_that_an_earlier_step_makes_is_not_missing():
    cloud("data/a.h5")
    make, use = step("NAGAddKeysTo", level="1+", keys="normal", to="mine"), step("NAGAddKeysTo", level=2, keys=["mine"])
    assert not scan(config=config(then=[make, use])).findings
    assert about(scan(config=config(then=[use, make])), "a").place == "level 2, mine"


def test_levels_that_the_model_needs():
    town = read_cloud(SYNTHETIC / "spt3" / "town_a.h5")
    write_cloud(replace(town, levels={n: level for n, level in town.levels.items() if n}), Path("nano.h5"))
    assert fired(scan("nano.h5", config=config())) == {"nano": "missing-key"}
    assert not scan("nano.h5", config=config(nano=True)).findings


@pytest.mark.usefixtures("_majority")
def test_label_width():
    with edited("data/wide.h5") as file:
        for level in range(4):
            file[f"level_{level}/_csr_/y/shape"][1] = 9
    assert fired(scan(config=config())) == {"wide": "label-width"}
    assert fired(scan()) == {"wide": "collate-mismatch"}


def test_poor_partition():
    cloud("data/a.h5")  # 20,017, 1,220, 325 and 92 nodes
    assert not scan(thresholds={"min_shrink": 3.5, "max_first_shrink": 17}).findings
    assert about(scan(thresholds={"min_shrink": 3.6}), "a").place == "level 3"
    assert about(scan(thresholds={"max_first_shrink": 16}), "a").place == "level 1"


def test_coarse_positions():
    with edited("data/world.h5") as file:
        for level in range(4):
            rewrite(file, f"level_{level}/pos", lambda pos: (pos + file["level_0/pos_offset"]).astype(np.float32))
        file["level_0/pos_offset"][:] = 0
    with edited("data/cast_first.h5") as file:
        offset = file["level_0/pos_offset"][:]
        rewrite(file, "level_0/pos", lambda pos: (pos + offset).astype(np.float32) - offset.astype(np.float32))
    with edited("data/large.h5") as file:
        rewrite(file, "level_0/pos", lambda pos: pos + np.float32(500_000))
    result = scan(config=config())
    assert fired(result) == {"world": "coarse-positions?", "cast_first": "coarse-positions?"}
    assert "along Y come in steps of 0.5 m" in about(result, "cast_first").message


@pytest.mark.usefixtures("_majority")
def test_collate_mismatch():
    with edited("data/extra.h5") as file:
        file["level_2/mine"] = np.zeros(len(file["level_2/pos"]))
    with edited("data/shape.h5") as file:
        rewrite(file, "level_0/intensity", lambda values: values[:, None])
    with edited("data/kind.h5") as file:
        rewrite(file, "level_1/log_size", lambda values: values.astype(int))
    with edited("data/depth.h5") as file:
        del file["level_3"], file["level_2/super_index"]
    with edited("data/widths.h5") as file:
        rewrite(file, "level_1/log_size", lambda values: values.astype(np.float32))
        rewrite(file, "level_3/edge_index", lambda values: values.astype(np.int64))
    cloud("data/old.h5", "spt2.0/town_a")
    result = scan()
    assert fired(result) == dict.fromkeys(["extra", "shape", "kind", "depth", "old"], "collate-mismatch")
    assert (
        "level 0/intensity is floats of shape (n, 1) here, but floats of shape (n) in 7"
        in about(result, "shape").message
    )
    assert [about(result, name).place for name in ("depth", "old")] == ["levels", "layout"]
    assert "extra" not in fired(scan(config=config(segment_load_keys=["pos", "log_size"])))


def test_test_clouds_need_no_labels():
    cloud("data/processed/train/h/a.h5")
    with edited("data/processed/test/h/b.h5", "spt3/town_b") as file:
        for level in range(4):
            del file[f"level_{level}/_csr_/y"]
    assert not scan(config=config()).findings


def test_differences_can_explain_one_batch():
    plain, panoptic = (read_cloud(SYNTHETIC / "spt3" / f"{name}.h5") for name in ("sliver", "sliver_panoptic"))
    found = list(differences([key_layout(each) for each in (plain, panoptic, plain)]))
    assert [(d.cloud, d.level, d.key) for d in found] == [(1, level, "obj") for level in range(4)]
    (other,) = differences([key_layout(plain), key_layout(replace(plain, layout=Layout.SPT_2_1))])
    assert other.message == "the layout is SPT 2.1's here, but SPT 3's in 1 other cloud"

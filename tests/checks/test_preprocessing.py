"""A scan runs SPT's preprocessing where it could fail."""

import json
import re
import shlex
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from lidaraudit import api
from lidaraudit.checks import suspects, trials
from lidaraudit.checks.measure import structure
from lidaraudit.results.audit import Verdict
from lidaraudit.results.scan import PartitionCounts
from lidaraudit.spt.preprocess import work
from tests.checks.making import about, cloud, config, fired, ground, plus, step, tile
from tests.paths import REFERENCE, needs_reference
from tests.preprocess import recipes
from tests.preprocess.recipes import hills

HEALTHY, THIN = hills(5000, 25), hills(1500, 250)
GAP = {"RadiusHorizontalGraph": {"gap": "${datamodule.graph_gap}"}}


def dales(changes=GAP, generation=3, **keys):
    written = recipes.config(generation).pre_transform
    steps = [step(each.name, **each.params | changes.get(each.name, {})) for each in written]
    return config(pre_transform=steps, num_classes=8, graph_gap=[5, 30, 30], **keys)


def scan(paths="data", **options):
    thresholds = {"min_points": 0, "ground_deviation": 100, **options.pop("thresholds", {})}
    return api.scan(paths, thresholds=thresholds, **{"workers": 1, **options})


def overrides_in(advice):
    return [shlex.split(text) for text in re.findall(r"`('?datamodule[^`]*)`", advice)]


@pytest.fixture
def tried(monkeypatch):
    """The id and the part of everything that is partitioned, in order."""
    parts, partition = [], work._partition

    def noting(order, content, blank, *rest):
        parts.append((blank.id, blank.part if isinstance(blank.part, int) else "window"))
        return partition(order, content, blank, *rest)

    monkeypatch.setattr(work, "_partition", noting)
    return parts


@pytest.fixture
def windows_of(monkeypatch):
    """Shrinks the windows, so that small tiles can stand in for ordinary ones."""

    def shrink(voxels):
        for module in (structure, trials):
            monkeypatch.setattr(module, "WINDOW_VOXELS", voxels)

    return shrink


def test_every_failing_tile_is_reported_and_each_override_cures_it(tried):
    tile("data/healthy.las", HEALTHY)
    tile("data/thin.las", THIN)
    tile("data/thinner.las", hills(1000, 400, seed=1))
    audit = scan(config=dales())
    assert fired(audit) == {"thin": "sparse-tile", "thinner": "sparse-tile"}
    assert tried == [("thinner", 0), ("thin", 0), ("healthy", 0)]
    assert audit.scan.partition == PartitionCounts(partitioned=3, not_partitioned=0, windows=0)
    finding = about(audit, "thin")
    assert "RuntimeError: torch.cat(): expected a non-empty list of Tensors" in finding.message
    assert "distances.sqrt()" in finding.advice
    overrides = overrides_in(finding.advice)
    assert overrides[0][0].startswith("datamodule.graph_gap=[")
    assert all(scan("data/thin.las", config=dales(), overrides=each).passed for each in overrides)
    (for_all,) = {text for each in audit.findings for text in re.findall(r"\((`[^`]*`) covers every", each.advice)}
    assert scan(config=dales(), overrides=overrides_in(for_all)[0]).passed


def test_an_override_names_the_step_when_the_config_has_no_key_for_it():
    tile("data/thin.las", THIN)
    override = overrides_in(about(scan(config=dales({})), "thin").advice)[0]
    assert ".params.gap=" in override[0] and scan(config=dales({}), overrides=override).passed


def test_results_are_cached_and_a_tile_with_a_cloud_is_left_alone(tried):
    tile("data/raw/train/thin.las", THIN)
    tile("data/raw/train/made.las", THIN + np.array([1000, 0, 0]))
    cloud("data/processed/train/h/made.h5")
    options = {"config": dales(custom_hash="h"), "select": ["sparse-tile"]}
    assert [fired(scan(**options)) for _ in range(2)] == [{"thin": "sparse-tile"}] * 2 and tried == [("thin", 0)]
    assert fired(scan(**options, cache=False)) == {"thin": "sparse-tile"} and len(tried) == 2


def test_a_fault_that_is_measured_too_is_reported_once_with_its_remedy():
    tile("data/deep.las", plus(HEALTHY, [15, 15, -9]))
    finding = about(scan(config=dales()), "deep")
    assert finding.check == "ground-fit" and "`min_samples` may not be larger" in finding.message
    assert scan(config=dales(), overrides=overrides_in(finding.advice)[0]).passed
    tile("cut/corner.las", plus(HEALTHY, [70, 24.9, 0]))
    assert fired(scan("cut", config=dales(xy_tiling=[2, 1]))) == {"corner": "empty-subtile"}


def test_a_crash_of_the_partition_has_a_check_of_its_own():
    tile("data/few.las", ground(60, 60, 0.005))
    lonely = dales({"KNN": {"r_max": 0.01}})
    written = json.loads(lonely.read_text())
    steps = written["datamodule"]["pre_transform"]
    steps[:] = [each for each in steps if each["transform"] != "ConnectIsolated"]
    lonely.write_text(json.dumps(written))
    finding = about(scan(config=lonely, select=["partition-crash"]), "few")
    assert finding.check == "partition-crash" and "knn_r=0.01" in finding.message


def test_a_window_that_fails_for_its_size_is_no_error(tried, windows_of):
    windows_of(100)
    tile("data/a.las", HEALTHY)
    assert scan(config=dales(), thresholds={"partition_margin": 0}).passed
    assert tried == [("a", "window"), ("a", 0)]


def test_ordinary_tiles_cost_four_windows_however_many_they_are(tried, windows_of):
    windows_of(3000)
    for seed in range(9):
        tile(f"data/{seed}.las", hills(7000, 28, seed))
    audit = scan(config=dales(), thresholds={"partition_margin": 0})
    assert audit.passed and [part for _, part in tried] == ["window"] * 4
    assert audit.scan.partition == PartitionCounts(partitioned=0, not_partitioned=9, windows=4)
    assert any("9 sub-tiles" in note and "lidaraudit partition" in note for note in audit.not_checked)


def test_windows_expose_bad_settings(windows_of):
    windows_of(500)
    for seed in range(6):
        tile(f"data/{seed}.las", hills(1200, 20, seed))
    coarse = dales({"CutPursuitPartition": {"regularization": [1e4] * 3}})
    audit = scan(config=coarse, thresholds={"partition_margin": 0})
    assert list(fired(audit).values()) == ["sparse-tile"] * 4
    (unknown,) = audit.incomplete
    assert "2 other sub-tiles" in unknown.reason
    name, value = unknown.flags[1].split("=")
    assert len(fired(scan(config=coarse, thresholds={name: float(value)}))) == 6
    assert len(fired(scan(config=coarse, thresholds={"partition_margin": 0}))) == 6  # now from the cache


def test_which_tiles_are_suspects(monkeypatch):
    ordinary, margins = hills(120_000, 150), {}
    tile("data/ordinary.las", ordinary)
    tile("data/birds.las", plus(ordinary, ground(2, 2, corner=(50, 50)) + np.array([0, 0, 120])))
    tile("data/small.las", hills(20_000, 50))
    tile("data/sparse.las", hills(120_000, 1300))
    tile("data/flat.las", ground(150, 150, 2.2))
    tile("data/feet.las", ordinary / 0.3048, crs=2994)
    tile("data/river.las", ordinary + (ordinary[:, :1] > ordinary[:, 1:2]) * np.array([40, -40, 0]))
    tile("data/doubled.las", np.tile(hills(30_000, 60), (4, 1)))

    def noting(*arguments):
        margins.update({each.tile.id: each.margin for each in suspects.rank_subtiles(*arguments)})
        return ()

    monkeypatch.setattr(trials, "rank_subtiles", noting)
    scan(config=dales())
    assert len(margins) == 8 and {name for name, margin in margins.items() if margin >= 1} == {"ordinary", "birds"}


def test_what_cannot_be_tried_is_never_a_pass(monkeypatch):
    tile("data/a.las", HEALTHY)
    learned = config(pre_transform=[step("GridSampling3D", size=0.1), step("PretrainedCNN")])
    audit = scan(config=learned, select=["sparse-tile"])
    assert audit.verdict is Verdict.INCOMPLETE and "EZ-SP" in audit.incomplete[0].reason
    assert scan(config=learned, ignore=[*audit.incomplete[0].flags[1].split(","), "unknown-transform"]).passed
    audit = scan(config=config(pre_transform=None))
    assert audit.passed and "sparse-tile" in {each.check for each in audit.scan.skipped}
    monkeypatch.setattr(work, "PEAK_BYTES_PER_POINT", 10**12)
    audit = scan(config=dales())
    assert audit.verdict is Verdict.INCOMPLETE and "memory budget" in audit.incomplete[0].reason


def test_ctrl_c_gives_what_was_found():
    def interrupt(stage, done, total):
        if stage == "Partitioning" and done == total:
            raise KeyboardInterrupt

    tile("data/healthy.las", HEALTHY)
    tile("data/thin.las", THIN)
    audit = scan(config=dales(), progress=interrupt)
    assert audit.verdict is Verdict.INTERRUPTED and fired(audit) == {"thin": "sparse-tile"}


def test_a_voxel_that_merges_nothing():
    tile("data/shelf.las", HEALTHY / 100, scale=1e-4)
    for size, warns in (0.0002, True), (0.004, False):
        audit = scan(config=dales({"GridSampling3D": {"size": size}}), select=["tiny-voxel", "partition-crash"])
        assert ("tiny-voxel" in {each.check for each in audit.findings}) == warns


def test_the_command_names_every_failing_file_and_takes_the_old_threshold():
    for number in range(5):
        tile(f"data/thin_{number}.las", THIN[:600])
    Path("lidaraudit.toml").write_text("[thresholds]\nsparse-share = 0.3\n")
    words = ["scan", "data", "--config", dales(), "--select", "sparse-tile", "--threshold", "partition-margin=1e9"]
    done = subprocess.run([sys.executable, "-m", "lidaraudit", *words, "--workers=1"], capture_output=True, text=True)
    assert done.returncode == 1 and all(f"thin_{number}.las" in done.stdout for number in range(5))
    assert "run on 5 of 5 sub-tiles" in done.stdout and "Partitioning" in done.stderr


@needs_reference
@pytest.mark.parametrize(("fault", "errors"), [("one-roof", 1), ("thin-village", 1), ("sparse-but-fine", 0)])
def test_recorded_faults(fault, errors):
    audit = scan(REFERENCE / "faults" / fault / "data", config=dales())
    assert [each.check for each in audit.findings if each.severity == "error"] == ["sparse-tile"] * errors


@needs_reference
@pytest.mark.parametrize(("generation", "crumb"), [(2, {}), (3, {"ign_crumb": "ground-fit"})])
def test_only_the_real_tiles_that_spt_fails_on_are_errors(generation, crumb):
    tiles = [REFERENCE / "real" / "raw" / f"{name}.laz" for name in ("single_point", "ign_crumb", "ign_strip")]
    audit = scan(tiles, config=dales(generation=generation))
    errors = {each.path.stem: each.check for each in audit.findings if each.severity == "error"}
    assert errors == {"single_point": "empty-tile", **crumb}
    # In SPT 2 the crumb has one candidate for an edge with one thread, and none with two.
    assert any("only just" in note and "ign_crumb" in note for note in audit.not_checked) == (generation == 2)


def test_only_the_sub_tiles_that_lack_a_cloud_are_tried(tried):
    """SPT leaves this state when it dies on a sub-tile."""
    tile("data/raw/train/thin.las", THIN)
    cloud("data/processed/train/own/thin__TILE_1-1_OF_2-1.h5")
    audit = scan(config=dales(xy_tiling=[2, 1], custom_hash="own"), select="sparse-tile")
    assert (fired(audit), [part for _, part in tried]) == ({"thin": "sparse-tile"}, [1])


@pytest.mark.parametrize(("folder", "split"), [("own", "test"), ("older", "train")])
def test_a_cloud_of_another_split_or_of_other_settings_does_not_excuse_a_tile(folder, split):
    tile("data/raw/train/a.las", THIN if split == "train" else HEALTHY)
    tile(f"data/raw/{split}/a.las", THIN)
    cloud(f"data/processed/train/{folder}/a.h5")
    audit = scan(config=dales(custom_hash="own"), select="sparse-tile")
    assert [each.path for each in audit.findings] == [Path(f"data/raw/{split}/a.las")]

import json
import math
from collections import Counter
from pathlib import Path

import h5py
import numpy as np
import pytest

from lidaraudit import api
from lidaraudit.formats.hdf5 import read_cloud
from lidaraudit.replay import full, spotcheck
from lidaraudit.results.replay import Failure
from tests.paths import REFERENCE, SYNTHETIC
from tests.transforms.rig import (
    CASES,
    CAST,
    EDGE_FEATURES,
    FEATURES,
    LOOPS,
    changed,
    cloud,
    prepared_split,
    replay,
    run_batches,
    step,
    with_grey_green,
)

STOCK = CASES["spt3-healthy-batch"]["chain"]
WHOLE = [CAST, FEATURES, LOOPS]


def no_normal(levels):
    del levels[2]["normal"]


def infinite_volume(levels):
    levels[1]["log_volume"][::5] = np.inf


def narrow_edges(levels):
    levels[1]["edge_attr"] = levels[1]["edge_attr"][:, :6]


def towns(change, count=1):
    """Healthy towns, and then one that is changed."""
    healthy = [changed(cloud("town_a"), f"data/good_{number}.h5") for number in range(count)]
    return [*healthy, changed(cloud("town_b"), "data/odd.h5", change)]


def summary(cause):
    return cause.failure.outcome, cause.failure.step, cause.failure.level, cause.failure.key, cause.cloud.name


def recorded(folder):
    outcomes = folder / "outcomes.json"
    cases = json.loads(outcomes.read_text())["cases"] if outcomes.exists() else []
    return [pytest.param(folder, case, id=case["name"]) for case in cases if case.get("final")]


@pytest.mark.parametrize(("folder", "case"), recorded(SYNTHETIC) + recorded(REFERENCE / "real"))
def test_the_end_of_the_chain_agrees_with_spt(folder, case):
    tried = math.ceil(16 * case["batches"] / case["final"]["batches"])
    batches = list(run_batches([folder / file for file in case["batch"]], case["chain"], tried))
    counts = [[*(len(b[at].pos) for at in range(4)), *(len(b[at].edge_attr) for at in (1, 2, 3))] for b in batches]
    error = np.array(case["final"]["std"]) * math.sqrt(1 / len(counts) + 1 / case["final"]["batches"])
    assert (abs(np.mean(counts, 0) - case["final"]["mean"]) <= 4 * error).all()
    assert {batch[level].edge_attr.shape[1] for batch in batches for level in (1, 2, 3)} == {case["edge_attr_width"]}


@pytest.mark.parametrize(
    "name", [name for name, case in CASES.items() if case["outcomes"]["ok"] < 0.8 * case["batches"]]
)
def test_full_and_skeleton_fail_on_the_same_batches(name):
    paths, chain = [SYNTHETIC / file for file in CASES[name]["batch"]], CASES[name]["chain"]
    few, every = (replay(paths, chain, len(paths), epochs=16, max_cases=0, full=flag).replay for flag in (False, True))
    assert few.failures
    assert (few.train, few.causes, few.crashed_epochs) == (every.train, every.causes, every.crashed_epochs)
    assert few.full_batches < every.full_batches == every.train.batches


@pytest.mark.parametrize("generation", [2, 3])
def test_reproduce_runs_a_failure_of_the_skeleton_in_full(generation):
    paths, chain = [cloud("town_a", generation)], CASES[f"spt{generation}-k-hop"]["chain"]
    cases = replay(paths, chain, epochs=100, out="out").replay.cases
    crash = next(case for case in cases if case.failure.outcome == "edgeless" and not case.failure.silent)
    for case in {(case.failure.outcome, case.failure.silent): case for case in cases}.values():
        again = api.reproduce(case.folder).reproduction
        assert (again.failure, again.in_full, again.not_checked) == (case.failure, True, ())

    (saved,) = (crash.folder / "clouds").iterdir()
    saved.unlink()
    changed(paths[0], saved, narrow_edges)
    earlier = api.reproduce(crash.folder).reproduction.failure
    assert (earlier.outcome, earlier.step, earlier.key) == ("broken", "RandomTiltAndRotate", "edge_attr")


def test_a_verdict_that_the_real_tensors_contradict_is_owned_up_to():
    prepared, config = prepared_split([cloud("town_a")], WHOLE)
    run = full.FullRun("train", prepared.sources, prepared.engine, config)
    assert run.run(prepared.schedule.specs(0, 1), Failure("edgeless", 3, "", "", "")) is None
    assert "has edges on the real tensors" in run.not_checked[0]


@pytest.mark.parametrize(
    ("change", "chain", "at_step", "level", "key", "exception"),
    [
        (no_normal, STOCK, EDGE_FEATURES, 2, "normal", "AssertionError"),
        (infinite_volume, STOCK, EDGE_FEATURES, 1, "log_volume", ""),
        (infinite_volume, [CAST], "", 1, "log_volume", ""),
        (narrow_edges, STOCK, "RandomTiltAndRotate", 1, "edge_attr", "AssertionError"),
        (narrow_edges, WHOLE, EDGE_FEATURES, 1, "edge_attr", "IndexError"),
    ],
)
def test_a_planted_fault_is_caught_by_default_and_reproduced(change, chain, at_step, level, key, exception):
    paths = towns(change)
    audit = replay(paths, chain, batch_size=1, out="out")
    (cause,) = audit.replay.causes
    assert not audit.passed
    assert summary(cause) == ("broken", at_step, level, key, "odd.h5")
    assert cause.failure.exception.partition(":")[0] == exception
    assert {"batch.h5", "crop.laz", "map.png"} <= {file.name for file in cause.case.iterdir()}
    assert api.reproduce(cause.case).reproduction.failure == cause.failure
    (saved,) = (cause.case / "clouds").iterdir()
    saved.write_bytes(cloud("town_b").read_bytes())
    assert api.reproduce(cause.case).passed


def test_values_are_blamed_on_their_own_cloud_and_each_batch_counts_once():
    result = replay(towns(infinite_volume, 3), STOCK, batch_size=4, full=True).replay
    assert [(cause.cloud.name, cause.count) for cause in result.causes] == [("odd.h5", 4)]
    assert result.train.outcomes == {"ok": 0, "edgeless": 0, "broken": 4}
    assert (result.full_batches, result.crashed_epochs) == (4, 4)


def test_one_faulty_cloud_does_not_hide_another_and_no_rate_is_claimed():
    paths = [*towns(no_normal, 2), changed(cloud("town_b"), "data/infinite.h5", infinite_volume)]
    audit = replay(paths, STOCK, epochs=20)
    assert {cause.cloud.name for cause in audit.replay.causes} == {"odd.h5", "infinite.h5"}
    assert "it takes --full to give a rate" in " ".join(api.render(audit, "text").split())


@pytest.mark.parametrize("generation", [2, 3])
@pytest.mark.parametrize("every", [False, True])
def test_a_lone_nan_that_no_batch_happens_to_hold_still_fails_the_run(generation, every):
    def lone_nan(levels):
        levels[0]["elevation"][7] = np.nan

    path, chain = changed(cloud("town_b", generation), "odd.h5", lone_nan), [step("SampleSubNodes", n_min=1, n_max=1)]
    audit = replay([path], chain, epochs=1, full=every)
    (finding,) = audit.findings
    assert (audit.status, audit.replay.failures, finding.check) == (1, 0, "non-finite")
    assert "elevation has 1 NaN" in finding.message


def test_a_fault_in_a_key_that_is_not_loaded_is_none():
    keys = {
        "segment_load_keys": ["pos", "sub", "super_index", "edge_index", "y"],
        "point_load_keys": ["pos", "super_index"],
    }
    assert replay(towns(infinite_volume), [CAST], datamodule=keys, full=True).passed


@pytest.mark.parametrize(("change", "level", "key"), [(no_normal, 2, "normal"), (narrow_edges, 1, "edge_attr")])
@pytest.mark.parametrize("healthy", [1, 3])
def test_clouds_that_cannot_be_batched_get_the_explanation_of_the_scan(change, level, key, healthy):
    audit = replay(towns(change, healthy), STOCK, batch_size=4, batching="sequential", out="out")
    (finding,), (cause,) = (each for each in audit.findings if each.check != "missing-key"), audit.replay.causes
    assert (finding.check, {each.path.name for each in audit.findings}) == ("collate-mismatch", {"odd.h5"})
    assert f"level {level}/{key} is" in finding.message
    assert summary(cause) == ("broken", "", level, key, "odd.h5")
    assert "collate-mismatch" in cause.failure.exception
    assert key not in read_cloud(cause.case / "batch.h5").levels[level]
    assert api.reproduce(cause.case).reproduction.failure == cause.failure


def test_a_key_that_the_first_cloud_lacks_is_left_out_until_a_step_needs_it():
    (cause,) = replay(towns(no_normal, 2)[::-1], STOCK, batch_size=3, batching="sequential").replay.causes
    assert summary(cause) == ("broken", EDGE_FEATURES, 2, "normal", "odd.h5")


def test_a_cloud_with_no_edges_is_batched_with_others():
    def edgeless(levels):
        del levels[3]["edge_index"], levels[3]["edge_attr"]

    audit = replay(towns(edgeless), WHOLE, full=True)
    assert audit.passed
    assert audit.replay.full_batches == 4


def test_the_layouts_of_one_generation_are_batched_together():
    assert replay([cloud("town_a", 2), SYNTHETIC / "spt2.1" / "sliver.h5"], WHOLE).passed


@pytest.mark.parametrize(("level", "key"), [(0, "intensity"), (2, "normal")])
def test_a_key_with_rows_missing_is_broken_and_still_gets_a_case(level, key):
    def shorten(levels):
        levels[level][key] = levels[level][key][:-3]

    (cause,) = replay(towns(shorten), STOCK, out="out").replay.causes
    assert summary(cause) == ("broken", "", level, key, "odd.h5")
    assert api.reproduce(cause.case).reproduction.failure == cause.failure


@pytest.mark.parametrize("every", [False, True])
def test_a_cloud_whose_voxels_are_damaged_is_a_finding(every):
    def stray(levels):
        levels[0]["super_index"][0] = 30_000

    paths = [*towns(stray), changed(cloud("town_a"), "data/text.h5")]
    with h5py.File(paths[-1], "r+") as file:
        file["level_0/note"] = "not a number"
    audit = replay(paths, STOCK, batch_size=1, full=every)
    found = {(finding.check, finding.path.name) for finding in audit.findings}
    assert found == {("broken-hierarchy", "odd.h5"), ("unreadable-file", "text.h5")}
    assert (audit.replay.train.batches, audit.replay.full_batches) == (4, 4 if every else 1)


def test_a_failed_batch_of_a_cloud_that_became_unreadable_is_saved_without_its_pictures():
    path = changed(cloud("sliver"), "data/text.h5")

    def spoil(stage, done, total):
        if stage == "Replaying train":
            with h5py.File(path, "r+") as file:
                file["level_0"].require_group("note")

    audit = replay([path], CASES["spt3-no-crop"]["chain"], out="out", progress=spoil)
    assert (audit.replay.cases[0].folder / "case.json").is_file()
    assert any("saved without batch.h5" in note for note in audit.not_checked)


def test_edge_features_with_rows_missing_are_a_finding():
    def shorten(levels):
        levels[1]["edge_attr"] = levels[1]["edge_attr"][:-3]

    assert [(each.check, each.path.name) for each in replay(towns(shorten), STOCK).findings] == [
        ("bad-edges", "odd.h5")
    ]


def test_a_key_that_a_harmless_step_may_add_is_not_checked():
    chain = [step("MyFeature"), step("NAGAddKeysTo", keys="mine"), FEATURES]
    audit = replay([cloud("town_a")], chain, harmless=["MyFeature"])
    assert audit.verdict == "INCOMPLETE"
    assert audit.replay.full_batches == 0
    assert any("reads mine" in note and "MyFeature" in note for note in audit.not_checked)
    assert replay([cloud("town_a")], [chain[1], chain[0], chain[2]], harmless=["MyFeature"]).verdict == "FAIL"


def no_intensity(levels):
    del levels[0]["intensity"]


@pytest.mark.parametrize(("change", "healthy", "key"), [(no_normal, 0, "normal"), (no_intensity, 1, "intensity")])
def test_a_harmless_step_does_not_excuse_a_key_that_should_be_stored(change, healthy, key):
    chain, mine = [CAST, step("NAGAddKeysTo", level=0, keys="intensity"), FEATURES], {"train_transform": [step("Mine")]}
    (cause,) = replay(towns(change, healthy), chain, 1, mine, harmless=["Mine"], out="out").replay.causes
    assert (cause.failure.key, cause.cloud.name) == (key, "odd.h5")
    assert api.reproduce(cause.case).reproduction.failure == cause.failure


@pytest.mark.parametrize("seed", range(3))
def test_the_default_batches_include_one_in_which_a_rare_step_acts(seed):
    paths, chain = [changed(cloud("sliver"), "a.h5", with_grey_green)], [CAST, step("NAGColorAutoContrast", p=0.1)]
    result = replay(paths, chain, epochs=64, seed=seed).replay
    assert [cause.failure.step for cause in result.causes] == ["NAGColorAutoContrast"]
    assert result.full_batches <= 2
    every = replay(paths, chain, epochs=64, seed=seed, full=True).replay
    assert every.causes[0].first_epoch == result.causes[0].first_epoch


def test_a_step_that_never_acted_is_made_to():
    def flipping(**params):
        return replay([cloud("sliver")], [CAST, step("RandomAxisFlip", **params)])

    assert flipping(p=1e-4).passed
    assert "it fails when it does: IndexError" in flipping(p=1e-4, axis=5).incomplete[0].reason
    assert "may fail when it does" in flipping(p=1e-9).incomplete[0].reason


def test_every_chain_runs_in_full():
    for split in ("train", "val", "test"):
        changed(cloud("sliver"), f"set/processed/{split}/hash/{split}.h5")
    chains = {"on_device_val_transform": WHOLE, "on_device_test_transform": [step("NAGAddKeysTo", keys="rgb")]}
    result = replay([Path("set")], WHOLE, datamodule=chains).replay
    assert result.full_batches == 3
    assert [(cause.split, cause.failure.key) for cause in result.causes] == [("test", "rgb")]


def test_one_tile_stands_in_for_a_large_batch_unless_it_fails(monkeypatch):
    monkeypatch.setattr(spotcheck, "SPARE_VOXELS", 1000)
    small = changed(cloud("sliver"), "data/small.h5", infinite_volume)
    audit = replay([cloud("town_a"), cloud("sliver")], WHOLE)
    assert audit.passed
    assert any("smallest cloud alone" in note for note in audit.not_checked)
    assert any("1 of 2 train clouds" in note for note in audit.not_checked)
    (case,) = replay([cloud("town_a"), small], WHOLE).replay.cases
    assert (len(case.clouds), case.blamed.name) == (2, "small.h5")


@pytest.mark.parametrize("every", [False, True])
def test_fail_fast_stops_at_a_failure_of_values(every):
    paths = towns(no_normal, 2)
    result = replay(paths, STOCK, batch_size=1, batching="sequential", fail_fast=True, full=every).replay
    assert (result.stopped, result.train.batches, result.failures, result.full_batches) == ("fail-fast", 3, 1, 3)


@pytest.mark.parametrize("every", [False, True])
def test_ctrl_c_keeps_what_was_found(every, monkeypatch):
    real, calls = full.run_chain, Counter()

    def interrupted_at_the_third(*arguments):
        calls["made"] += 1
        if calls["made"] == 3:
            raise KeyboardInterrupt
        return real(*arguments)

    monkeypatch.setattr(full, "run_chain", interrupted_at_the_third)
    paths = [changed(cloud("town_a"), f"data/{number}.h5", no_normal) for number in range(4)]
    audit = replay(paths, STOCK, batch_size=1, full=every)
    assert (audit.status, audit.replay.failures, len(audit.replay.cases)) == (130, 2, 2)


def test_ctrl_c_while_cases_are_saved_keeps_the_causes(monkeypatch):
    def interrupt(*arguments):
        raise KeyboardInterrupt

    monkeypatch.setattr("lidaraudit.replay.cases.write_crop", interrupt)
    audit = replay(towns(no_normal), STOCK, batch_size=1, out="out")
    assert (audit.status, len(audit.replay.causes), list(Path("out").iterdir())) == (130, 1, [])


def test_a_small_budget_changes_nothing_and_is_owned_up_to():
    paths = towns(infinite_volume, 2)
    roomy, tight = (replay(paths, WHOLE, full=True, **options) for options in ({}, {"memory": "4MiB"}))
    assert (roomy.replay.train, roomy.replay.causes) == (tight.replay.train, tight.replay.causes)
    assert [any("over the budget" in note for note in audit.not_checked) for audit in (roomy, tight)] == [False, True]


def test_a_batch_that_does_not_fit_is_a_finding(monkeypatch):
    def exhausted(*arguments):
        raise MemoryError

    monkeypatch.setattr(full, "load_levels", exhausted)
    assert [finding.check for finding in replay([cloud("sliver")], WHOLE).findings] == ["batch-too-large"]

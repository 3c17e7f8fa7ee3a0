"""Splits that share their clouds: the selection by `is_val`, against what SPT did and through every command."""

import json
from collections import Counter
from dataclasses import replace
from itertools import islice
from pathlib import Path

import numpy as np
import pytest
import torch

from lidaraudit import api
from lidaraudit.errors import AuditError
from lidaraudit.formats.hdf5 import read_cloud, write_cloud
from lidaraudit.replay.inputs import open_run
from lidaraudit.replay.judging import EngineRecipe
from lidaraudit.replay.prepare import prepare_run
from lidaraudit.settings.options import Settings
from lidaraudit.skeleton.engine import Engine
from lidaraudit.skeleton.ragged import Workspace
from lidaraudit.skeleton.selection import edge_counts
from lidaraudit.spt.config.load import load_config
from lidaraudit.spt.dataset.files import DataFile, Dataset
from tests.replay.masked import FOLDER, masked
from tests.replay.support import FEATURES, VOXELS, city, prepared_split, replayed, step, stock_chain, write_config
from tests.replay.test_outcomes import assert_same_rate
from tests.risk.support import forecast_of, plainly, prepared_run

CAST = {"harmless": ("NAGSelectByKey",)}
RECORDED = json.loads((FOLDER / "outcomes.json").read_text())["cases"]
"""From SPT's own datamodule. With `cast`, the dataset class made the mask boolean as it loaded each cloud."""
BATCHES = 1000
EVALUATION = [step("NodeSize"), FEATURES]

each_generation = pytest.mark.parametrize("generation", [2, 3])


def prepared_case(case):
    paths, split = masked(case["spt"], *case["batch"]), case["split"]
    datamodule = {f"on_device_{split}_transform": case["chain"], **case["datamodule"]}
    config = load_config(write_config(EVALUATION, len(paths), **datamodule))
    stored_in = {"train", "test" if config.val_on_test else split}
    dataset = Dataset(clouds=tuple(DataFile(path, each, path.stem) for each in stored_in for path in paths))
    with open_run(dataset, config, Settings(batching="sequential", **CAST if case["cast"] else {})) as inputs:
        return prepare_run(inputs).by_split[split]


@pytest.mark.parametrize("case", RECORDED, ids=lambda case: case["name"])
def test_outcomes_exceptions_and_sizes_agree_with_spt(case):
    prepared = prepared_case(case)
    specs = prepared.schedule.specs(0, BATCHES if case["batches"] > 100 else case["batches"])
    failed = {each.spec: each.failure for each in prepared.engine.failures(specs)}
    outcomes = Counter(each.outcome for each in failed.values()) + Counter(ok=len(specs) - len(failed))
    for outcome, count in case["outcomes"].items():
        assert_same_rate(outcomes[outcome], len(specs), count, case, outcome)
    assert_same_rate(sum(each.silent for each in failed.values()), len(specs), case["silent"], case, "silent")
    for message, count in case["messages"].items():
        ours = sum(message.startswith(f"{each.raised_in}: {each.exception}") for each in failed.values())
        assert_same_rate(ours, len(specs), count, case, message)

    if theirs := case["sampled"]:
        sound = torch.tensor([at for at in range(len(specs)) if at not in failed or failed[at].outcome != "broken"])
        state = next(islice(prepared.engine.states(specs[sound[:200]]), prepared.engine.chain.judged_at, None))
        counts = [*(state.counts(level) for level in range(4)), *(edge_counts(state, level) for level in (1, 2, 3))]
        ours = torch.stack(counts, 1).double().numpy()
        error = np.sqrt(ours.var(0, ddof=1) / len(ours) + np.square(theirs["std"]) / theirs["batches"])
        assert (np.abs(ours.mean(0) - theirs["mean"]) <= 4 * error).all(), (ours.mean(0), theirs["mean"])


def shared_tree(generation, *kinds):
    """As SPT lays out S3DIS: the validation folder is a link to the training one."""
    processed = Path("data/s3dis/processed").absolute()
    masked(generation, *kinds, folder=processed / "train" / ("0" * 32))
    (processed / "val").mkdir()
    (processed / "val" / ("0" * 32)).symlink_to(processed / "train" / ("0" * 32))
    return processed.parent


def shared_config(chain, batch_size=1, **datamodule):
    return write_config(chain, batch_size, {"max_epochs": 200}, on_device_val_transform=EVALUATION, **datamodule)


@each_generation
def test_spt_as_released_fails_the_gate_and_is_told_how_to_select(generation):
    root = shared_tree(generation, "rooms")
    audit = api.gate(root, config=shared_config(stock_chain(r=30)), epochs=5, effort=0.01)
    assert audit.verdict == "FAIL"
    assert (audit.replay.train.outcomes["broken"], audit.replay.evaluation["val"].outcomes["broken"]) == (5, 1)
    assert "dtype=torch.bool was expected" in audit.replay.causes[0].failure.exception
    assert any("--harmless NAGSelectByKey" in note for note in audit.replay.not_checked)


def test_the_scan_finds_a_mask_that_is_not_loaded_unless_no_chain_selects():
    root, keys = shared_tree(3, "rooms"), ["pos", "pos_offset", "y", "super_index"]

    def missing(**datamodule):
        scan = api.scan(root, config=shared_config(stock_chain(), point_load_keys=keys, **datamodule)).scan
        return [finding.message for finding in scan.findings if finding.check == "missing-key"]

    assert ["is_val" in message and "point_load_keys" in message for message in missing()] == [True]
    assert missing(trainval=True, val_on_test=True) == missing(val_mixed_in_train=False) == []


def test_a_cast_cannot_stand_in_for_a_mask_that_no_cloud_has():
    config = write_config(stock_chain(r=30), val_mixed_in_train=True)
    assert api.replay(masked(3, "unmarked"), config=config, **CAST).verdict == "FAIL"


def test_a_selection_after_sampling_is_refused():
    with pytest.raises(AuditError, match="cannot be replayed after SampleSubNodes"):
        replayed(masked(2, "rooms"), [VOXELS, step("NAGSelectByKey", key="is_val"), FEATURES], **CAST)


@each_generation
def test_healthy_shared_clouds_pass_with_a_calculated_bound(generation):
    root, config = shared_tree(generation, "rooms", "speckled"), shared_config(stock_chain(r=30, k=4), 2)
    audit = api.gate(root, config=config, overrides=["++test=false"], hash="0" * 32, epochs=8, full=True, **CAST)
    assert (audit.verdict, audit.replay.full_batches, audit.risk.verdict) == ("PASS", 9, "below")
    assert audit.risk.calculated < 1e-4


@each_generation
def test_a_cloud_with_no_validation_point_fails_validation(generation):
    root, config = shared_tree(generation, "rooms", "train"), shared_config(stock_chain(r=30, k=4))
    (case,) = api.replay(root, config=config, epochs=2, out="cases", **CAST).replay.cases
    assert (case.split, case.blamed.name, case.failure.raised_in) == ("val", "1-train.h5", "NAGSelectByKey")
    assert api.reproduce(case.folder).reproduction.failure == case.failure
    risk = api.risk(root, config=config, effort=0.01, remedies=False, **CAST).risk
    assert (risk.per_run.low, risk.clouds[0].path.name) == (1, "1-train.h5")


@each_generation
def test_a_case_holds_the_kept_side_numbered_as_in_the_file(generation):
    (path,) = masked(generation, "speckled")
    case = replayed([path], stock_chain(r=6, k=1), out="cases", max_cases=1, **CAST).cases[0]
    cloud, batch = read_cloud(path), read_cloud(case.folder / "batch.h5")
    (kept,) = json.loads((case.folder / "case.json").read_text())["kept"]
    trained_on = {tuple(pos) for pos in cloud.pos(0)[cloud.array(0, "is_val") == 0]}
    assert {tuple(pos) for pos in batch.pos(0)} <= trained_on
    for level, nodes in kept["nodes"].items():
        assert np.array_equal(cloud.pos(int(level))[nodes], batch.pos(int(level)))
    loaded, selected = case.steps[:2]
    assert (loaded.nodes[0], selected.step, selected.nodes[0]) == (cloud.counts[0], "NAGSelectByKey", len(trained_on))
    again = api.reproduce(case.folder).reproduction
    assert (again.failure, again.steps, again.in_full) == (case.failure, case.steps, True)


def test_spt_2_weighs_by_a_stored_size_that_counts_both_sides():
    (path,) = masked(2, "speckled")
    cloud = read_cloud(path)
    cloud.levels[1]["node_size"] = cloud.children(1).sizes
    write_cloud(cloud, Path("sized.h5"))
    prepared = prepared_split([Path("sized.h5")], EVALUATION, **CAST)
    state = prepared.engine.state_after(2, prepared.schedule.specs(0, 1), Workspace()).with_rows()
    stored = state.skeletons.levels[1]["stored"][state.rows[1].node]
    assert state.voxels(state.node_size).tolist() == cloud.children(1).sizes[stored].tolist()
    assert state.voxels().sum() == (cloud.array(0, "is_val") == 0).sum()


def masked_city(layout, path, mask):
    cloud = read_cloud(city(layout, f"whole-{path}", side=2, top_edges=0.05))
    voxels = cloud.levels[0] | {"is_val": mask(cloud.pos(0)[:, 0]).astype(np.uint8)}
    write_cloud(replace(cloud, levels=cloud.levels | {0: voxels}), Path(path))
    return Path(path)


@pytest.mark.parametrize(("layout", "radius"), [("spt2.0", 60), ("spt3", 60), ("spt3", 170)])
def test_the_shortcut_and_a_remote_worker_change_no_verdict(layout, radius):
    """The second cloud keeps nothing, so in SPT 3 it cannot be the one that a crop leaves out."""
    paths = [masked_city(layout, "a.h5", lambda x: x % 110 > 80), masked_city(layout, "b.h5", np.isfinite)]
    prepared = prepared_split(paths, stock_chain(r=radius, k=1), **CAST)
    engine, specs = prepared.engine, prepared.schedule.specs(0, 150)
    failures = engine.failures(specs)
    assert engine.shortcuts
    assert 0 < len(failures) < len(specs)
    assert failures == Engine(engine.chain, engine.skeletons, 1 << 30, shortcuts=False).failures(specs)
    assert failures == EngineRecipe.of(prepared, "cpu", None).engine(None).failures(specs)


@pytest.mark.parametrize(("generation", "kinds"), [(2, ["island"]), (3, ["island"]), (3, ["island", "val"])])
def test_the_forecast_agrees_with_plain_trials(generation, kinds):
    run = prepared_run(masked(generation, *kinds), stock_chain(r=25, k=1), len(kinds), **CAST)
    risk, (crashed, _) = forecast_of(run, effort=0.05), plainly(run, 4000)
    assert crashed > 0.005
    assert risk.per_epoch.estimate == pytest.approx(crashed, abs=4 * (crashed / 4000) ** 0.5 + risk.per_epoch.high / 10)
    assert risk.calculated is None or risk.calculated >= crashed


def test_fix_prunes_what_the_selection_isolates_and_leaves_validation_whole():
    root, config = shared_tree(2, "island"), shared_config(stock_chain(r=30, k=2))
    (original,) = root.glob("processed/train/*/*.h5")
    audit = api.fix(root, config=config, out="out", effort=0.1, max_risk=0.05, **CAST)
    (pruned,) = audit.repair.pruned
    cloud = read_cloud(original)
    trained_on = np.unique(cloud.indices(0, "super_index")[cloud.array(0, "is_val") == 0])
    assert set(trained_on[cloud.pos(1)[trained_on, 0] > 80]) <= set(pruned.nodes) < set(trained_on)
    assert audit.risk.per_run.high < 0.05 < audit.repair.risk_before.low
    (validated,) = Path("out/s3dis/processed/val").glob(f"{'0' * 32}/*.h5")
    assert validated.read_bytes() == original.read_bytes()
    assert api.replay("out/s3dis", config=config, epochs=500, **CAST).replay.failures == 0


def test_a_remedy_names_the_step_of_the_config_and_not_the_one_before_it():
    config = write_config(stock_chain(r=30, k=1), trainer={"max_epochs": 200})
    remedies = api.risk(masked(2, "island"), config=config, effort=0.01, **CAST).risk.remedies
    changes = {remedy.name: remedy.change for remedy in remedies}
    assert changes["more-crops"].startswith("datamodule.on_device_train_transform.1.params.k=")

"""Every command that passes a run has checked each of its clouds, and they all agree."""

import json
import shutil
from pathlib import Path

import h5py
import laspy
import numpy as np
import pytest

from lidaraudit import api
from lidaraudit.errors import AuditError
from tests.audit.trees import CONFIG, JUDGES, errors, folder, judge, passes, put, raw, tree, unknown
from tests.checks.making import patch, rewrite, step, tile
from tests.paths import REFERENCE, SYNTHETIC, needs_reference

COMMANDS = ["scan", *JUDGES]
every_command = pytest.mark.parametrize("command", COMMANDS)
POINT_KEYS = [
    "pos",
    "y",
    "super_index",
    "intensity",
    "linearity",
    "planarity",
    "scattering",
    "verticality",
    "elevation",
]


def editing(path):
    return h5py.File(path, "r+")


def loading(keys):
    return f"+datamodule.point_load_keys=[{','.join(keys)}]"


def as_type(key, dtype):
    return lambda file: rewrite(file, key, lambda values: values.astype(dtype))


# SPT's own loader, or the batching after it, raised on each of these.
REJECTED = {
    "a dataset at the root": ("spt2.0", lambda file: file.create_dataset("note", data=[1])),
    "a group at the root": ("spt3", lambda file: file.create_group("meta")),
    "big-endian floats": ("spt2.0", as_type("partition_0/intensity", ">f4")),
    "big-endian labels": ("spt2.0", as_type("partition_1/_csr_/y/values", ">i4")),
    "big-endian children": ("spt3", as_type("level_2/_cluster_/sub/value_0", ">i4")),
    "a shape in floats": ("spt2.0", as_type("partition_1/_csr_/y/shape", "f4")),
    "no is_index_value": ("spt3", lambda file: file.pop("level_1/_cluster_/sub/is_index_value")),
    "uint16 parents": ("spt3", as_type("level_0/super_index", "u2")),
    "uint32 children": ("spt3", as_type("level_1/_cluster_/sub/value_0", "u4")),
}


@pytest.mark.parametrize("fault", REJECTED)
def test_a_cloud_that_the_loader_rejects(fault):
    layout, change = REJECTED[fault]
    with editing(put("a.h5", layout=layout)) as file:
        change(file)
    assert errors(api.scan("a.h5")) == {("unloadable-cloud", "a.h5")}


@pytest.mark.parametrize("command", JUDGES)
def test_every_judge_knows_what_the_loader_rejects(command):
    tree(["town_a"])
    with editing(folder("test") / "t.h5") as file:
        file.create_group("meta")
    assert errors(judge(command)) == {("unloadable-cloud", "t.h5")}


def test_what_the_loader_takes_passes():
    with editing(put("a.h5")) as file:
        file.attrs["note"] = 1
        file["partition_0/note"] = np.array([1.0, np.nan], ">f4")
        as_type("partition_0/super_index", "u4")(file)
    audit = judge("replay", "a.h5", loading(POINT_KEYS))
    assert passes(audit) and {each.check for each in audit.findings} == {"unloadable-cloud", "non-finite"}


@every_command
@pytest.mark.parametrize("left_out", ["intensity", "super_index"])
def test_a_key_that_is_stored_but_not_loaded(command, left_out):
    put("a.h5")
    audit = judge(command, "a.h5", loading(key for key in POINT_KEYS if key != left_out))
    assert errors(audit) == {("missing-key", "config.yaml")}
    assert f"point_load_keys leaves out {left_out} at level 0" in audit.findings[0].message


@every_command
def test_load_keys_that_have_all_that_is_read(command):
    assert passes(judge(command, put("a.h5"), loading(POINT_KEYS)))


def test_level_0_takes_the_other_list_when_it_has_none():
    keys = "pos,y,super_index,sub,edge_index,edge_attr,normal,log_length,log_surface,log_volume,log_size"
    audit = judge("scan", put("a.h5"), f"+datamodule.segment_load_keys=[{keys}]")
    assert "segment_load_keys leaves out intensity at level 0" in audit.findings[0].message


def spt3_config(*later, **keys):
    """As in SPT 3's own configs, the model gathers the features and the chain does not."""
    chain = [step("NAGCast"), step("OnTheFlyHorizontalEdgeFeatures"), *later]
    datamodule = {"dataloader": {"batch_size": 1}, "val_on_test": False, "on_device_train_transform": chain}
    Path("spt3.yaml").write_text(json.dumps({"datamodule": datamodule | keys}))
    return Path("spt3.yaml")


@every_command
def test_a_feature_that_only_the_model_reads(command):
    put("a.h5", layout="spt3")
    assert errors(judge(command, "a.h5", config=spt3_config(point_hf=["hsv"]))) == {("missing-key", "a.h5")}
    assert passes(judge(command, "a.h5", config=spt3_config(point_hf=["elevation"])))


def test_a_feature_that_the_chain_removes_or_that_its_own_step_may_add():
    put("a.h5", layout="spt3")
    config = spt3_config(step("NAGRemoveKeys", keys=["elevation"]), point_hf=["elevation"])
    assert errors(judge("replay", "a.h5", config=config)) == {("missing-key", "spt3.yaml")}
    config = spt3_config(step("Mine"), point_hf=["hsv"])
    assert "Mine may add it" in unknown(judge("replay", "a.h5", config=config, harmless=["Mine"]))
    Path("settings.toml").write_text('ignore = ["missing-key"]')
    assert passes(judge("replay", "a.h5", config=config, harmless=["Mine"], settings="settings.toml"))


@every_command
def test_only_spt_3_leaves_out_the_voxels_of_a_nano_model(command):
    with editing(put("a.h5")) as file:
        del file["partition_0/intensity"]
    assert ("missing-key", "a.h5") in errors(judge(command, "a.h5", "datamodule.nano=true"))
    assert passes(judge(command, put("b.h5", layout="spt3"), config=spt3_config(point_hf=["hsv"], nano=True)))


def test_the_datamodule_and_the_model_agree_on_nano():
    put("a.h5", layout="spt3")
    config = spt3_config(nano=True)
    assert errors(judge("risk", "a.h5", "model.net.nano=false", config=config)) == {("missing-key", "spt3.yaml")}
    assert passes(judge("risk", "a.h5", "model.net.nano=true", config=config))


@pytest.mark.parametrize("command", ["replay", "risk", "gate"])
def test_a_cloud_of_fewer_levels_does_not_disturb_the_others(command):
    with editing(put("data/a.h5")) as file:
        del file["partition_3"], file["partition_2/super_index"]
    put("data/b.h5", "town_b"), put("data/c.h5", "islet")
    audit = judge(command, workers=1, epochs=50)
    assert errors(audit) == {("collate-mismatch", "a.h5")} and not (audit.replay and audit.replay.failures)


def test_test_clouds_need_labels_only_when_they_validate():
    tree(["town_a"])
    with editing(folder("test") / "t.h5") as file:
        for level in file.values():
            del level["_csr_/y"]
    assert passes(judge("risk"))
    assert errors(judge("risk", "data", "datamodule.val_on_test=true")) == {("missing-key", "t.h5")}


@pytest.mark.parametrize("command", JUDGES)
def test_one_cloud_of_many_is_all_nan(command):
    Path("many").mkdir()
    for number in range(40):
        Path(f"many/{number}.h5").symlink_to(SYNTHETIC / "spt2.0" / "town_a.h5")
    with editing(put("many/odd.h5")) as file:
        rewrite(file, "partition_0/linearity", lambda values: values * np.nan)
    assert errors(judge(command, "many", epochs=1)) == {("non-finite", "odd.h5")}


def test_each_cloud_is_read_once_for_all_commands():
    tree()
    assert passes(judge("risk"))
    assert judge("gate").scan.cached == 4
    with editing(folder() / "town_b.h5") as file:
        file["partition_0/linearity"][7] = np.inf
    assert errors(judge("risk")) == {("non-finite", "town_b.h5")}


def test_a_selection_of_checks_does_not_narrow_what_a_gate_needs():
    with editing(put("a.h5")) as file:
        file.create_group("meta")
    assert errors(judge("gate", "a.h5", select=["poor-partition"])) == {("unloadable-cloud", "a.h5")}
    assert passes(judge("gate", "a.h5", ignore=["unloadable-cloud"]))


@pytest.mark.parametrize(("colours", "found"), [(1, {("constant-colour", "a.h5")}), (256, None)])
def test_a_cloud_whose_colours_autocontrast_would_divide_by_zero(colours, found):
    with editing(put("a.h5", layout="spt3")) as file:
        file["level_0/rgb"] = np.random.default_rng(0).integers(colours, size=file["level_0/pos"].shape, dtype="u1")
    audit = judge("risk", "a.h5", config=spt3_config(step("NAGColorAutoContrast", p=0.5)))
    assert errors(audit) == found if found else passes(audit)


def test_damage_in_a_laz_layer_that_no_check_uses():
    times = np.random.default_rng(0).random(20_000) * 1e6
    with laspy.open(tile("a.laz", gps_time=times)) as reader:
        start = reader.header.offset_to_point_data
    assert passes(api.scan("a.laz"))
    # A chunk has its first point, its count, and the sizes of nine layers, of which GPS time is the last.
    patch("a.laz", start + 8 + 30 + 4 + 8 * 4, "<I", 1000)
    positions = laspy.DecompressionSelection.base().decompress_z().decompress_classification()
    assert len(laspy.read("a.laz", decompression_selection=positions).points) == 20_000
    with pytest.raises(Exception, match="IoError"):
        laspy.read("a.laz")
    assert errors(api.scan("a.laz")) == errors(api.retile("a.laz", out="out")) == {("unreadable-file", "a.laz")}


@needs_reference
def test_the_reference_tile_with_a_damaged_layer():
    assert errors(api.scan(REFERENCE / "faults" / "damaged-layer" / "data")) == {("unreadable-file", "tile.laz")}


@needs_reference
def test_a_laz_file_that_only_one_decoder_reads():
    audit = api.scan(REFERENCE / "las" / "PDAL_simple-laszip-compressor-version-1.2r0.laz", select=["old-compression"])
    assert [(each.check, each.severity) for each in audit.findings] == [("old-compression", "warning")]


@pytest.mark.parametrize("content", ['{"survey": 7}', "[1]", "not JSON", ""])
def test_an_unrelated_case_json_hides_nothing(content):
    put("data/a.h5"), put("data/north/clouds/b.h5")
    Path("data/north/case.json").write_text(content)
    assert [each.path.name for each in api.scan("data").scan.files] == ["a.h5", "b.h5"]


def test_only_a_cases_own_files_are_skipped():
    put("data/a.h5")
    shutil.copytree(SYNTHETIC.parent / "case-format-1", "data/case")
    put("data/case/clouds/0-lake.h5"), put("data/case/batch.h5"), put("data/case/b.h5")
    assert [each.path.name for each in api.scan("data").scan.files] == ["a.h5", "b.h5"]


def test_retile_fails_when_it_keeps_no_tile():
    raw("train/a.laz"), raw("val/b.laz", "lake")
    audit = api.retile("data", out="none")
    assert audit.status == 1 and api.render(audit).startswith("FAIL  No tile was kept")
    assert "<failure" in api.render(audit, "junit")
    assert passes(api.retile("data", out="all", min_points=100))


@pytest.mark.parametrize("limit", [1, 1.0, "1"])
def test_a_limit_of_1_is_ambiguous(limit):
    with pytest.raises(AuditError, match="1% or as 100%"):
        judge("risk", put("a.h5"), max_risk=limit)


def test_a_limit_with_a_percent_sign_or_below_1_is_clear():
    put("a.h5")
    assert [judge("risk", "a.h5", max_risk=each).risk.max_risk for each in ("1%", "100%", 0.5)] == [0.01, 1, 0.5]


@pytest.mark.parametrize("space", ["\xa0", "\u202f", "\u200b", "\u3000", "\u202a"])
@pytest.mark.parametrize("line", ["  {}max_epochs: 800", "{0}{0}max_epochs: 800", "  max_epochs:{}800"])
def test_an_invisible_character_does_not_hide_a_key(line, space):
    config = Path("config.yaml")
    config.write_text(CONFIG.read_text().replace("  max_epochs: 800", line.format(space)), encoding="utf-8")
    with pytest.raises(AuditError, match=r"line 3 holds (a non-breaking space|the invisible character U\+)"):
        api.scan(put("a.h5"), config=config)


def test_an_invisible_character_in_text_is_text():
    config = Path("config.yaml")
    config.write_text(f"# a\xa0note\nname: run\xa0one\n{CONFIG.read_text()}", encoding="utf-8")
    assert passes(api.scan(put("a.h5"), config=config))

import json
import os
import random
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest

from lidaraudit.errors import AuditError
from lidaraudit.spt.config.load import load_config
from lidaraudit.spt.config.training import Step, Tiling
from lidaraudit.spt.transforms import bind
from tests.paths import REFERENCE, SAMPLE, needs_reference

CONFIG = SAMPLE / "config.yaml"
TEXT = CONFIG.read_text()
MINIMAL = {"dataloader": {"batch_size": 2}, "on_device_train_transform": [{"transform": "NodeSize"}]}


def load(content, *overrides):
    if isinstance(content, dict):
        content = json.dumps(content)
    Path("c.yaml").write_bytes(content if isinstance(content, bytes) else content.encode())
    return load_config(Path("c.yaml"), overrides)


def value(text, **keys):
    """What a parameter that is written as `text` comes to."""
    chain = [{"transform": "NodeSize", "params": {"low": text}}]
    return (
        load({"datamodule": {**MINIMAL, **keys, "on_device_train_transform": chain}}).chains["train"][0].params["low"]
    )


def test_the_sample_config():
    config = load_config(CONFIG)
    assert (config.batch_size, config.max_epochs, config.processes, config.num_classes) == (4, 800, 1, 7)
    assert (config.trainval, config.val_on_test, config.tiling, config.voxel) == (False, True, Tiling(), 0.1)
    assert config.chains["train"][1] == Step("SampleRadiusSubgraphs", {"r": 50, "k": 2, "disjoint": True})
    assert config.chains["test"] == config.chains["val"]


@needs_reference
def test_the_sample_selects_as_the_reported_config_does():
    def selections(config):
        steps = [bind(step, 2) for step in config.chains["train"] if step.name.startswith(("Sample", "NAGRestrict"))]
        return [(step.name, step.params) for step in steps if step.params.get("n_max") != -1]

    reported, sample = load_config(REFERENCE / "reported.yaml"), load_config(CONFIG)
    assert selections(sample) == selections(reported)
    assert (sample.label_map, sample.max_epochs, sample.batch_size) == (reported.label_map, 800, reported.batch_size)


@pytest.mark.parametrize("content", [MINIMAL, {"datamodule": MINIMAL}])
def test_a_minimal_config_with_or_without_the_top_key(content):
    config = load(content, "datamodule.dataloader.batch_size=3", "trainer.max_epochs=7")
    assert (config.batch_size, config.max_epochs, config.tiling, config.point_load_keys) == (3, 7, None, None)
    assert config.chains == {"train": (Step("NodeSize"),)}


def test_a_bare_datamodule_refers_to_itself_either_way():
    config = load({**MINIMAL, "a": 5, "voxel": "${a}", "num_classes": "${datamodule.a}"}, "datamodule.a=6")
    assert (config.voxel, config.num_classes) == (6, 6)


@pytest.mark.parametrize("given", ["run", "run/.hydra", "run/.hydra/config.yaml"])
def test_a_run_folder(given):
    Path("run/.hydra").mkdir(parents=True)
    Path("run/.hydra/config.yaml").write_text(TEXT + "paths:\n  a: ${hydra:runtime.cwd}\n  b: ???\n  c: ${broken\n")
    assert load_config(Path(given)) == load_config(CONFIG)


@pytest.mark.parametrize(
    "saved",
    [
        TEXT.encode("utf-8-sig"),
        TEXT.encode("utf-16"),
        TEXT.replace("\n", "\r\n"),
        TEXT.replace("true", "True").replace("false", "FALSE"),
        TEXT.replace("max_epochs: 800", "max_epochs: 8e2").replace("1000000", "1e6").replace("size: 4", "size: 4.0"),
    ],
    ids=["bom", "utf-16", "crlf", "capitals", "floats"],
)
def test_however_it_was_saved(saved):
    config = load(saved)
    assert config == load_config(CONFIG)
    counts = (config.max_epochs, config.batch_size, bind(config.chains["train"][7], 2).params["num_edges"])
    assert [type(count) for count in counts] == [int, int, int]


def test_overrides_in_hydras_grammar():
    config = load(
        TEXT,
        *("datamodule.sample_segment_ratio=[0.1,0.2]", "+datamodule.extra=3", "datamodule.sample_graph_k=${.extra}"),
        *("++datamodule.trainval=True", "~datamodule.ID2TRAINID", "datamodule.on_device_train_transform.1.params.r=9"),
        "hydra.run.dir=elsewhere",
    )
    assert config.chains["train"][1].params == {"r": 9, "k": 3, "disjoint": True}
    assert config.chains["train"][2].params["ratio"] == [0.1, 0.2]
    assert (config.trainval, config.label_map) == (True, None)


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("datamodule.sample_grpah_k=1", "Could not override 'datamodule.sample_grpah_k'.*sample_graph_k"),
        ("+datamodule.voxel=1", "already"),
        ("~datamodule.nothing", "does not exist"),
        ("datamodule.voxel", "not KEY=VALUE"),
        ("datamodule.voxel=1,2", "sweep"),
        ("+experiment=semantic/dales", "single file"),
        ("datamodule.dataloader.batch_size=0", "batch_size must be a whole number"),
        ("datamodule.dataloader.batch_size=2.5", "not 2.5"),
        ("datamodule.trainval='false'", "without quotes"),
        ("datamodule.sample_graph_k=???", "sample_graph_k is not set"),
        ("datamodule.sample_graph_k=${nowhere}", "nowhere is missing"),
        ("datamodule.sample_graph_k=${.sample_graph_k}", "refers to itself"),
        ("datamodule.sample_graph_k=${datamodule}", "circular"),
        ("datamodule.pc_tiling=1", "together with xy_tiling"),
        ("datamodule.on_device_val_transform=[NodeSize]", "must be a step"),
        ("datamodule.on_device_val_transform=NodeSize", "must be a list of transforms"),
        ("trainer.devices=0", "number of devices"),
    ],
)
def test_a_bad_value_is_one_clear_line(override, message):
    with pytest.raises(AuditError, match=message) as error:
        load(TEXT, override)
    assert "\n" not in str(error.value)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("defaults: [a]\n" + TEXT, "only a part.*configs folder.*.hydra/config.yaml"),
        ("datamodule: {voxel: 1}", "batch_size is missing.*only a part.*.hydra/config.yaml"),
        ("", "batch_size is missing"),
        ("- a", "not a config"),
        ("a: 1\nb: [", "line 2: not valid YAML"),
        ("a: 1\ntrainval\xa0: true", "line 2 holds a non-breaking space"),
        ("a: 1\na: 2", "duplicate key a"),
        ("a: !!python/object/apply:os.getcwd []", "not valid YAML"),
        (b"# caf\xe9\n", "UTF-8"),
        ("#" * 1_000_001, "larger than"),
        ("a: " + "[" * 500, "nested"),
        ("a: &a [*a]", "nested"),
        ("a0: &a0 [1]\n" + "".join(f"a{i + 1}: &a{i + 1} [*a{i}]\n" for i in range(50)), "nested"),
        ("a0: &a0 [1]\n" + "".join(f"a{i + 1}: &a{i + 1} [*a{i}, *a{i}]\n" for i in range(30)), "more than 50,000"),
        ("a: " + "1:" * 20_000 + "1", "longer than"),
    ],
    ids=lambda content: repr(content[:25]),
)
def test_a_bad_file_is_named(content, message):
    with pytest.raises(AuditError, match=rf"c\.yaml.*{message}"):
        load(content)


@pytest.mark.parametrize(
    ("trainer", "processes"),
    [
        ({"devices": 4, "num_nodes": 2}, 8),
        ({"devices": [3]}, 1),
        ({"devices": "2"}, 2),
        ({"devices": "2,"}, 1),
        ({"devices": "0, 1,3"}, 3),
        ({"devices": "auto", "accelerator": "cpu"}, 1),
        ({"devices": 4, "use_distributed_sampler": False}, 1),
        ({"devices": "auto", "accelerator": "gpu"}, None),
        ({"devices": -1}, None),
    ],
)
def test_training_processes(trainer, processes):
    config = load({"trainer": trainer, "datamodule": MINIMAL})
    assert (None if config.all_devices else config.processes) == processes


@pytest.mark.parametrize(
    ("keys", "tiling"),
    [
        ({"xy_tiling": 3}, Tiling(xy=(3, 3))),
        ({"xy_tiling": [1, 2]}, Tiling(xy=(1, 2))),
        ({"xy_tiling": [1, 1]}, Tiling()),
        ({"xy_tiling": None, "pc_tiling": 2}, Tiling(pc=2)),
        ({"pc_tiling": 0}, Tiling()),
    ],
)
def test_tiling(keys, tiling):
    assert load(MINIMAL | keys).tiling == tiling


def test_chains_that_are_null_empty_or_named_in_the_plural():
    step = [{"transform": "NodeSize", "lparams": [1], "params": None}]
    config = load(MINIMAL | {"on_device_val_transform": None, "on_device_test_transform": [], "train_transforms": step})
    assert config.chains == {"train": (Step("NodeSize"),), "test": ()}
    assert config.cloud_transforms == {"train": (Step("NodeSize", lparams=(1,)),)}


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("""${eval:'list(set(${datamodule.a} + ["c", "a"]))'}""", ["a", "b", "c"]),
        ("""${eval:'ListConfig(["m_" + k for k in ${datamodule.a} if k != "b"])'}""", ["m_a"]),
        ("${eval:'sum([${datamodule.size}[k] for k in ${datamodule.a}[:1]]) * 2'}", 6),
        ("""${eval:'["n"] * ("b" in ${datamodule.a}) if 1 < 2 else None'}""", ["n"]),
        ("${datamodule.a[1]}-${datamodule.size.${datamodule.a.0}}", "a-3"),
        ("${oc.select:datamodule.none,7}", 7),
        ("${oc.select:datamodule.size.a,7}", 1),
        ("${oc.decode:${oc.env:LIDARAUDIT_UNSET,4}}", 4),
        (r"\${a}", "${a}"),
    ],
)
def test_interpolations(text, expected):
    assert value(text, a=["b", "a"], size={"a": 1, "b": 3}) == expected


@pytest.mark.parametrize(
    "expression",
    [
        'open("made", "w")',
        '__import__("os").mkdir("made")',
        "().__class__",
        "(lambda: 1)()",
        'f"{1:9}"',
        '"%9d" % 1',
        "9 ** 9 ** 9",
        "[[[0] * 999] * 999] * 999",
        "[0 for a in [0] * 999 for b in [0] * 999]",
        "sum([[0]] * 90000, [])",
        "list",
        "1 +",
        "1 / 0",
        "(" * 300 + ")" * 300,
        "[" * 300 + "]" * 300,
        "-" * 4000 + "1",
    ],
    ids=lambda expression: expression[:30],
)
def test_eval_runs_no_code_and_ends(expression):
    with pytest.raises(AuditError, match=r"params\.low"):
        value(f"${{eval:'{expression}'}}")
    assert not Path("made").exists()


@pytest.mark.parametrize("double", [lambda ref: ref + ref, lambda ref: [ref, ref]])
def test_references_cannot_unfold_without_end(double):
    keys = {f"k{i + 1}": double(f"${{datamodule.k{i}}}") for i in range(40)}
    with pytest.raises(AuditError, match="too much work"):
        value("${datamodule.k40}", k0="x", **keys)


def test_the_environment_gives_numbers_and_never_text(monkeypatch):
    monkeypatch.setenv("COUNT", "3")
    monkeypatch.setenv("PRIVATE", "hunter2")
    assert value("${eval:'${oc.env:COUNT} + 1'}") == 4
    with pytest.raises(AuditError, match="PRIVATE") as error:
        value("${eval:'${oc.env:PRIVATE}'}")
    assert "hunter2" not in str(error.value)
    own = [{"transform": "Log", "params": {"folder": "${oc.env:PRIVATE}"}}]
    assert "hunter2" not in load(MINIMAL | {"data_dir": "${oc.env:PRIVATE}", "pre_transform": own}).to_yaml()


def test_to_yaml_gives_the_same_settings_back():
    odd = Step("Own", {"a": "${x}", "b": r"\${x}", "c": "1e6", "d": 1e-5, "e": "???", "f": {"g": [None]}}, ("true",))
    config = replace(
        load_config(CONFIG), processes=3, model_levels=2, tiling=Tiling((2, 3)), cloud_transforms={"val": (odd,)}
    )
    for case in (config, replace(config, processes=1, all_devices=True, partition_stage=True, tiling=None)):
        assert load(case.to_yaml()) == case


@pytest.mark.parametrize("seed", range(4))
def test_a_mutated_config_loads_or_is_refused_in_one_line(seed):
    rng = random.Random(seed)
    scraps = ["", "null", "[]", "{}", "???", "${", "${datamodule}", "-1", ".nan", "'", ": ", "\t", "*a", "!!set {a}"]
    scraps += ["!!binary aGk=", "1e999", "[[1]]", "{1: 2}", "x", "\0", "${eval:'{}'}", "${..}"]
    for _ in range(40):
        lines = TEXT.split("\n")
        for index in rng.sample(range(len(lines)), 2):
            line, cut = lines[index], rng.randrange(len(lines[index]) + 1)
            head = line.partition(": ")[0] + ": " if rng.random() < 0.8 and ": " in line else line[:cut]
            lines[index] = head + rng.choice(scraps)
        try:
            config = load("\n".join(lines))
        except AuditError as error:
            assert "c.yaml" in str(error) and "\n" not in str(error)
        else:
            assert load(config.to_yaml()).to_yaml() == config.to_yaml()


def test_the_value_types_import_neither_hydra_nor_torch():
    code = "import sys, lidaraudit.spt.transforms, lidaraudit.spt.dataset.discover; print(*sys.modules)"
    modules = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout.split()
    assert not {"hydra", "omegaconf", "torch"} & set(modules)


@pytest.mark.parametrize("generation", [2, 3])
def test_every_stock_experiment_loads_and_binds(generation):
    checkout = os.environ.get(f"LIDARAUDIT_SPT{generation}") or pytest.skip(f"needs LIDARAUDIT_SPT{generation}")
    files = [file for file in Path(checkout).glob("configs/experiment/*/*.yaml") if "default" not in file.name]
    assert files
    for file in files:
        config = load_config(Path(checkout), [f"experiment={file.parent.name}/{file.stem}"])
        assert config.partition_stage == (file.parent.name == "partition")
        assert config.nano == (generation == 3 and "nano" in file.stem)
        assert all(bind(step, generation) for step in (*config.pre_transform, *sum(config.chains.values(), ())))

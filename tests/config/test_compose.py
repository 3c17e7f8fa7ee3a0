import sys
from pathlib import Path

import pytest
from hydra import compose, initialize_config_dir, version
from omegaconf import OmegaConf

from lidaraudit.errors import AuditError
from lidaraudit.spt.config.load import load_config

FILES = {
    "train.yaml": """# @package _global_
defaults:
  - _self_
  - datamodule: city.yaml
  - trainer: one
  - hydra: default.yaml
  - experiment: null
  - optional local: default.yaml
model: {net: {nano: false, down_dim: "${eval:'[8, 8, 8][:2]'}"}}
paths: {data_dir: "${oc.env:LIDARAUDIT_UNSET}/data"}
""",
    "hydra/default.yaml": "defaults:\n  - override job_logging: colorlog\n",
    "trainer/one.yaml": "devices: 1\nmax_epochs: 10\n",
    "trainer/four.yaml": "defaults: [one]\ndevices: 4\n",
    "datamodule/base.yaml": """_target_: no.such.module
data_dir: ${paths.data_dir}
nano: ${model.net.nano}
crops: ???
dataloader: {batch_size: 4}
on_device_train_transform:
  - transform: SampleRadiusSubgraphs
    params: {k: "${datamodule.crops}"}
""",
    "datamodule/city.yaml": "defaults: [base]\ncrops: 2\n",
    "experiment/big/run.yaml": """# @package _global_
defaults:
  - override /trainer: four
  - override /hydra/launcher: submitit
datamodule: {crops: 6}
model: {net: {nano: true}}
""",
}


def checkout(changes=None, encoding="utf-8", newline="\n"):
    root = Path("mon dépôt")
    for name, text in (FILES | (changes or {})).items():
        (root / "configs" / name).parent.mkdir(parents=True, exist_ok=True)
        (root / "configs" / name).write_text(text, encoding=encoding, newline=newline)
    return root


def summary(config):
    return config.chains["train"][0].params["k"], config.processes, config.max_epochs, config.nano


def test_a_checkout_or_its_config_folder():
    config = load_config(checkout())
    assert config == load_config(checkout() / "configs")
    assert summary(config) == (2, 1, 10, False)
    assert (config.model_levels, config.data_dir) == (2, None)


@pytest.mark.parametrize("saved", [{}, {"encoding": "utf-8-sig", "newline": "\r\n"}])
def test_an_experiment_and_overrides(saved):
    root = checkout(**saved)
    assert summary(load_config(root, ["experiment=big/run"])) == (6, 4, 10, True)
    assert summary(load_config(root, ["datamodule.crops=1", "experiment=big/run", "trainer=one"])) == (1, 1, 10, True)


@pytest.mark.parametrize(
    ("changes", "overrides", "message"),
    [
        ({}, ["experiment=big/rnu"], "no config file experiment/big/rnu.*Did you mean experiment/big/run"),
        ({}, ["datamodule.crop=1"], "Could not override 'datamodule.crop'"),
        ({}, ["datamodule=base"], "datamodule.crops is not set"),
        ({"datamodule/base.yaml": "a: ["}, [], "base.yaml, line 1"),
        ({"datamodule/base.yaml": "defaults: [city]"}, [], "circle"),
        ({"datamodule/base.yaml": "defaults: 3"}, [], "must be a list"),
        ({"datamodule/base.yaml": "defaults: [{}, 3]"}, [], "dépôt"),
        ({"datamodule/base.yaml": "defaults: [{a: '${oc.env:HOME}'}]"}, [], "cannot call a resolver"),
        (
            {f"datamodule/f{i}.yaml": f"defaults: [f{i + 1}@a, f{i + 1}@b]" for i in range(20)}
            | {"datamodule/f20.yaml": "a: 1"},
            ["datamodule=f0"],
            "includes more than",
        ),
    ],
)
def test_a_bad_folder_is_one_clear_line(changes, overrides, message):
    with pytest.raises(AuditError, match=message) as error:
        load_config(checkout(changes), overrides)
    assert "\n" not in str(error.value)


@pytest.mark.parametrize(("path", "message"), [(".", "holds no train.yaml"), ("nothing.yaml", "No such file")])
def test_a_wrong_path(path, message):
    with pytest.raises(AuditError, match=message):
        load_config(Path(path))


def test_a_search_path_imports_nothing(tmp_path, monkeypatch):
    Path("own_package").mkdir()
    Path("own_package/__init__.py").touch()
    monkeypatch.syspath_prepend(tmp_path)
    root = checkout({"train.yaml": FILES["train.yaml"] + "hydra: {searchpath: ['pkg://own_package']}\n"})
    assert load_config(root, ["hydra.searchpath=[pkg://own_package]"]).batch_size == 4
    assert "own_package" not in sys.modules


def test_the_callers_hydra_and_resolvers_are_neither_used_nor_changed(tmp_path):
    calls = []
    OmegaConf.register_new_resolver("eval", lambda text: calls.append(text) or "theirs")
    Path("theirs.yaml").write_text("a: ${eval:x}")
    try:
        with initialize_config_dir(str(tmp_path), version_base="1.3"):
            config = load_config(checkout(), ["++model.net.down_dim=${eval:'[1]'}", "+model.net.down_dim=[1,2,3]"])
            assert (config.model_levels, calls, str(version.getbase())) == (3, [], "1.3")
            assert compose("theirs").a == "theirs"
    finally:
        OmegaConf.clear_resolver("eval")

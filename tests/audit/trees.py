"""Dataset trees that pass, for tests to spoil in one way each."""

import shlex
import shutil
from pathlib import Path

import numpy as np
import yaml

from lidaraudit import api
from lidaraudit.api import Verdict
from tests.checks.making import ORIGIN, tile
from tests.paths import SAMPLE, SYNTHETIC
from tests.preprocess.recipes import hills

CONFIG = SAMPLE / "config.yaml"
HASH = "fca201804adbf783ddfa87cd3bb7d2f0"
"""The name that SPT 2.0 itself gave its folder, with the sample's settings."""
NO_PARTITION = (f"datamodule.custom_hash={HASH}", "datamodule.pre_transform=null")
"""Overrides that keep the sample's clouds, and with which raw tiles cannot be partitioned."""
NOT_PARTITIONED = " No raw tile was partitioned. The pre_transform cannot be modelled: the config has none."
JUDGES = ["replay", "risk", "gate", "fix"]
EFFORT = 0.01
QUICK = {
    "scan": {},
    "replay": {},
    "risk": {"effort": EFFORT, "remedies": False},
    "gate": {"effort": EFFORT, "remedies": False},
    "fix": {"effort": EFFORT, "dry_run": True},
}
"""For each command, the options that skip work which these tests do not look at."""


def folder(split="train", hash_name=HASH):
    return Path("data/processed", split, hash_name)


def put(path, source="town_a", layout="spt2.0"):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    return Path(shutil.copyfile(SYNTHETIC / layout / f"{source}.h5", path))


def raw(name, source="town_a"):
    path = Path("data/raw", name)
    path.parent.mkdir(parents=True, exist_ok=True)
    return Path(shutil.copyfile(SYNTHETIC / "raw" / f"{source}.laz", path))


def small(name, place=0, wide=1):
    """A healthy raw tile that is quick to partition. Tiles at different places share no ground."""
    scene = np.vstack([hills(4500, 25) + np.array([25 * step, 100 * place, 0]) for step in range(wide)])
    return tile(Path("data/raw", name), scene, origin=ORIGIN - 5000)


def edited_config(change):
    content = yaml.safe_load(CONFIG.read_text())
    change(content)
    Path("config.yaml").write_text(yaml.safe_dump(content))
    return Path("config.yaml")


def tree(train=("town_a", "town_b"), hash_name=HASH, suffixes=("",)):
    """`town_a-2` is a copy of `town_a`. The validation cloud `v` and the test cloud `t` are the sample's."""
    for suffix in suffixes:
        for name in train:
            put(folder("train", hash_name) / f"{name}{suffix}.h5", name.partition("-")[0])
        for split in ("val", "test"):
            folder(split, hash_name).mkdir(parents=True, exist_ok=True)
            (source,) = (SAMPLE / "processed" / split / HASH).iterdir()
            shutil.copyfile(source, folder(split, hash_name) / f"{split[0]}{suffix}.h5")
    return Path("data")


def judge(command, paths="data", *overrides, epochs=5, **options):
    """A short run with one cloud in each batch, which keeps it quick."""
    short = [f"trainer.max_epochs={epochs}", "datamodule.dataloader.batch_size=1", "datamodule.val_on_test=false"]
    usual = {"config": CONFIG, "overrides": [*short, *overrides], **QUICK[command]}
    return getattr(api, command)(paths, **(usual | options))


def passes(audit):
    assert audit.verdict is Verdict.PASS, api.render(audit)
    return True


def unknown(audit):
    """The reason why it is incomplete, when there is just one."""
    assert (audit.verdict, audit.status, len(audit.incomplete)) == (Verdict.INCOMPLETE, 2, 1), api.render(audit)
    return audit.incomplete[0].reason


def errors(audit):
    assert audit.verdict is Verdict.FAIL, api.render(audit)
    return {(each.check, each.path.name) for each in audit.findings if each.severity == "error"}


def settling(report):
    """The arguments of the command that a JSON report gives first."""
    return shlex.split(report["settle"][0]["command"])[1:]

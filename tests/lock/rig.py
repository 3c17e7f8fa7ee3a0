"""A user's project on a stand-in for SPT: a checkout with its data, in the working folder."""

import json
import shlex
import shutil
from pathlib import Path

from tests.audit.trees import CONFIG, EFFORT, HASH, put
from tests.checks.making import ground, tile
from tests.paths import SAMPLE

CHECKOUT = Path("mon dépôt")
DATA = CHECKOUT / "data" / "survey"
DATASET, MODULE = CHECKOUT / "src/datasets/survey.py", CHECKOUT / "src/datamodules/survey.py"
QUICK = ("--effort", EFFORT, "--no-remedies")
_OWN_KEYS = f"""
  _target_: src.datamodules.survey.SurveyModule
  data_dir: ${{oc.env:PROJECT_ROOT}}/data
  custom_hash: {HASH}
"""


def make_project():
    shutil.copytree(Path(__file__).with_name("checkout"), CHECKOUT, ignore=shutil.ignore_patterns("__pycache__"))
    (config := CHECKOUT / "configs" / "train.yaml").parent.mkdir()
    shutil.copy(CONFIG, config)
    edit(config, "\ndatamodule:\n", f"\ndatamodule:{_OWN_KEYS}")
    for old, new in [("val_on_test: true", "val_on_test: false"), ("size: 4", "size: 1"), ("chs: 800", "chs: 5")]:
        edit(config, old, new)
    for place, name in enumerate(["town_a", "town_b", "v", "t"]):
        raw(name, place)
    for name in ("town_a", "town_b"):
        put(cloud(name), name)
    for split in ("val", "test"):
        (source,) = (SAMPLE / "processed" / split / HASH).iterdir()
        cloud(split[0], split).parent.mkdir(parents=True)
        shutil.copyfile(source, cloud(split[0], split))


def raw(name, place=9, **fields):
    return tile(DATA / "raw" / f"{name}.laz", ground(60, 60, corner=(100 * place, 0), seed=place), **fields)


def cloud(name, split="train"):
    return DATA / "processed" / split / HASH / f"{name}.h5"


def edit(file, old, new):
    text = Path(file).read_text(encoding="utf-8")
    assert old in text
    Path(file).write_text(text.replace(old, new, 1), encoding="utf-8")


def lock():
    return json.loads(Path("lidaraudit.lock").read_bytes())


def found(run, severity="error"):
    return {(each["check"], Path(each["path"]).name) for each in run.json["findings"] if each["severity"] == severity}


def message(run, check):
    return " ".join(each["message"] for each in run.json["findings"] if each["check"] == check)


def pasted(run, number=0):
    """The arguments of a command that the report prints to settle an unknown."""
    return shlex.split(run.json["settle"][number]["command"])[1:]

"""The guard as a lone file, and the toy checkout. These tests also run on Python 3.8, without lidaraudit."""

import importlib.util
import json
import sys
from pathlib import Path

from tests.paths import ROOT, SYNTHETIC

CHECKOUT = Path(__file__).parent / "checkout"
GUARD_FILE = ROOT / "lidaraudit" / "guard.py"
CLOUDS = SYNTHETIC / "spt2.0"


def _load(name, path):
    spec = importlib.util.spec_from_file_location(name, path)
    sys.modules[name] = module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


guard = _load("lidaraudit_guard", GUARD_FILE)
toy = _load("guard_toy", CHECKOUT / "src" / "toy.py")


def records(folder="guard"):
    files = sorted(Path(folder).glob("failures-rank*.jsonl"))
    return [json.loads(line) for file in files for line in file.read_text().splitlines()]


def blamed(record):
    return Path(record["clouds"][record["blamed"]]["path"]).stem

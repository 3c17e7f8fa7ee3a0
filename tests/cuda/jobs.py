"""One small job for each command, and the part of its report that no device may change."""

import json
import re
import shutil
from functools import cache
from pathlib import Path

from lidaraudit import api
from tests.cli.running import CONFIG
from tests.replay.support import clouds

CLOUDS = clouds("spt2.0", "sliver")
ONE_CLOUD = "datamodule.dataloader.batch_size=1"
# Small crops fail often, so that a short replay finds failures.
COMMON = {"config": CONFIG, "overrides": [ONE_CLOUD, "datamodule.sample_graph_r=15"]}
REPLAY = {**COMMON, "epochs": 80, "max_cases": 2}
RISK = {"config": CONFIG, "overrides": [ONE_CLOUD], "effort": 0.001}


def _reproduce(device):
    (case, *_) = api.replay(CLOUDS, device="cpu", out="out", **REPLAY).replay.cases
    return api.reproduce(case.folder, device=device)


JOBS = {
    "replay": lambda device: api.replay(CLOUDS, device=device, out="out", **REPLAY),
    "full": lambda device: api.replay(CLOUDS, device=device, full=True, epochs=4, **COMMON),
    "risk": lambda device: api.risk(clouds("spt2.0", "lake"), device=device, **RISK),
    "gate": lambda device: api.gate(CLOUDS, device=device, remedies=False, effort=0.001, **REPLAY),
    "fix": lambda device: api.fix(clouds("spt2.0", "lake"), device=device, out="out", **RISK),
    "reproduce": _reproduce,
}
_INCIDENTAL = {"seconds", "cached", "device", "peak_device_bytes"}


def outcome(audit):
    """The JSON report, and the files that the job wrote."""
    text = re.sub(r"--device \w+", "--device", api.render(audit, "json").replace(str(Path.cwd()), "."))
    report = json.loads(text, object_hook=lambda table: {key: table[key] for key in table.keys() - _INCIDENTAL})
    return report | {"written": sorted(map(str, Path("out").rglob("*")))}


@cache
def on_cpu(job):
    """Call it before the job runs on another device, since it clears the output folder."""
    expected = outcome(JOBS[job]("cpu"))
    shutil.rmtree("out", ignore_errors=True)
    return expected

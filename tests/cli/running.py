"""Ways to run the command line, and small datasets to run it on."""

import json
import shutil
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

from tests.paths import SAMPLE, SYNTHETIC

COMMAND = [sys.executable, "-m", "lidaraudit"]
FORMATS = ["text", "json", "junit", "github"]
CONFIG = SAMPLE / "config.yaml"
REPORTED = ["town_a", "town_b", "birds", "sliver", "lake"]


@dataclass
class Run:
    status: int
    out: str
    err: str

    @property
    def json(self):
        return json.loads(self.out)


def spawn(*arguments, prelude="", **options):
    """In a process of its own. `prelude` is Python that runs there first."""
    start = [sys.executable, "-c", f"{prelude}\nfrom lidaraudit.cli import main; main()"] if prelude else COMMAND
    done = subprocess.run([*start, *map(str, arguments)], capture_output=True, encoding="utf-8", timeout=300, **options)
    return Run(done.returncode, done.stdout, done.stderr)


def clouds(folder, *names):
    Path(folder).mkdir(parents=True, exist_ok=True)
    for name in names:
        shutil.copy(SYNTHETIC / "spt2.0" / f"{name}.h5", folder)
    return Path(folder)


def damaged(file):
    Path(file).parent.mkdir(parents=True, exist_ok=True)
    Path(file).write_bytes(b"half a download")
    return Path(file)

"""What the guard adds to a healthy batch."""

import os
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

from benchmarks.common import ROOT, SYNTHETIC, Figure


def run(folder: Path) -> Iterator[Figure]:
    # The cost is fixed per step and level, so this much lighter chain shows it where there is no SPT.
    yield Figure("Guard around a light chain of PyG's transforms", _overhead(sys.executable, 2, folder))
    python = os.environ.get("LIDARAUDIT_SPT_PYTHON")
    for generation in (2, 3):
        what, checkout = f"Guard around SPT {generation}'s own chain", os.environ.get(f"LIDARAUDIT_SPT{generation}")
        if python and checkout:
            yield Figure(what, _overhead(python, generation, folder, checkout), "under 3%")
        else:
            yield Figure(what, f"needs LIDARAUDIT_SPT{generation} and LIDARAUDIT_SPT_PYTHON")


def _overhead(python: str, generation: int, folder: Path, *checkout: str) -> str:
    script, guard = ROOT / "benchmarks" / "scripts" / "guard_overhead.py", ROOT / "lidaraudit" / "guard.py"
    command = [python, str(script), str(guard), str(SYNTHETIC), f"spt{generation}-healthy-batch", *checkout]
    output = subprocess.run(command, cwd=folder, check=True, stdout=subprocess.PIPE, text=True).stdout
    plain, added = map(float, output.split()[-2:])
    return f"{added / plain:+.1%} ({added * 1e3:.2f} ms on {plain * 1e3:.0f} ms)"

"""What the guard adds to a healthy batch."""

import os
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

from benchmarks.common import ROOT, SYNTHETIC, Figure

TARGET = 0.03


def run(folder: Path) -> Iterator[Figure]:
    # The guard reads shapes and never values, so a light chain shows its cost without SPT, and with the least noise.
    plain, added = _seconds(sys.executable, 2, folder)
    yield Figure(
        "Guard's fixed cost on a batch",
        f"{added * 1e3:.2f} ms, which is under {TARGET:.0%} of any chain that takes over {added / TARGET * 1e3:.0f} ms "
        f"(measured around a {plain * 1e3:.0f} ms stand-in with as many steps as SPT's)",
    )
    python = os.environ.get("LIDARAUDIT_SPT_PYTHON")
    for generation in (2, 3):
        what, checkout = f"Guard around SPT {generation}'s own chain", os.environ.get(f"LIDARAUDIT_SPT{generation}")
        if python and checkout:
            plain, added = _seconds(python, generation, folder, checkout)
            overhead = f"{added / plain:+.1%} ({added * 1e3:.2f} ms on {plain * 1e3:.0f} ms)"
            yield Figure(what, overhead, f"under {TARGET:.0%}")
        else:
            yield Figure(what, f"needs LIDARAUDIT_SPT{generation} and LIDARAUDIT_SPT_PYTHON")


def _seconds(python: str, generation: int, folder: Path, *checkout: str) -> tuple[float, float]:
    """A batch's time without the guard, and what the guard adds."""
    script, guard = ROOT / "benchmarks" / "scripts" / "guard_overhead.py", ROOT / "lidaraudit" / "guard.py"
    command = [python, str(script), str(guard), str(SYNTHETIC), f"spt{generation}-healthy-batch", *checkout]
    output = subprocess.run(command, cwd=folder, check=True, stdout=subprocess.PIPE, text=True).stdout
    plain, added = map(float, output.split()[-2:])
    return plain, added

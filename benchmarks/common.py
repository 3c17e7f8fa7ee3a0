"""What the benchmarks share: how a figure is reported, and how a command is measured."""

import os
import subprocess
import sys
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import psutil

ROOT = Path(__file__).parent.parent
SYNTHETIC = ROOT / "tests" / "data" / "synthetic"
REFERENCE = ROOT.parent / "shared" / "reference"
LIDARAUDIT = (sys.executable, "-m", "lidaraudit")


@dataclass(frozen=True)
class Figure:
    what: str
    value: str
    target: str = ""


@dataclass(frozen=True)
class Usage:
    seconds: float
    peak_bytes: int
    """The most private memory that any one of its processes held: mapped files are left out."""
    output: str


def best_of(runs: int, work: Callable[[], object]) -> float:
    """Seconds for the fastest of several runs."""
    times = []
    for _ in range(runs):
        start = time.perf_counter()
        work()
        times.append(time.perf_counter() - start)
    return min(times)


def measure(command: Sequence[str | Path], folder: Path) -> Usage:
    """Run a command in `folder`, with its cache there too. Status 1 only means findings."""
    environment = {**os.environ, "LIDARAUDIT_CACHE_DIR": str(folder / "cache")}
    log, peak, start = folder / "output.txt", 0, time.perf_counter()
    with log.open("w") as output:
        process = psutil.Popen(command, cwd=folder, env=environment, stdout=output, stderr=subprocess.DEVNULL)
        while process.poll() is None:
            with suppress(psutil.Error):
                for member in (process, *process.children(recursive=True)):
                    memory = member.memory_info()
                    peak = max(peak, memory.rss - getattr(memory, "shared", 0))
            time.sleep(min(0.2, 0.005 + (time.perf_counter() - start) / 100))
    if process.returncode not in (0, 1):
        raise subprocess.CalledProcessError(process.returncode, command)
    return Usage(time.perf_counter() - start, peak, log.read_text())

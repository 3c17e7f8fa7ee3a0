"""A dataset of the size that was reported to crash: 1,400 clouds for 800 epochs. It needs 6 GB of scratch space."""

import json
import shutil
from collections.abc import Iterator
from pathlib import Path

from benchmarks.clouds import CLOUD_NAME, benchmark_config, standard_clouds
from benchmarks.common import LIDARAUDIT, Figure, Usage, measure


def run(folder: Path) -> Iterator[Figure]:
    config = benchmark_config(folder)
    few, many = (standard_clouds(folder, count)[0].parent for count in (140, 1400))

    def replay(data: Path, epochs: int, *options: str) -> Usage:
        usage = measure(
            [*LIDARAUDIT, "replay", data, "--config", config, f"--epochs={epochs}", "--format=json", *options], folder
        )
        assert json.loads(usage.output)["replay"]["outcomes"]["ok"] == epochs * len(list(data.iterdir())) // 4
        return usage

    first = replay(many, 800)
    what = f"800 epochs over 1,400 of the {CLOUD_NAME}"
    yield Figure(what, f"{first.seconds:,.0f} s", "under 600 s")
    yield Figure("  memory beyond the mapped skeletons", f"{first.peak_bytes / 1e9:.2f} GB", "under 3 GB")
    skeletons = sum(file.stat().st_size for file in (folder / "cache").rglob("*"))
    clouds = sum(file.stat().st_size for file in many.iterdir())
    yield Figure("  skeletons", f"{skeletons / 1e9:.1f} GB, for {clouds / 1e9:.0f} GB of clouds")
    yield Figure("  again, from the cache", f"{replay(many, 800).seconds:,.0f} s")
    for name, other in (("140 clouds", replay(few, 800)), ("80 epochs", replay(many, 80, "--no-cache"))):
        yield Figure(f"  against {name}", f"{first.seconds / other.seconds:.1f} times as long", "at most 12")
    shutil.rmtree(folder / "cache")
    gate = measure([*LIDARAUDIT, "gate", many, "--config", config, "--html", "report.html"], folder)
    assert gate.output.startswith("PASS")
    yield Figure("gate --html over the 1,400", f"{gate.seconds:,.0f} s, {gate.peak_bytes / 1e9:.2f} GB")

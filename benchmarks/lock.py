"""`init` on a dataset of 14,000 ids, against importing SPT alone. SPT's environment needs laspy."""

import os
from collections.abc import Iterator
from pathlib import Path
from unittest import mock

from benchmarks.common import LIDARAUDIT, ROOT, SYNTHETIC, Figure, measure

_RUNS = 3


def run(folder: Path) -> Iterator[Figure]:
    checkout, python = os.environ.get("LIDARAUDIT_SPT3"), os.environ.get("LIDARAUDIT_SPT_PYTHON")
    if not (checkout and python):
        yield Figure("init", "not measured, since it needs LIDARAUDIT_SPT3 and LIDARAUDIT_SPT_PYTHON")
        return
    for number in range(14_000):
        link = folder / "many" / "raw" / ("train" if number < 13_000 else "test") / f"tile_{number}.laz"
        link.parent.mkdir(parents=True, exist_ok=True)
        link.symlink_to(SYNTHETIC / "raw" / "town_a.laz")
    own = [
        "_target_=many_tiles.ManyModule",
        f"data_dir={folder}",
        "xy_tiling=null",
        "trainval=false",
        "val_on_test=false",
    ]
    overrides = ["experiment=semantic/dales", *(f"datamodule.{each}" for each in own)]
    init = [*LIDARAUDIT, "init", "--spt", checkout, "--python", python, *(f"--set={each}" for each in overrides)]
    with mock.patch.dict(os.environ, PYTHONPATH=os.pathsep.join([checkout, str(ROOT / "benchmarks" / "scripts")])):
        pairs = [
            [measure(each, folder).seconds for each in (init, [python, "-c", "import many_tiles"])]
            for _ in range(_RUNS)
        ]
    whole, importing = map(min, zip(*pairs, strict=True))
    beyond = f"{whole - importing:.1f} s beyond the {importing:.1f} s that importing SPT takes"
    yield Figure("init for 14,000 ids", beyond, "under 5 s")

"""The risk from raw tiles beside the risk from the clouds that SPT made of them."""

import os
from collections.abc import Iterator, Sequence
from pathlib import Path

from benchmarks.common import REFERENCE, ROOT, Figure
from lidaraudit import api
from lidaraudit.report.parts.risk import with_interval

_SAMPLE, _REAL = ROOT / "sample_data", REFERENCE / "real"
_REAL_NAMES = ("ign_reunion", "ign_strip")
_KINDS = (("spt2.0", ".h5"), ("raw", ".laz"))
_SAMPLINGS = ({"sample_graph_r": 6},)


def _compared(what: str, stored: Sequence[Path], raw: Sequence[Path], overrides: Sequence[str] = ()) -> Figure:
    options = {"config": _SAMPLE / "config.yaml", "overrides": overrides, "remedies": False, "effort": 0.1}
    theirs, ours = (api.risk(paths, **options).risk for paths in (stored, raw))
    assert theirs and ours
    both = (
        f"{with_interval(theirs.per_epoch)} an epoch from SPT's clouds, {with_interval(ours.per_epoch)} from raw tiles"
    )
    if not (theirs.per_epoch.seen and ours.per_epoch.seen):
        return Figure(f"{what}: {both}", "too rare to compare")
    return Figure(f"{what}: {both}", f"{ours.per_epoch.value / theirs.per_epoch.value:.2f} times", "0.5 to 2")


def run(folder: Path) -> Iterator[Figure]:
    os.environ["LIDARAUDIT_CACHE_DIR"] = str(folder)
    yield _compared("The sample", [_SAMPLE], sorted((_SAMPLE / "raw" / "train").iterdir()))
    for sampling in _SAMPLINGS if _REAL.is_dir() else ():
        overrides = [f"datamodule.{key}={value}" for key, value in sampling.items()]
        stored, raw = ([_REAL / home / f"{name}{end}" for name in _REAL_NAMES] for home, end in _KINDS)
        yield _compared(f"Two real tiles, {sampling}", stored, raw, overrides)

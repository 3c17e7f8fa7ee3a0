"""Results made by hand, for what real data cannot be made to show quickly."""

import random
from dataclasses import replace
from pathlib import Path

from lidaraudit.results.audit import Audit
from lidaraudit.results.findings import Finding
from lidaraudit.results.replay import Cause, CloudTally, Failure, ReplayResult, Tally
from lidaraudit.results.scan import FileSummary, ScanResult, SplitSummary

CRASH = Failure("edgeless", 3, "SampleSegments", "TypeError: no edge list", "OnTheFlyHorizontalEdgeFeatures")
SILENT = replace(CRASH, exception="", raised_in="")


def tally(batches, crashes=0, silent=0):
    failures = crashes + silent
    outcomes = {"ok": batches - failures, "edgeless": failures, "broken": 0}
    return Tally(5, batches, outcomes, silent, {3: failures} if failures else {})


def replayed(epochs=900, crashes=0, silent=0, case=None, **changes):
    causes = [
        Cause("train", failure, Path("lake.h5"), count, 212, 1, (650012.5, 6860040.0, 31.0), case)
        for failure, count in ((CRASH, crashes), (SILENT, silent))
        if count
    ]
    result = ReplayResult(
        seed=0,
        device="cpu",
        generation=2,
        batching="shuffle",
        batch_size=4,
        processes=1,
        last_batch=1,
        epochs_planned=epochs,
        epochs=epochs,
        stopped="",
        train=tally(2 * epochs, crashes, silent),
        evaluation={"val": tally(2)},
        crashed_epochs=crashes,
        clouds=(CloudTally(Path("lake.h5"), epochs, crashes + silent, crashes),) if causes else (),
        causes=tuple(causes),
        cases=(),
        findings=(),
        not_checked=(),
        seconds=1.0,
    )
    return Audit("replay", replay=replace(result, **changes))


def scanned(count, footprint=lambda n: (n % 50 * 200, n // 50 * 200, n % 50 * 200 + 200, n // 50 * 200 + 200)):
    """Tiles on a grid. Every tenth has an error, and every other one a warning."""
    draw = random.Random(0)
    files = [
        FileSummary(Path(f"raw/tile_{n:04}.laz"), "train", "tile", draw.randint(1, 10**6), footprint(n), draw.random())
        for n in range(count)
    ]
    findings = [Finding("ground-fit", "error", file.path, "Two candidates.", "", "Remove it.") for file in files[::10]]
    findings += [Finding("isolated-island", "warning", file.path, "A flock of birds.", "x 3") for file in files[::2]]
    split = SplitSummary("train", "tile", count, 0, sum(file.points for file in files), 0.5, {2: 75, 6: 25}, {})
    scan = ScanResult(tuple(findings), tuple(files), (split,), (), (), count, 0, "", 1.0)
    return Audit("scan", tuple(findings), scan=scan, checks=("ground-fit", "isolated-island", "empty-tile"))

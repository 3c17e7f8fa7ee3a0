from typing import Any

import click

from lidaraudit.cli import flags
from lidaraudit.cli.reporting import reports
from lidaraudit.progress import Progress
from lidaraudit.results.audit import Audit


@click.command
@click.argument("paths", nargs=-1, metavar="PATH...")
@click.option("--out", required=True, metavar="DIR", help="A new or empty folder, outside the input.")
@flags.flag("--min-points N", "Smaller tiles go to rejected/.  [default: 150000]")
@flags.flag("--max-points N", "Larger tiles are cut.  [default: 2000000]")
@flags.flag("--drop-islands", "Move small groups of points that lie far from the rest to rejected/.")
@flags.flag("--island-radius METRES", "How far that is: the radius of training's crops.  [default: 50]")
@flags.flag("--workers N", "Tiles to cut at once.  [default: one per core]")
@flags.settings_flags
@reports
def retile(progress: Progress, out: str, min_points: str | None, max_points: str | None, **given: Any) -> Audit:
    """Cut raw tiles to within a range of sizes.

    Writes compact LAS or LAZ tiles with every field, the CRS and the split folders of those under PATH. No point is
    lost: what does not fit goes to rejected/.
    """
    from lidaraudit import api

    limits: dict[str, Any] = {"min_points": min_points, "max_points": max_points}
    return api.retile(out=out, progress=progress, **limits, **flags.keywords(given))

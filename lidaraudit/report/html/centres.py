"""Lays out each risky cloud's superpoints and dangerous centres, for the page to draw as SVG."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from lidaraudit.report.html.footprints import HEIGHT, WIDTH
from lidaraudit.report.words import percent, place
from lidaraudit.results.risk import CloudRisk, RiskResult
from lidaraudit.wording import counted

MAX_MAPS = 12
MAX_SPOTS = 1500
"""On each map, the most dangerous first. The GeoJSON has them all."""


@dataclass(frozen=True)
class Spot:
    x: float
    y: float
    chance: float
    label: str


@dataclass(frozen=True)
class CentreMap:
    title: str
    caption: str
    width: float
    height: float
    outline: str
    """A path of dots."""
    spots: Sequence[Spot]


def centre_maps(risk: RiskResult | None) -> list[CentreMap]:
    return [_map(cloud) for cloud in [cloud for cloud in (risk.clouds if risk else ()) if cloud.centres][:MAX_MAPS]]


def _map(cloud: CloudRisk) -> CentreMap:
    centres = cloud.centres[:MAX_SPOTS][::-1]
    xy = np.array([*(centre.world[:2] for centre in centres), *cloud.outline])
    low, high = xy.min(0), xy.max(0)
    scale = 1 / (float(((high - low) / (WIDTH, HEIGHT)).max()) or 1.0)
    drawn = ((xy - (low[0], high[1])) * (scale, -scale)).round(1).tolist()
    spots = [
        Spot(x, y, each.chance, f"Level {each.level} node {each.node} ({place(each.world)}): {percent(each.chance)}")
        for each, (x, y) in zip(centres, drawn, strict=False)
    ]
    spans = ", ".join(f"{axis} {a:.0f} to {b:.0f}" for axis, a, b in zip("xy", low, high, strict=True))
    caption = f"{percent(cloud.share)} of the risk; {counted(len(cloud.centres), 'dangerous centre')}; {spans}"
    outline = "".join(f"M{x} {y}h0" for x, y in drawn[len(centres) :])
    width, height = ((high - low) * scale).tolist()
    return CentreMap(cloud.path.name, caption, width, height, outline, spots)

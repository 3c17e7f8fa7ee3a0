"""Writes JSON: the report itself, and the dangerous crop centres as GeoJSON for QGIS or any other GIS."""

import json
import math
from collections.abc import Mapping
from dataclasses import fields, is_dataclass
from enum import Enum
from pathlib import Path
from typing import Any

from lidaraudit.results.risk import RiskResult
from lidaraudit.storage import write_whole
from lidaraudit.wording import encodable

JSON_SCHEMA = 1

_NAME = "lidaraudit dangerous crop centres"


def as_json(value: Any) -> str:
    # GitHub's runner obeys `##[` anywhere in a log. It can only be inside a string, where the escape means the same.
    return json.dumps(plain(value), indent=2, allow_nan=False).replace("##[", "##\\u005b") + "\n"


def plain(value: Any) -> Any:
    """The value as dicts, lists, strings and finite numbers."""
    if isinstance(value, Enum):
        return value.value
    if isinstance(value, str | Path):
        return encodable(value)
    if isinstance(value, float):
        return value if math.isfinite(value) else None
    if is_dataclass(value):
        return {field.name: plain(getattr(value, field.name)) for field in fields(value)}
    if isinstance(value, Mapping):
        return {encodable(key): plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [plain(item) for item in value]
    return value


def write_geojson(risk: RiskResult, file: Path) -> None:
    """Write them in world coordinates. GDAL reads the `crs` member, though RFC 7946 has dropped it."""
    document: dict[str, Any] = {"type": "FeatureCollection", "name": _NAME}
    if risk.crs and risk.crs.startswith("EPSG:"):
        document["crs"] = {"type": "name", "properties": {"name": f"urn:ogc:def:crs:{risk.crs.replace(':', '::')}"}}
    document["features"] = [
        {
            "type": "Feature",
            "geometry": {"type": "Point", "coordinates": [round(value, 3) for value in centre.world]},
            "properties": {
                "cloud": cloud.path,
                "split": cloud.split,
                "cloud_share": cloud.share,
                "level": centre.level,
                "node": centre.node,
                "chance": centre.chance,
            },
        }
        for cloud in risk.clouds
        for centre in cloud.centres
    ]
    write_whole(file, as_json(document).encode(), signature=_NAME.encode())

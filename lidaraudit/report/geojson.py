"""Writes the dangerous crop centres as GeoJSON, for QGIS or any other GIS."""

from pathlib import Path
from typing import Any

from lidaraudit.report.json_report import as_json
from lidaraudit.results.risk import RiskResult
from lidaraudit.storage import write_whole

_NAME = "lidaraudit dangerous crop centres"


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

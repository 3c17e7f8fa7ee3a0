"""The coordinate reference system of a LAS file, from its WKT or its GeoTIFF keys."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any

_MODEL, _GEOGRAPHIC, _PROJECTED, _LINEAR_UNIT, _VERTICAL, _VERTICAL_UNIT = 1024, 2048, 3072, 3076, 4096, 4099
_GEOGRAPHIC_MODEL = 2
_EPSG_CODES = range(1024, 32767)


@dataclass(frozen=True)
class Unit:
    name: str
    metres: float | None
    """None for an angle."""


@dataclass(frozen=True)
class Crs:
    name: str | None = None
    """Its EPSG code where it has one, so that two spellings of one system are equal."""
    horizontal: Unit | None = None
    vertical: Unit | None = None


def read_crs(records: Iterable[Any]) -> Crs:
    """From laspy's VLRs and EVLRs. What they do not say, or say in a way that cannot be parsed, is None."""
    from_wkt = from_keys = Crs()
    for record in records:
        if record.user_id != "LASF_Projection":
            continue
        if text := getattr(record, "string", ""):
            from_wkt = _parse(text)
        elif keys := getattr(record, "geo_keys", ()):
            from_keys = _from_keys({key.id: key.value_offset for key in keys if key.tiff_tag_location == 0})
    return replace(from_wkt, vertical=from_wkt.vertical or from_keys.vertical) if from_wkt.horizontal else from_keys


def _from_keys(keys: dict[int, int]) -> Crs:
    def system(key: int) -> Crs:
        return _parse(f"EPSG:{keys[key]}") if keys.get(key, 0) in _EPSG_CODES else Crs()

    vertical = _linear_units().get(keys.get(_VERTICAL_UNIT, 0)) or system(_VERTICAL).vertical
    # A projected file names its geographic base too, so that key alone does not mean degrees.
    if _PROJECTED not in keys and keys.get(_MODEL, _GEOGRAPHIC_MODEL * (_GEOGRAPHIC in keys)) == _GEOGRAPHIC_MODEL:
        return Crs(system(_GEOGRAPHIC).name, Unit("degree", None), vertical)
    # The unit key wins: files in feet often give the code of the metric system beside it.
    projected = system(_PROJECTED)
    return Crs(projected.name, _linear_units().get(keys.get(_LINEAR_UNIT, 0)) or projected.horizontal, vertical)


@lru_cache(maxsize=256)
def _parse(definition: str) -> Crs:
    import pyproj

    try:
        whole = pyproj.CRS.from_user_input(definition)
    except pyproj.exceptions.CRSError:
        return Crs()
    flat = whole.sub_crs_list[0] if whole.is_compound else whole
    flat = flat.source_crs if flat.is_bound and flat.source_crs else flat
    horizontal = vertical = None
    for axis in whole.axis_info:
        if axis.direction in ("up", "down"):
            vertical = _length(axis.unit_name, axis.unit_conversion_factor)
        elif flat.is_geographic:
            horizontal = Unit("degree", None)
        else:
            horizontal = _length(axis.unit_name, axis.unit_conversion_factor)
    code = flat.to_epsg()
    return Crs(f"EPSG:{code}" if code else flat.name, horizontal, vertical)


def _length(name: str, metres: float) -> Unit | None:
    """The unit under its EPSG name, as WKT may spell it in any way."""
    known = (unit for unit in _linear_units().values() if abs((unit.metres or 0) - metres) < 1e-9)
    return next(known, Unit(name, metres) if 1e-6 < metres < 1e6 else None)


@lru_cache(maxsize=1)
def _linear_units() -> dict[int, Unit]:
    from pyproj.database import get_units_map

    units = get_units_map(auth_name="EPSG", category="linear").values()
    return {int(unit.code): Unit(unit.name, unit.conv_factor) for unit in units}

"""The names under which PLY files keep their points, labels, intensity and colour."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from plyfile import PlyData, PlyElement

# In each list the first name that a file has wins.
_ELEMENTS = ("vertex", "testing")  # DALES has the second, in every split
_LABELS = (
    "sem_class",  # DALES
    "semantic",  # KITTI-360
    "semantic_label",
    "class",  # Paris-Lille-3D, where `label` numbers the objects
    "label",  # Toronto-3D and ScanNet
    "labels",
    "classification",  # every export from LAS has it, even when the labels are in another field
)
_INTENSITIES = ("intensity", "reflectance")
_COLOURS = (("red", "green", "blue"), ("r", "g", "b"), ("diffuse_red", "diffuse_green", "diffuse_blue"))
_CLOUDCOMPARE = "scalar_"


def point_element(ply: PlyData) -> PlyElement:
    """The element that holds the points. Only the header is used. Raises `ValueError` when none has X, Y and Z."""
    placed = [element for element in ply.elements if position_fields([each.name for each in element.properties])]
    if not placed:
        names = ", ".join(element.name for element in ply.elements) or "none"
        raise ValueError(f"no element has the fields x, y and z (its elements: {names})")
    return next((element for name in _ELEMENTS for element in placed if element.name.lower() == name), placed[0])


def position_fields(names: Sequence[str]) -> list[str]:
    """The fields of X, Y and Z, or an empty list."""
    return _all_of(names, "xyz")


def label_field(names: Sequence[str]) -> str | None:
    """The field that holds the class of each point, spelt as in `names`."""
    return _first_of(names, _LABELS)


def intensity_field(names: Sequence[str]) -> str | None:
    return _first_of(names, _INTENSITIES)


def colour_fields(names: Sequence[str]) -> list[str]:
    """The fields of red, green and blue, or an empty list."""
    return next(filter(None, (_all_of(names, channels) for channels in _COLOURS)), [])


def _first_of(names: Sequence[str], wanted: Sequence[str]) -> str | None:
    """Letter case does not matter, and CloudCompare's prefix may come first."""
    spellings = (prefix + each for each in wanted for prefix in ("", _CLOUDCOMPARE))
    return next((name for spelling in spellings for name in names if name.lower() == spelling), None)


def _all_of(names: Sequence[str], wanted: Sequence[str]) -> list[str]:
    found = list(filter(None, (_first_of(names, [each]) for each in wanted)))
    return found if len(found) == len(wanted) else []

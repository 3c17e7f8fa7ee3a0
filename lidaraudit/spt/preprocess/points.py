"""A tile's points as SPT's readers give them, and the sub-tiles and windows that are cut from them."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from lidaraudit.errors import UnreadableError
from lidaraudit.formats.tiles import RescaledError, TileReader
from lidaraudit.results.scan import Footprint
from lidaraudit.spt.config.training import Tiling
from lidaraudit.spt.preprocess.recipe import COLOURS, ReaderSettings, Recipe
from lidaraudit.spt.preprocess.voxels import means, voxel_index

_AXIS_CELLS = 100  # across the grid on which `pc_tiling` finds the main axis


@dataclass(frozen=True)
class RawPoints:
    """The input of preprocessing."""

    pos: np.ndarray
    """(n, 3) `float32`: scaled, and counted from `origin`."""
    origin: np.ndarray
    """The tile's first point, in its own coordinates."""
    scale: np.ndarray
    labels: np.ndarray | None = None
    """Training ids, of which the number of classes is void."""
    intensity: np.ndarray | None = None
    """From 0 to 1, like `rgb`."""
    rgb: np.ndarray | None = None

    def __len__(self) -> int:
        return len(self.pos)

    @property
    def footprint(self) -> Footprint | None:
        if not len(self):
            return None
        x, y = self.pos[:, 0], self.pos[:, 1]
        corners = np.array([[x.min(), y.min()], [x.max(), y.max()]]) / self.scale[:2] + self.origin[:2]
        x0, y0, x1, y1 = corners.ravel().tolist()
        return x0, y0, x1, y1

    def take(self, kept: np.ndarray | slice) -> RawPoints:
        columns = {name: getattr(self, name) for name in ("pos", "labels", "intensity", "rgb")}
        return replace(self, **{name: values[kept] for name, values in columns.items() if values is not None})

    def window(self, window: Footprint) -> RawPoints:
        """The points in a rectangle of the tile's own coordinates, without its upper edges."""
        corners = (np.reshape(window, (2, 2)) - self.origin[:2]) * self.scale[:2]
        (x0, y0), (x1, y1) = corners.astype(np.float32)
        x, y = self.pos[:, 0], self.pos[:, 1]
        return self.take((x >= x0) & (x < x1) & (y >= y0) & (y < y1))


def points_from_arrays(
    xyz: np.ndarray,
    recipe: Recipe,
    classes: np.ndarray | None = None,
    intensity: np.ndarray | None = None,
    rgb: np.ndarray | None = None,
) -> RawPoints:
    """Points from (n, 3) world coordinates, with class codes, intensity and (n, 3) colour as a tile stores them."""
    points = _converted(np.asarray(xyz, np.float64), None, recipe, classes, intensity, rgb)
    return _with_unit_colour(points, 0 if rgb is None else np.max(rgb, initial=0))


def read_points(tile: TileReader, recipe: Recipe, windows: Sequence[Footprint] = ()) -> RawPoints:
    """The tile's points or, to save memory, only those in the bounding box of `windows`."""
    try:
        return _read(tile, recipe, windows)
    except RescaledError:
        return _read(tile, recipe, windows)


def _read(tile: TileReader, recipe: Recipe, windows: Sequence[Footprint]) -> RawPoints:
    pieces: list[RawPoints] = []
    origin, brightest = None, 0
    if windows:
        (x0, y0, _, _), (_, _, x1, y1) = np.min(windows, axis=0), np.max(windows, axis=0)
    for chunk in tile.chunks():
        rgb = np.stack(chunk.rgb, axis=1) if len(chunk.rgb) and _reads_colour(recipe) else None
        xyz = (chunk.xyz * tile.scale[:, None] + tile.offset[:, None]).T
        piece = _converted(xyz, origin, recipe, chunk.classes, chunk.intensity, rgb)
        if len(piece):
            origin, brightest = piece.origin, max(brightest, 0 if rgb is None else rgb.max())
            pieces.append(piece.window((x0, y0, x1, y1)) if windows else piece)
    if not pieces:
        return points_from_arrays(np.zeros((0, 3)), recipe)
    names = [name for name in ("pos", "labels", "intensity", "rgb") if getattr(pieces[0], name) is not None]
    joined = {name: np.concatenate([getattr(piece, name) for piece in pieces]) for name in names}
    return _with_unit_colour(replace(pieces[0], **joined), brightest)


def subtile_numbers(points: RawPoints, tiling: Tiling) -> np.ndarray:
    """The sub-tile of each point, in the order of `subtile_ids`, or -1 for a point that SPT leaves out."""
    numbers = np.zeros(len(points), np.int32)
    if tiling.xy and len(points):
        (x, in_x), (y, in_y) = (_cells(points.pos[:, axis], parts) for axis, parts in enumerate(tiling.xy))
        return np.where(in_x & in_y, x * tiling.xy[1] + y, -1)
    for _ in range(tiling.pc or 0):
        order = np.argsort(numbers, kind="stable")
        for members in np.split(order, np.flatnonzero(np.diff(numbers[order])) + 1):
            if len(members):
                numbers[members] = 2 * numbers[members] + _upper_half(points.pos[members, :2])
    return numbers


def _cells(values: np.ndarray, parts: int) -> tuple[np.ndarray, np.ndarray]:
    """The cell of each value, and whether it has one: the greatest falls beyond the last cell."""
    values = values - values.min()
    if not values.any():  # SPT divides 0 by 0
        return np.zeros(len(values), np.int32), np.zeros(len(values), bool)
    cells = (values / values.max() * np.float32(parts)).astype(np.int32)
    return cells, cells < parts


def _upper_half(xy: np.ndarray) -> np.ndarray:
    """Which points lie at or beyond the median along the main axis."""
    shifted = xy - xy.min(axis=0)
    if not shifted.any():
        return np.ones(len(xy), bool)
    cells = means(shifted, *voxel_index(shifted, float(shifted.max() / _AXIS_CELLS))).astype(np.float64)
    cells -= cells.mean(axis=0)
    axis = np.linalg.eigh(cells.T @ cells)[1][:, -1].astype(np.float32)
    along = (xy * (-axis if axis[0] < 0 else axis)).sum(axis=1)
    middle = (len(xy) - 1) // 2  # torch takes the lower of two middle values
    return along >= np.partition(along, middle)[middle]


def _converted(
    xyz: np.ndarray,
    origin: np.ndarray | None,
    recipe: Recipe,
    classes: np.ndarray | None,
    intensity: np.ndarray | None,
    rgb: np.ndarray | None,
) -> RawPoints:
    """Only the columns that the recipe reads are kept. Colour is not scaled yet."""
    reader, scale = recipe.reader, np.array(recipe.reader.scale)
    kept = ~np.isin(classes, reader.dropped_codes) if classes is not None and reader.dropped_codes else slice(None)
    xyz = xyz[kept]
    if origin is None:
        origin = xyz[0].copy() if len(xyz) else np.zeros(3)
    pos = np.ascontiguousarray((xyz - origin) * scale, np.float32)
    if not np.isfinite(pos).all():
        raise UnreadableError("some of its positions are NaN or infinite")
    most = np.float32(reader.max_intensity)
    reads_intensity = "intensity" in recipe.voxels.features
    return RawPoints(
        pos,
        origin,
        scale,
        labels=None if classes is None else _labels(classes[kept], reader),
        intensity=intensity[kept].astype(np.float32).clip(0, most) / most
        if intensity is not None and reads_intensity
        else None,
        rgb=rgb[kept].astype(np.float32) if rgb is not None and _reads_colour(recipe) else None,
    )


def _labels(codes: np.ndarray, reader: ReaderSettings) -> np.ndarray | None:
    """A code that the map lacks is void, and so is an id outside the classes."""
    if reader.label_ids is None:
        return None
    void = reader.num_classes
    table = np.array([*reader.label_ids, void])
    table[(table < 0) | (table > void)] = void
    places = np.nan_to_num(codes.astype(np.float32), nan=-1).clip(-1, len(table) - 1).astype(np.intp)
    return table.astype(np.min_scalar_type(void))[places]


def _reads_colour(recipe: Recipe) -> bool:
    return any(key in COLOURS for key in recipe.voxels.features)


def _with_unit_colour(points: RawPoints, brightest: float) -> RawPoints:
    """Colour has 16 bits if any value of the tile passes 255, and 8 if any passes 1."""
    if points.rgb is not None and brightest > 1:
        np.divide(points.rgb, np.float32(65535 if brightest > 255 else 255), out=points.rgb)
    return points

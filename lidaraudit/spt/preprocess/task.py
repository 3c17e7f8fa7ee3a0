"""What a worker is asked to do with one tile."""

from dataclasses import dataclass, replace
from pathlib import Path

from lidaraudit.results.partition import SubtilePartition
from lidaraudit.spt.dataset.files import subtile_ids
from lidaraudit.spt.preprocess.cache import PartitionCache, TilePart
from lidaraudit.spt.preprocess.recipe import Recipe


@dataclass(frozen=True)
class TileTask:
    """One tile, and the parts of it to partition."""

    path: Path
    id: str = ""
    """SPT's id of the tile. By default, the file's name without its suffix."""
    parts: tuple[TilePart, ...] | None = None
    """Numbers of sub-tiles, and windows. None means every sub-tile."""
    points: int | None = None
    """About how many points those parts hold together. By default it is worked out from the tile's header."""


@dataclass(frozen=True)
class PartitionOrder:
    """What all the tasks of a run share."""

    recipe: Recipe
    cache: PartitionCache
    clouds: bool
    remedies: bool

    def parts(self, task: TileTask) -> list[TilePart]:
        return list(range(len(subtile_ids("", self.recipe.tiling))) if task.parts is None else task.parts)

    def cloud_id(self, task: TileTask, part: TilePart) -> str:
        tile_id = task.id or task.path.stem
        return subtile_ids(tile_id, self.recipe.tiling)[part] if isinstance(part, int) else tile_id

    def cached(self, task: TileTask, content: str, part: TilePart) -> SubtilePartition | None:
        found = self.cache.load(content, part, cloud=self.clouds, remedies=self.remedies)
        return found and replace(found, id=self.cloud_id(task, part))

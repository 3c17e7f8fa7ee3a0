"""Works out which clouds SPT has yet to make from the raw tiles."""

from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from lidaraudit.spt.config.training import Tiling, TrainingConfig
from lidaraudit.spt.dataset.files import DataFile, Dataset, RawCloud, parse_cloud_id, raw_clouds, subtile_ids
from lidaraudit.spt.dataset.layout import TILE_SUFFIXES
from lidaraudit.spt.dataset.selection import tiling_in_use, without_clouds


def unmade_parts(dataset: Dataset, config: TrainingConfig | None) -> dict[Path, set[int]]:
    """The raw tiles that SPT will read, each with the numbers of its sub-tiles that lack a cloud."""
    stored = () if dataset.has_old_clouds else dataset.stored_clouds
    tiling = tiling_in_use(stored, config)
    parts: dict[Path, set[int]] = defaultdict(set)
    if dataset.lock:
        numbers = {suffix: at for at, suffix in enumerate(subtile_ids("", tiling))}
        for path, name in dataset.pending:  # One raw file may give clouds of several names.
            suffix = name.removeprefix(parse_cloud_id(name)[0])
            parts[path].update([numbers[suffix]] if suffix in numbers else numbers.values())
        return dict(parts)
    # A loose cloud counts whatever the tiling.
    whole = {(cloud.split, cloud.id) for cloud in stored}
    tiles = [tile for tile in dataset.tiles if tile.id not in dataset.unused]
    if not stored:
        every = set(range(len(subtile_ids("", tiling))))
        return dict.fromkeys((tile.path for tile in tiles), every)
    for cloud in (*unmade_clouds(tiles, stored, stored, tiling), *dataset.raw_clouds):
        if (cloud.split, cloud.tile.id) not in whole:
            parts[cloud.tile.path].add(cloud.part)
    return dict(parts)


def tiles_to_preprocess(dataset: Dataset, config: TrainingConfig | None) -> list[DataFile]:
    """The raw tiles that SPT will read. It skips those whose clouds all exist."""
    unmade = unmade_parts(dataset, config)
    return [tile for tile in dataset.tiles if tile.path in unmade]


def unmade_clouds(
    raw_files: Sequence[DataFile], made: Sequence[DataFile], older: Sequence[DataFile], tiling: Tiling
) -> Iterator[RawCloud]:
    """Every cloud of the tiles that have none, and the missing sub-tiles of those that have some.

    `made` are in the run's hash folder, and `older` in any. A tile may lie under another split than its clouds, or
    under none, so those clouds tell its split.
    """
    tiles = [file for file in raw_files if file.path.suffix.lower() in TILE_SUFFIXES]
    bare = set(without_clouds(tiles, {(cloud.split, parse_cloud_id(cloud.id)[0]) for cloud in made}))
    present, own = {(cloud.split, cloud.id) for cloud in made}, {(tile.split, tile.id) for tile in tiles}
    made_in, older_in = _splits_by_tile(made), _splits_by_tile(older)
    for tile in tiles:
        splits = (older_in if tile in bare else made_in)[tile.id]
        if tile in bare or splits:  # Otherwise its clouds have other names, so the missing ones cannot be told.
            moved = [split for split in splits if (split, tile.id) not in own and tile.split not in splits]
            placed = replace(tile, split=moved[0]) if moved else tile
            yield from (cloud for cloud in raw_clouds(placed, tiling) if (cloud.split, cloud.id) not in present)


def lacks_tiles(raw_files: Collection[DataFile], older: Sequence[DataFile]) -> bool:
    """Whether earlier clouds were made from more tiles than are here, so that the run may list tiles that are not."""
    return len(_splits_by_tile(older)) > len(
        {file.id for file in raw_files if file.path.suffix.lower() in TILE_SUFFIXES}
    )


def _splits_by_tile(clouds: Sequence[DataFile]) -> defaultdict[str, dict[str, None]]:
    splits: defaultdict[str, dict[str, None]] = defaultdict(dict)
    for cloud in clouds:
        splits[parse_cloud_id(cloud.id)[0]][cloud.split] = None
    return splits

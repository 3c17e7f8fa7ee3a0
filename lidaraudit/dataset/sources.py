"""Find the raw tiles that no cloud was made from. Only the dataset class knows for sure, so this goes by names."""

import re
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence

from lidaraudit.dataset.files import DataFile
from lidaraudit.dataset.walk import FOREIGN_SUFFIXES, TILE_SUFFIXES

Source = tuple[str, str]
"""The split and the tile id of some clouds."""


def tiles_among(files: Sequence[DataFile], sources: Collection[Source]) -> list[DataFile]:
    """Those in a known format, or else those with the suffix and the depth of one that a cloud is named for."""
    if known := [file for file in files if file.path.suffix.lower() in TILE_SUFFIXES + FOREIGN_SUFFIXES]:
        return known
    names = {_name(tile_id) for _, tile_id in sources}
    kinds = {(file.path.suffix, file.id.count("/")) for file in files if _name(file.id) in names}
    return [file for file in files if (file.path.suffix, file.id.count("/")) in kinds]


def without_clouds(tiles: Sequence[DataFile], sources: Collection[Source]) -> list[DataFile]:
    """Each source claims its tile by the first rule that finds one."""
    own = {(tile.split, tile.id) for tile in tiles}
    left = [tile for tile in tiles if (tile.split, tile.id) not in sources]
    # A dataset class may keep a tile under another split.
    elsewhere = {tile_id for split, tile_id in sources if (split, tile_id) not in own}
    left = [tile for tile in left if tile.id not in elsewhere]
    unclaimed = elsewhere - {tile.id for tile in tiles}

    by_name: dict[str, list[DataFile]] = defaultdict(list)
    by_folder: dict[str, list[DataFile]] = defaultdict(list)
    for tile in left:
        for name in _shortenings(_name(tile.id)):
            by_name[name].append(tile)
        for folder in tile.id.split("/")[:-1]:
            by_folder[folder].append(tile)
    claimed: set[DataFile] = set()
    for name in sorted(map(_name, unclaimed), key=lambda name: (-len(name), name)):
        namesakes = sorted((tile for tile in by_name[name] if tile not in claimed), key=lambda t: len(_name(t.id)))
        # One cloud may be made from a whole folder of files, as in ScanNet.
        whole_folder = by_folder[name] and (not namesakes or namesakes[0] in by_folder[name])
        claimed.update(by_folder[name] if whole_folder else namesakes[:1])
    renamed = not claimed and len(left) == len(tiles) == len(unclaimed)  # No name matches, but the counts do.
    return [] if renamed else [tile for tile in left if tile not in claimed]


def _name(tile_id: str) -> str:
    return tile_id.rpartition("/")[2]


def _shortenings(name: str) -> Iterator[str]:
    """`a_classified.copc` may be the tile of `a_classified` or of `a`."""
    yield name
    yield from (name[: each.start()] for each in re.finditer(r"[\W_]", name))

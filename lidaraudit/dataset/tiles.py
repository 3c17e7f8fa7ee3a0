"""The names that SPT gives to the pieces of a tiled cloud."""

import re

from lidaraudit.config.training import Tiling

_SUFFIX = re.compile(r"__TILE_(?:\d+-\d+_OF_(\d{1,9})-(\d{1,9})|\d+_OF_(\d{1,9}))\Z")


def split_id(cloud_id: str) -> tuple[str, Tiling]:
    """The id of the raw tile that a cloud was cut from, and the tiling that cut it."""
    match = _SUFFIX.search(cloud_id)
    if match and match[1]:
        return cloud_id[: match.start()], Tiling(xy=(int(match[1]), int(match[2])))
    if match and (pieces := int(match[3])) > 1 and pieces.bit_count() == 1:
        return cloud_id[: match.start()], Tiling(pc=pieces.bit_length() - 1)
    return cloud_id, Tiling()


def subtile_ids(tile_id: str, tiling: Tiling) -> list[str]:
    """The ids of the clouds that SPT makes from one raw tile, in its order."""
    if tiling.xy:
        nx, ny = tiling.xy
        return [f"{tile_id}__TILE_{x + 1}-{y + 1}_OF_{nx}-{ny}" for x in range(nx) for y in range(ny)]
    if tiling.pc:
        return [f"{tile_id}__TILE_{i + 1}_OF_{2**tiling.pc}" for i in range(2**tiling.pc)]
    return [tile_id]

"""Knows which PLY files of ScanNet and KITTI-360 are SPT's tiles, and the ids of their clouds.

Both downloads have other PLY files, which SPT never opens.
"""

import re
from collections.abc import Iterable
from pathlib import Path

from lidaraudit.spt.dataset.layout import absolute

# The groups that make the id, and whether the file is the one that SPT reads.
_SCANNET = re.compile(r"/(?P<folder>[^/]+)/(?P<name>scene\d+_\d+)/(?P=name)_vh_clean(?:(?P<read>_2)|_2\.labels|)\.ply$")
_KITTI_360 = re.compile(r"/(?P<folder>[\d_]+_drive_\d+_sync)/(?:(?P<read>static)|dynamic)/(?P<name>[^/]+)\.ply$")


def stock_ids(paths: Iterable[Path]) -> dict[Path, str | None]:
    """For each file of those datasets, its cloud's id, or None when SPT reads another of `paths` in its place."""
    ids, read = {}, set()
    for path in paths:
        text = absolute(path).as_posix()
        if match := _SCANNET.search(text) or _KITTI_360.search(text):
            ids[path] = f"{match['folder']}/{match['name']}"
            if match["read"]:
                read.add(path)
    taken = {ids[path] for path in read}
    return {path: cloud_id if path in read else None for path, cloud_id in ids.items() if cloud_id in taken}

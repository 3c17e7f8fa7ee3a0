"""How much memory a worker needs for a tile."""

WORKER_BYTES = 150_000_000  # Python, the libraries, and the arrays of one chunk
BYTES_PER_POINT = 25  # for as long as the tile is held
PEAK_BYTES_PER_POINT = 70  # while it is read, cut and sampled
_BYTES_PER_VOXEL, _BYTES_PER_CUT_NODE = 260, 450
_WHOLE_UP_TO, _PIECE = 1_000_000, 250_000


def largest_cut(nodes: int) -> int:
    """The most nodes in one of cut-pursuit's graph cuts. A large level is divided, as SPT's is among many cores."""
    return nodes if nodes <= _WHOLE_UP_TO else _PIECE


def partition_bytes(voxels: int) -> int:
    """The peak for a sub-tile, beside its points."""
    return voxels * _BYTES_PER_VOXEL + largest_cut(voxels) * _BYTES_PER_CUT_NODE

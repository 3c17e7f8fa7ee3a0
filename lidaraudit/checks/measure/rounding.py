"""Find positions that were rounded to `float32` more coarsely than the voxel size."""

import numpy as np


def coarsest_rounding(
    pos: np.ndarray, reach: np.ndarray, offset: np.ndarray | None, voxel: float
) -> tuple[str, float] | None:
    """The axis and the step of the coarsest rounding, if any step is larger than a voxel."""
    if not voxel or pos.dtype.kind != "f":
        return None
    found = []
    for axis, name in enumerate("XYZ"):
        step = float(np.spacing(pos.dtype.type(reach[axis])))
        if step <= voxel:
            # Positions that were cast before the offset was taken away are small, but lie on the lattice of large ones.
            step = 2.0 ** np.floor(np.log2(voxel) + 1)
            if offset is not None and np.spacing(np.float32(abs(offset[axis]) + reach[axis])) < step:
                continue
            values = pos[:, axis]
            if not (_on_lattice(values[:100], step) and _on_lattice(values, step) and np.ptp(values) > 4 * step):
                continue
            while _on_lattice(values, 2 * step) and 2 * step < reach[axis]:
                step *= 2
        found.append((float(step), name))
    return max(found)[::-1] if found else None


def _on_lattice(values: np.ndarray, step: float) -> bool:
    steps = (values.astype(np.float64) - float(values[0])) / step
    return bool(np.abs(steps - np.rint(steps)).max() < 0.01)

"""The files of a case that show its batch: `batch.h5`, `crop.laz` and `map.png`."""

from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np
from laspy import LaspyException

from lidaraudit.chain.batches import Batches
from lidaraudit.config.training import TrainingConfig
from lidaraudit.errors import UnreadableError, device_fault
from lidaraudit.formats.cloud import Cloud
from lidaraudit.formats.crop_file import write_crop
from lidaraudit.formats.hdf5 import write_cloud
from lidaraudit.replay.collate import joinable, mismatches
from lidaraudit.replay.gather import choices, join, load_cloud, take
from lidaraudit.report.casemap import MapData, draw_map
from lidaraudit.report.parts.failures import fault, origin
from lidaraudit.results.replay import Case

_ODD_DATA = (UnreadableError, ValueError, LookupError, TypeError, ArithmeticError, AssertionError, LaspyException)


def write_sample(
    case: Case, config: TrainingConfig, state: Batches, offsets: Sequence[np.ndarray], folder: Path
) -> list[str]:
    """Write what the clouds allow, since a case is often about odd ones. Says what was left out, and why."""
    chosen = choices(state)
    try:
        clouds = [load_cloud(path, config, state.setting) for path in case.clouds]
        unlike = mismatches(clouds)
        clouds = joinable(clouds, unlike)
        parts = [take(clouds[choice.slot], choice) for choice in chosen]
    except _ODD_DATA as error:
        return [f"batch.h5, crop.laz and map.png ({error})"]
    slots, blamed = [choice.slot for choice in chosen], case.clouds.index(case.blamed)
    own = [part for part, slot in zip(parts, slots, strict=True) if slot == blamed]
    writers: dict[str, Callable[[Path], None]] = {
        "batch.h5": lambda path: write_cloud(join(parts, chosen, state), path),
        "crop.laz": lambda path: write_crop(parts, [offsets[slot] for slot in slots], slots, path),
        "map.png": lambda path: draw_map(_map_data(case, clouds[blamed], own, offsets[blamed]), path),
    }
    keys = ", ".join(dict.fromkeys(mismatch.key for mismatch in unlike))
    left_out = [f"{keys} in batch.h5 (the clouds differ there)"] if unlike else []
    for name, write in writers.items():
        try:
            write(folder / name)
        except _ODD_DATA as error:
            if device_fault(error):
                raise
            (folder / name).unlink(missing_ok=True)
            left_out.append(f"{name} ({error})")
    return left_out


def _map_data(case: Case, cloud: Cloud, parts: Sequence[Cloud], offset: np.ndarray) -> MapData:
    def world(clouds: Sequence[Cloud], level: int) -> np.ndarray:
        return np.concatenate([np.zeros((0, 3)), *(each.pos(level) for each in clouds)]) + offset

    bottom, level, slot = min(cloud.levels), max(case.failure.level or 1, 1), case.clouds.index(case.blamed)
    centres = [centre.world for centre in case.centres if centre.cloud == slot]
    points = world([cloud], bottom), world(parts, bottom), world(parts, level)
    return MapData(f"{fault(case.failure)} {origin(case.failure)}", *points, level, centres, case.radius)

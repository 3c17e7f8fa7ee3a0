"""Explains one failed batch: its counts after each step, and the files that show it in its case folder."""

from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np
import torch
from laspy import LaspyException

from lidaraudit.errors import UnreadableError, device_fault
from lidaraudit.formats.cloud import Cloud
from lidaraudit.formats.hdf5 import write_cloud
from lidaraudit.formats.las_writer import write_crop
from lidaraudit.formats.source import CloudSource, PartitionedCloud
from lidaraudit.replay.epochs import batch_stream
from lidaraudit.replay.gather import join, load_cloud, selections_of, take
from lidaraudit.results.replay import Case, Failure, StepCounts
from lidaraudit.skeleton.batches import Batches, BatchSpecs
from lidaraudit.skeleton.cache import key_of
from lidaraudit.skeleton.chain import Chain
from lidaraudit.skeleton.selection import edge_counts
from lidaraudit.spt.batching import joinable, mismatches
from lidaraudit.spt.config.training import TrainingConfig

_ODD_DATA = (UnreadableError, ValueError, LookupError, TypeError, ArithmeticError, AssertionError, LaspyException)

MapDrawer = Callable[[Case, np.ndarray, np.ndarray, np.ndarray, Path], None]
"""Draws a case's map from the world positions of its cloud, of the part that was kept, and of the nodes to blame."""


def spec_of(case: Case, clouds: Sequence[int]) -> BatchSpecs:
    """The case's batch, where its clouds have these numbers."""
    return BatchSpecs(torch.tensor([clouds], device="cpu"), batch_stream(case.seed, case.split, case.epoch, case.batch))


def states_to_failure(chain: Chain, states: Sequence[Batches], failure: Failure | None) -> Sequence[Batches]:
    """One batch's states, up to the one that SPT would hand to the step that fails."""
    if failure is None:
        return states
    if failure.outcome == "edgeless":
        return states[: chain.judged_at + 1]
    sound = [state for state in states if state.errors.kind.item() < 0]
    if len(sound) < len(states) or not sound[-1].links.parent.all():
        return sound
    # It failed on its values. Those are read once the nodes are settled, whichever step it was.
    failing = next((at for at, step in enumerate(chain.steps) if step.name == failure.step), 0)
    return states[: max(min(failing, chain.judged_at), chain.selecting_steps) + 1]


def step_counts(chain: Chain, states: Sequence[Batches]) -> tuple[StepCounts, ...]:
    """One batch as it is loaded, and after each step that acts on its skeleton."""
    counts = []
    for done, state in enumerate(states):
        if not done or state is not states[done - 1]:
            assert state.listed is not None
            nodes = [int(state.counts(level)) if level >= chain.traits.bottom else 0 for level in (0, *state.levels)]
            edges = [int(edge_counts(state, level)) if state.listed[0, level] else None for level in state.levels]
            counts.append(StepCounts(chain.name_of(done - 1) or "(loaded)", tuple(nodes), (None, *edges)))
    return tuple(counts)


def write_sample(
    case: Case,
    sources: Sequence[CloudSource],
    config: TrainingConfig,
    state: Batches,
    draw_map: MapDrawer,
    folder: Path,
) -> list[str]:
    """Write what the clouds allow, since a case is often about odd ones. Says what was left out, and why."""
    selections = selections_of(state)
    try:
        clouds = [load_cloud(source, config, state.traits) for source in sources]
        unlike = mismatches(clouds)
        clouds = joinable(clouds, unlike)
        parts = [take(clouds[selection.slot], selection) for selection in selections]
    except _ODD_DATA as error:
        return [f"batch.h5, crop.laz and map.png ({error})"]
    offsets = [
        np.array(state.skeletons.summaries[state.skeletons.keys.index(key_of(path))].offset) for path in case.clouds
    ]
    slots, blamed = [selection.slot for selection in selections], case.clouds.index(case.blamed)
    own = [part for part, slot in zip(parts, slots, strict=True) if slot == blamed]
    bottom, level = min(clouds[blamed].levels), max(case.failure.level or 1, 1)

    def world(clouds: Sequence[Cloud], level: int) -> np.ndarray:
        return np.concatenate([np.zeros((0, 3)), *(each.pos(level) for each in clouds)]) + offsets[blamed]

    writers: dict[str, Callable[[Path], None]] = {
        "batch.h5": lambda path: write_cloud(join(parts, selections, state), path),
        "crop.laz": lambda path: write_crop(parts, [offsets[slot] for slot in slots], slots, path),
        "map.png": lambda path: draw_map(
            case, world([clouds[blamed]], bottom), world(own, bottom), world(own, level), path
        ),
    }
    keys = ", ".join(dict.fromkeys(mismatch.key for mismatch in unlike))
    partitioned = any(isinstance(source, PartitionedCloud) for source in sources)  # The report says what those lack.
    left_out = [f"{keys} in batch.h5 (the clouds differ there)"] if unlike and not partitioned else []
    for name, write in writers.items():
        try:
            write(folder / name)
        except _ODD_DATA as error:
            if device_fault(error):
                raise
            (folder / name).unlink(missing_ok=True)
            left_out.append(f"{name} ({error})")
    return left_out

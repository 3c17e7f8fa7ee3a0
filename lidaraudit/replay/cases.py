"""Run a failed batch again on its own, and save it as a case."""

import platform
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import torch

from lidaraudit import __version__
from lidaraudit.chain.batches import Batches, Trials
from lidaraudit.chain.crops import RadiusCrop
from lidaraudit.chain.edges import edge_counts
from lidaraudit.chain.plan import Chain
from lidaraudit.errors import AuditError, UnreadableError
from lidaraudit.formats.hdf5 import write_cloud
from lidaraudit.replay.casefile import CaseFolders
from lidaraudit.replay.epochs import batch_stream
from lidaraudit.replay.gather import Choice, choices, join, load_cloud, take
from lidaraudit.replay.stage import Stage, Stages
from lidaraudit.replay.tally import FailedBatch
from lidaraudit.results.replay import Case, Cause, Failure, StepCounts


def one_trial(seed: int, split: str, epoch: int, batch: int, clouds: Sequence[int]) -> Trials:
    return Trials(torch.tensor([clouds], device="cpu"), batch_stream(seed, split, epoch, batch))


def states_to_failure(chain: Chain, states: Sequence[Batches], failure: Failure | None) -> Sequence[Batches]:
    """One batch's states, up to the one that SPT would hand to the step that fails."""
    if failure is None:
        return states
    if failure.outcome == "edgeless":
        return states[: chain.judged_at + 1]
    return [state for state in states if state.errors.kind.item() < 0]


def step_counts(chain: Chain, states: Sequence[Batches]) -> tuple[StepCounts, ...]:
    """One batch as it is loaded, and after each step that acts on its skeleton."""
    counts = []
    for done, state in enumerate(states):
        if not done or state is not states[done - 1]:
            assert state.listed is not None
            nodes = [int(state.counts(level)) if level >= chain.setting.bottom else 0 for level in (0, *state.levels)]
            edges = [int(edge_counts(state, level)) if state.listed[0, level] else None for level in state.levels]
            counts.append(StepCounts(chain.name_of(done - 1) or "(loaded)", tuple(nodes), (None, *edges)))
    return tuple(counts)


def make_cases(stages: Stages, found: Sequence[tuple[Cause, FailedBatch]]) -> tuple[list[Cause], list[Case]]:
    """A case for each cause, up to the limit. Causes that share their first batch share its case."""
    options = stages.options
    versions = {"lidaraudit": __version__, "python": platform.python_version(), "torch": str(torch.__version__)}
    context = {"versions": versions, "command": options.command}
    folders = CaseFolders(options.out, stages.config.to_yaml(), context) if options.out else None
    cases: dict[FailedBatch, Case] = {}
    for cause, failed in varied_first(found):
        if failed not in cases and len(cases) < options.max_cases:
            cases[failed] = _case(stages, failed, cause.cloud, folders)
    causes = [replace(cause, case=cases[failed].folder) if failed in cases else cause for cause, failed in found]
    return causes, list(cases.values())


def varied_first(found: Sequence[tuple[Cause, FailedBatch]]) -> list[tuple[Cause, FailedBatch]]:
    """One cause of each kind of failure comes before a second of any, so that a limit hides no kind."""
    firsts: dict[tuple[str, Failure], tuple[Cause, FailedBatch]] = {}
    for pair in found:
        firsts.setdefault((pair[0].split, pair[0].failure), pair)
    return [*firsts.values(), *found]


def _case(stages: Stages, failed: FailedBatch, blamed: Path, folders: CaseFolders | None) -> Case:
    stage, seed = stages.by_split[failed.split], stages.options.seed
    chain, trial = stage.engine.chain, one_trial(seed, failed.split, failed.epoch, failed.batch, failed.clouds)
    states = states_to_failure(chain, list(stage.engine.states(trial)), failed.failure)
    radii = [action.radius for _, action in chain.actions() if isinstance(action, RadiusCrop)]
    clouds = tuple(stage.paths[cloud] for cloud in failed.clouds)
    radius = min(radii[-1], 1e18) if radii else None
    when = failed.split, seed, failed.epoch, failed.batch
    case = Case(None, *when, failed.failure, clouds, blamed, failed.centres, radius, step_counts(chain, states))
    if not folders:
        return case
    chosen = choices(states[-1])
    kept = [
        {"cloud": choice.slot, "crop": choice.group, "nodes": {str(at): n.tolist() for at, n in choice.nodes.items()}}
        for choice in chosen
    ]
    try:
        fill = partial(_write_sample, stages, stage, case, states[-1], chosen)
        return folders.save(case, "replay", {"harmless": stages.options.harmless, "kept": kept}, fill)
    except (AuditError, UnreadableError) as error:
        stages.not_checked.append(f"The case of {blamed} was not saved: {str(error).rstrip('.')}.")
        return case


def _write_sample(
    stages: Stages, stage: Stage, case: Case, state: Batches, chosen: Sequence[Choice], folder: Path
) -> None:
    from lidaraudit.formats.crop_file import write_crop
    from lidaraudit.report.casemap import MapData, draw_map

    bottom, level = state.setting.bottom, max(case.failure.level or 1, 1)
    clouds = [load_cloud(path, stages.config, bottom) for path in case.clouds]
    offsets = [np.array(stage.engine.skeletons.summaries[stage.paths.index(path)].offset) for path in case.clouds]
    parts = [take(clouds[choice.slot], choice, bottom) for choice in chosen]
    write_cloud(join(parts, state), folder / "batch.h5")
    write_crop(parts, [offsets[choice.slot] for choice in chosen], [c.slot for c in chosen], folder / "crop.laz")
    slot = case.clouds.index(case.blamed)
    own = [part for part, choice in zip(parts, chosen, strict=True) if choice.slot == slot]

    def world(positions: Sequence[np.ndarray]) -> np.ndarray:
        return np.concatenate([np.zeros((0, 3)), *positions]) + offsets[slot]

    kept, blamed = (world([part.pos(at) for part in own]) for at in (bottom, level))
    centres = [centre.world for centre in case.centres if centre.cloud == slot]
    data = MapData(world([clouds[slot].pos(bottom)]), kept, blamed, level, centres, case.radius)
    draw_map(data, folder / "map.png")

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
from lidaraudit.chain.trace import selecting_steps
from lidaraudit.errors import AuditError
from lidaraudit.replay.casefile import CaseFolders
from lidaraudit.replay.epochs import batch_stream
from lidaraudit.replay.gather import choices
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
    sound = [state for state in states if state.errors.kind.item() < 0]
    if len(sound) < len(states) or not sound[-1].links.parent.all():
        return sound
    # It failed on its values. Those are read once the nodes are settled, whichever step it was.
    failing = next((at for at, step in enumerate(chain.steps) if step.name == failure.step), 0)
    return states[: max(min(failing, chain.judged_at), selecting_steps(chain)) + 1]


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


class CaseMaker:
    """Causes that share their first batch share its case. Those made before a Ctrl-C are kept."""

    def __init__(self, stages: Stages, found: Sequence[tuple[Cause, FailedBatch]]) -> None:
        self._stages, self._found = stages, found
        self._made: dict[FailedBatch, Case] = {}

    def make(self) -> None:
        """A case for each cause, up to the limit."""
        options = self._stages.options
        versions = {"lidaraudit": __version__, "python": platform.python_version(), "torch": str(torch.__version__)}
        context = {"versions": versions, "command": options.command}
        folders = CaseFolders(options.out, self._stages.config.to_yaml(), context) if options.out else None
        for cause, failed in varied_first(self._found):
            if failed not in self._made and len(self._made) < options.max_cases:
                self._made[failed] = _case(self._stages, failed, cause.cloud, folders)

    @property
    def cases(self) -> tuple[Case, ...]:
        return tuple(self._made.values())

    @property
    def causes(self) -> tuple[Cause, ...]:
        folders = {failed: case.folder for failed, case in self._made.items()}
        return tuple(replace(cause, case=folders.get(failed)) for cause, failed in self._found)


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
    radius = radii[-1] if radii else None
    when = failed.split, seed, failed.epoch, failed.batch
    case = Case(None, *when, failed.failure, clouds, blamed, failed.centres, radius, step_counts(chain, states))
    if not folders:
        return case
    kept = [
        {"cloud": choice.slot, "crop": choice.group, "nodes": {str(at): n.tolist() for at, n in choice.nodes.items()}}
        for choice in choices(states[-1])
    ]
    try:
        fill = partial(_write_sample, stages, stage, case, states[-1])
        return folders.save(case, "replay", {"harmless": stages.options.harmless, "kept": kept}, fill)
    except AuditError as error:
        stages.not_checked.append(f"The case of {blamed} was not saved: {str(error).rstrip('.')}.")
        return case


def _write_sample(stages: Stages, stage: Stage, case: Case, state: Batches, folder: Path) -> None:
    from lidaraudit.replay.sample import write_sample

    offsets = [np.array(stage.engine.skeletons.summaries[stage.paths.index(path)].offset) for path in case.clouds]
    if left_out := write_sample(case, stages.config, state, offsets, folder):
        stages.not_checked.append(f"The case of {case.blamed} was saved without {'; or '.join(left_out)}.")

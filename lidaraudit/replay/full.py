"""Run batches on their real tensors, as far as the skeleton says that SPT would get."""

from collections.abc import Generator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path

import torch
from torch import Tensor

from lidaraudit.chain.batches import Trials
from lidaraudit.chain.trace import Trace
from lidaraudit.chain.transforms import EDGE_FEATURES
from lidaraudit.chain.values.batch import Coin, Place, RealBatch, load_levels
from lidaraudit.chain.values.run import BATCHING, Breakage, run_chain, worded
from lidaraudit.checks.wording import place_of
from lidaraudit.config.training import TrainingConfig
from lidaraudit.errors import AuditError, UnreadableError, is_out_of_memory
from lidaraudit.findings import Finding
from lidaraudit.formats.cloud import Cloud
from lidaraudit.formats.hdf5 import read_cloud
from lidaraudit.formats.subset import concatenate
from lidaraudit.replay.account import REMAKE
from lidaraudit.replay.collate import Mismatch, joinable, mismatches
from lidaraudit.replay.engine import Engine
from lidaraudit.replay.gather import Choice, choices, skeleton_rows, take
from lidaraudit.replay.machine import default_budget
from lidaraudit.replay.shelf import Loaded, Shelf
from lidaraudit.results.replay import Failure

_KEY_SAMPLE = 16  # clouds enough to tell which keys a split's files have


@dataclass(frozen=True)
class Ran:
    """One batch that has run to its end or to its failure."""

    breakage: Breakage | None
    """What only the real tensors show. It comes before any failure of the skeleton's, or is worse."""
    coins: dict[Coin, bool] = field(default_factory=dict)
    only: int | None = None
    """The one cloud that was run, when it stood in for its batch."""

    def judged(self, members: Sequence[int]) -> set[int]:
        """The clouds of the batch that it tells about. One cloud's fault hides any in the others."""
        if self.breakage and self.breakage.culprits:
            return {members[slot] for slot in self.breakage.culprits}
        return set(members) if self.only is None else {self.only}


@dataclass
class Gathered:
    """A batch as far as it can be made without the device."""

    trial: Trials
    paths: list[Path]
    verdict: Failure | None
    """The skeleton's."""
    findings: list[Finding] = field(default_factory=list)
    loaded: list[Loaded] = field(default_factory=list)
    unlike: list[Mismatch] = field(default_factory=list)
    breakage: Breakage | None = None
    sample: tuple[Cloud, list[Choice], Trace] | None = None


class FullRun:
    """For one split. Clouds are numbered as in `paths`, which is the engine's numbering."""

    def __init__(
        self, split: str, paths: Sequence[Path], engine: Engine, config: TrainingConfig, memory: int | None = None
    ) -> None:
        self.split, self.paths, self.engine, self.config = split, paths, engine, config
        self.findings: dict[tuple[str, Path], Finding] = {}
        self._gaps: dict[str, None] = {}
        self._budget = memory or default_budget(torch.device("cpu"))
        self._most_bytes = 0
        self._shelf = Shelf(config, engine.chain.setting)

    @property
    def not_checked(self) -> list[str]:
        excess = (
            f"A {self.split} batch run in full took about {self._most_bytes / 2**20:,.1f} MiB, over the budget of "
            f"{self._budget / 2**20:,.1f} MiB: a batch cannot be run in pieces."
        )
        return [*self._gaps, *[excess] * (self._most_bytes > self._budget)]

    @cached_property
    def stored_keys(self) -> set[Place]:
        """Those that the split's files are known to have."""
        places: set[Place] = set()
        for path in self.paths[:_KEY_SAMPLE]:
            with suppress(UnreadableError):
                stored = read_cloud(path, lambda level, key: False).stored
                places.update((level, key) for level, keys in stored.items() for key in keys)
        return places

    def run_each(self, trials: Trials, verdicts: Mapping[int, Failure]) -> Generator[Ran | None, None, None]:
        """The next batch is read and gathered while this one runs, once two are known to fit."""

        def gather(at: int) -> Gathered:
            return self.gather(trials[at : at + 1], verdicts.get(at))

        pool = ThreadPoolExecutor(1)
        try:
            ahead: Future[Gathered] | None = None
            for at in range(len(trials)):
                gathered, ahead = ahead.result() if ahead else gather(at), None
                if at + 1 < len(trials) and 0 < 2 * self._most_bytes <= self._budget:
                    ahead = pool.submit(gather, at + 1)
                yield self._run(gathered)
                del gathered
        finally:
            pool.shutdown(cancel_futures=True)

    def run(self, trial: Trials, verdict: Failure | None = None) -> Ran | None:
        """None when it could not be run. `findings` or `not_checked` then says why."""
        return self._run(self.gather(trial, verdict))

    def is_damaged(self, cloud: int) -> bool:
        return self._shelf.refuses(self.paths[cloud])

    def release(self) -> None:
        """Let go of the clouds."""
        self._shelf.room = 0
        self._shelf.tidy()

    def gather(self, trial: Trials, verdict: Failure | None = None) -> Gathered:
        members = [cloud for cloud in trial.clouds[0].tolist() if cloud >= 0]
        gathered = Gathered(trial, [self.paths[cloud] for cloud in members], verdict)
        self._shelf.tidy()
        for cloud in members:
            read = self._shelf.get(self.paths[cloud], self.engine.skeletons.summaries[cloud])
            if isinstance(read, Finding):
                gathered.findings.append(read)
            else:
                gathered.loaded.append(read)
        if gathered.findings:
            return gathered
        clouds = [each.cloud for each in gathered.loaded]
        gathered.unlike = mismatches(clouds)
        gathered.breakage = _unbatchable(gathered.unlike) or _misshapen(gathered.loaded)
        if not gathered.breakage:
            trace = Trace.of(self.engine.chain, self.engine.states(trial), verdict)
            chosen, clouds = choices(trace.settled), joinable(clouds, gathered.unlike)
            try:
                gathered.sample = concatenate([take(clouds[choice.slot], choice) for choice in chosen]), chosen, trace
            except (IndexError, ValueError) as error:  # keys that nothing checks, such as a graph on the voxels
                gathered.breakage = Breakage(Failure("broken", None, "", worded(error), BATCHING))
        return gathered

    def real_batch(self, cloud: Cloud, chosen: Sequence[Choice], trial: Trials) -> RealBatch:
        setting, device = self.engine.chain.setting, self.engine.skeletons.device
        slot = torch.tensor([choice.slot for choice in chosen], device=device)

        def slots(level: int) -> Tensor:
            counts = [len(choice.nodes[level]) if level else int(choice.voxels.sum()) for choice in chosen]
            return slot.repeat_interleave(slot.new_tensor(counts))

        rows = {level: skeleton_rows(chosen, level, device) for level in chosen[0].rows}
        levels = load_levels(cloud, setting, device)
        return RealBatch(setting, levels, {level: slots(level) for level in levels}, rows, trial.streams.cpu())

    def _run(self, gathered: Gathered) -> Ran | None:
        non_finite = (each.non_finite for each in gathered.loaded if each.non_finite)
        for finding in (*gathered.findings, *non_finite, *_collate_findings(gathered)):
            self.findings.setdefault((finding.check, finding.path), finding)
        if gathered.breakage:
            return Ran(gathered.breakage)
        if not gathered.sample:
            self._gaps[f"The {self.split} batches that hold a damaged cloud were not run in full."] = None
            return None
        cloud, chosen, trace = gathered.sample
        try:
            batch = self.real_batch(cloud, chosen, gathered.trial)
            breakage = run_chain(batch, trace)
        except AuditError as error:
            raise AuditError(f"{self.config.source}, on_device_{self.split}_transform: {error}") from error
        except (MemoryError, RuntimeError) as error:
            if not is_out_of_memory(error):
                raise
            self._too_large(gathered, sum(int(choice.voxels.sum()) for choice in chosen))
            return None
        self._measure(batch, gathered.loaded)
        if breakage and breakage.missing_at is not None:
            breakage = self._blamed_for_missing(breakage, breakage.missing_at, gathered.loaded)
            return Ran(breakage, batch.coins) if breakage else None
        if not breakage and _contradicts(batch, gathered.verdict):
            self._gaps[f"A {self.split} batch that the skeleton found edgeless has edges on the real tensors."] = None
            return None
        return Ran(breakage, batch.coins)

    def _too_large(self, gathered: Gathered, points: int) -> None:
        largest = max(range(len(gathered.paths)), key=lambda slot: gathered.loaded[slot].bytes)
        message = f"A {self.split} batch of {points:,} points does not fit in this machine's memory."
        finding = Finding("batch-too-large", "error", gathered.paths[largest], message)
        self.findings.setdefault((finding.check, finding.path), finding)

    def _measure(self, batch: RealBatch, loaded: Sequence[Loaded]) -> None:
        values = [value for data in batch.levels.values() for value in data.to_dict().values()]
        tensors = sum(value.nbytes for value in values if isinstance(value, Tensor))
        # A step holds its input and its output at once.
        self._most_bytes = max(self._most_bytes, 2 * tensors + sum(each.bytes for each in loaded))
        self._shelf.room = max(self._budget - 2 * self._most_bytes, 0)

    def _blamed_for_missing(self, breakage: Breakage, step: int, loaded: Sequence[Loaded]) -> Breakage | None:
        """None when no cloud has the key, and a step that was not run may have made it."""
        failure = breakage.failure
        level, key = failure.level or 0, failure.key
        lacking = [slot for slot, each in enumerate(loaded) if key not in each.cloud.levels.get(level, ())]
        unrun = [each.name for each in self.config.cloud_transforms.get(self.split, ())]
        unrun += [each.name for each in self.engine.chain.steps[:step] if each.step is None]
        # Preprocessing makes all that the edge features read, and any key that other files have.
        excusable = unrun and len(lacking) == len(loaded) and failure.step != EDGE_FEATURES
        if excusable and (key in loaded[0].cloud.stored.get(level, ()) or (level, key) not in self.stored_keys):
            gap = (
                f"The {self.split} chain was not run in full from {failure.step} on: that step reads {failure.key}, "
                f"which the clouds lack and {' or '.join(unrun)} may add."
            )
            self._gaps[gap] = None
            return None
        return replace(breakage, culprits=tuple(lacking))


def _contradicts(batch: RealBatch, verdict: Failure | None) -> bool:
    if verdict is None or verdict.outcome != "edgeless" or verdict.level is None:
        return False
    edges = batch.get(verdict.level, "edge_index")
    return edges is not None and edges.numel() > 0


def _unbatchable(unlike: Sequence[Mismatch]) -> Breakage | None:
    for each in (mismatch for mismatch in unlike if mismatch.raises):
        exception = f"an error for a collate-mismatch: {each.differences[0].message}"
        culprits = tuple(difference.cloud for difference in each.differences)
        return Breakage(Failure("broken", each.level, "", exception, BATCHING, each.key), culprits)
    return None


def _misshapen(loaded: Sequence[Loaded]) -> Breakage | None:
    for slot, each in enumerate(loaded):
        if fault := each.misshapen:
            exception = f"an error where it is used, since {fault.message.rstrip('.')}"
            return Breakage(Failure("broken", fault.level, "", exception, "", fault.key), (slot,))
    return None


def _collate_findings(gathered: Gathered) -> list[Finding]:
    """Even where SPT would not raise this time: it will when another cloud comes first."""
    findings = []
    differences = [difference for mismatch in gathered.unlike for difference in mismatch.differences]
    for slot, path in enumerate(gathered.paths):
        if own := [difference for difference in differences if difference.cloud == slot]:
            message = f"It cannot be batched with the others: {'; '.join(each.message for each in own)}."
            place = place_of([own[0].level or 0], [own[0].key])
            findings.append(Finding("collate-mismatch", "error", path, message, place, REMAKE))
    return findings

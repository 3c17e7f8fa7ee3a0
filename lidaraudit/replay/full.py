"""Runs batches on their real tensors, as far along the chain as the skeleton says that SPT would get."""

from collections.abc import Generator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path

import torch
from torch import Tensor

from lidaraudit.errors import AuditError, UnreadableError, is_out_of_memory
from lidaraudit.formats.cloud import Cloud, concatenate
from lidaraudit.formats.source import CloudSource, PartitionedCloud
from lidaraudit.replay.gather import CloudCache, CloudSelection, LoadedCloud, selections_of, skeleton_rows, take
from lidaraudit.replay.inputs import REMAKE
from lidaraudit.results.findings import Finding, Place
from lidaraudit.results.replay import Failure
from lidaraudit.skeleton.batches import BatchSpecs
from lidaraudit.skeleton.chain import Trace
from lidaraudit.skeleton.device import default_budget
from lidaraudit.skeleton.engine import Engine
from lidaraudit.spt.batching import Mismatch, joinable, mismatches
from lidaraudit.spt.config.training import TrainingConfig
from lidaraudit.spt.tensors.batch import CoinToss, TensorBatch, load_levels
from lidaraudit.spt.tensors.run import BATCHING, TensorFailure, run_chain, worded
from lidaraudit.wording import place_of

_KEY_SAMPLE = 16  # clouds enough to tell which keys a split's files have


@dataclass(frozen=True)
class FullRunResult:
    """The result of one batch on its real tensors."""

    tensor_failure: TensorFailure | None
    """What only the real tensors show. It comes before any failure of the skeleton's, or is worse."""
    coins: dict[CoinToss, bool] = field(default_factory=dict)
    only: int | None = None
    """The one cloud that was run, when it stood in for its batch."""

    def judged(self, members: Sequence[int]) -> set[int]:
        """The clouds of the batch that it tells about. One cloud's fault hides any in the others."""
        if self.tensor_failure and self.tensor_failure.culprits:
            return {members[slot] for slot in self.tensor_failure.culprits}
        return set(members) if self.only is None else {self.only}


@dataclass
class GatheredBatch:
    """One batch's data on the host, ready to move to the device, or the reason why it cannot be."""

    spec: BatchSpecs
    paths: list[Path]
    verdict: Failure | None
    """The skeleton's."""
    findings: list[Finding] = field(default_factory=list)
    loaded: list[LoadedCloud] = field(default_factory=list)
    unlike: list[Mismatch] = field(default_factory=list)
    tensor_failure: TensorFailure | None = None
    sample: tuple[Cloud, list[CloudSelection], Trace] | None = None


class FullRun:
    """Runs one split's batches on their real tensors. Clouds are numbered as in `sources`, as the engine's are."""

    def __init__(
        self,
        split: str,
        sources: Sequence[CloudSource],
        engine: Engine,
        config: TrainingConfig,
        memory: int | None = None,
    ) -> None:
        self.split, self.sources, self.engine, self.config = split, sources, engine, config
        self.findings: dict[tuple[str, Path], Finding] = {}
        self.partitioned = {cloud for cloud, source in enumerate(sources) if isinstance(source, PartitionedCloud)}
        """The clouds that were made from raw tiles. They have no features, so a batch with one cannot be run."""
        self._gaps: dict[str, None] = {}
        self._budget = memory or default_budget(torch.device("cpu"))
        self._most_bytes = 0
        self._clouds = CloudCache(config, engine.chain.traits)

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
        for source in [each for each in self.sources if not isinstance(each, PartitionedCloud)][:_KEY_SAMPLE]:
            with suppress(UnreadableError):
                stored = source.read(lambda level, key: False).stored
                places.update((level, key) for level, keys in stored.items() for key in keys)
        return places

    def run_each(
        self, specs: BatchSpecs, verdicts: Mapping[int, Failure]
    ) -> Generator[FullRunResult | None, None, None]:
        """The next batch is read and gathered while this one runs, once two are known to fit."""

        def gather(at: int) -> GatheredBatch:
            return self.gather(specs[at : at + 1], verdicts.get(at))

        pool = ThreadPoolExecutor(1)
        try:
            ahead: Future[GatheredBatch] | None = None
            for at in range(len(specs)):
                gathered, ahead = ahead.result() if ahead else gather(at), None
                if at + 1 < len(specs) and 0 < 2 * self._most_bytes <= self._budget:
                    ahead = pool.submit(gather, at + 1)
                yield self._run(gathered)
                del gathered
        finally:
            pool.shutdown(cancel_futures=True)

    def run(self, spec: BatchSpecs, verdict: Failure | None = None) -> FullRunResult | None:
        """None when it could not be run. `findings` or `not_checked` then says why."""
        return self._run(self.gather(spec, verdict))

    def is_damaged(self, cloud: int) -> bool:
        return self._clouds.refuses(self.sources[cloud].path)

    def release(self) -> None:
        """Let go of the clouds."""
        self._clouds.room = 0
        self._clouds.tidy()

    def gather(self, spec: BatchSpecs, verdict: Failure | None = None) -> GatheredBatch:
        members = spec.members(0)
        gathered = GatheredBatch(spec, [self.sources[cloud].path for cloud in members], verdict)
        if not self.partitioned.isdisjoint(members):
            return gathered
        self._clouds.tidy()
        for cloud in members:
            read = self._clouds.get(self.sources[cloud], self.engine.skeletons.whole.summaries[cloud])
            if isinstance(read, Finding):
                gathered.findings.append(read)
            else:
                gathered.loaded.append(read)
        if gathered.findings:
            return gathered
        clouds = [each.cloud for each in gathered.loaded]
        gathered.unlike = mismatches(clouds)
        gathered.tensor_failure = _unbatchable(gathered.unlike) or _misshapen(gathered.loaded)
        if not gathered.tensor_failure:
            trace = Trace.of(self.engine.chain, self.engine.states(spec), verdict)
            selections, clouds = selections_of(trace.settled), joinable(clouds, gathered.unlike)
            try:
                gathered.sample = (
                    concatenate([take(clouds[selection.slot], selection) for selection in selections]),
                    selections,
                    trace,
                )
            except (IndexError, ValueError) as error:  # keys that nothing checks, such as a graph on the voxels
                gathered.tensor_failure = TensorFailure(Failure("broken", None, "", worded(error), BATCHING))
        return gathered

    def tensor_batch(
        self, cloud: Cloud, selections: Sequence[CloudSelection], trace: Trace, spec: BatchSpecs
    ) -> TensorBatch:
        traits, device = self.engine.chain.traits, self.engine.skeletons.device
        slot = torch.tensor([selection.slot for selection in selections], device=device)

        def slots(level: int) -> Tensor:
            counts = [len(selection.nodes[level]) if level else int(selection.voxels.sum()) for selection in selections]
            return slot.repeat_interleave(slot.new_tensor(counts))

        rows = {level: skeleton_rows(selections, level, device) for level in selections[0].rows}
        levels = load_levels(cloud, traits, device)
        return TensorBatch(trace, levels, {level: slots(level) for level in levels}, rows, spec.streams.cpu())

    def _run(self, gathered: GatheredBatch) -> FullRunResult | None:
        if not self.partitioned.isdisjoint(gathered.spec.members(0)):
            return None
        non_finite = (each.non_finite for each in gathered.loaded if each.non_finite)
        for finding in (*gathered.findings, *non_finite, *_collate_findings(gathered)):
            self.findings.setdefault((finding.check, finding.path), finding)
        if gathered.tensor_failure:
            return FullRunResult(gathered.tensor_failure)
        if not gathered.sample:
            self._gaps[f"The {self.split} batches that hold a damaged cloud were not run in full."] = None
            return None
        cloud, selections, trace = gathered.sample
        try:
            batch = self.tensor_batch(cloud, selections, trace, gathered.spec)
            tensor_failure = run_chain(batch)
        except AuditError as error:
            raise AuditError(f"{self.config.source}, on_device_{self.split}_transform: {error}") from error
        except (MemoryError, RuntimeError) as error:
            if not is_out_of_memory(error):
                raise
            self._too_large(gathered, sum(int(selection.voxels.sum()) for selection in selections))
            return None
        self._measure(batch, gathered.loaded)
        if tensor_failure and tensor_failure.missing_at is not None:
            tensor_failure = self._blamed_for_missing(tensor_failure, tensor_failure.missing_at, gathered.loaded)
            return FullRunResult(tensor_failure, batch.coins) if tensor_failure else None
        if not tensor_failure and _contradicts(batch, gathered.verdict):
            self._gaps[f"A {self.split} batch that the skeleton found edgeless has edges on the real tensors."] = None
            return None
        return FullRunResult(tensor_failure, batch.coins)

    def _too_large(self, gathered: GatheredBatch, points: int) -> None:
        largest = max(range(len(gathered.paths)), key=lambda slot: gathered.loaded[slot].bytes)
        message = f"A {self.split} batch of {points:,} points does not fit in this machine's memory."
        finding = Finding("batch-too-large", "error", gathered.paths[largest], message)
        self.findings.setdefault((finding.check, finding.path), finding)

    def _measure(self, batch: TensorBatch, loaded: Sequence[LoadedCloud]) -> None:
        values = [value for data in batch.levels.values() for value in data.to_dict().values()]
        tensors = sum(value.nbytes for value in values if isinstance(value, Tensor))
        # A step holds its input and its output at once.
        self._most_bytes = max(self._most_bytes, 2 * tensors + sum(each.bytes for each in loaded))
        self._clouds.room = max(self._budget - 2 * self._most_bytes, 0)

    def _blamed_for_missing(
        self, tensor_failure: TensorFailure, step: int, loaded: Sequence[LoadedCloud]
    ) -> TensorFailure | None:
        """None when no cloud has the key, and a step that was not run may have made it."""
        failure = tensor_failure.failure
        level, key = failure.level or 0, failure.key
        lacking = [slot for slot, each in enumerate(loaded) if key not in each.cloud.levels.get(level, ())]
        unrun = [each.name for each in self.config.cloud_transforms.get(self.split, ())]
        unrun += [each.name for each in self.engine.chain.steps[:step] if each.apply is None]
        # Preprocessing makes all that the edge features read, and any key that other files have.
        excusable = unrun and len(lacking) == len(loaded) and not self.engine.chain.steps[step].needs_edges
        if excusable and (key in loaded[0].cloud.stored.get(level, ()) or (level, key) not in self.stored_keys):
            gap = (
                f"The {self.split} chain was not run in full from {failure.step} on: that step reads {failure.key}, "
                f"which the clouds lack and {' or '.join(unrun)} may add."
            )
            self._gaps[gap] = None
            return None
        return replace(tensor_failure, culprits=tuple(lacking))


def _contradicts(batch: TensorBatch, verdict: Failure | None) -> bool:
    if verdict is None or verdict.outcome != "edgeless" or verdict.level is None:
        return False
    edges = batch.get(verdict.level, "edge_index")
    return edges is not None and edges.numel() > 0


def _unbatchable(unlike: Sequence[Mismatch]) -> TensorFailure | None:
    for each in (mismatch for mismatch in unlike if mismatch.raises):
        exception = f"an error for a collate-mismatch: {each.differences[0].message}"
        culprits = tuple(difference.cloud for difference in each.differences)
        return TensorFailure(Failure("broken", each.level, "", exception, BATCHING, each.key), culprits)
    return None


def _misshapen(loaded: Sequence[LoadedCloud]) -> TensorFailure | None:
    for slot, each in enumerate(loaded):
        if fault := each.misshapen:
            exception = f"an error where it is used, since {fault.message.rstrip('.')}"
            return TensorFailure(Failure("broken", fault.level, "", exception, "", fault.key), (slot,))
    return None


def _collate_findings(gathered: GatheredBatch) -> list[Finding]:
    """Even where SPT would not raise this time: it will when another cloud comes first."""
    findings = []
    differences = [difference for mismatch in gathered.unlike for difference in mismatch.differences]
    for slot, path in enumerate(gathered.paths):
        if own := [difference for difference in differences if difference.cloud == slot]:
            message = f"It cannot be batched with the others: {'; '.join(each.message for each in own)}."
            place = place_of([own[0].level or 0], [own[0].key])
            findings.append(Finding("collate-mismatch", "error", path, message, place, REMAKE))
    return findings

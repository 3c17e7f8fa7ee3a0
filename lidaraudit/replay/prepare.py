"""Gives each split of a run its skeletons, its chain and its epochs, for lidaraudit's own model of SPT."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field

import torch

from lidaraudit.errors import AuditError
from lidaraudit.formats.source import CloudSource, PartitionedCloud
from lidaraudit.replay.epochs import Schedule, SplitPlan
from lidaraudit.replay.inputs import RunInputs, RunNotes
from lidaraudit.results.findings import Finding, Unknown
from lidaraudit.skeleton import MASK
from lidaraudit.skeleton.archive import SkeletonArchive
from lidaraudit.skeleton.build import SkeletonSummary
from lidaraudit.skeleton.cache import key_of
from lidaraudit.skeleton.chain import Chain
from lidaraudit.skeleton.device import choose_device, default_budget, device_for
from lidaraudit.skeleton.engine import Engine
from lidaraudit.skeleton.skeletons import Skeletons
from lidaraudit.spt.chain import chain_for
from lidaraudit.spt.config.training import WHOLE_CONFIG
from lidaraudit.spt.dataset.files import is_confirmed
from lidaraudit.spt.transforms.splits import SELECTION


@dataclass(frozen=True)
class PreparedSplit(SplitPlan):
    """One split, ready to run."""

    engine: Engine


@dataclass
class PreparedRun:
    """The splits that can be replayed, and what had to be left out."""

    inputs: RunInputs
    device: torch.device
    by_split: dict[str, PreparedSplit] = field(default_factory=dict)
    notes: RunNotes = field(default_factory=RunNotes)
    other_last_batches: Sequence[int] = ()
    """The sizes that training's last batch could also have, since its list of clouds is not confirmed."""

    def add(self, split: str, sources: Sequence[CloudSource], archive: SkeletonArchive) -> None:
        """Prepare a split, or note why its chain cannot be run."""
        config, settings, notes = self.inputs.config, self.inputs.settings, self.notes
        skeletons = skeletons_of(sources, archive, self.device)
        if name := _undeclared(self.inputs, split):
            notes.unknowns.append(_unrun(split, f"{split}_transform has {name}, which is not modelled", name))
            return
        chain = chain_for(split, skeletons, config, settings.harmless)
        if self.inputs.cache.needs.labels and not chain.traits.has_labels and split == "train":
            for source in [each for each in sources if isinstance(each, PartitionedCloud)][:1]:
                reason = f"The chain samples by class, and {source.path} has no labels that lidaraudit can read."
                notes.unknowns.append(Unknown(reason, "Let SPT preprocess the tiles, then run this again"))
        if split not in config.chains and {"val": config.validates, "test": config.tests}[split]:
            reason = f"The config has no on_device_{split}_transform, so {split} batches ran no step."
            notes.unknowns.append(Unknown(reason, f"{WHOLE_CONFIG} Then run this again"))
        if trusted := ", ".join(
            [*(step.name for step in config.cloud_transforms.get(split, ())), *chain.taken_on_trust]
        ):
            notes.not_checked.append(f"Taken as harmless in the {split} chain, and not replayed: {trusted}.")
        if note := _mask_note(split, chain):
            notes.not_checked.append(note)
        schedule = Schedule.of(split, [summary.nodes[0] for summary in skeletons.summaries], config, settings)
        engine = Engine(chain, skeletons, settings.memory or default_budget(self.device))
        self.by_split[split] = PreparedSplit(tuple(sources), schedule, engine)


def prepare_run(inputs: RunInputs) -> PreparedRun:
    config, run = inputs.config, PreparedRun(inputs, choose_device(inputs.settings.device))
    if (steps := config.cloud_transforms.get("train")) and (name := _undeclared(inputs, "train")):
        raise AuditError(
            f"{config.source} runs {len(steps)} step(s) on each cloud before batching (train_transform), which cannot "
            "be replayed. Run SPT's own code with `lidaraudit replay --spt CHECKOUT` or, if it keeps every node in "
            f"place, pass --harmless {name}."
        )
    archive = inputs.load(run.notes)
    run.device = device_for(inputs.settings.device, archive)
    for split, files in inputs.clouds.items():
        sources = _usable(inputs.readable(split), archive, run.notes)
        run.notes.count_usable(split, len(sources), len(files))
        if sources:
            run.add(split, sources, archive)
    if "train" in run.by_split and not is_confirmed(inputs.dataset, config):
        run.other_last_batches = _other_last_batches(run.by_split["train"])
    return run


def _other_last_batches(prepared: PreparedSplit) -> list[int]:
    """Past one cloud for each crop, more clouds only bring a batch closer to a full one."""
    schedule = prepared.schedule
    crops = max((each.draw.k for _, each in prepared.engine.chain.crops()), default=0)
    most = 0 if schedule.drop_last else min(schedule.batch_size - 1, schedule.dealt, max(crops, 2))
    return [size for size in range(1, most + 1) if size != schedule.last_batch]


def _undeclared(inputs: RunInputs, split: str) -> str:
    """The first step that runs on each cloud before batching, and that was not declared harmless."""
    steps = inputs.config.cloud_transforms.get(split, ())
    return next((step.name for step in steps if step.name not in inputs.settings.harmless), "")


def _kind(summary: SkeletonSummary) -> str:
    labels = f", with {summary.classes} label columns" if summary.classes else ""
    return f"an SPT {summary.layout.generation} cloud of levels {summary.bottom} to {len(summary.nodes) - 1}{labels}"


def _usable(sources: Sequence[CloudSource], archive: SkeletonArchive, notes: RunNotes) -> list[CloudSource]:
    """The clouds of the commonest kind. The others could not be batched with them."""
    kinds = {source.path: _kind(archive.entries[key_of(source.path)].summary) for source in sources}
    stored = {source.path: kinds[source.path] for source in sources if not isinstance(source, PartitionedCloud)}
    for usual, count in Counter((stored or kinds).values()).most_common(1):
        for path, kind in stored.items():
            finding = Finding("collate-mismatch", "error", path, f"It is {kind}; {count:,} others are each {usual}.")
            if kind != usual and finding not in notes.findings:
                notes.findings.append(finding)
        # SPT's own cloud of such a tile may be like the others, so that is no finding.
        if odd := next((path for path, kind in kinds.items() if kind != usual and path not in stored), None):
            reason = f"The partition of {odd} is {kinds[odd]}, so it was not replayed beside {usual}."
            notes.unknowns.append(Unknown(reason, "Let SPT preprocess the tiles, then run this again"))
        return [source for source in sources if kinds[source.path] == usual]
    return []


def skeletons_of(sources: Sequence[CloudSource], archive: SkeletonArchive, device: torch.device) -> Skeletons:
    paths = [source.path for source in sources]
    if len(kinds := {_kind(archive.entries[key_of(path)].summary): path for path in paths}) > 1:
        described = " and ".join(f"{path} is {kind}" for kind, path in kinds.items())
        raise AuditError(f"The clouds cannot be batched together: {described}.")
    return Skeletons(archive, [key_of(path) for path in paths], device)


def _unrun(split: str, reason: str, step: str) -> Unknown:
    remedy = "Run your own code with `lidaraudit replay --spt CHECKOUT`. If that passes, declare the step"
    return Unknown(f"The {split} chain was not run: {reason}.", remedy, ("--harmless", step))


def _mask_note(split: str, chain: Chain) -> str:
    """What was assumed about the user's code, for a chain that selects by `is_val`."""
    if chain.side is not None:
        return f"Taken on trust in the {split} chain: your code casts {MASK} to bool before {SELECTION}."
    if not any(step.name == SELECTION and step.apply for step in chain.steps) or chain.traits.bottom:
        return ""
    return (
        f"The {split} chain's selection by {MASK} was not replayed: {SELECTION} needs that key loaded and boolean, and "
        f"SPT loads it as integers. Load it, cast it to bool in your dataset class, and pass --harmless {SELECTION}."
    )

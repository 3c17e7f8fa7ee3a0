"""One split's clouds, chain and epochs, ready to run."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

import torch

from lidaraudit.chain.batches import Setting
from lidaraudit.chain.crops import Crop
from lidaraudit.chain.plan import Chain, plan_chain
from lidaraudit.chain.rules import RULES
from lidaraudit.chain.skeletons import Skeletons
from lidaraudit.config.keys import Keys
from lidaraudit.config.training import WHOLE_CONFIG, TrainingConfig
from lidaraudit.errors import AuditError
from lidaraudit.findings import Finding, Unknown
from lidaraudit.formats.pack import Pack
from lidaraudit.formats.skeleton import Summary
from lidaraudit.progress import Progress, quiet
from lidaraudit.replay.account import flaw_findings, lost_clouds, schedule_of
from lidaraudit.replay.engine import Engine
from lidaraudit.replay.epochs import Schedule
from lidaraudit.replay.machine import choose_device, default_budget, device_for
from lidaraudit.replay.options import ReplayOptions
from lidaraudit.replay.store import SkeletonStore, key_of

_SELECT_BY_KEY = "NAGSelectByKey"


@dataclass(frozen=True)
class Stage:
    split: str
    paths: tuple[Path, ...]
    """The usable clouds, in the engine's numbering."""
    engine: Engine
    schedule: Schedule


@dataclass
class Stages:
    """The splits that can be replayed, and what had to be left out."""

    config: TrainingConfig
    options: ReplayOptions
    device: torch.device
    by_split: dict[str, Stage] = field(default_factory=dict)
    findings: list[Finding] = field(default_factory=list)
    not_checked: list[str] = field(default_factory=list)
    unknowns: list[Unknown] = field(default_factory=list)
    other_last_batches: Sequence[int] = ()
    """The sizes that training's last batch could also have, since its list of clouds is not confirmed."""


def prepare_stages(
    store: SkeletonStore, config: TrainingConfig, options: ReplayOptions, progress: Progress = quiet
) -> Stages:
    stages = Stages(config, options, choose_device(options.device))
    if (steps := config.cloud_transforms.get("train")) and (name := _undeclared(config, "train", options)):
        raise AuditError(
            f"{config.source} runs {len(steps)} step(s) on each cloud before batching (train_transform), which cannot "
            f"be replayed. Run SPT's own code with --spt or, if it keeps every node in place, pass --harmless {name}."
        )
    pack = store.load(progress)
    stages.findings += flaw_findings(store.flaws, pack)
    stages.device = device_for(options.device, pack)
    for split, files in store.stages.items():
        paths = _usable([file.path for file in files if file.path not in store.flaws], pack, stages)
        stages.not_checked += lost_clouds(split, len(paths), len(files))
        if paths and (stage := stage_of(split, paths, pack, stages)):
            stages.by_split[split] = stage
    if "train" in stages.by_split and not store.confirmed:
        stages.other_last_batches = _other_last_batches(stages.by_split["train"])
    return stages


def _other_last_batches(stage: Stage) -> list[int]:
    """Past one cloud for each crop, more clouds only bring a batch closer to a full one."""
    schedule = stage.schedule
    crops = max((each.draw.k for _, each in stage.engine.chain.actions() if isinstance(each, Crop)), default=0)
    most = 0 if schedule.drop_last else min(schedule.batch_size - 1, schedule.dealt, max(crops, 2))
    return [size for size in range(1, most + 1) if size != schedule.last_batch]


def _undeclared(config: TrainingConfig, split: str, options: ReplayOptions) -> str:
    return next((step.name for step in config.cloud_transforms.get(split, ()) if step.name not in options.harmless), "")


def _kind(summary: Summary) -> str:
    labels = f", with {summary.classes} label columns" if summary.classes else ""
    return f"an SPT {summary.layout.generation} cloud of levels {summary.bottom} to {len(summary.nodes) - 1}{labels}"


def _usable(paths: Sequence[Path], pack: Pack, stages: Stages) -> tuple[Path, ...]:
    """The clouds of the commonest kind. The others could not be batched with them."""
    kinds = {path: _kind(pack.entries[key_of(path)].summary) for path in paths}
    for usual, count in Counter(kinds.values()).most_common(1):
        for path, kind in kinds.items():
            finding = Finding("collate-mismatch", "error", path, f"It is {kind}; {count:,} others are each {usual}.")
            if kind != usual and finding not in stages.findings:
                stages.findings.append(finding)
        return tuple(path for path, kind in kinds.items() if kind == usual)
    return ()


def skeletons_of(paths: Sequence[Path], pack: Pack, device: torch.device) -> Skeletons:
    if len(kinds := {_kind(pack.entries[key_of(path)].summary): path for path in paths}) > 1:
        described = " and ".join(f"{path} is {kind}" for kind, path in kinds.items())
        raise AuditError(f"The clouds cannot be batched together: {described}.")
    return Skeletons(pack, [key_of(path) for path in paths], device)


def stage_of(split: str, paths: tuple[Path, ...], pack: Pack, stages: Stages) -> Stage | None:
    config, options = stages.config, stages.options
    skeletons = skeletons_of(paths, pack, stages.device)
    if name := _undeclared(config, split, options):
        stages.unknowns.append(_unrun(split, f"{split}_transform has {name}, which is not modelled", name))
        return None
    if _is_masked(split, skeletons.summaries[0], config) and _SELECT_BY_KEY not in options.harmless:
        reason = f"its clouds mark validation points (is_val), which SPT selects with {_SELECT_BY_KEY}"
        if split == "train":
            raise AuditError(f"The train chain cannot be replayed: {reason}. Use --spt, or datamodule.trainval=true.")
        stages.unknowns.append(_unrun(split, reason, _SELECT_BY_KEY))
        return None
    chain = chain_for(split, skeletons, config, options.harmless)
    if split not in config.chains and {"val": config.validates, "test": config.tests}[split]:
        reason = f"The config has no on_device_{split}_transform, so {split} batches ran no step."
        stages.unknowns.append(Unknown(reason, f"{WHOLE_CONFIG} Then run this again"))
    if trusted := [*(step.name for step in config.cloud_transforms.get(split, ())), *chain.taken_on_trust]:
        stages.not_checked.append(f"Taken as harmless in the {split} chain, and not replayed: {', '.join(trusted)}.")
    schedule = schedule_of(split, [summary.nodes[0] for summary in skeletons.summaries], config, options)
    return Stage(split, paths, Engine(chain, skeletons, options.memory or default_budget(stages.device)), schedule)


def _unrun(split: str, reason: str, step: str) -> Unknown:
    remedy = "Run your own code with `lidaraudit replay --spt CHECKOUT`. If that passes, declare the step"
    return Unknown(f"The {split} chain was not run: {reason}.", remedy, ("--harmless", step))


def _is_masked(split: str, summary: Summary, config: TrainingConfig) -> bool:
    whole = {"train": config.trainval, "val": config.val_on_test, "test": True}
    return summary.mixes_validation and not whole[split]


def chain_for(split: str, skeletons: Skeletons, config: TrainingConfig, harmless: Sequence[str]) -> Chain:
    summaries, first = skeletons.summaries, skeletons.summaries[0]
    rules = RULES[first.layout.generation]
    keys = Keys(config, rules.generation)
    bottom = max(first.bottom, keys.bottom)
    setting = Setting(
        rules,
        skeletons.top,
        bottom,
        has_labels=first.classes > 0,
        has_instances=all(each.has_instances for each in summaries) and keys.loads(bottom, "obj"),
        has_node_size=all(each.has_node_size for each in summaries) and keys.loads(1, "node_size"),
    )
    try:
        return plan_chain(config.chains.get(split, ()), setting, harmless)
    except AuditError as error:
        raise AuditError(f"{config.source}, on_device_{split}_transform: {error}") from error

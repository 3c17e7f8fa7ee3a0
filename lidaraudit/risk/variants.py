"""A run as it would be after some change, from the skeletons that were already read."""

from collections.abc import Collection
from dataclasses import dataclass, replace
from pathlib import Path

from lidaraudit.config.training import TrainingConfig
from lidaraudit.formats.pack import Pack
from lidaraudit.replay.engine import Engine
from lidaraudit.replay.options import ReplayOptions
from lidaraudit.replay.stage import Stages, stage_of
from lidaraudit.replay.store import SkeletonStore


@dataclass(frozen=True)
class Variants:
    store: SkeletonStore
    stages: Stages

    def made(
        self,
        *,
        config: TrainingConfig | None = None,
        options: ReplayOptions | None = None,
        pack: Pack | None = None,
        without: Collection[Path] = (),
    ) -> Stages:
        stages = Stages(config or self.stages.config, options or self.stages.options, self.stages.device)
        for split, old in self.stages.by_split.items():
            paths = tuple(path for path in old.paths if path not in without)
            if paths and (stage := stage_of(split, paths, pack or self.store.load(), stages)):
                stages.by_split[split] = stage
        return stages

    def up_to_level(self, top: int, pack: Pack | None = None) -> Stages:
        pack, entries = pack or self.store.load(), {}
        for key, entry in pack.entries.items():
            nodes, edges = entry.summary.nodes[: top + 1], entry.summary.edges[: top + 1]
            entries[key] = replace(entry, summary=replace(entry.summary, nodes=nodes, edges=edges))
        return self.made(pack=replace(pack, entries=entries))

    def keeping_links(self) -> Stages:
        """Selections as in SPT 2. That also counts as crashes a few edgeless batches that SPT 3 would let through."""
        stages = self.made()
        for split, stage in stages.by_split.items():
            engine, setting = stage.engine, stage.engine.chain.setting
            setting = replace(setting, rules=replace(setting.rules, skips_unchanged_levels=False))
            chain = replace(engine.chain, setting=setting)
            stages.by_split[split] = replace(stage, engine=Engine(chain, engine.skeletons, engine.budget))
        return stages

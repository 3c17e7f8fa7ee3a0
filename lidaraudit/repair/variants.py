"""A run as it would be after some change, from the skeletons that were already read."""

from collections.abc import Collection
from dataclasses import dataclass, replace
from pathlib import Path

from lidaraudit.replay.prepare import PreparedRun
from lidaraudit.settings.options import Settings
from lidaraudit.skeleton.archive import SkeletonArchive
from lidaraudit.skeleton.engine import Engine
from lidaraudit.spt.config.training import TrainingConfig


@dataclass(frozen=True)
class Variants:
    run: PreparedRun

    def made(
        self,
        *,
        config: TrainingConfig | None = None,
        settings: Settings | None = None,
        archive: SkeletonArchive | None = None,
        without: Collection[Path] = (),
    ) -> PreparedRun:
        inputs = self.run.inputs
        run = PreparedRun(
            replace(inputs, config=config or inputs.config, settings=settings or inputs.settings), self.run.device
        )
        for split, old in self.run.by_split.items():
            if sources := [source for source in old.sources if source.path not in without]:
                run.add(split, sources, archive or inputs.cache.load())
        return run

    def up_to_level(self, top: int, archive: SkeletonArchive | None = None) -> PreparedRun:
        archive, entries = archive or self.run.inputs.cache.load(), {}
        for key, entry in archive.entries.items():
            nodes, edges = entry.summary.nodes[: top + 1], entry.summary.edges[: top + 1]
            entries[key] = replace(entry, summary=replace(entry.summary, nodes=nodes, edges=edges))
        return self.made(archive=replace(archive, entries=entries))

    def keeping_links(self) -> PreparedRun:
        """Selections as in SPT 2. That also counts as crashes a few edgeless batches that SPT 3 would let through."""
        run = self.made()
        for split, prepared in run.by_split.items():
            engine, traits = prepared.engine, prepared.engine.chain.traits
            traits = replace(traits, rules=replace(traits.rules, loses_links=False))
            chain = replace(engine.chain, traits=traits)
            run.by_split[split] = replace(prepared, engine=Engine(chain, engine.skeletons, engine.budget))
        return run

"""Chooses the few batches that run on real tensors by default, so that every random step gets to act."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import torch

from lidaraudit.replay.full import FullRun, FullRunResult
from lidaraudit.results.replay import Failure
from lidaraudit.skeleton import draws
from lidaraudit.skeleton.batches import BatchSpecs
from lidaraudit.spt.tensors.batch import CoinToss

MOST_BATCHES = 12
SPARE_VOXELS = 2_000_000
"""Once every step has acted, batches with new clouds are added only while the clouds read stay within this."""

_STREAMS_SEARCHED = 1 << 20


class SpotCheck:
    """Runs a few of one split's batches in full, and remembers which random steps have acted."""

    def __init__(self, full: FullRun) -> None:
        self._full = full
        self._came_up: dict[CoinToss, bool] = {}
        self._sound: BatchSpecs | None = None

    def run(self, specs: BatchSpecs, candidates: Sequence[int]) -> Iterator[tuple[int, FullRunResult | None]]:
        """Some of the candidates, each with its result. The choice depends on nothing but the batches themselves."""
        sizes = [summary.nodes[0] for summary in self._full.engine.skeletons.whole.summaries]
        members = {at: own for at in candidates if self._full.partitioned.isdisjoint(own := specs.members(at))}
        voxels = {at: sum(sizes[cloud] for cloud in clouds) for at, clouds in members.items()}
        unseen, spare, any_ran = set(range(len(sizes))), SPARE_VOXELS, False
        for _ in range(MOST_BATCHES):
            if not members:
                return
            idle = [coin.comes_up(specs.streams) for coin, came_up in self._came_up.items() if not came_up]
            acting = sum(idle, torch.zeros_like(specs.streams)).tolist()
            new = {at: len(unseen.intersection(clouds)) * (voxels[at] <= spare) for at, clouds in members.items()}
            best = min(members, key=lambda at: (-acting[at], -new[at], voxels[at]))
            if any_ran and not acting[best] and not new[best]:
                return
            ran = self._run(specs[best : best + 1], members[best], sizes)
            clouds, spare = members.pop(best), spare - voxels[best]
            damaged = {cloud for cloud in clouds if self._full.is_damaged(cloud)}
            judged, any_ran = ran.judged(clouds) if ran else damaged or set(clouds), any_ran or not damaged
            unseen -= judged
            if damaged or (
                ran and ran.tensor_failure and ran.tensor_failure.culprits
            ):  # they would stop other batches too
                members = {at: others for at, others in members.items() if judged.isdisjoint(others)}
            for coin, came_up in ran.coins.items() if ran else ():
                self._came_up[coin] = came_up or self._came_up.get(coin, False)
            if ran and not ran.tensor_failure and self._sound is None:
                spec = specs[best : best + 1]
                self._sound = (
                    spec if ran.only is None else BatchSpecs(spec.clouds.new_tensor([[ran.only]]), spec.streams)
                )
            yield best, ran

    def _run(self, spec: BatchSpecs, members: Sequence[int], sizes: Sequence[int]) -> FullRunResult | None:
        """The smallest of a large batch of whole tiles stands in for it, unless that fails."""
        engine = self._full.engine
        if len(members) > 1 and sum(sizes[at] for at in members) > SPARE_VOXELS and not engine.chain.selecting_steps:
            smallest = min(members, key=sizes.__getitem__)
            alone = BatchSpecs(spec.clouds.new_tensor([[smallest]]), spec.streams)
            if not engine.failures(alone) and (ran := self._full.run(alone)) and not ran.tensor_failure:
                return replace(ran, only=smallest)
        return self._full.run(spec)

    def try_idle_steps(self) -> Iterator[tuple[str, Failure | None]]:
        """Run a batch on which each step acts that has not yet, whether or not the replay had one.

        Gives the steps that fail then, and with None those that are too rare to be made to act.
        """
        acted = {coin.step for coin, came_up in self._came_up.items() if came_up}
        idle = [coin for coin in self._came_up if coin.chance > 0 and coin.step not in acted]
        for coin in idle if self._sound else ():
            assert self._sound is not None
            streams = draws.branch(self._sound.streams, torch.arange(_STREAMS_SEARCHED, device="cpu"))
            streams = streams[coin.comes_up(streams)][:MOST_BATCHES]
            specs = BatchSpecs(self._sound.clouds.expand(len(streams), -1), streams)
            failed = {each.spec for each in self._full.engine.failures(specs)} if len(specs) else set()
            sound = next((at for at in range(len(specs)) if at not in failed), None)
            ran = None if sound is None else self._full.run(specs[sound : sound + 1])
            if not ran or ran.tensor_failure:
                yield (
                    self._full.engine.chain.name_of(coin.step),
                    ran.tensor_failure.failure if ran and ran.tensor_failure else None,
                )

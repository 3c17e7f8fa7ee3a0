"""The few batches that run in full by default, chosen so that every step gets to act."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import torch

from lidaraudit.chain.batches import Trials
from lidaraudit.chain.trace import selecting_steps
from lidaraudit.chain.values.batch import Coin
from lidaraudit.replay.full import FullRun, Ran

MOST_BATCHES = 12
SPARE_VOXELS = 2_000_000
"""Once every step has acted, batches with new clouds are added only while the clouds read stay within this."""


class SpotCheck:
    def __init__(self, full: FullRun) -> None:
        self._full = full
        self._came_up: dict[Coin, bool] = {}

    def run(self, trials: Trials, candidates: Sequence[int]) -> Iterator[tuple[int, Ran | None]]:
        """Some of the candidates, each with its result. The choice depends on nothing but the batches themselves."""
        sizes = [summary.nodes[0] for summary in self._full.engine.skeletons.summaries]
        members = {at: [cloud for cloud in trials.clouds[at].tolist() if cloud >= 0] for at in candidates}
        voxels = {at: sum(sizes[cloud] for cloud in clouds) for at, clouds in members.items()}
        unseen, spare, any_ran = set(range(len(sizes))), SPARE_VOXELS, False
        for _ in range(MOST_BATCHES):
            if not members:
                return
            idle = [coin.comes_up(trials.streams) for coin, came_up in self._came_up.items() if not came_up]
            acting = sum(idle, torch.zeros_like(trials.streams)).tolist()
            new = {at: len(unseen.intersection(clouds)) * (voxels[at] <= spare) for at, clouds in members.items()}
            best = min(members, key=lambda at: (-acting[at], -new[at], voxels[at]))
            if any_ran and not acting[best] and not new[best]:
                return
            ran = self._run(trials[best : best + 1], members[best], sizes)
            clouds, spare = members.pop(best), spare - voxels[best]
            damaged = {cloud for cloud in clouds if self._full.is_damaged(cloud)}
            judged, any_ran = ran.judged(clouds) if ran else damaged or set(clouds), any_ran or not damaged
            unseen -= judged
            if damaged or (ran and ran.breakage and ran.breakage.culprits):  # they would stop other batches too
                members = {at: others for at, others in members.items() if judged.isdisjoint(others)}
            for coin, came_up in ran.coins.items() if ran else ():
                self._came_up[coin] = came_up or self._came_up.get(coin, False)
            yield best, ran

    def _run(self, trial: Trials, members: Sequence[int], sizes: Sequence[int]) -> Ran | None:
        """The smallest of a large batch of whole tiles stands in for it, unless that fails."""
        engine = self._full.engine
        if len(members) > 1 and sum(sizes[at] for at in members) > SPARE_VOXELS and not selecting_steps(engine.chain):
            smallest = min(members, key=sizes.__getitem__)
            alone = Trials(trial.clouds.new_tensor([[smallest]]), trial.streams)
            if not engine.failures(alone) and (ran := self._full.run(alone)) and not ran.breakage:
                return replace(ran, only=smallest)
        return self._full.run(trial)

    @property
    def idle_steps(self) -> list[str]:
        """Those that act by chance, and did so in none of the batches."""
        steps = {coin.step for coin in self._came_up if coin.chance > 0}
        steps -= {coin.step for coin, came_up in self._came_up.items() if came_up}
        return [self._full.engine.chain.name_of(step) for step in sorted(steps)]

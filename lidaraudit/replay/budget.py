"""Hold every batch of a split to `--max-batch-points`."""

from collections.abc import Mapping

import torch
from torch import Tensor

from lidaraudit.chain.actions import CapNodes, DropNodes, ShrinkSuperpoints
from lidaraudit.chain.batches import Trials
from lidaraudit.chain.crops import Crop, RadiusCrop
from lidaraudit.chain.ragged import Workspace, where
from lidaraudit.chain.trace import selecting_steps
from lidaraudit.findings import Finding
from lidaraudit.replay.sizes import state_after
from lidaraudit.replay.stage import Stage


class PointBudget:
    """Points are the nodes of the lowest level that is loaded. A batch is counted unless a bound clears it."""

    def __init__(self, stage: Stage, limit: int) -> None:
        self._stage, self._limit, self._pacer = stage, limit, stage.engine.pacer()
        self._bottom = stage.engine.chain.setting.bottom
        stored = [(summary.nodes[self._bottom], summary.nodes[1]) for summary in stage.engine.skeletons.summaries]
        self._stored = torch.tensor([*stored, (0, 0)], dtype=torch.float64, device="cpu")  # a short batch ends in -1
        self._over = self._largest = 0
        self._worst: tuple[int, list[int]] = 0, []

    def over(self, trials: Trials) -> dict[int, int]:
        """The points of each trial that passes the limit."""
        doubtful = where(self._bound(trials) > self._limit)
        points = torch.cat([doubtful[:0], *(counts for _, counts in self._pacer.map(self._count, trials[doubtful]))])
        over = points > self._limit
        return dict(zip(doubtful[over].tolist(), points[over].tolist(), strict=True))

    def add(self, first: int, trials: Trials, over: Mapping[int, int]) -> None:
        """Count some of the trials that are `over`. `first` is the number of the first trial in the run."""
        self._over += len(over)
        if over and over[at := max(over, key=over.__getitem__)] > self._largest:
            self._largest, self._worst = over[at], (first + at, trials.clouds[at].tolist())

    def _count(self, trials: Trials, workspace: Workspace) -> Tensor:
        state = state_after(self._stage.engine, selecting_steps(self._stage.engine.chain), trials, workspace)
        return (state.counts(self._bottom) * (state.errors.kind < 0)).cpu()

    def _bound(self, trials: Trials) -> Tensor:
        """No batch has more points than this. Steps that are not named here can only remove some."""
        points, nodes = self._stored[trials.clouds].sum(1).unbind(1)
        per_node = 1.0 if self._bottom else float(self._stored.max())
        for _, action in self._stage.engine.chain.actions():
            if isinstance(action, ShrinkSuperpoints) and action.quota.n_max:
                per_node = min(per_node, action.quota.n_max)
            elif isinstance(action, Crop):
                copies = action.draw.k if action.disjoint else 1
                points, nodes = points * copies, nodes * copies
                if isinstance(action, RadiusCrop) and action.nearest and action.draw.level == 1:
                    nodes = nodes.clamp(max=action.nearest * action.draw.k)
            elif isinstance(action, DropNodes) and action.level == 1:
                nodes = nodes - action.dropped(nodes) + 1
            elif isinstance(action, CapNodes) and action.level == 1:
                nodes = nodes.clamp(max=action.cap)
            elif isinstance(action, CapNodes) and action.level == 0:
                points = points.clamp(max=action.cap)
            points = points.minimum(nodes * per_node)
        return points

    def findings(self) -> list[Finding]:
        if not self._over:
            return []
        stage, (number, members) = self._stage, self._worst
        epoch, batch = divmod(number, stage.schedule.per_epoch)
        clouds = sorted((cloud for cloud in members if cloud >= 0), key=lambda cloud: -stage.schedule.sizes[cloud])
        message = (
            f"The limit of {self._limit:,} points is passed by {self._over:,} of the {stage.split} batches. The "
            f"largest has {self._largest:,}, from {', '.join(stage.paths[cloud].name for cloud in clouds)}."
        )
        place = f"{stage.split} batch {batch:,} of epoch {epoch:,}"
        advice = "Use a smaller batch, smaller crops or smaller tiles."
        return [Finding("batch-too-large", "error", stage.paths[clouds[0]], message, place, advice)]

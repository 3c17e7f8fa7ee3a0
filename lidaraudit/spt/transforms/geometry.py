"""The transforms that move the whole batch. Normals and the offsets in `edge_attr` follow the positions."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable
from typing import Any

from lidaraudit.errors import StepError
from lidaraudit.spt.transforms.base import Transform, listed, takes
from lidaraudit.spt.transforms.lazy import tensors, torch

_STORED_EDGE_COLUMNS = 7  # the mean offset, its spread, and the mean distance


class RandomTiltAndRotate(Transform):
    """Rotates the batch about an axis near the vertical."""

    spt2 = spt3 = takes(phi=5, theta=180)

    def changes(self) -> Iterable[str]:
        return ["pos"] if self["phi"] else []

    def apply(self, batch: tensors.TensorBatch) -> None:
        variance, most = math.radians(abs(self.number("phi"))) / 3, math.radians(abs(self.number("theta")))
        if not variance:  # with no tilt, SPT does not rotate either
            return
        x, y = (batch.normal(2) * math.sqrt(variance)).tolist()
        cross = torch.tensor([[0, -1, y], [1, 0, -x], [-y, x, 0]], device=batch.device) / math.hypot(x, y, 1)
        angle = (2 * batch.uniform(1) - 1) * most
        matrix = (torch.eye(3, device=batch.device) + angle.sin() * cross + (1 - angle.cos()) * cross @ cross).T
        _move(
            batch,
            lambda pos: pos @ matrix,
            lambda normal: _upwards((normal.float() @ matrix).to(normal.dtype)),
            lambda features: features[:, :3].copy_(features[:, :3].float() @ matrix),
        )

    def attributes(self, release: str) -> dict[str, Any]:
        return {name: float(abs(angle)) for name, angle in self.params.items()}


class RandomAnisotropicScale(Transform):
    """Stretches the batch along each axis."""

    spt2 = spt3 = takes(delta=0.2)
    hash_is_known = False  # it prints a tensor of floats, whose text depends on torch

    def changes(self) -> Iterable[str]:
        return ["pos"] if any(listed(self["delta"])) else []

    def apply(self, batch: tensors.TensorBatch) -> None:
        deltas = self["delta"] if isinstance(self["delta"], list | tuple) else [self["delta"]] * 3
        if len(deltas) != 3 or not all(isinstance(delta, int | float) for delta in deltas):
            raise self.wrong("delta", "a number, or a list of three")
        factor = (
            1 + (2 * batch.uniform(1) - 1) * torch.tensor([deltas], device=batch.device).abs()
        )  # one draw for all axes
        per_column = torch.cat([factor[0], factor.norm().expand(_STORED_EDGE_COLUMNS - 3)])
        _move(
            batch,
            lambda pos: pos * factor,
            lambda normal: torch.nn.functional.normalize(normal * factor),
            lambda features: features.mul_(per_column),
        )


class RandomAxisFlip(Transform):
    """Mirrors the batch along one axis."""

    spt2 = spt3 = takes(axis=0, p=0.5)

    def changes(self) -> Iterable[str]:
        return ["pos"] if self["p"] else []

    def apply(self, batch: tensors.TensorBatch) -> None:
        axis = self.integer("axis")
        if not isinstance(self["p"], float):
            raise self.wrong("p", "written with a decimal point, or SPT cannot build the step")

        def flipped(vectors: torch.Tensor) -> torch.Tensor:
            vectors[:, axis].neg_()
            return vectors

        if batch.toss(self.number("p")):
            _move(batch, flipped, lambda normal: _upwards(flipped(normal)), lambda features: flipped(features[:, :3]))


class CenterPosition(Transform):
    """Moves the batch so that the mean of its voxels is at zero."""

    spt2 = spt3 = takes()

    def changes(self) -> Iterable[str]:
        return ["pos"]

    def apply(self, batch: tensors.TensorBatch) -> None:
        middle = batch.need(0, "pos", "AttributeError").mean(0)
        for level in batch.levels:
            batch.need(level, "pos", "TypeError").sub_(middle)


def _move(
    batch: tensors.TensorBatch,
    positions: Callable[[torch.Tensor], torch.Tensor],
    normals: Callable[[torch.Tensor], torch.Tensor],
    edges: Callable[[torch.Tensor], object],
) -> None:
    """`edges` works in place."""
    for level, data in batch.levels.items():
        data["pos"] = positions(batch.need(level, "pos", "TypeError"))
        for key in ("normal", "mean_normal"):
            if (normal := batch.get(level, key)) is not None:
                data[key] = normals(normal)
        if (features := batch.get(level, "edge_attr")) is not None:
            if (width := features.shape[1]) != _STORED_EDGE_COLUMNS:
                message = f"AssertionError: edge_attr has {width} columns, not {_STORED_EDGE_COLUMNS}"
                raise StepError(message, level, "edge_attr")
            edges(features)


def _upwards(normal: torch.Tensor) -> torch.Tensor:
    return torch.where(normal[:, 2:3] < 0, -normal, normal)

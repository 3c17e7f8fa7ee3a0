"""The steps that move the whole batch. Normals and the offsets in `edge_attr` follow the positions."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from lidaraudit.chain.params import Params
from lidaraudit.chain.values.batch import RealBatch, StepError, runs

_STORED_EDGE_COLUMNS = 7  # the mean offset, its spread, and the mean distance


def _move(
    batch: RealBatch,
    positions: Callable[[Tensor], Tensor],
    normals: Callable[[Tensor], Tensor],
    edges: Callable[[Tensor], object],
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


def _upwards(normal: Tensor) -> Tensor:
    return torch.where(normal[:, 2:3] < 0, -normal, normal)


@runs("RandomTiltAndRotate")
def rotate(batch: RealBatch, params: Params) -> None:
    variance, most = math.radians(abs(params.number("phi"))) / 3, math.radians(abs(params.number("theta")))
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


@runs("RandomAnisotropicScale")
def scale(batch: RealBatch, params: Params) -> None:
    deltas = params["delta"] if isinstance(params["delta"], list | tuple) else [params["delta"]] * 3
    if len(deltas) != 3 or not all(isinstance(delta, int | float) for delta in deltas):
        raise params.wrong("delta", "a number, or a list of three")
    factor = 1 + (2 * batch.uniform(1) - 1) * torch.tensor([deltas], device=batch.device).abs()  # one draw for all axes
    per_column = torch.cat([factor[0], factor.norm().expand(_STORED_EDGE_COLUMNS - 3)])
    _move(
        batch,
        lambda pos: pos * factor,
        lambda normal: torch.nn.functional.normalize(normal * factor),
        lambda features: features.mul_(per_column),
    )


@runs("RandomAxisFlip")
def flip(batch: RealBatch, params: Params) -> None:
    axis = params.integer("axis")
    if not isinstance(params["p"], float):
        raise params.wrong("p", "written with a decimal point, or SPT cannot build the step")

    def flipped(vectors: Tensor) -> Tensor:
        vectors[:, axis].neg_()
        return vectors

    if batch.toss(params.number("p")):
        _move(batch, flipped, lambda normal: _upwards(flipped(normal)), lambda features: flipped(features[:, :3]))


@runs("CenterPosition")
def centre(batch: RealBatch, params: Params) -> None:
    middle = batch.need(0, "pos", "AttributeError").mean(0)
    for level in batch.levels:
        batch.need(level, "pos", "TypeError").sub_(middle)

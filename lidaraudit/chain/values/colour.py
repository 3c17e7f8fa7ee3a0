"""The steps that change colours."""

from collections.abc import Callable

import torch
from torch import Tensor

from lidaraudit.chain.params import Params, listed
from lidaraudit.chain.values.batch import RealBatch, runs


def _recolour(batch: RealBatch, params: Params, spaces: tuple[str, ...], change: Callable[[Tensor], Tensor]) -> None:
    """The colours are keys of their own or, with `x_idx`, three columns of `x`."""
    for level in batch.named_levels(params):
        if params["x_idx"] is None:
            for key in (prefix + space for space in spaces for prefix in ("", "mean_")):
                if (colours := batch.get(level, key)) is not None:
                    batch.levels[level][key] = change(colours)
        elif (features := batch.get(level, "x")) is not None:
            columns = slice(params.integer("x_idx"), params.integer("x_idx") + 3)
            features[:, columns] = change(features[:, columns])


@runs("NAGColorAutoContrast")
def auto_contrast(batch: RealBatch, params: Params) -> None:
    def stretched(colours: Tensor) -> Tensor:
        if not batch.toss(params.number("p")):
            return colours
        low, high = colours.amin(0).view(1, -1), colours.amax(0).view(1, -1)
        blend = batch.uniform(1) if params["blend"] is None else params.number("blend")
        return (1 - blend) * colours + blend * ((colours - low) / (high - low))  # NaN in a constant channel, as in SPT

    _recolour(batch, params, ("rgb",), stretched)


@runs("NAGColorDrop")
def drop_colours(batch: RealBatch, params: Params) -> None:
    chance = params.number("p")
    _recolour(batch, params, ("rgb", "lab", "hsv"), lambda colours: colours * 0 if batch.toss(chance) else colours)


@runs("NAGColorNormalize")
def normalize(batch: RealBatch, params: Params) -> None:
    if not all(isinstance(each, int | float) for each in listed(params["mean"])):
        raise params.wrong("mean", "a list of numbers")
    if not isinstance(params["std"], list) or not all(isinstance(x, int | float) and x > 0 for x in params["std"]):
        raise params.wrong("std", "a list of numbers above 0")
    mean, spread = (torch.tensor([listed(params[name])], device=batch.device) for name in ("mean", "std"))
    _recolour(batch, params, ("rgb",), lambda colours: (colours - mean) / spread)

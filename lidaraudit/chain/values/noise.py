"""Jitter and dropout."""

import math

import torch
from torch import Tensor

from lidaraudit.chain.params import Params, listed
from lidaraudit.chain.values.batch import RealBatch, StepError, names, runs


def _keys(batch: RealBatch, params: Params) -> list[str]:
    if not batch.setting.rules.takes_key_lists and not isinstance(params["key"], str):
        raise StepError("TypeError: the key must be a single name")
    return names(params, "key")


def _at_level(params: Params, name: str, level: int) -> float:
    values = listed(params[name])
    if not all(isinstance(value, int | float) for value in values):
        raise params.wrong(name, "a number, or a list with one for each level")
    if isinstance(params[name], list) and level >= len(values):
        raise StepError(f"IndexError: {name} has no entry for level {level}", level)
    return values[level if isinstance(params[name], list) else 0]


def _noise(batch: RealBatch, shape: torch.Size, sigma: float, bound: float) -> Tensor:
    if bound <= 0:
        return batch.normal(*shape).mul_(sigma)
    inside = math.erf(bound / (sigma * math.sqrt(2)))
    return (
        batch.uniform(*shape).mul_(2 * inside).sub_(inside).erfinv_().mul_(sigma * math.sqrt(2)).clamp_(-bound, bound)
    )


@runs("NAGJitterKey")
def jitter(batch: RealBatch, params: Params) -> None:
    if params["key"] is None:
        raise params.wrong("key", "given")
    for level in batch.levels:
        sigma = _at_level(params, "sigma", level)
        for key in _keys(batch, params) if sigma > 0 else ():
            values = batch.need(level, key, "ValueError") if params.flag("strict") else batch.get(level, key)
            if values is None:
                continue
            if not values.is_floating_point():
                raise StepError(f"RuntimeError: {key} holds integers, which cannot be jittered", level, key)
            values += _noise(batch, values.shape, sigma, _at_level(params, "trunc", level))


def _dropout_levels(batch: RealBatch, params: Params) -> list[int]:
    if not batch.setting.rules.drops_up_to_level or isinstance(params["level"], int):
        return batch.named_levels(params)
    named = params.levels(batch.setting.bottom, batch.setting.top)
    levels = range(named.start, named.stop + params["level"].endswith("-"))
    if max(levels, default=0) > batch.setting.top:
        raise StepError(f"IndexError: the clouds have no level {levels[-1]}")
    return list(levels)


def _drop(batch: RealBatch, params: Params, level: int, key: str, axis: int) -> None:
    values: Tensor = batch.levels[level][key]
    if values.dim() <= axis:
        raise StepError(f"IndexError: {key} has no columns to drop", level, key)
    dropped = (batch.uniform(values.shape[axis]) < params.number("p")).nonzero().view(-1)
    if not params.flag("to_mean"):
        values.index_fill_(axis, dropped, 0)
    elif axis:
        values[:, dropped] = values.mean(0)[dropped]
    else:
        values[dropped] = values.mean(0)


@runs("NAGDropoutColumns")
def drop_columns(batch: RealBatch, params: Params) -> None:
    for level in _dropout_levels(batch, params) if params.number("p") > 0 else ():
        if params["key"] is None and batch.setting.rules.takes_key_lists:
            raise StepError("AssertionError: no key is given")
        for key in _keys(batch, params):
            if batch.get(level, key) is None:
                break  # SPT leaves the later keys alone too
            _drop(batch, params, level, key, 1)


@runs("NAGDropoutRows")
def drop_rows(batch: RealBatch, params: Params) -> None:
    if params.number("p") <= 0:
        return
    levels, setting = _dropout_levels(batch, params), batch.setting
    if setting.rules.counts_level_settings:
        if params["key"] is None:
            raise StepError("TypeError: no key is given")
        if params["level"] == 0 or str(params["level"]).endswith(("+", "-")):
            for level in params.levels(setting.bottom, setting.top):
                batch.level(level)  # SPT looks even at a level that was not loaded
        if len(names(params, "key")) != 1:
            raise StepError("AssertionError: rows can be dropped from one key, not from a list of them")
    for level in levels:
        for key in _keys(batch, params):
            if batch.get(level, key) is not None:
                _drop(batch, params, level, key, 0)

"""The steps that cast, assemble, add and remove keys."""

import torch
from torch import Tensor

from lidaraudit.chain.params import Params
from lidaraudit.chain.values.batch import COLOURS, INDICES, RealBatch, StepError, byte_colours, names, runs

_DEFAULT_TYPES = {"torch.float": torch.float32, "torch.long": torch.int64}
# SPT 3 really does read the names of the wider integers as floats.
_NAMED_TYPES = {
    **dict.fromkeys(("half", "float16", "short", "int16"), torch.float16),
    **dict.fromkeys(("float", "float32", "int", "int32"), torch.float32),
    **dict.fromkeys(("double", "float64", "long", "int64"), torch.float64),
    **dict.fromkeys(("byte", "uint8"), torch.uint8),
    "int8": torch.int8,
    "bool": torch.bool,
}


def _dtype(batch: RealBatch, params: Params, name: str) -> torch.dtype:
    written = str(params[name])
    if written in _DEFAULT_TYPES:
        return _DEFAULT_TYPES[written]
    if not batch.setting.rules.takes_dtype_names:
        raise StepError(f"RuntimeError: {name}={written} is taken for the name of a device")
    if written not in _NAMED_TYPES:
        raise params.wrong(name, f"one of {', '.join(_NAMED_TYPES)}")
    return _NAMED_TYPES[written]


def _narrowest(integers: Tensor) -> torch.dtype:
    low, high = (int(end) for end in integers.long().aminmax()) if integers.numel() else (0, 0)
    kinds = (torch.uint8, torch.int16, torch.int32, torch.int64)
    return next(kind for kind in kinds if torch.iinfo(kind).min <= low and high <= torch.iinfo(kind).max)


def _float_colours(colours: Tensor) -> Tensor:
    colours = colours.float()
    return (colours / 255 if colours.max() > 1 else colours).clamp(0, 1)


@runs("NAGCast")
def cast(batch: RealBatch, params: Params) -> None:
    floats, integers = _dtype(batch, params, "fp_dtype"), _dtype(batch, params, "int_dtype")
    if params["pos_dtype"] is not None:
        raise StepError(f"RuntimeError: pos_dtype={params['pos_dtype']} is taken for the name of a device", None, "pos")
    narrow = params.flag("optimal_int_dtype")
    for level, data in batch.levels.items():
        for key, value in data.to_dict().items():
            # A selection that is still to come makes the indices again.
            if not isinstance(value, Tensor) or key == "pos_offset" or (narrow and batch.early and key in INDICES):
                continue
            batch.read.append((level, key))
            if key in COLOURS:
                data[key] = _float_colours(value).to(floats) if params.flag("rgb_to_float") else byte_colours(value)
            elif value.is_floating_point() or key == "pos":
                data[key] = value.to(floats)
            else:
                data[key] = value.to(_narrowest(value) if narrow else integers)


@runs("NAGTo")
def move(batch: RealBatch, params: Params) -> None:
    """The batch stays on the replay's device: the machine that trains may have others."""
    try:
        if not isinstance(params["device"], int):
            torch.device(str(params["device"]))
    except RuntimeError:
        raise params.wrong("device", "the name of a device") from None


@runs("NAGSaveNodeIndex")
def save_node_index(batch: RealBatch, params: Params) -> None:
    for level, data in batch.levels.items():
        nodes = len(batch.need(level, "pos", "AttributeError"))
        data[next(iter(names(params, "key")), "node_id")] = torch.arange(nodes, device=batch.device)


@runs("NAGRemoveKeys")
def remove_keys(batch: RealBatch, params: Params) -> None:
    for level in batch.named_levels(params):
        for key in sorted(set(names(params, "keys"))):
            if params.flag("strict"):
                batch.need(level, key, "Exception")
            del batch.levels[level][key]


def _columns(values: Tensor) -> Tensor:
    return values.unsqueeze(-1) if values.dim() == 1 else values


@runs("NAGAddKeysTo")
def add_keys(batch: RealBatch, params: Params) -> None:
    keys, strict, at_once = names(params, "keys"), params.flag("strict"), batch.setting.rules.joins_keys_at_once
    if not isinstance(to := params["to"], str):
        raise params.wrong("to", "a key")
    for level in batch.named_levels(params) if keys else ():
        data, earlier = batch.levels[level], batch.get(level, to)
        pieces = [] if earlier is None else [earlier]
        for key in keys:
            if (piece := batch.need(level, key, "Exception") if strict else batch.get(level, key)) is None:
                continue
            if params.flag("delete_after"):
                del data[key]
            if (pieces or strict) and len(piece) != (len(pieces[0]) if pieces else batch.nodes(level)):
                raise StepError(f"Exception: {key} has not as many rows as {to}", level, key)
            pieces.append(_columns(piece))
        if at_once and not pieces:
            raise StepError(f"RuntimeError: level {level} has nothing to join into {to}", level, keys[0], missing=True)
        if at_once and pieces[0].dim() == 1:
            raise StepError(f"RuntimeError: {to} has no columns to add to", level, to)
        if at_once:
            data[to] = torch.cat(pieces, 1)
        elif len(pieces) > (earlier is not None):
            data[to] = torch.cat([_columns(piece) for piece in pieces], -1)

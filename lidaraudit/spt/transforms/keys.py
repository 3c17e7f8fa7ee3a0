"""The transforms that cast, move, join, add and remove keys."""

from __future__ import annotations

import re
from collections.abc import Iterable, Sequence
from typing import Any

from lidaraudit.errors import StepError
from lidaraudit.results.findings import Place
from lidaraudit.spt.transforms.base import SPT_3, Transform, as_list, feature_names, printed_indices, require, takes
from lidaraudit.spt.transforms.lazy import tensors, torch

_ADD_KEYS = takes(keys=None, to="x", strict=True, delete_after=True)
_DEFAULT_TYPES = {"torch.float": "float32", "torch.long": "int64"}
# SPT 3 really does read the names of the wider integers as floats.
_NAMED_TYPES = {
    **dict.fromkeys(("half", "float16", "short", "int16"), "float16"),
    **dict.fromkeys(("float", "float32", "int", "int32"), "float32"),
    **dict.fromkeys(("double", "float64", "long", "int64"), "float64"),
    **dict.fromkeys(("byte", "uint8"), "uint8"),
    "int8": "int8",
    "bool": "bool",
}
_FLOAT_NAMES = ("half", "float16", "float", "float32", "double", "float64")


class Cast(Transform):
    """`NAGCast` for a cloud of one level."""

    spt2 = takes(fp_dtype="torch.float", int_dtype="torch.long", rgb_to_float=True)
    spt3 = takes(
        fp_dtype="torch.float", int_dtype="torch.long", pos_dtype=None, rgb_to_float=True, optimal_int_dtype=False
    )

    def attributes(self, release: str) -> dict[str, Any]:
        types = {name: f"torch.{kind}" for name, kind in _DEFAULT_TYPES.items()}
        types |= {name: f"torch.{_NAMED_TYPES[name]}" if release == SPT_3 else name for name in _FLOAT_NAMES}
        return {name: types[self[name]] for name in ("fp_dtype", "int_dtype")}


class NAGCast(Cast):
    """Converts every key to the types that the model takes."""

    def apply(self, batch: tensors.TensorBatch) -> None:
        floats, integers = self._dtype("fp_dtype"), self._dtype("int_dtype")
        if self["pos_dtype"] is not None:
            raise StepError(
                f"RuntimeError: pos_dtype={self['pos_dtype']} is taken for the name of a device", None, "pos"
            )
        narrow = self.flag("optimal_int_dtype")
        for level, data in batch.levels.items():
            for key, value in data.to_dict().items():
                # A selection that is still to come makes the indices again.
                if (
                    not isinstance(value, torch.Tensor)
                    or key == "pos_offset"
                    or (narrow and batch.early and key in tensors.INDICES)
                ):
                    continue
                batch.read.append((level, key))
                if key in tensors.COLOURS:
                    data[key] = (
                        _float_colours(value).to(floats) if self.flag("rgb_to_float") else tensors.byte_colours(value)
                    )
                elif value.is_floating_point() or key == "pos":
                    data[key] = value.to(floats)
                else:
                    data[key] = value.to(_narrowest(value) if narrow else integers)

    def _dtype(self, name: str) -> torch.dtype:
        written = str(self[name])
        if written not in _DEFAULT_TYPES and self.generation == 2:
            raise StepError(f"RuntimeError: {name}={written} is taken for the name of a device")
        if not (kind := (_DEFAULT_TYPES | _NAMED_TYPES).get(written)):
            raise self.wrong(name, f"one of {', '.join(_NAMED_TYPES)}")
        return getattr(torch, kind)


class DataTo(Transform):
    """`NAGTo` for a cloud of one level."""

    spt2 = spt3 = takes("device")

    def attributes(self, release: str) -> dict[str, Any]:
        # A bare number, for one, means another device on another machine.
        require(re.fullmatch(r"(cpu|cuda|mps)(:(0|[1-9][0-9]?))?", self["device"]))
        return {}


class NAGTo(DataTo):
    """Moves the batch to a device."""

    def apply(self, batch: tensors.TensorBatch) -> None:
        """The batch stays on the replay's device: the machine that trains may have others."""
        try:
            if not isinstance(self["device"], int):
                torch.device(str(self["device"]))
        except RuntimeError:
            raise self.wrong("device", "the name of a device") from None


class SaveNodeIndex(Transform):
    """`NAGSaveNodeIndex` for a cloud of one level."""

    spt2 = spt3 = takes(key=None)

    def attributes(self, release: str) -> dict[str, Any]:
        return {"key": "node_id"} if self["key"] is None else {}


class NAGSaveNodeIndex(SaveNodeIndex):
    """Stores each node's number as a key."""

    def adds(self) -> Iterable[str]:
        return self.written_names("key") or ["node_id"]

    def apply(self, batch: tensors.TensorBatch) -> None:
        for level, data in batch.levels.items():
            nodes = len(batch.need(level, "pos", "AttributeError"))
            data[next(iter(self.names("key")), "node_id")] = torch.arange(nodes, device=batch.device)


class RemoveKeys(Transform):
    """`NAGRemoveKeys` for a cloud of one level."""

    spt2 = spt3 = takes(keys=None, strict=False)
    not_printed = ("strict",)

    def attributes(self, release: str) -> dict[str, Any]:
        return {"keys": feature_names(self["keys"])}


class NAGRemoveKeys(RemoveKeys):
    """Deletes keys."""

    spt2 = spt3 = takes(level="all", keys=None, strict=False)

    def reads(self, levels: Sequence[int]) -> Iterable[Place]:
        return self.removes(levels) if self["strict"] else ()

    def removes(self, levels: Sequence[int]) -> Iterable[Place]:
        return self.places(levels, self.changes())

    def changes(self) -> Iterable[str]:
        return self.written_names("keys")

    def apply(self, batch: tensors.TensorBatch) -> None:
        for level in self.loaded_levels(batch):
            for key in sorted(set(self.names("keys"))):
                if self.flag("strict"):
                    batch.need(level, key, "Exception")
                del batch.levels[level][key]


class AddKeysTo(Transform):
    """`NAGAddKeysTo` for a cloud of one level."""

    spt2 = spt3 = _ADD_KEYS
    not_printed = ("strict",)

    def adds(self) -> Iterable[str]:
        return self.written_names("to")

    def attributes(self, release: str) -> dict[str, Any]:
        return {"keys": as_list(self["keys"])}


class NAGAddKeysTo(AddKeysTo):
    """Joins keys as columns of one key, usually the model's input `x`."""

    spt2 = spt3 = takes(level="all", **_ADD_KEYS)
    keeps_removed_values = True

    def reads(self, levels: Sequence[int]) -> Iterable[Place]:
        return self.places(levels, self.written_names("keys")) if self["strict"] else ()

    def removes(self, levels: Sequence[int]) -> Iterable[Place]:
        return self.places(levels, self.written_names("keys")) if self["delete_after"] else ()

    def changes(self) -> Iterable[str]:
        return [*self.adds(), *(self.written_names("keys") if self["delete_after"] else ())]

    def apply(self, batch: tensors.TensorBatch) -> None:
        keys, strict = self.names("keys"), self.flag("strict")
        at_once = self.generation == 3  # it concatenates once, even when it found nothing
        if not isinstance(to := self["to"], str):
            raise self.wrong("to", "a key")
        for level in self.loaded_levels(batch) if keys else ():
            data, earlier = batch.levels[level], batch.get(level, to)
            pieces = [] if earlier is None else [earlier]
            for key in keys:
                if (piece := batch.need(level, key, "Exception") if strict else batch.get(level, key)) is None:
                    continue
                if self.flag("delete_after"):
                    del data[key]
                if (pieces or strict) and len(piece) != (len(pieces[0]) if pieces else batch.nodes(level)):
                    raise StepError(f"Exception: {key} has not as many rows as {to}", level, key)
                pieces.append(_columns(piece))
            if at_once and not pieces:
                raise StepError(
                    f"RuntimeError: level {level} has nothing to join into {to}", level, keys[0], missing=True
                )
            if at_once and pieces[0].dim() == 1:
                raise StepError(f"RuntimeError: {to} has no columns to add to", level, to)
            if at_once:
                data[to] = torch.cat(pieces, 1)
            elif len(pieces) > (earlier is not None):
                data[to] = torch.cat([_columns(piece) for piece in pieces], -1)


class SelectColumns(Transform):
    """`NAGSelectColumns` for a cloud of one level."""

    spt2 = spt3 = takes(key=None, idx=None)

    def attributes(self, release: str) -> dict[str, Any]:
        require(self["key"] is not None)
        return {} if release == SPT_3 or self["idx"] is None else {"idx": printed_indices(as_list(self["idx"], int))}


class NAGSelectColumns(Transform):
    """Keeps some columns of a key."""

    spt2 = spt3 = takes(level="all", key=None, idx=None)


def _narrowest(integers: torch.Tensor) -> torch.dtype:
    low, high = (int(end) for end in integers.long().aminmax()) if integers.numel() else (0, 0)
    kinds = (torch.uint8, torch.int16, torch.int32, torch.int64)
    return next(kind for kind in kinds if torch.iinfo(kind).min <= low and high <= torch.iinfo(kind).max)


def _float_colours(colours: torch.Tensor) -> torch.Tensor:
    colours = colours.float()
    return (colours / 255 if colours.max() > 1 else colours).clamp(0, 1)


def _columns(values: torch.Tensor) -> torch.Tensor:
    return values.unsqueeze(-1) if values.dim() == 1 else values

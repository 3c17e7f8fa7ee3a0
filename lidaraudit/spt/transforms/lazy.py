"""The modules that a transform's code needs, each imported on first use.

A scan reads every transform's parameters and keys, and must not spend seconds on importing torch.
"""

import importlib
from typing import TYPE_CHECKING, Any

__all__ = ["actions", "crops", "engine", "masks", "neighbours", "pyg", "ragged", "sampling", "tensors", "torch"]


class _LazyModule:
    """Stands in for a module. `importlib.util.LazyLoader` would make torch look imported to other code."""

    def __init__(self, name: str) -> None:
        self._name = name

    def __getattr__(self, attribute: str) -> Any:
        return getattr(importlib.import_module(self._name), attribute)


if TYPE_CHECKING:
    import torch
    import torch_geometric as pyg

    from lidaraudit.skeleton import actions, crops, masks, ragged, sampling
    from lidaraudit.skeleton import batches as engine
    from lidaraudit.spt.tensors import batch as tensors
    from lidaraudit.spt.tensors import neighbours
else:
    torch, pyg = _LazyModule("torch"), _LazyModule("torch_geometric")
    actions = _LazyModule("lidaraudit.skeleton.actions")
    crops = _LazyModule("lidaraudit.skeleton.crops")
    engine = _LazyModule("lidaraudit.skeleton.batches")
    masks = _LazyModule("lidaraudit.skeleton.masks")
    ragged = _LazyModule("lidaraudit.skeleton.ragged")
    sampling = _LazyModule("lidaraudit.skeleton.sampling")
    tensors = _LazyModule("lidaraudit.spt.tensors.batch")
    neighbours = _LazyModule("lidaraudit.spt.tensors.neighbours")

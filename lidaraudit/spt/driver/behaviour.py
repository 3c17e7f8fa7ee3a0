"""Finds out how a checkout behaves by trying it, since users patch SPT. None means that it could not be tried."""

from __future__ import annotations

import importlib
from collections.abc import Callable
from contextlib import suppress
from typing import Any
from unittest import mock

_BATCH_SIZES = range(1, 17)
_ONLY_LOGS = {"log", "logger", "logging", "print", "debug", "info", "warning", "warn", "error", "root", "raw_dir"}


def try_checkout() -> dict[str, bool | None]:
    trials: dict[str, Callable[[], bool]] = {
        "keeps_links": _keeps_links,
        "squared_graph_distances": _squares_distances,
        "widens_labels": _widens_labels,
    }
    found: dict[str, bool | None] = dict.fromkeys(trials)
    for name, trial in trials.items():
        with suppress(Exception):
            found[name] = trial()
    return found


def try_loader(datamodule: Any) -> dict[str, Any]:
    """How the training clouds are put into batches, and whether the rule is another for other batch sizes."""
    settings = datamodule.hparams.dataloader
    size, loader = settings["batch_size"], datamodule.train_dataloader()
    found, varies = _batching(loader, size), False
    for other in _BATCH_SIZES:
        settings["batch_size"] = other
        varies |= _batching(datamodule.train_dataloader(), other) != found
    settings["batch_size"] = size
    return {**found, "batches_per_epoch": len(loader), "depends_on_batch_size": varies}


def needs_raw_files(dataset: Any) -> bool:
    """Whether a missing raw file makes the class download or stop. That must not be tried, so its code is read."""
    code = getattr(getattr(dataset, "download_dataset", None), "__code__", None)
    return code is not None and not _ONLY_LOGS.issuperset(code.co_names)


def gpu_bytes() -> int | None:
    """The memory of the smallest GPU."""
    import torch

    count = torch.cuda.device_count() if torch.cuda.is_available() else 0
    return min((torch.cuda.get_device_properties(at).total_memory for at in range(count)), default=None)


def _batching(loader: Any, size: int) -> dict[str, Any]:
    from torch.utils import data

    batches: Any = loader.batch_sampler
    if type(batches) is not data.BatchSampler or batches.batch_size != size:
        return {"batching": "custom", "drop_last": False}
    sampler: Any = batches.sampler
    order = {data.RandomSampler: "shuffle", data.SequentialSampler: "sequential"}.get(type(sampler), "custom")
    each_once = len(sampler) == len(loader.dataset) and not getattr(sampler, "replacement", False)
    return {"batching": order if each_once else "custom", "drop_last": bool(batches.drop_last)}


def _keeps_links() -> bool:
    """Make the selections that leave another level whole, and see whether every link is still there."""
    import torch

    spt = importlib.import_module("src.data")

    def hierarchy() -> Any:
        levels = [spt.Data(pos=torch.rand(count, 3)) for count in (16, 8, 4, 2)]
        for level, above in zip(levels, levels[1:]):
            nodes = torch.arange(len(level.pos))
            level.super_index = nodes // 2
            above.sub = spt.Cluster(nodes // 2, nodes, dense=True)
        return spt.NAG(levels)

    selected = [hierarchy().select(1, torch.arange(1, 8)), hierarchy().select(3, torch.tensor([1, 0]))]
    links = [(nag[at].super_index, nag[at + 1].sub) for nag in selected for at in range(3)]
    return all(link is not None for pair in links for link in pair)


def _squares_distances() -> bool:
    """Whether two large superpoints that touch get no edge, because their centres are far apart."""
    import torch

    neighbours: Any = importlib.import_module("src.utils.neighbors")

    def edges() -> int:
        # A large pair, and a small pair that is always linked, since SPT raises when no pair is.
        pos = torch.tensor([[x, 0.0, 0.0] for x in (0, 20, 20.5, 40.5, 100, 100.2, 100.5, 100.7)], device=device)
        return neighbours.cluster_radius_nn_graph(pos, torch.arange(8, device=device) // 2, k_max=1, gap=1)[0].shape[1]

    def search(query: Any, points: Any, K: Any, **_: Any) -> tuple[Any, ...]:
        return (*torch.cdist(query, points).square().topk(int(K), largest=False), None, None)

    device = "cuda" if torch.cuda.is_available() else "cpu"
    with suppress(Exception):
        return edges() == 1
    # FRNN needs a GPU, which a login node lacks. The code around it can still be tried.
    device, stays = "cpu", mock.patch.object(torch.Tensor, "cuda", lambda tensor: tensor)
    with stays, mock.patch.object(neighbours.frnn, "frnn_grid_points", search):
        return edges() == 1


def _widens_labels() -> bool:
    """Whether a voxel can count more points than its labels' type holds."""
    import torch

    labels, voxels = torch.zeros(256, dtype=torch.uint8), torch.zeros(256, dtype=torch.long)
    return int(importlib.import_module("src.utils").atomic_to_histogram(labels, voxels, n_bins=2)[0, 0]) == 256

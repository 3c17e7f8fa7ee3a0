"""Chooses the device to replay on, and the memory to spend there."""

from contextlib import suppress
from pathlib import Path

import psutil
import torch

from lidaraudit.errors import AuditError, DeviceError, first_sentence
from lidaraudit.settings.values import device_name
from lidaraudit.skeleton.archive import SkeletonArchive

_SHARE = 4  # of the free memory, one part in this many
_MOST_ON_HOST = 4 << 30  # a ceiling for the odd huge batch: usual work takes a small part of it
_LEAST_ON_GPU = 256 << 20  # with less free, the budget would hold few batches at a time


def choose_device(name: str) -> torch.device:
    """The device of that name, once it has been tried. A GPU that does not work raises `DeviceError`."""
    # Torch counts a GPU whose driver it cannot use, but does not call it available. Trying it gives the cause.
    if device_name(name) == "cpu" or not (count := torch.cuda.device_count()):
        if name.startswith("cuda"):
            raise AuditError(f"The device {name} was asked for, but torch finds no CUDA device. Use --device cpu.")
        return torch.device("cpu")
    index = int(name.partition(":")[2] or 0)
    if index >= count:
        raise AuditError(f"The device {name} was asked for, but there are {count}, counted from 0.")
    device = torch.device("cuda", index)
    _try_gpu(device)
    return device


def _try_gpu(device: torch.device) -> None:
    """Allocate, run a kernel of torch's and one of cuBLAS's, and wait for the result."""
    try:
        ones = torch.ones(8, 8, device=device)
        (ones @ ones).sum().item()
        free = free_memory(device)
    except Exception as error:  # no data is involved, so any error is the device's
        raise DeviceError(first_sentence(error)) from error
    if free < _LEAST_ON_GPU:
        raise DeviceError(f"it has {free >> 20:,} MiB free, and a replay needs {_LEAST_ON_GPU >> 20:,} MiB")


def device_for(name: str, archive: SkeletonArchive) -> torch.device:
    """As `choose_device`, and a GPU must also have room for the skeletons."""
    device, size = choose_device(name), sum(column.nbytes for column in archive.columns.values())
    already_there = any(place == str(device) for place, _ in archive.loaded)
    if device.type == "cuda" and not already_there and size > free_memory(device) // 2:
        raise DeviceError(f"the skeletons take {size >> 20:,} MiB, over half of its free memory")
    return device


def free_memory(device: torch.device) -> int:
    if device.type == "cuda":
        reusable = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)  # in torch's own cache
        return torch.cuda.mem_get_info(device)[0] + reusable
    free = psutil.virtual_memory().available
    with suppress(OSError, ValueError):  # a container's limit, which is "max" when there is none
        return min(free, int(Path("/sys/fs/cgroup/memory.max").read_text()))
    return free


def default_budget(device: torch.device, host_limit: int | None = None) -> int:
    """`host_limit` is the most memory that this process is allowed, as a Dask worker's is."""
    share = free_memory(device) // _SHARE
    return share if device.type == "cuda" else min(share, host_limit // _SHARE if host_limit else share, _MOST_ON_HOST)

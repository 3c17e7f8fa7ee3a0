"""The device to replay on, and the memory to spend there."""

from contextlib import suppress
from pathlib import Path

import psutil
import torch

from lidaraudit.errors import AuditError
from lidaraudit.formats.pack import Pack
from lidaraudit.replay.options import check_device

_SHARE = 4  # of the free memory, one part in this many
_MOST_ON_HOST = 4 << 30  # a ceiling for the odd huge batch: usual work takes a small part of it


def choose_device(name: str) -> torch.device:
    if check_device(name) == "cpu" or (name == "auto" and not torch.cuda.is_available()):
        return torch.device("cpu")
    if not torch.cuda.is_available():
        raise AuditError(f"The device {name} was asked for, but torch finds no CUDA device. Use --device cpu.")
    index = int(name.partition(":")[2] or 0)
    if index >= torch.cuda.device_count():
        raise AuditError(f"The device {name} was asked for, but there are {torch.cuda.device_count()}, counted from 0.")
    return torch.device("cuda", index)


def device_for(name: str, pack: Pack) -> torch.device:
    """`auto` takes the CPU when the skeletons would crowd the GPU."""
    device, size = choose_device(name), sum(column.nbytes for column in pack.columns.values())
    if device.type == "cuda" and size > free_memory(device) // 2:
        if name != "auto":
            raise AuditError(f"The skeletons take {size >> 20:,} MiB, too much for {device}. Use --device cpu.")
        return torch.device("cpu")
    return device


def free_memory(device: torch.device) -> int:
    if device.type == "cuda":
        return torch.cuda.mem_get_info(device)[0]
    free = psutil.virtual_memory().available
    with suppress(OSError, ValueError):  # a container's limit, which is "max" when there is none
        return min(free, int(Path("/sys/fs/cgroup/memory.max").read_text()))
    return free


def default_budget(device: torch.device, host_limit: int | None = None) -> int:
    """`host_limit` is the most memory that this process is allowed, as a Dask worker's is."""
    share = free_memory(device) // _SHARE
    return share if device.type == "cuda" else min(share, host_limit // _SHARE if host_limit else share, _MOST_ON_HOST)

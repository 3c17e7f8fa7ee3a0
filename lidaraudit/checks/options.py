"""What a caller can choose about a scan."""

from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from lidaraudit.checks.thresholds import Thresholds

if TYPE_CHECKING:
    from lidaraudit.cluster.connection import Cluster


@dataclass(frozen=True)
class ScanOptions:
    select: tuple[str, ...] = ()
    """The checks to run. Empty means all."""
    ignore: tuple[str, ...] = ()
    thresholds: Thresholds = field(default_factory=Thresholds)
    label_map: tuple[int, ...] | None = None
    """The training id of each LAS class code. It wins over the config's `ID2TRAINID`."""
    harmless: tuple[str, ...] = ()
    workers: int | None = None
    cache: bool = True
    cluster: "Cluster | None" = None


class CloudHook(NamedTuple):
    """More work on each cloud that the scan reads, so that no cloud is read twice."""

    function: Callable[[Any], Any]
    """Runs in the worker on the `Cloud`. It and its result must pickle."""
    sink: Callable[[Path, Any], None]
    """Gets that result in the parent, or an `UnreadableError` when the cloud or `function` failed."""

"""Where a cloud comes from. Code above this asks a source for the cloud, and never opens the cloud's path itself."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, BinaryIO, Protocol

from lidaraudit.storage import Stamp, regular_size, stamp

if TYPE_CHECKING:
    from lidaraudit.formats.cloud import Cloud, KeyFilter


class CloudSource(Protocol):
    """Gives one cloud. It is sent to worker processes, so it must pickle."""

    @property
    def path(self) -> Path:
        """The name that reports and caches know the cloud by."""

    @property
    def file(self) -> Path:
        """The file that a worker must be able to read."""

    def read(self, wanted: "KeyFilter") -> "Cloud":
        """Raises `UnreadableError` when the cloud cannot be had."""

    def stamp(self) -> Stamp:
        """Changes whenever the cloud would."""

    def open(self) -> BinaryIO:
        """The cloud as the bytes of an HDF5 file, to save with a case."""


@dataclass(frozen=True)
class StoredCloud:
    """A cloud that SPT saved as an HDF5 file."""

    path: Path

    @property
    def file(self) -> Path:
        return self.path

    def read(self, wanted: "KeyFilter") -> "Cloud":
        from lidaraudit.formats.hdf5 import read_cloud  # a scan that only reads its cache needs no h5py

        return read_cloud(self.path, wanted)

    def stamp(self) -> Stamp:
        return stamp(self.path)

    def open(self) -> BinaryIO:
        regular_size(self.path)
        return self.path.open("rb")


@dataclass(frozen=True)
class PartitionedCloud:
    """A cloud that lidaraudit made from a raw tile. It has the keys of a skeleton, and no features."""

    path: Path
    """The raw tile, followed by the sub-tile's id where there is a tiling."""
    file: Path
    has_instances: bool = False
    """SPT's own cloud would have `obj`, which changes how SPT 3 fails."""

    def read(self, wanted: "KeyFilter") -> "Cloud":
        cloud = StoredCloud(self.file).read(wanted)
        if self.has_instances:
            return replace(cloud, stored={level: keys | {"obj"} for level, keys in cloud.stored.items()})
        return cloud

    def stamp(self) -> Stamp:
        return int(self.has_instances), *stamp(self.file)

    def open(self) -> BinaryIO:
        return StoredCloud(self.file).open()

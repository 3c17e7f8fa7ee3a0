"""Where a cloud comes from. Code above this asks a source for the cloud, and never opens the cloud's path itself."""

from dataclasses import dataclass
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

    def read(self, wanted: "KeyFilter") -> "Cloud":
        from lidaraudit.formats.hdf5 import read_cloud  # a scan that only reads its cache needs no h5py

        return read_cloud(self.path, wanted)

    def stamp(self) -> Stamp:
        return stamp(self.path)

    def open(self) -> BinaryIO:
        regular_size(self.path)
        return self.path.open("rb")

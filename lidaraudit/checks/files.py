"""The check that any file can fail."""

from collections.abc import Iterator

from lidaraudit.checks.context import CheckContext
from lidaraudit.checks.facts import Facts, Unreadable
from lidaraudit.checks.registry import Problem, check
from lidaraudit.checks.survey import Scanned


@check(
    "file",
    "error",
    essential=True,
    advice="Unless memory or permission is the cause, copy or export the tile again, or delete the cloud for SPT to "
    "remake.",
)
def unreadable_file(file: Scanned[Facts], context: CheckContext) -> Iterator[Problem]:
    """A file cannot be read to its end.

    A tile is not LAS or LAZ, holds fewer points than its header claims, or fails to decode. A cloud is not HDF5, is
    cut short or half written, or is in no known layout. So is a file that hangs or kills its reader, or that changes
    while it is read. SPT would crash hours into preprocessing, or go on without the missing points.

    Every field of every point is decoded, as `laspy.read` does in SPT's readers.

    Sizes that a file claims are compared with the bytes that it has before anything is allocated. A tile may have up to
    2,147,483,647 points, 100,000 VLRs and 256 MiB of them. A cloud may have up to 16 levels and 4,096 classes. A
    reader is stopped after 60 s, and one more second for each megabyte of the file.
    """
    if isinstance(file.facts, Unreadable):
        yield Problem(f"The file cannot be read: {file.facts.cause}.")

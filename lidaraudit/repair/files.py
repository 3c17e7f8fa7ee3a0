"""Put one unchanged file in the copy: as a reflink, a hard link or a real copy."""

import os
import shutil
import stat
import sys
from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryDirectory

from lidaraudit.errors import AuditError
from lidaraudit.storage import changed, stamp

_FICLONE = 0x40049409  # fcntl has this name from Python 3.12


def share(source: Path, target: Path, *, hard_link: bool) -> bool:
    """Make `target` without taking room, where the file system can. Returns whether it did."""
    if _reflink(source, target):
        keep_attributes(source, target)
        return True
    if hard_link:
        with suppress(OSError):
            os.link(source.resolve(), target)  # Linux would link a symbolic link itself
            return True
    return False


def can_share_within(folder: Path) -> bool:
    with TemporaryDirectory(dir=folder) as scratch:
        Path(scratch, "first").touch()
        return share(Path(scratch, "first"), Path(scratch, "second"), hard_link=True)


def copy_file(source: Path, target: Path, out: Path) -> None:
    """Make a real copy. `out` is only named in errors."""
    before = stamp(source)
    try:
        shutil.copyfile(source, target)
        keep_attributes(source, target)
    except OSError as error:
        raise AuditError(f"Cannot write {out}: {error.strerror or error}, while copying {source}.") from error
    if changed(stamp(source), before):
        raise AuditError(f"{source} changed while it was being copied. Run fix again.")


def keep_attributes(source: Path, target: Path) -> None:
    """Give `target` the times and permissions of `source`. Not for a hard link, where it would change the input."""
    old = source.stat()
    # A cloud that is older than its raw tile is stale, and must be no less so in the copy.
    os.utime(target, ns=(old.st_atime_ns, old.st_mtime_ns))
    # The owner may always write: SPT does, even if the input is read-only, and a failed draft must be removable.
    owner = stat.S_IRWXU if stat.S_ISDIR(old.st_mode) else stat.S_IRUSR | stat.S_IWUSR
    with suppress(OSError):  # some file systems have no permissions
        target.chmod((old.st_mode & 0o777) | owner | (target.stat().st_mode & stat.S_ISGID))


def _reflink(source: Path, target: Path) -> bool:
    if sys.platform != "linux":
        return False
    import fcntl

    try:
        with source.open("rb") as old, target.open("xb") as new:
            fcntl.ioctl(new, _FICLONE, old.fileno())
    except FileExistsError:  # two names that differ in case, on a disk that ignores case
        raise
    except OSError:
        target.unlink(missing_ok=True)
        return False
    return True

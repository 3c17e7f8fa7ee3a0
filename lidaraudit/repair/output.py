"""Checks the folder that a command is to write to, and suggests one that is free."""

import itertools
import os
import shutil
from collections.abc import Iterable, Sequence
from pathlib import Path

from lidaraudit.errors import AuditError
from lidaraudit.spt.dataset.files import Dataset
from lidaraudit.spt.dataset.layout import absolute
from lidaraudit.storage import require_unused


def check_output(out: Path, inputs: Sequence[Path], dataset: Dataset) -> None:
    """Refuse a folder that is in use, or that a later run would read as more input."""
    if path := _input_holding(out, inputs, dataset):
        raise AuditError(f"--out {out} is inside the input {path}. Choose a folder outside it.")
    require_unused(out)


def require_room(draft: Path, needed: int, out: Path) -> None:
    """Refuse to start on `needed` bytes that the disk of `draft` cannot hold. `out` is only named in the error."""
    disk = shutil.disk_usage(draft)
    if disk.total and needed > disk.free:  # some network file systems give no sizes
        raise AuditError(
            f"There is not enough room for {out}: it needs {needed / 1e6:,.1f} MB, and {disk.free / 1e6:,.1f} MB is "
            "free. Make room, or choose another --out. On the input's own disk, unchanged files usually take none."
        )


def free_output(name: str, inputs: Sequence[Path], dataset: Dataset) -> Path:
    """An output folder that `check_output` accepts, in the working folder or as near above it as possible."""
    folders = (Path(*[os.pardir] * up) for up in range(len(Path.cwd().parts)))
    folder = next((each for each in folders if not _input_holding(each, inputs, dataset)), Path())
    names = (f"{name}-{number}" if number > 1 else name for number in itertools.count(1))
    return folder / next(each for each in names if not os.path.lexists(folder / each))


def _input_holding(path: Path, inputs: Sequence[Path], dataset: Dataset) -> Path | None:
    """The input folder that `path` is inside, if any."""
    real = Path(os.path.realpath(path))
    # A folder below an input may be a link to another disk.
    below = {file.path.parent for file in (*dataset.tiles, *dataset.clouds) if file.path not in inputs}
    return next((each for each in (*inputs, *sorted(below)) if real.is_relative_to(os.path.realpath(each))), None)


def common_folder(paths: Iterable[Path]) -> Path:
    """The deepest folder that holds all the paths. In the output, loose files keep their paths below it."""
    return Path(os.path.commonpath([absolute(path if path.is_dir() else path.parent) for path in paths]))

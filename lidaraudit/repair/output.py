"""Where a command may write."""

import os
from collections.abc import Iterable, Sequence
from pathlib import Path

from lidaraudit.dataset.files import Dataset
from lidaraudit.dataset.layout import absolute
from lidaraudit.errors import AuditError
from lidaraudit.storage import require_unused


def check_output(out: Path, inputs: Sequence[Path], dataset: Dataset) -> None:
    """Refuse a folder that is in use, or that a later run would read as more input."""
    real = Path(os.path.realpath(out))
    # A folder below an input may be a link to another disk.
    below = {file.path.parent for file in (*dataset.tiles, *dataset.clouds) if file.path not in inputs}
    for path in (*inputs, *sorted(below)):
        if real.is_relative_to(os.path.realpath(path)):
            raise AuditError(f"--out {out} is inside the input {path}. Choose a folder outside it.")
    require_unused(out)


def common_folder(paths: Iterable[Path]) -> Path:
    """Files that are in no dataset tree keep their paths below this."""
    return Path(os.path.commonpath([absolute(path if path.is_dir() else path.parent) for path in paths]))

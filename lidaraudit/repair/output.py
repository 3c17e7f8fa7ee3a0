"""Where a command may write."""

import os
from collections.abc import Iterable
from pathlib import Path

from lidaraudit.errors import AuditError
from lidaraudit.storage import require_unused


def check_output(out: Path, inputs: Iterable[Path]) -> None:
    """Refuse a folder that is in use, or that a later run would read as more input."""
    real = Path(os.path.realpath(out))
    for path in inputs:
        if real.is_relative_to(os.path.realpath(path)):
            raise AuditError(f"--out {out} is inside the input {path}. Choose a folder outside it.")
    require_unused(out)

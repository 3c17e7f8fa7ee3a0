"""One thing that is wrong with one file, or with the dataset."""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal

Severity = Literal["error", "warning"]


@dataclass(frozen=True)
class Finding:
    check: str
    severity: Severity
    path: Path
    message: str
    """A whole sentence that gives the value seen and the value wanted."""
    place: str = ""
    """Where in the file: world coordinates, or a level and a key."""
    advice: str = ""

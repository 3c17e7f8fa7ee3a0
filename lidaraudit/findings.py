"""What a command found wrong, and what it could not find out."""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal

Severity = Literal["error", "warning"]


@dataclass(frozen=True)
class Finding:
    """One thing that is wrong with one file, or with the dataset."""

    check: str
    severity: Severity
    path: Path
    message: str
    """A whole sentence that gives the value seen and the value wanted."""
    place: str = ""
    """Where in the file: world coordinates, or a level and a key."""
    advice: str = ""


@dataclass(frozen=True)
class Unknown:
    """Something that was not checked, and that could change the verdict. A run with one is never a pass."""

    reason: str
    """Whole sentences that say what is unknown."""
    remedy: str
    """What to do. The report follows it with a colon and the user's command."""
    flags: tuple[str, ...] = ()
    """What to add to that command."""

"""What `fix` and `retile` wrote."""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal

Rejection = Literal["", "too-small", "islands", "unreadable"]


@dataclass(frozen=True)
class Piece:
    """One file that `retile` wrote."""

    source: Path
    path: Path
    """Below the output folder."""
    points: int | None
    """None for a damaged file."""
    rejected: Rejection = ""


@dataclass(frozen=True)
class RetileResult:
    out: Path
    min_points: int
    max_points: int
    pieces: tuple[Piece, ...]

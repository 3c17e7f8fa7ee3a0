"""The callback through which a long job reports its progress."""

from collections.abc import Callable

Progress = Callable[[str, int, int], None]
"""Called with the name of the stage, the work done and the work in all."""


def quiet(stage: str, done: int, total: int) -> None:
    """Show nothing."""

"""The guard as one file, for environments that cannot install lidaraudit."""

from pathlib import Path

from lidaraudit.storage import write_whole

MODULE = "lidaraudit_guard"


def override(module: str) -> str:
    """What switches the guard on, added to the training command."""
    return f"+callbacks.guard._target_={module}.Guard"


def write_guard(folder: Path) -> Path:
    """An older copy is replaced. The guard is not imported, since that needs Lightning."""
    target = folder / f"{MODULE}.py"
    write_whole(target, (Path(__file__).parent.parent / "guard.py").read_bytes(), signature=b'"""lidaraudit guard:')
    return target

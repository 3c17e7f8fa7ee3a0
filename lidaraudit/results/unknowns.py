"""The unknowns that several commands word in the same way."""

from pathlib import Path

from lidaraudit.findings import Unknown
from lidaraudit.spelling import counted

LIST_FLAGS = ("--clouds", "clouds.txt")
WRITE_LIST = "write the id of every cloud that SPT trains on in clouds.txt, one on each line"


def unconfirmed_list(clouds: int, size: int, harm: str, blamed: Path | None) -> Unknown:
    """The run passes as counted, but would not with `size` clouds in its last batch."""
    reason = (
        f"SPT takes its clouds from a list in Python, which may not be the {clouds:,} on disk. If its last batch held "
        f"{counted(size, 'cloud')}, {harm}{f', because of {blamed}' if blamed else ''}."
    )
    return Unknown(reason, f"To confirm the list, {WRITE_LIST}", LIST_FLAGS)

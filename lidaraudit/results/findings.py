"""What a command found wrong, and what it could not find out."""

from dataclasses import dataclass
from pathlib import Path

from lidaraudit.settings.values import Severity
from lidaraudit.wording import counted

LIST_FLAGS = ("--clouds", "clouds.txt")
WRITE_LIST = "write the id of every cloud that SPT trains on in clouds.txt, one on each line"

Place = tuple[int, str]
"""A level and a key."""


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
    needs_spt: bool = False
    """The command also needs the flags that run the user's own code."""
    command: tuple[str, ...] = ()
    """Another command to run, in place of the user's."""


def unconfirmed_list(clouds: int, size: int, harm: str, blamed: Path | None) -> Unknown:
    """The unknown for a run that passes with the clouds on disk, but would not with `size` in its last batch."""
    reason = (
        f"SPT takes its clouds from a list in Python, which may not be the {clouds:,} on disk. If its last batch held "
        f"{counted(size, 'cloud')}, {harm}{f', because of {blamed}' if blamed else ''}."
    )
    return Unknown(reason, f"To confirm the list, run `lidaraudit init`. Or {WRITE_LIST}", LIST_FLAGS)


@dataclass(frozen=True)
class Fault:
    """One way in which a cloud is unsound, at one level and key."""

    level: int
    key: str
    """Empty for a fault of the whole file."""
    message: str

"""The label map, which gives the training id of each class code of a raw tile."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from lidaraudit.settings.values import count, listed

VOID = -1
DROPPED = -2
"""In place of an id, for a code whose points the dataset's reader leaves out."""
OTHER_CODES = "*"

_WANTED = "ids from code 0 up, such as 8,8,0,1, or pairs of code and id, such as 2:0,6:1,*:void"


@dataclass(frozen=True)
class LabelMap:
    """The training id of each class code. None stands for a code that has no id, on which a reader raises."""

    ids: Mapping[int, int | None]
    others: int | None = None
    """For every code that `ids` lacks."""
    is_list: bool = False
    """It was given as a list from code 0, as SPT's own maps are."""
    tried: range | None = None
    """For a map that was found by trying the user's reader, the codes that it is known for."""

    @classmethod
    def from_list(cls, ids: Sequence[int]) -> "LabelMap":
        return cls(dict(enumerate(ids)), is_list=True)

    def __getitem__(self, code: int) -> int | None:
        wrapped = code + len(self.ids) if self.is_list and code < 0 else code  # as numpy takes a negative index
        return self.ids.get(wrapped, self.others)

    def knows(self, code: int) -> bool:
        return self.tried is None or code in self.tried or code in self.ids

    @property
    def num_classes(self) -> int:
        """A guess, for when no config says. In a list, as in SPT's own maps, the highest id is void."""
        highest = max(label for label in (VOID, self.others, *self.ids.values()) if label is not None)
        return highest if self.is_list else highest + 1

    def __str__(self) -> str:
        if self.is_list:
            return ",".join(map(str, self.ids.values()))
        pairs = [*self.ids.items(), (OTHER_CODES, self.others)]
        return ",".join(f"{code}:{'void' if label == VOID else label}" for code, label in pairs if label is not None)


def read_label_map(value: Any) -> LabelMap | None:
    """From a list of ids, or from pairs of code and id, which may be text or a table."""
    if isinstance(value, LabelMap):
        return value
    words = [f"{code}:{label}" for code, label in value.items()] if isinstance(value, Mapping) else listed(str)(value)
    try:
        if not any(":" in word for word in words):
            return LabelMap.from_list([count(0)(word) for word in words]) if words else None
        pairs = [[part.strip() for part in word.strip("{}").split(":")] for word in words]
        ids = {code if code == OTHER_CODES else int(code): _label(label) for code, label in pairs}
    except ValueError:
        raise ValueError(_WANTED) from None
    if len(ids) < len(pairs):
        raise ValueError("a map that has each code only once")
    return LabelMap({code: label for code, label in ids.items() if isinstance(code, int)}, ids.get(OTHER_CODES))


def _label(word: str) -> int:
    return VOID if word.lower() in ("void", str(VOID)) else count(0)(word)

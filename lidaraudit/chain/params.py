"""A step's parameters, checked as SPT's constructors check them."""

import math
import re
from typing import Any

from lidaraudit.config.training import Step
from lidaraudit.errors import AuditError

_LARGEST = 2**40  # far above any count, and safe in 64-bit arithmetic


class Params:
    def __init__(self, step: Step) -> None:
        self.step = step

    def __getitem__(self, name: str) -> Any:
        return self.step.params.get(name)

    def wrong(self, name: str, wanted: str) -> AuditError:
        return AuditError(f"{self.step.name} has {name}={self[name]!r}; it must be {wanted}.")

    def flag(self, name: str) -> bool:
        if isinstance(self[name], str):  # SPT would take 'false' as true
            raise self.wrong(name, "true or false, without quotes")
        return bool(self[name])

    def integer(self, name: str, least: int = -_LARGEST, most: int = _LARGEST) -> int:
        value = self[name]
        if not isinstance(value, int) or not least <= value <= most:
            limits = f" from {least:,} to {most:,}" if least > -_LARGEST else ""
            raise self.wrong(name, f"a whole number{limits}")
        return int(value)

    def number(self, name: str) -> float:
        value = self[name]
        if not isinstance(value, int | float) or math.isnan(value):
            raise self.wrong(name, "a number")
        return float(value)

    def bounds(self, name: str, most: int = _LARGEST) -> int | list[int]:
        """A whole number, or a list with one for each level."""
        value = self[name]
        if not all(isinstance(each, int) and abs(each) <= most for each in listed(value)):
            raise self.wrong(name, f"a whole number up to {most:,}, or a list of them")
        return value

    def levels(self, bottom: int, top: int) -> range:
        """The levels that `level` names, even those that the clouds lack."""
        level = self["level"]
        if isinstance(level, int) and 0 <= level < 100:
            return range(level, level + 1)
        if level == "all":
            return range(bottom, top + 1)
        if isinstance(level, str) and (match := re.fullmatch(r"(\d\d?)([+-])", level)):
            return range(int(match[1]), top + 1) if match[2] == "+" else range(int(match[1]))
        raise self.wrong("level", "a level from 0 up, 'all', or such as '1+' or '2-'")


def listed(value: Any) -> list[Any]:
    return list(value) if isinstance(value, list | tuple) else [value]

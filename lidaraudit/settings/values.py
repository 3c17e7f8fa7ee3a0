"""Readers for the kinds of value that a setting takes, whether it comes from a file, a flag or a keyword.

Each reader returns the clean value, or raises `ValueError` with what was wanted.
"""

import os
import re
from collections.abc import Callable, Iterable, Mapping
from decimal import Decimal, InvalidOperation
from pathlib import Path
from typing import Any, Literal

from lidaraudit.errors import AuditError

Reader = Callable[[Any], Any]
PathLike = str | os.PathLike[str]
Paths = PathLike | Iterable[PathLike]
Severity = Literal["error", "warning"]

MAX_COUNT = 2**63 - 1  # counts and seeds end up in 64-bit integers
MAX_EFFORT = 1000
_SIZE = re.compile(r"(?P<amount>[\d.e+_]+)\s*(?:(?P<prefix>[kmgt])(?P<binary>i)?)?(?P<bytes>b)?", re.IGNORECASE)
_SMALLEST_SIZE = 1_000_000


class _Share(float):
    """A share that has been read, so that 100% is not refused as a bare 1 when it is read again."""


def text(value: Any) -> str:
    if not isinstance(value, str):
        raise ValueError("text in quotes")
    return value


def path(value: Any) -> Path:
    if not isinstance(value, str | os.PathLike) or not os.fspath(value) or "\0" in os.fspath(value):
        raise ValueError("a path")
    found = Path(os.path.expanduser(value))  # noqa: PTH111 (Path.expanduser raises on a file named "~old")
    # Path drops the dot of "./~/x", and a second reading would take that for the home folder.
    return found.absolute() if os.path.expanduser(found) != str(found) else found  # noqa: PTH111


def switch(value: Any) -> bool:
    if str(value).lower() not in ("true", "false"):
        raise ValueError("true or false")
    return str(value).lower() == "true"


def number(value: Any) -> float:
    return float(_decimal(value, "a number, such as 0.5 or 1e6"))


def share(value: Any) -> float:
    if isinstance(value, _Share):
        return value
    wanted, written = "a share from 0 to 1 or a percentage, such as 0.01 or 1%", str(value).strip()
    exact = _decimal(written.removesuffix("%"), wanted) / (100 if written.endswith("%") else 1)
    if not 0 <= exact <= 1:
        raise ValueError(wanted)
    if exact == 1 and not written.endswith("%"):  # It is usually meant as 1%, and would let every run pass.
        raise ValueError("written as 1% or as 100%, since 1 could mean either")
    return _Share(exact)


def count(least: int) -> Reader:
    def read(value: Any) -> int:
        wanted = f"a whole number from {least} up, such as 800 or 1e6"
        exact = _decimal(value, wanted)
        if exact < least or exact != exact.to_integral_value():
            raise ValueError(wanted)
        return int(exact)

    return read


def size(value: Any) -> int:
    """A size in bytes. A tiny one is refused, since its unit was surely left out."""
    wanted = "a size of at least 1MB with its unit, such as 512MB or 4GiB"
    if not (match := _SIZE.fullmatch(str(value).strip())):
        raise ValueError(wanted)
    power = "kmgt".index(match["prefix"].lower()) + 1 if match["prefix"] else 0
    # A bare letter, as in 4G, is binary, as it is for Slurm and Docker.
    base = 1000 if match["bytes"] and not match["binary"] else 1024
    total = int(_decimal(match["amount"], wanted) * base**power)
    if total < _SMALLEST_SIZE:
        raise ValueError(wanted)
    return total


def choice(*names: str) -> Reader:
    def read(value: Any) -> str:
        if str(value).lower() not in names:
            raise ValueError(f"one of {', '.join(names)}")
        return str(value).lower()

    return read


def several(each: Reader) -> Reader:
    """A list. A single value counts as a list of one."""

    def read(value: Any) -> tuple:
        single = isinstance(value, str | Mapping) or not isinstance(value, Iterable)
        return tuple(each(item) for item in ([value] if single else value))

    return read


def listed(each: Reader) -> Reader:
    """A list that may also be written with commas, as on a command line."""

    def read(value: Any) -> tuple:
        words = ",".join(several(str)(value)).strip("[] ").split(",")
        return tuple(each(word.strip()) for word in words if word.strip())

    return read


def hyphenated(value: Any) -> str:
    return str(value).replace("_", "-")


def table(key: Callable[[Any], str], each: Reader) -> Reader:
    def read(value: Any) -> dict:
        if not isinstance(value, Mapping):
            raise ValueError("a table of names and values")
        clean = {}
        for label, item in value.items():
            if key(label) in clean:
                raise ValueError(f"a table that has {label} only once")
            try:
                clean[key(label)] = each(item)
            except ValueError as wanted:
                raise ValueError(f"a table in which {label} is {wanted}") from None
        return clean

    return read


def device_name(value: Any) -> str:
    """Checks only the form of the name. The torch that will use the device checks that it exists."""
    if not re.fullmatch(r"auto|cpu|cuda(:\d{1,3})?", text(value)):
        raise AuditError(f"The device is {value!r}; it must be auto, cpu, cuda or cuda:N.")
    return value


def effort_factor(value: Any) -> float:
    if not 0 < (times := number(value)) <= MAX_EFFORT:
        raise AuditError(f"effort is {times:g}; it must be above 0 and at most {MAX_EFFORT:,}.")
    return times


def _decimal(value: Any, wanted: str) -> Decimal:
    try:
        exact = Decimal(str(value))
    except InvalidOperation:
        raise ValueError(wanted) from None
    if not exact.is_finite() or exact.copy_abs() > MAX_COUNT:
        raise ValueError(wanted)
    return exact

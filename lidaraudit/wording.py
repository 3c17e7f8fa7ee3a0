"""Counts and misspelt names, as every message words them."""

from collections import Counter
from collections.abc import Hashable, Iterable
from difflib import get_close_matches
from typing import TypeVar

Value = TypeVar("Value", bound=Hashable)


def plural(noun: str) -> str:
    return noun + ("es" if noun.endswith(("tch", "sh")) else "s")


def counted(amount: int, noun: str) -> str:
    return f"{amount:,} {noun if amount == 1 else plural(noun)}"


def joined(items: Iterable[object], limit: int = 8) -> str:
    names = [str(item) for item in items]
    more = f" and {len(names) - limit:,} more" if len(names) > limit else ""
    return ", ".join(names[:limit]) + more


def did_you_mean(name: str, known: Iterable[str]) -> str:
    """A sentence to append, with its leading space. Empty when no known name is close."""
    spellings = {each.lower(): each for each in known}
    return "".join(f" Did you mean {spellings[near]}?" for near in get_close_matches(name.lower(), spellings, n=1))


def unknown_name(kind: str, name: str, known: Iterable[str]) -> str:
    names = sorted(known)
    hint = did_you_mean(name, names) or f" Choose from {', '.join(names)}."
    return f"There is no {kind} called {name}.{hint}"


def commonest(values: Iterable[Value]) -> tuple[Value, int]:
    """The majority's value and its count. In a tie, the one that comes first."""
    return Counter(values).most_common(1)[0]


def levels_named(levels: Iterable[int]) -> str:
    names = [str(level) for level in levels]
    return f"level{'s' * (len(names) > 1)} {'/'.join(names)}"


def place_of(levels: Iterable[int], keys: Iterable[str]) -> str:
    """A place in a cloud."""
    return ", ".join((levels_named(levels), *keys))


def keys_in(place: str) -> list[str]:
    """The keys that `place_of` was given."""
    return place.split(", ")[1:]

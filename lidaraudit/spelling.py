"""Counts and misspelt names, as every message words them."""

from collections.abc import Iterable
from difflib import get_close_matches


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

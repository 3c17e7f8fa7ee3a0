"""How every message writes counts, figures, names and commands, and makes odd characters safe to print."""

import re
import shlex
from collections import Counter
from collections.abc import Hashable, Iterable, Sequence
from difflib import get_close_matches
from pathlib import Path
from typing import TypeVar

# Controls, line separators, text-direction overrides, undecodable bytes, and what XML forbids.
_UNPRINTABLE = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff\ufffe\uffff]")
_UNDECODABLE = re.compile(r"[\ud800-\udfff]")

Value = TypeVar("Value", bound=Hashable)


def plural(noun: str) -> str:
    return noun + ("es" if noun.endswith(("tch", "sh")) else "s")


def counted(amount: int, noun: str) -> str:
    return f"{amount:,} {noun if amount == 1 else plural(noun)}"


def joined(items: Iterable[object], limit: int = 8) -> str:
    names = [str(item) for item in items]
    more = f" and {len(names) - limit:,} more" if len(names) > limit else ""
    return ", ".join(names[:limit]) + more


def rounded(value: float) -> str:
    """Two significant figures, since a rate from trials is no more exact than that."""
    close = float(f"{value:.2g}")
    return f"{close:,.0f}" if close >= 10 else f"{close:g}"


def percent(share: float) -> str:
    """The share as a percentage. It is never rounded to 0% or to 100%."""
    if 0.995 <= share < 1:
        return ">99%"
    return "<0.01%" if 0 < share < 1e-4 else f"{rounded(100 * share)}%"


def how_often(rate: float, unit: str) -> str:
    """For a rate above zero: "about once in 300 epochs", or a share when it is common."""
    if rate >= 1:
        return f"in every {unit}"
    if rate > 0.2:
        return f"in {percent(rate)} of {plural(unit)}"
    return f"about once in {counted(round(float(f'{1 / rate:.2g}')), unit)}"


def duration(seconds: float) -> str:
    """A rough time, such as "about 3 minutes"."""
    size, unit = (3600, "hour") if seconds >= 7200 else (60, "minute") if seconds >= 120 else (1, "second")
    return f"about {counted(max(round(seconds / size), 1), unit)}"


def coordinates(point: Sequence[float]) -> str:
    return ", ".join(f"{axis} {value:.1f}" for axis, value in zip("xyz", point, strict=False))


def did_you_mean(name: str, known: Iterable[str]) -> str:
    """A sentence to append, with its leading space. Empty when no known name is close."""
    spellings = {each.lower(): each for each in known}
    return "".join(f" Did you mean {spellings[near]}?" for near in get_close_matches(name.lower(), spellings, n=1))


def unknown_name(kind: str, name: str, known: Iterable[str]) -> str:
    names = sorted(known)
    hint = did_you_mean(name, names) or f" Choose from {', '.join(names)}."
    return f"There is no {kind} called {name}.{hint}"


def commonest(values: Iterable[Value]) -> tuple[Value, int]:
    """The most frequent value and its count. In a tie, the one that comes first."""
    return Counter(values).most_common(1)[0]


def levels_named(levels: Iterable[int]) -> str:
    names = [str(level) for level in levels]
    return f"level{'s' * (len(names) > 1)} {'/'.join(names)}"


def place_of(levels: Iterable[int], keys: Iterable[str]) -> str:
    """A place in a cloud: its levels, then its keys."""
    return ", ".join((levels_named(levels), *keys))


def keys_in(place: str) -> list[str]:
    """The keys that `place_of` was given."""
    return place.split(", ")[1:]


def printable(text: object) -> str:
    """The text as one line that cannot control a terminal or break XML. Odd characters become visible escapes."""
    return _UNPRINTABLE.sub(_escape, str(text))


def encodable(text: object) -> str:
    """The text with a file name's undecodable bytes as visible escapes, and nothing else changed."""
    return _UNDECODABLE.sub(_escape, str(text))


def safe_in_log(text: str) -> str:
    """Break up `##[` and a line's leading `::`. GitHub's runner obeys them, and a file name could hold them."""
    return re.sub(r"(?m)^([^\S\n]*)::", r"\1./::", text).replace("##[", "##\\[")


def shell(words: Iterable[str | Path]) -> str:
    """A command that can be pasted into a shell."""
    return " ".join(map(_quote, words))


def _quote(word: str | Path) -> str:
    text = f"./{word}" if isinstance(word, Path) and str(word).startswith("-") else str(word)
    if not _UNPRINTABLE.search(text) and "##[" not in text:
        return shlex.quote(text)
    plain = re.compile(rb"[\w./ -]")
    raw = text.encode(errors="surrogateescape")
    return "$'" + "".join(chr(byte) if plain.match(bytes([byte])) else f"\\x{byte:02x}" for byte in raw) + "'"


def _escape(match: re.Match[str]) -> str:
    if "\udc80" <= match[0] <= "\udcff":
        return f"\\x{ord(match[0]) - 0xDC00:02x}"
    return ascii(match[0])[1:-1]

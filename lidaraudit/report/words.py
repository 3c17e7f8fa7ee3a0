"""Figures and names as a reader wants them."""

import re
import shlex
from collections.abc import Iterable, Sequence
from pathlib import Path

from lidaraudit.wording import counted, plural

# Controls, line separators, text-direction overrides, undecodable bytes, and what XML forbids.
_UNPRINTABLE = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff\ufffe\uffff]")
_UNDECODABLE = re.compile(r"[\ud800-\udfff]")


def _escape(match: re.Match[str]) -> str:
    if "\udc80" <= match[0] <= "\udcff":
        return f"\\x{ord(match[0]) - 0xDC00:02x}"
    return ascii(match[0])[1:-1]


def printable(text: object) -> str:
    """One line that cannot steer a terminal or break XML: odd characters become visible escapes."""
    return _UNPRINTABLE.sub(_escape, str(text))


def encodable(text: object) -> str:
    """The text as it is, but for a file name's undecodable bytes, which become visible escapes."""
    return _UNDECODABLE.sub(_escape, str(text))


def inert(text: str) -> str:
    """GitHub's runner obeys a log line that starts with `::` or holds `##[`, and a file name could make one."""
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


def rounded(value: float) -> str:
    """Two significant figures, which is all that a rate from trials deserves."""
    close = float(f"{value:.2g}")
    return f"{close:,.0f}" if close >= 10 else f"{close:g}"


def percent(share: float) -> str:
    """Never 0% or 100% unless it is exactly so."""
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


def place(point: Sequence[float]) -> str:
    return ", ".join(f"{axis} {value:.1f}" for axis, value in zip("xyz", point, strict=False))


def sentence(text: str) -> str:
    return text if not text or text.endswith((".", "?", "!")) else f"{text}."

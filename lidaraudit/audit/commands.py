"""Settings as the words of a command that the user can paste."""

from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from lidaraudit.config.values import hyphenated

_FLAGS = {"overrides": "--set", "thresholds": "--threshold"}
_LEFT_OUT = ("severities", "per_path_ignores", "out")  # two have no flag, and no verdict depends on the third


def path_words(paths: Iterable[Path]) -> list[str]:
    return [f"./{path}" if str(path).startswith("-") else str(path) for path in paths]


def flag_words(settings: Mapping[str, Any]) -> Iterator[str]:
    for name, value in settings.items():
        flag = _FLAGS.get(name, f"--{hyphenated(name)}")
        if isinstance(value, bool):
            yield flag if value else f"--no-{flag[2:]}"
        elif name not in _LEFT_OUT:
            yield from (word for each in _values(name, value) for word in (flag, each))


def _values(name: str, value: Any) -> list[str]:
    if name == "max_risk":
        return [f"{100 * value:.12g}%"]
    if name == "label_map":
        return [",".join(map(str, value))]
    if isinstance(value, Mapping):
        return [f"{key}={each:.15g}" for key, each in value.items()]
    return [str(each) for each in (value if isinstance(value, tuple) else [value])]

"""Resolve `${...}` on demand, in OmegaConf's grammar but with none of its process-wide resolvers."""

import os
import re
from typing import Any

from omegaconf import grammar_parser
from omegaconf.errors import OmegaConfBaseException
from omegaconf.grammar_visitor import GrammarVisitor

from lidaraudit.spt.config.documents import MAX_DEPTH
from lidaraudit.spt.config.expressions import SettingError, WorkBudget, evaluate

Key = tuple[Any, ...]

MAX_INTERPOLATION_LENGTH = 5_000
MAX_BRACKET_DEPTH = 20
_PARSING_WORK = 10  # Per character: the grammar's parser is that much slower than copying.
_NUMBER_OR_SWITCH = re.compile(r"-?\d{1,9}(\.\d{1,9})?|true|false", re.IGNORECASE)


class UnsetError(SettingError):
    """The value is `???`, or is known only where training runs."""


class AbsentError(SettingError):
    """The config has no such key."""


class ConfigTree:
    """A composed config. Each value is resolved when it is first asked for, and only then."""

    def __init__(self, root: dict[Any, Any]) -> None:
        self._root = root
        self._budget = WorkBudget()
        self._resolved: dict[Key, tuple[Key | None, Any]] = {}
        self._open: set[Key] = set()

    def has(self, key: Key) -> bool:
        return self._find(key) is not None

    def children(self, key: Key) -> dict[Any, Key] | list[Key] | None:
        """The keys inside a mapping or a list, with nothing below them resolved. None for any other value."""
        node = self._follow(key)
        if isinstance(node, dict):
            return {name: (*key, name) for name in node}
        return [(*key, index) for index in range(len(node))] if isinstance(node, list) else None

    def value(self, key: Key) -> Any:
        if len(key) > 2 * MAX_DEPTH:
            raise SettingError("its references are circular or nested too deeply")
        children = self.children(key)
        if isinstance(children, dict):
            return {name: self.value(child) for name, child in children.items()}
        if isinstance(children, list):
            return [self.value(child) for child in children]
        value = self._follow(key)
        self._budget.spend_on(value)
        return value

    def source(self, key: Key) -> Key:
        """Where a value is written out, once plain references are followed. A computed one is its own source."""
        place, node = self._find(key) or (None, None)
        return self._open_node(place, node)[0] or place or key

    def _follow(self, key: Key) -> Any:
        self._budget.spend(len(key))
        found = self._find(key)
        if found is None:
            raise AbsentError(f"{dotted(key)} is missing")
        return self._open_node(*found)[1]

    def _find(self, key: Key) -> tuple[Key | None, Any] | None:
        """The node as written and its own key, which is None inside a computed value. None when there is none."""
        place: Key | None = ()
        node: Any = self._root
        for part in key:
            place, node = self._open_node(place, node)
            if isinstance(node, list) and re.fullmatch(r"-?\d{1,9}", str(part)) and -len(node) <= int(part) < len(node):
                part = int(part) % len(node)
            elif not (isinstance(node, dict) and part in node):
                return None
            place, node = None if place is None else (*place, part), node[part]
        return place, node

    def _open_node(self, place: Key | None, node: Any) -> tuple[Key | None, Any]:
        """What a node stands for. A plain reference leads to its target, whose contents stay unresolved."""
        if place is None or not isinstance(node, str):
            return place, node
        if node == "???":
            raise UnsetError(f"{dotted(place)} is not set (???)")
        if "${" not in node:
            return place, node
        if place not in self._resolved:
            if place in self._open:
                raise SettingError(f"{dotted(place)} refers to itself")
            self._open.add(place)
            try:
                self._resolved[place] = self._interpolate(place, node)
            finally:
                self._open.remove(place)
        return self._resolved[place]

    def _interpolate(self, place: Key, text: str) -> tuple[Key | None, Any]:
        if reference := re.fullmatch(r"\$\{([\w.]+)\}", text):
            target = _absolute(reference[1], place)
            if (found := self._find(target)) is None:
                raise AbsentError(f"{dotted(target)} is missing")
            return self._open_node(*found)
        return None, self._parse(place, text, "configValue", "DEFAULT_MODE")

    def _parse(self, place: Key, text: str, rule: str, mode: str) -> Any:
        if len(text) > MAX_INTERPOLATION_LENGTH or _bracket_depth(text) > MAX_BRACKET_DEPTH:
            raise SettingError(f"the interpolation in {dotted(place)} is too long or nested too deeply")
        self._budget.spend(_PARSING_WORK * len(text))
        visitor = GrammarVisitor(
            lambda reference, _: self.value(_absolute(reference, place)),
            lambda name, args, args_str: self._call(place, name, args),
            memo=None,
        )
        try:
            return visitor.visit(grammar_parser.parse(text, rule, mode))
        except OmegaConfBaseException as error:
            raise SettingError(f"{dotted(place)} is not a valid interpolation: {error}") from error

    def _call(self, place: Key, resolver: str, arguments: tuple[Any, ...]) -> Any:
        match resolver, arguments:
            case "eval", (str(expression),):
                return evaluate(expression, self._budget)
            case "oc.decode", (str(text),):
                return self._parse(place, text, "singleElement", "VALUE_MODE")
            case "oc.select", (str(reference), *default):
                found = self._find(target := _absolute(reference, place))
                return self.value(target) if found and found[1] != "???" else next(iter(default), None)
            case "oc.env", (str(name), *default):
                return _environment(name, default)
            case (("eval" | "oc.decode" | "oc.select" | "oc.env"), _):
                raise SettingError(f"${{{resolver}:...}} in {dotted(place)} needs quoted text")
        raise UnsetError(f"{dotted(place)} calls ${{{resolver}:...}}, which only training can resolve")


def dotted(key: Key) -> str:
    return ".".join(map(str, key))


def _absolute(reference: str, place: Key) -> Key:
    """Leading dots count up from the value that holds the reference."""
    dots = len(reference) - len(reference.lstrip("."))
    return (*(place[:-dots] if dots else ()), *re.findall(r"[^.\[\]]+", reference))


def _environment(name: str, default: list[Any]) -> str | None:
    """Only numbers and switches are read: any other text could be a secret, and would reach reports and cases."""
    if name not in os.environ and default:
        return None if default[0] is None else str(default[0])
    if not _NUMBER_OR_SWITCH.fullmatch(os.environ.get(name, "")):
        raise UnsetError(f"the environment variable {name} is unset, or is not a number, true or false")
    return os.environ[name]


def _bracket_depth(text: str) -> int:
    depth = deepest = 0
    for bracket in re.findall(r"[][{}]", text):
        depth = depth + 1 if bracket in "[{" else max(depth - 1, 0)
        deepest = max(deepest, depth)
    return deepest

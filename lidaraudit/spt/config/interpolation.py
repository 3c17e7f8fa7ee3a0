"""Resolves the `${...}` in a config on demand, without running any code and with a limit on the work.

It uses OmegaConf's grammar, but none of the resolvers that the process has. `${eval:...}` goes to simpleeval.
"""

import ast
import operator
import os
import re
from collections.abc import Iterable, Iterator
from functools import partial, reduce
from typing import Any

from omegaconf.errors import OmegaConfBaseException
from simpleeval import EvalWithCompoundTypes, FunctionNotDefined, InvalidExpression, NameNotDefined

from lidaraudit.spt.config.documents import MAX_DEPTH
from lidaraudit.spt.config.private_api import interpolate

Key = tuple[Any, ...]
"""The names and list indices that lead from the top of a config to one value."""

MAX_INTERPOLATION_LENGTH = 5_000
MAX_BRACKET_DEPTH = 20
_PARSING_WORK = 10  # Per character: the grammar's parser is that much slower than copying.
_NUMBER_OR_SWITCH = re.compile(r"-?\d{1,9}(\.\d{1,9})?|true|false", re.IGNORECASE)
# Counted in values and characters handled. The largest stock experiment takes under a tenth of it.
MAX_WORK = 1_000_000
MAX_INTEGER_BITS = 256
_SYNTAX = (
    *(ast.Constant, ast.Name, ast.List, ast.Tuple, ast.Set, ast.Dict, ast.ListComp, ast.GeneratorExp, ast.DictComp),
    *(ast.UnaryOp, ast.BinOp, ast.BoolOp, ast.Compare, ast.IfExp, ast.Subscript, ast.Slice, ast.Call),
)


class ConfigValueError(Exception):
    """One value of a config is wrong. Whoever catches it adds the file's name."""


class UnsetError(ConfigValueError):
    """The value is `???`, or is known only where training runs."""


class AbsentError(ConfigValueError):
    """The config has no such key."""


class ConfigTree:
    """A composed config. Each value is resolved when it is first asked for, and only then."""

    def __init__(self, root: dict[Any, Any]) -> None:
        self._root = root
        self._budget = _WorkBudget()
        self._resolved: dict[Key, tuple[Key | None, Any]] = {}
        self._resolving: set[Key] = set()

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
            raise ConfigValueError("its references are circular or nested too deeply")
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
        return self._resolve(place, node)[0] or place or key

    def _follow(self, key: Key) -> Any:
        self._budget.spend(len(key))
        found = self._find(key)
        if found is None:
            raise AbsentError(f"{dotted(key)} is missing")
        return self._resolve(*found)[1]

    def _find(self, key: Key) -> tuple[Key | None, Any] | None:
        """The node as written and its own key, which is None inside a computed value. None when there is none."""
        place: Key | None = ()
        node: Any = self._root
        for part in key:
            place, node = self._resolve(place, node)
            if isinstance(node, list) and re.fullmatch(r"-?\d{1,9}", str(part)) and -len(node) <= int(part) < len(node):
                part = int(part) % len(node)
            elif not (isinstance(node, dict) and part in node):
                return None
            place, node = None if place is None else (*place, part), node[part]
        return place, node

    def _resolve(self, place: Key | None, node: Any) -> tuple[Key | None, Any]:
        """What a node stands for. A plain reference leads to its target, whose contents stay unresolved."""
        if place is None or not isinstance(node, str):
            return place, node
        if node == "???":
            raise UnsetError(f"{dotted(place)} is not set (???)")
        if "${" not in node:
            return place, node
        if place not in self._resolved:
            if place in self._resolving:
                raise ConfigValueError(f"{dotted(place)} refers to itself")
            self._resolving.add(place)
            try:
                self._resolved[place] = self._interpolate(place, node)
            finally:
                self._resolving.remove(place)
        return self._resolved[place]

    def _interpolate(self, place: Key, text: str) -> tuple[Key | None, Any]:
        if reference := re.fullmatch(r"\$\{([\w.]+)\}", text):
            target = _absolute(reference[1], place)
            if (found := self._find(target)) is None:
                raise AbsentError(f"{dotted(target)} is missing")
            return self._resolve(*found)
        return None, self._parse(place, text)

    def _parse(self, place: Key, text: str, *, decode: bool = False) -> Any:
        if len(text) > MAX_INTERPOLATION_LENGTH or _bracket_depth(text) > MAX_BRACKET_DEPTH:
            raise ConfigValueError(f"the interpolation in {dotted(place)} is too long or nested too deeply")
        self._budget.spend(_PARSING_WORK * len(text))
        call = partial(self._call, place)
        try:
            return interpolate(text, lambda reference: self.value(_absolute(reference, place)), call, decode=decode)
        except OmegaConfBaseException as error:
            raise ConfigValueError(f"{dotted(place)} is not a valid interpolation: {error}") from error

    def _call(self, place: Key, resolver: str, arguments: tuple[Any, ...]) -> Any:
        match resolver, arguments:
            case "eval", (str(expression),):
                return _evaluate(expression, self._budget)
            case "oc.decode", (str(text),):
                return self._parse(place, text, decode=True)
            case "oc.select", (str(reference), *default):
                found = self._find(target := _absolute(reference, place))
                return self.value(target) if found and found[1] != "???" else next(iter(default), None)
            case "oc.env", (str(name), *default):
                return _environment(name, default)
            case (("eval" | "oc.decode" | "oc.select" | "oc.env"), _):
                raise ConfigValueError(f"${{{resolver}:...}} in {dotted(place)} needs quoted text")
        raise UnsetError(f"{dotted(place)} calls ${{{resolver}:...}}, which only training can resolve")


def dotted(key: Key) -> str:
    return ".".join(map(str, key))


def _absolute(reference: str, place: Key) -> Key:
    """The key that a reference names. Each leading dot goes one step up from `place`, which holds the reference."""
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


class _WorkBudget:
    """The work that resolving one config may still take."""

    def __init__(self) -> None:
        self._left = MAX_WORK

    def spend(self, work: int) -> None:
        self._left -= work
        if self._left < 0:
            raise ConfigValueError("it takes too much work to resolve, or its value is too large")

    def spend_on(self, value: Any, times: int = 1) -> None:
        """Count every part of a value as work. A shared part counts as often as it appears."""
        self.spend(times * (1 + len(value) if isinstance(value, str | bytes) else 1))
        if isinstance(value, int) and value.bit_length() > MAX_INTEGER_BITS:
            raise ConfigValueError("it holds a number that is too large")
        if isinstance(value, dict | list | tuple | set):
            for item in value.items() if isinstance(value, dict) else value:
                self.spend_on(item, times)


class _SortedSet(set[Any]):
    """A set with a fixed order. Python's own differs between processes, and would change the cache keys."""

    def __iter__(self) -> Iterator[Any]:
        return iter(sorted(super().__iter__(), key=lambda item: (type(item).__name__, item)))


class _Evaluator(EvalWithCompoundTypes):
    """Evaluates `${eval:...}`: only data, operators and a few built-in functions, with all work counted."""

    def __init__(self, budget: _WorkBudget) -> None:
        plain = {function.__name__: function for function in (abs, bool, float, int, len, max, min, sorted)}
        super().__init__(functions={**plain, "ListConfig": list, "sum": self._sum}, names={})
        self._budget = budget
        self.nodes: dict[type, Any] = {kind: self.nodes[kind] for kind in _SYNTAX}
        self.operators.update({ast.Mult: self._multiply, ast.Pow: _power, ast.Mod: _remainder})

    def _eval(self, node: ast.AST) -> Any:
        value = super()._eval(node)
        if isinstance(value, set):
            value = _SortedSet(value)
        self._budget.spend_on(value)
        return value

    def _multiply(self, left: Any, right: Any) -> Any:
        for sequence, times in ((left, right), (right, left)):
            if isinstance(sequence, list | tuple | str | bytes) and isinstance(times, int):
                self._budget.spend_on(sequence, max(times, 0))
        return left * right

    def _sum(self, items: Iterable[Any], start: Any = 0) -> Any:
        def add(total: Any, item: Any) -> Any:
            self._budget.spend(operator.length_hint(total))  # Summing lists copies the total each time.
            return total + item

        return reduce(add, items, start)


def _evaluate(expression: str, budget: _WorkBudget) -> Any:
    try:
        return _plain(_Evaluator(budget).eval(expression, ast.parse(expression.strip(), mode="eval").body))
    except (FunctionNotDefined, NameNotDefined) as error:
        name = error.func_name if isinstance(error, FunctionNotDefined) else error.name
        raise ConfigValueError(f"${{eval:...}} runs no code here, and does not know the name {name}") from error
    except InvalidExpression as error:
        raise ConfigValueError(f"${{eval:...}} runs no code here: {str(error).removeprefix('Sorry, ')}") from error
    except (SyntaxError, ArithmeticError, LookupError, TypeError, ValueError, AttributeError, MemoryError) as error:
        raise ConfigValueError(f"${{eval:...}} fails with {type(error).__name__}: {error}") from error


def _power(base: Any, exponent: Any) -> Any:
    if abs(exponent) > MAX_INTEGER_BITS:
        raise OverflowError("the exponent is too large")
    return base**exponent


def _remainder(left: Any, right: Any) -> Any:
    if isinstance(left, str | bytes):  # A format can ask for any width.
        raise TypeError("% takes numbers only")
    return left % right


def _plain(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple | set):
        return [_plain(item) for item in value]
    if isinstance(value, int | float | str | None):
        return value
    raise TypeError("the result is not a number, text, a list or a mapping")

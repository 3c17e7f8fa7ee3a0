"""`${eval:...}` without Python's `eval`: data in, data out, and a bounded amount of work."""

import ast
import operator
from collections.abc import Iterable, Iterator
from functools import reduce
from typing import Any

from simpleeval import EvalWithCompoundTypes, FunctionNotDefined, InvalidExpression, NameNotDefined

# Counted in values and characters handled. The largest stock experiment takes under a tenth of it.
MAX_WORK = 1_000_000
MAX_INTEGER_BITS = 256

_SYNTAX = (
    *(ast.Constant, ast.Name, ast.List, ast.Tuple, ast.Set, ast.Dict, ast.ListComp, ast.GeneratorExp, ast.DictComp),
    *(ast.UnaryOp, ast.BinOp, ast.BoolOp, ast.Compare, ast.IfExp, ast.Subscript, ast.Slice, ast.Call),
)


class SettingError(Exception):
    """One value of a config is wrong. Whoever catches it adds the file's name."""


class WorkBudget:
    """The work that resolving one config may still take."""

    def __init__(self) -> None:
        self._left = MAX_WORK

    def spend(self, work: int) -> None:
        self._left -= work
        if self._left < 0:
            raise SettingError("it takes too much work to resolve, or its value is too large")

    def spend_on(self, value: Any, times: int = 1) -> None:
        """Pay for every part of a value, shared parts as often as they appear."""
        self.spend(times * (1 + len(value) if isinstance(value, str | bytes) else 1))
        if isinstance(value, int) and value.bit_length() > MAX_INTEGER_BITS:
            raise SettingError("it holds a number that is too large")
        if isinstance(value, dict | list | tuple | set):
            for item in value.items() if isinstance(value, dict) else value:
                self.spend_on(item, times)


def evaluate(expression: str, budget: WorkBudget) -> Any:
    try:
        return _plain(_Evaluator(budget).eval(expression, ast.parse(expression.strip(), mode="eval").body))
    except (FunctionNotDefined, NameNotDefined) as error:
        name = error.func_name if isinstance(error, FunctionNotDefined) else error.name
        raise SettingError(f"${{eval:...}} runs no code here, and does not know the name {name}") from error
    except InvalidExpression as error:
        raise SettingError(f"${{eval:...}} runs no code here: {str(error).removeprefix('Sorry, ')}") from error
    except (SyntaxError, ArithmeticError, LookupError, TypeError, ValueError, AttributeError, MemoryError) as error:
        raise SettingError(f"${{eval:...}} fails with {type(error).__name__}: {error}") from error


class _SortedSet(set[Any]):
    """Python's own order changes from one process to the next, and would change cache keys with it."""

    def __iter__(self) -> Iterator[Any]:
        return iter(sorted(super().__iter__(), key=lambda item: (type(item).__name__, item)))


class _Evaluator(EvalWithCompoundTypes):
    def __init__(self, budget: WorkBudget) -> None:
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

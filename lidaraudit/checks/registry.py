"""The list of checks. Each is one decorated function, whose docstring is its documentation."""

import importlib
import inspect
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, TypeVar

from lidaraudit.checks.context import CheckContext
from lidaraudit.errors import AuditError
from lidaraudit.results.findings import Finding, Unknown
from lidaraudit.settings.values import Severity
from lidaraudit.wording import did_you_mean

Scope = Literal["file", "tile", "cloud", "dataset"]
SCOPE_TITLES: dict[Scope, str] = {
    "file": "Any file",
    "tile": "Raw tiles",
    "cloud": "Preprocessed clouds",
    "dataset": "The dataset and the config",
}
_MODULES = ("files", "tiles", "terrain", "values", "clouds", "keys", "collate", "overlap", "dataset")


@dataclass(frozen=True)
class Problem:
    """What a check yields. The runner adds the check's name, and whatever is left out here."""

    message: str
    place: str = ""
    advice: str = ""
    severity: Severity | None = None
    path: Path | None = None


@dataclass(frozen=True)
class Check:
    name: str
    severity: Severity
    """The worst that it gives. Its documentation says when it gives less."""
    scope: Scope
    documentation: str
    """Markdown paragraphs, of which the first is one line."""
    advice: str
    function: Callable[..., Iterable[Problem | Unknown]]
    together: bool
    """Whether `function` judges the whole `ScannedDataset` at once, rather than one `Scanned` file."""
    skip: Callable[[CheckContext], str]
    """Given the scan's settings, why it cannot run, or an empty string."""
    essential: bool
    """Whether every command that judges a run makes this check, on every cloud of that run."""

    @property
    def summary(self) -> str:
        return self.documentation.partition("\n")[0]

    def finding(self, problem: Problem, path: Path) -> Finding:
        severity, advice = problem.severity or self.severity, problem.advice or self.advice
        return Finding(self.name, severity, problem.path or path, problem.message, problem.place, advice)


_CHECKS: dict[str, Check] = {}
Function = TypeVar("Function", bound=Callable[..., Iterable[Problem | Unknown]])


def check(
    scope: Scope,
    severity: Severity,
    *,
    advice: str,
    together: bool = False,
    essential: bool = False,
    skip: Callable[[CheckContext], str] = lambda context: "",
) -> Callable[[Function], Function]:
    """Register a check under its function's name, with hyphens for underscores."""

    def register(function: Function) -> Function:
        name = function.__name__.replace("_", "-")
        text, whole = inspect.getdoc(function) or "", together or scope == "dataset"
        _CHECKS[name] = Check(name, severity, scope, text, advice, function, whole, skip, essential)
        return function

    return register


def all_checks() -> tuple[Check, ...]:
    """Every check, by scope and then as written."""
    modules = [importlib.import_module(f"lidaraudit.checks.{name}").__name__ for name in _MODULES]
    scopes = list(SCOPE_TITLES)
    return tuple(sorted(_CHECKS.values(), key=lambda c: (scopes.index(c.scope), modules.index(c.function.__module__))))


def find_check(name: str) -> Check:
    """Raises `AuditError`, with the nearest name, when there is no such check."""
    checks = {check.name: check for check in all_checks()}
    if name not in checks:
        hint = did_you_mean(name, checks) or " `lidaraudit checks` lists them."
        raise AuditError(f"There is no check named {name!r}.{hint}")
    return checks[name]


def essential_checks() -> tuple[str, ...]:
    return tuple(check.name for check in all_checks() if check.essential)


def choose_checks(select: Collection[str], ignore: Collection[str]) -> tuple[Check, ...]:
    selected, ignored = ({find_check(name).name for name in names} for names in (select, ignore))
    # A file that could not be read has passed none of the selected checks.
    wanted = selected and selected | {"unreadable-file"}
    return tuple(c for c in all_checks() if c.name not in ignored and (c.name in wanted or not wanted))

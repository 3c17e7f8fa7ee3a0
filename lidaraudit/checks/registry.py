"""The list of checks. Each is one decorated function, whose docstring is its documentation.

Every module directly in this package is imported, so a new check needs no entry anywhere else. None of those modules
may import numpy as it loads: a scan that only reads its cache would wait for it.
"""

import importlib
import inspect
import pkgutil
from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import KW_ONLY, dataclass
from functools import cache
from pathlib import Path
from typing import Literal

from lidaraudit.checks.context import CheckContext, ScannedDataset
from lidaraudit.errors import AuditError
from lidaraudit.results.findings import Finding, Unknown
from lidaraudit.settings.values import Severity
from lidaraudit.wording import did_you_mean

Scope = Literal["file", "tile", "cloud", "dataset"]
Need = Literal["tiles", "clouds", "every file", "config"]
SCOPE_TITLES: dict[Scope, str] = {
    "file": "Any file",
    "tile": "Raw tiles",
    "cloud": "Preprocessed clouds",
    "dataset": "The dataset and the config",
}
_NO_CONFIG = "it needs --config"
_CHECKS: dict[str, "Check"] = {}


@dataclass(frozen=True)
class Problem:
    """What a check yields. It becomes a `Finding`, whose empty fields are filled in from the check and the file."""

    message: str
    place: str = ""
    advice: str = ""
    severity: Severity | None = None
    path: Path | None = None


CheckFunction = Callable[..., Iterable[Problem | Unknown]]
SkipRule = Callable[[CheckContext], str]
"""Gives the reason why a check cannot run with these settings, or an empty string."""


@dataclass
class Check:
    """A decorator that makes a function a check of the scan. The check has its name, with hyphens for underscores."""

    scope: Scope
    severity: Severity
    """The worst that it gives. Its documentation says when it gives less."""
    _: KW_ONLY
    advice: str
    together: bool = False
    """It is given the `ScannedDataset`, although its scope is not "dataset"."""
    essential: bool = False
    """Every command that judges a run makes this check, on every cloud of that run."""
    needs: Collection[Need] = ()
    """It is skipped without these. One that goes by totals or by the majority needs "every file" to have been read."""
    skip: SkipRule | None = None

    def __call__(self, function: CheckFunction) -> CheckFunction:
        """The function is given a `Scanned` file or the `ScannedDataset`, and then the `CheckContext`."""
        self.function, self.name = function, function.__name__.replace("_", "-")
        _CHECKS[self.name] = self
        return function

    @property
    def documentation(self) -> str:
        """Markdown paragraphs, of which the first is one line."""
        return inspect.getdoc(self.function) or ""

    @property
    def summary(self) -> str:
        return self.documentation.partition("\n")[0]

    def why_skipped(self, scanned: ScannedDataset, context: CheckContext) -> str:
        """An empty string when it can run."""
        if not scanned.dataset.tiles and (self.scope == "tile" or "tiles" in self.needs):
            return "there are no raw tiles"
        if not scanned.dataset.clouds and (self.scope == "cloud" or "clouds" in self.needs):
            return "there are no clouds"
        if scanned.interrupted and "every file" in self.needs:
            return "the scan was interrupted"
        if not context.config and "config" in self.needs:
            return _NO_CONFIG
        return self.skip(context) if self.skip else ""

    def run(self, scanned: ScannedDataset, context: CheckContext) -> Iterator[Finding | Unknown]:
        subjects: list[tuple[object, Path]] = [(scanned, scanned.dataset.root or Path())]
        if not self.together and self.scope != "dataset":
            files = {"file": scanned.files, "tile": scanned.tiles, "cloud": scanned.clouds}[self.scope]
            subjects = [(file, file.path) for file in files if not file.linked]
        for subject, path in subjects:
            for each in self.function(subject, context):
                yield each if isinstance(each, Unknown) else self._finding(each, path)

    def _finding(self, problem: Problem, path: Path) -> Finding:
        severity, advice = problem.severity or self.severity, problem.advice or self.advice
        return Finding(self.name, severity, problem.path or path, problem.message, problem.place, advice)


def unless(found: Callable[[CheckContext], object], reason: str) -> SkipRule:
    """Skip a check unless `found` gives something true. With no config at all, that is given as the reason."""
    return lambda context: "" if found(context) else reason if context.config else _NO_CONFIG


def unless_lock(context: CheckContext) -> str:
    return "" if context.lock else "it needs `lidaraudit init`, or --spt"


@cache
def all_checks() -> tuple[Check, ...]:
    """Every check in the order that they run: by scope, then by the name of its module, and then as written."""
    for module in pkgutil.iter_modules([str(Path(__file__).parent)]):
        if not module.ispkg:
            importlib.import_module(f"{__package__}.{module.name}")
    scopes = list(SCOPE_TITLES)
    return tuple(sorted(_CHECKS.values(), key=lambda check: (scopes.index(check.scope), check.function.__module__)))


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

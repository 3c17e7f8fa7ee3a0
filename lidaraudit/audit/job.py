"""One run's settings, config and dataset, found and checked before any long work starts."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, fields, replace
from pathlib import Path
from typing import Any

from lidaraudit.checks.options import ScanOptions
from lidaraudit.checks.thresholds import Thresholds
from lidaraudit.config.settings import (
    FileSettings,
    PathLike,
    Paths,
    SettingsFile,
    load_settings,
    merge,
    read_values,
)
from lidaraudit.config.training import TrainingConfig
from lidaraudit.dataset.discover import discover
from lidaraudit.dataset.files import Dataset
from lidaraudit.errors import AuditError
from lidaraudit.replay.options import ReplayOptions
from lidaraudit.results.audit import Audit
from lidaraudit.risk.options import RiskOptions
from lidaraudit.spelling import unknown_name


@dataclass(frozen=True)
class Job:
    command: str
    settings: Mapping[str, Any]
    settings_file: Path | None
    config: TrainingConfig | None
    dataset: Dataset

    def audit(self) -> Audit:
        """The audit before anything has run."""
        return Audit(self.command, fail_on=self.settings.get("fail_on", "error"), settings_file=self.settings_file)

    @contextmanager
    def on(self, scheduler: str | None) -> Iterator["Job"]:
        """The job with its tasks on that Dask scheduler or, with None, on this machine."""
        if scheduler is None:
            yield self
            return
        from lidaraudit.cluster.connection import connect

        with connect(scheduler) as cluster:
            yield replace(self, settings={**self.settings, "cluster": cluster})

    def needed_config(self) -> TrainingConfig:
        if self.config is None:
            raise AuditError(f"{self.command} needs the config that you train with. Give it with --config.")
        return self.config

    def scan_options(self) -> ScanOptions:
        return ScanOptions(**{**self._among(ScanOptions), "thresholds": self._thresholds()})

    def replay_options(self, command_line: Sequence[str]) -> ReplayOptions:
        return ReplayOptions(**self._among(ReplayOptions), command=tuple(command_line))

    def risk_options(self) -> RiskOptions:
        return RiskOptions(**self._among(RiskOptions))

    def _among(self, options: type) -> dict[str, Any]:
        return {field.name: self.settings[field.name] for field in fields(options) if field.name in self.settings}

    def _thresholds(self) -> Thresholds:
        defaults = {field.name.replace("_", "-"): field.default for field in fields(Thresholds)}
        values: dict[str, Any] = {}
        for name, value in self.settings.get("thresholds", {}).items():
            if name not in defaults:
                raise AuditError(unknown_name("threshold", name, defaults))
            whole = isinstance(defaults[name], int) and value.is_integer()
            values[name.replace("-", "_")] = int(value) if whole else value
        return Thresholds(**values)


def output_folder(out: PathLike) -> Path:
    folder: Path | None = read_values({"out": out}, FileSettings).get("out")
    if folder is None:
        raise AuditError("No folder was named to write to. Give one with --out.")
    return folder


def gather_settings(
    paths: Paths, settings: PathLike | SettingsFile | None, given: Mapping[str, Any], schema: type
) -> tuple[dict[str, Any], Path | None]:
    """The settings in force, and the file that some came from. `schema` says which keywords `given` may hold."""
    file = settings if settings is None or isinstance(settings, SettingsFile) else load_settings(Path(settings))
    values = merge(file.values if file else {}, read_values(given, schema))
    values["paths"] = read_values({"paths": paths}, FileSettings).get("paths") or values.get("paths")
    if not values["paths"]:
        raise AuditError("No data was named. Give a folder or files, or set paths in lidaraudit.toml.")
    return values, file.path if file else None


def prepare(
    command: str, paths: Paths, settings: PathLike | SettingsFile | None, given: Mapping[str, Any], schema: type
) -> Job:
    values, file = gather_settings(paths, settings, given, schema)
    if values["overrides"] and "config" not in values:
        raise AuditError("Overrides (--set) change a config, and none was given. Give it with --config.")
    config = None
    if "config" in values:
        # Hydra takes longer to import than a small tile takes to scan.
        from lidaraudit.config.load import load_config

        config = load_config(values["config"], values["overrides"])
    dataset = discover(values["paths"], config=config, hash_name=values.get("hash"), cloud_list=values.get("clouds"))
    return Job(command, values, file, config, dataset)

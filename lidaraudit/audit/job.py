"""One run's settings, config and dataset, found and checked before any long work starts."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, fields, replace
from pathlib import Path
from typing import Any

from lidaraudit.audit.commands import flag_words, path_words
from lidaraudit.checks.options import ScanOptions
from lidaraudit.checks.thresholds import Thresholds
from lidaraudit.config.settings import (
    FileSettings,
    PathLike,
    Paths,
    SettingsFile,
    find_settings,
    load_settings,
    merge,
    read_values,
)
from lidaraudit.config.training import FEATURE_LISTS, LOAD_KEYS, TrainingConfig
from lidaraudit.dataset.discover import discover
from lidaraudit.dataset.files import Dataset
from lidaraudit.errors import AuditError
from lidaraudit.findings import Unknown
from lidaraudit.replay.options import ReplayOptions
from lidaraudit.results.audit import Audit
from lidaraudit.risk.options import RiskOptions
from lidaraudit.spelling import unknown_name

_EPOCHS = ("--set", "trainer.max_epochs=N")


@dataclass(frozen=True)
class Job:
    command: str
    settings: Mapping[str, Any]
    settings_file: Path | None
    config: TrainingConfig | None
    dataset: Dataset
    given: Mapping[str, Any] = field(default_factory=dict)
    """The settings that did not come from the file."""

    def audit(self) -> Audit:
        """The audit before anything has run."""
        return Audit(
            self.command,
            fail_on=self.settings.get("fail_on", "error"),
            settings_file=self.settings_file,
            input_unknowns=(*self.dataset.unknowns, *self._config_unknowns()),
            rerun=self.words(self.command, self.settings["paths"], self.given),
        )

    def words(self, command: str, paths: Iterable[Path], given: Mapping[str, Any]) -> tuple[str, ...]:
        """A command line that reads the same settings file as this job."""
        found = None
        with suppress(AuditError):
            found = find_settings()
        file = ("--settings", *path_words([self.settings_file])) if self.settings_file else ("--no-settings",)
        return (
            "lidaraudit",
            command,
            *path_words(paths),
            *flag_words(given),
            *(file if self.settings_file != found else ()),
        )

    def _config_unknowns(self) -> Iterator[Unknown]:
        if not (config := self.config):
            return
        for key in config.unresolved:
            if key.removeprefix("datamodule.") in (*FEATURE_LISTS, *LOAD_KEYS, "num_classes"):
                reason = f"Only training can resolve {key}, so the clouds were not checked against it."
                yield Unknown(reason, "Give its value in place of VALUE", ("--set", f"{key}=VALUE"))
        # Elsewhere --epochs says what the verdict is about. In a gate it only shortens the replay.
        unbounded = config.endless or (self.command == "gate" and config.max_epochs is None)
        if unbounded and _judges_a_run(self.command, self.settings):
            reason = f"{config.source} does not say how long training runs, and the risk grows with every epoch."
            yield Unknown(reason, "Give the most epochs that you will train in place of N", _EPOCHS)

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
        return {each.name: self.settings[each.name] for each in fields(options) if each.name in self.settings}

    def _thresholds(self) -> Thresholds:
        defaults = {each.name.replace("_", "-"): each.default for each in fields(Thresholds)}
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
    dataset = discover(
        values["paths"],
        config=config,
        hash_name=values.get("hash"),
        cloud_list=values.get("clouds"),
        whole_run=_judges_a_run(command, values),
    )
    return Job(command, values, file, config, dataset, read_values(given, schema))


def _judges_a_run(command: str, settings: Mapping[str, Any]) -> bool:
    """Rather than just the files that it is given."""
    return command != "scan" and not (command == "gate" and settings.get("scan_only"))

"""A job is one command with its settings, config and dataset, all checked before any long work starts."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from lidaraudit.audit import locks
from lidaraudit.audit.locks import PlacedLock
from lidaraudit.errors import AuditError
from lidaraudit.parallel.executor import Executor
from lidaraudit.progress import Progress
from lidaraudit.results.audit import Audit
from lidaraudit.results.findings import Finding, Unknown
from lidaraudit.settings.file import SettingsFile, find_settings, load_settings, merge_settings
from lidaraudit.settings.options import OPTIONS, Settings, flag_words, options_of, read_values
from lidaraudit.settings.values import PathLike, Paths, hyphenated
from lidaraudit.spt.config.training import FEATURE_LISTS, LOAD_KEYS, TrainingConfig
from lidaraudit.spt.dataset.files import Dataset, clouds_by_chain
from lidaraudit.spt.process import LiveDataset

if TYPE_CHECKING:
    from lidaraudit.replay.inputs import RunInputs

_File = PathLike | SettingsFile | None


@dataclass(frozen=True)
class Job:
    """One command, with all that it was given."""

    command: str
    given: Mapping[str, Any]
    """The options that the user gave directly."""
    chosen: Mapping[str, Any]
    """Those, and the options of the settings file. Defaults are left out."""
    settings: Settings
    settings_file: Path | None
    progress: Progress
    executor: Executor
    config: TrainingConfig | None = None
    dataset: Dataset = field(default_factory=Dataset)
    typed_paths: tuple[Path, ...] = ()
    """The paths of the command or the settings file. With none, `settings.paths` has the lock's data folder."""
    lock: PlacedLock | None = None
    live: LiveDataset | None = None
    """The user's own dataset class, with `--spt`."""
    stale: Unknown | None = None
    """The lock is out of date, so nothing can be judged."""
    raw_findings: tuple[Finding, ...] = ()
    """What was found as raw tiles were partitioned, and that cost the run no cloud. They count as the scan's."""

    @property
    def judges_training(self) -> bool:
        """Whether the verdict is about a whole training run, and not just the files that were given."""
        scan_only = self.command == "gate" and self.settings.scan_only
        return self.command not in ("scan", "init", "partition") and not scan_only

    @property
    def takes_raw_tiles(self) -> bool:
        """Whether tiles with no cloud are partitioned. `fix` and the user's own chain need SPT's clouds."""
        needs_stored = self.command == "fix" or (self.command == "replay" and self.live)
        return bool(self.config and self.judges_training and not needs_stored)

    @property
    def lacks_clouds(self) -> bool:
        """Whether there is no training cloud yet. The dataset's unknowns then say so, or its failed partitions."""
        config, dataset = self.needed_config(), self.dataset
        return not clouds_by_chain(dataset, config)[config.main_split] and bool(dataset.unknowns or dataset.partitioned)

    @property
    def spt_flags(self) -> tuple[str, ...]:
        """The flags that ran the user's own code. Empty when none did."""
        return ("--spt", str(self.live.spt.checkout), "--python", self.live.spt.python) if self.live else ()

    def audit(self) -> Audit:
        """The audit before anything has run."""
        audit = Audit(
            self.command,
            fail_on=self.settings.fail_on,
            settings_file=self.settings_file,
            lock_file=self.lock.file if self.lock else None,
            input_unknowns=(self.stale,) if self.stale else (*self.dataset.unknowns, *self._config_unknowns()),
            rerun=(*self.command_line(self.command, self.typed_paths, self.given), *self.spt_flags),
        )
        return replace(audit, spt_flags=self.lock.spt_flags(self.settings.config)) if self.lock else audit

    def command_line(self, command: str, paths: Iterable[Path], options: Mapping[str, Any]) -> tuple[str, ...]:
        """A command line that reads the same settings file as this job."""
        found = None
        with suppress(AuditError):
            found = find_settings()
        words = ("lidaraudit", command, *path_words(paths), *flag_words(options))
        file = ("--settings", *path_words([self.settings_file])) if self.settings_file else ("--no-settings",)
        return words if self.settings_file == found else (*words, *file)

    def needed_config(self) -> TrainingConfig:
        if self.config is None:
            raise AuditError(f"{self.command} needs the config that you train with. Give it with --config.")
        return self.config

    def open_run(self) -> AbstractContextManager[RunInputs]:
        from lidaraudit.replay.inputs import open_run

        return open_run(self.dataset, self.needed_config(), self.settings, self.executor, self.progress)

    def _config_unknowns(self) -> Iterator[Unknown]:
        if not (config := self.config):
            return
        for key in config.unresolved:
            if key.removeprefix("datamodule.") in (*FEATURE_LISTS, *LOAD_KEYS, "num_classes"):
                reason = f"Only training can resolve {key}, so the clouds were not checked against it."
                yield Unknown(reason, "Give its value in place of VALUE", ("--set", f"{key}=VALUE"))
        if self.lock and self.judges_training:
            yield from locks.contradictions(self.settings, self.chosen, self.lock.lock)
        # Elsewhere --epochs says what the verdict is about. In a gate it only shortens the replay.
        unbounded = config.endless or (self.command == "gate" and config.max_epochs is None)
        if unbounded and self.judges_training and not config.prepare_only_test:
            reason = f"{config.source} does not say how long training runs, and the risk grows with every epoch."
            remedy = "Give the most epochs that you will train in place of N"
            yield Unknown(reason, remedy, ("--set", "trainer.max_epochs=N"))


def start_job(command: str, paths: Paths, file: _File, options: dict[str, Any], progress: Progress) -> Job:
    """Check the options and merge them with those of the settings file. The job has no config or dataset yet."""
    if file is not None and not isinstance(file, SettingsFile):
        file = load_settings(Path(file))
    given = read_values(options, options_of(command))
    if sizes := {hyphenated(name): given.pop(name) for name in ("min_points", "max_points") if name in given}:
        given["thresholds"] = given.pop("thresholds", {}) | sizes
    chosen = merge_settings(file.values if file else {}, given, is_locked=bool(file and locks.lock_beside(file.path)))
    chosen["paths"] = read_values({"paths": paths}, OPTIONS).get("paths") or chosen.get("paths", ())
    settings, place = Settings(**chosen), file.path if file else None
    return Job(
        command, given, chosen, settings, place, progress, Executor(settings.workers), typed_paths=settings.paths
    )


def output_folder(out: PathLike) -> Path:
    folder: Path | None = read_values({"out": out}, OPTIONS).get("out")
    if folder is None:
        raise AuditError("No folder was named to write to. Give one with --out.")
    return folder


def path_words(paths: Iterable[Path]) -> list[str]:
    """Paths as words of a command line, where none must look like a flag."""
    return [f"./{path}" if str(path).startswith("-") else str(path) for path in paths]

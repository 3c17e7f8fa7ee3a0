"""A config in any of its three forms, with the overrides applied, as one unresolved tree of plain values.

Hydra parses the overrides, works out the defaults list and applies the overrides. It is not initialised, since that
imports plugins and whatever `hydra.searchpath` names, and would clash with the caller's own Hydra.
"""

import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

from hydra import version
from hydra._internal.config_loader_impl import ConfigLoaderImpl
from hydra._internal.config_repository import ConfigRepository
from hydra._internal.core_plugins.file_config_source import FileConfigSource
from hydra._internal.defaults_list import create_defaults_list
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Override, OverrideType
from hydra.errors import HydraException, MissingConfigException
from hydra.plugins.config_source import ConfigResult
from omegaconf import DictConfig, OmegaConf

from lidaraudit.errors import AuditError
from lidaraudit.spt.config.documents import MAX_NODES, YamlDocument, read_document
from lidaraudit.spt.config.training import SWITCHES, WHOLE_CONFIG
from lidaraudit.wording import did_you_mean

MAX_INCLUDES = 500
MAX_OVERRIDE_LENGTH = 10_000

_ROOT_FILE = "train.yaml"
_GROUPS = ("experiment", "datamodule", "model", "trainer", "debug")
# Keys that SPT knows and a single file often omits. Setting one is no typing mistake.
_OPTIONAL_KEYS = frozenset(
    {f"datamodule.{key}" for key in (*SWITCHES, "xy_tiling", "pc_tiling", "custom_hash", "dataloader.batch_size")}
    | {"test", "trainer.limit_val_batches"}
    | {"trainer.max_epochs", "trainer.devices", "trainer.num_nodes", "model.net.nano", "model.net.point_cnn_blocks"}
)
# Merging makes OmegaConf follow interpolations, with whatever resolvers the process has, Python's own `eval` among
# them. So they are hidden until the tree is whole.
_OPEN, _HIDDEN = "${", "$\0{"


def compose(path: Path, overrides: Sequence[str]) -> dict[Any, Any]:
    parsed = [override for line in overrides if not _about_hydra((override := _parse(line)).key_or_group)]
    try:
        source = _locate(path)
        with _hydra_version("1.2"):
            return _compose_folder(source, parsed) if source.is_dir() else _compose_file(source, parsed)
    except AuditError:
        raise
    except RecursionError as error:
        raise AuditError(f"{path}: its files include each other in a circle.") from error
    except Exception as error:  # On a malformed defaults list Hydra raises anything, down to failed assertions.
        raise AuditError(f"{path}: {_explain(error)}") from error


def _locate(path: Path) -> Path:
    """The Hydra folder, or the single file, that `path` stands for."""
    if not path.is_dir():
        return path
    for folder in (path, path / "configs"):
        if (folder / _ROOT_FILE).is_file():
            return folder
    for file in (path / ".hydra" / "config.yaml", path / "config.yaml"):
        if file.is_file():
            return file
    raise AuditError(f"{path} holds no {_ROOT_FILE}, configs/{_ROOT_FILE} or .hydra/config.yaml. {WHOLE_CONFIG}")


def _parse(line: str) -> Override:
    if len(line) > MAX_OVERRIDE_LENGTH:
        raise AuditError(f"An override is longer than {MAX_OVERRIDE_LENGTH:,} characters.")
    try:
        override = OverridesParser.create().parse_overrides([line])[0]
    except (HydraException, RecursionError) as error:
        raise AuditError(f"The override {line!r} is not KEY=VALUE in Hydra's grammar: {_explain(error)}") from error
    if override.is_sweep_override():
        raise AuditError(f"The override {line!r} is a sweep. Give one value, or a list as [a,b].")
    return replace(override, _value=_swap(override.value(), _OPEN, _HIDDEN))


def _compose_file(path: Path, overrides: list[Override]) -> dict[Any, Any]:
    content = read_document(path).content
    if "defaults" in content:
        raise AuditError(f"{path} has a defaults list, so it is only a part of a config. {WHOLE_CONFIG}")
    for override in overrides:
        if override.key_or_group in _GROUPS and isinstance(override.value(), str):
            raise AuditError(f"{override.input_line} chooses a file of a config folder, but {path} is a single file.")
    bare = "datamodule" not in content
    if bare:
        sections = {key: content.pop(key) for key in ("trainer", "model", "paths", "test") if key in content}
        content = {**sections, "datamodule": content}
    tree = _apply(OmegaConf.create(_swap(content, _OPEN, _HIDDEN)), overrides)
    # A bare datamodule may refer to its keys as ${voxel} or as ${datamodule.voxel}.
    return {**tree.get("datamodule", {}), **tree} if bare else tree


def _compose_folder(folder: Path, overrides: list[Override]) -> dict[Any, Any]:
    source = _Folder(folder)
    try:
        defaults = create_defaults_list(
            _Repository(source), _ROOT_FILE, overrides, prepend_hydra=False, skip_missing=False
        )
    except MissingConfigException as error:
        missing = str(error.missing_cfg_file)
        files = [file.relative_to(folder).with_suffix("").as_posix() for file in folder.rglob("*.yaml")]
        raise AuditError(f"{folder} has no config file {missing}.{did_you_mean(missing, files)}") from error
    parts = []
    for default in defaults.defaults:
        content = source.document(str(default.config_path)).content
        part = {key: _swap(value, _OPEN, _HIDDEN) for key, value in content.items() if key != "defaults"}
        for key in reversed(default.package.split(".") if default.package else []):
            part = {key: part}
        parts.append(part)
    return _apply(OmegaConf.unsafe_merge({}, *parts), defaults.config_overrides)


def _apply(tree: Any, overrides: list[Override]) -> dict[Any, Any]:
    OmegaConf.set_struct(tree, True)
    for override in overrides:
        if override.type == OverrideType.CHANGE and override.key_or_group in _OPTIONAL_KEYS:
            override = replace(override, type=OverrideType.FORCE_ADD)
        try:
            ConfigLoaderImpl._apply_overrides_to_config([override], tree)
        except HydraException as error:
            raise HydraException(f"{error}\n{_similar_key(tree, override.key_or_group)}") from error
    return _swap(OmegaConf.to_container(tree), _HIDDEN, _OPEN)


def _similar_key(tree: DictConfig, key: str) -> str:
    section, _, name = key.rpartition(".")
    siblings = OmegaConf.select(tree, section)
    if not isinstance(siblings, DictConfig) or name in siblings:
        return ""
    return did_you_mean(name, map(str, siblings)).strip()


class _Folder(FileConfigSource):
    """Shows Hydra each file's package and defaults list, less the entries that set up Hydra itself."""

    def __init__(self, folder: Path) -> None:
        super().__init__("main", f"file://{folder}")
        self._documents: dict[Path, YamlDocument] = {}
        self._includes = 0
        self._nodes = 0

    def document(self, config_path: str) -> YamlDocument:
        path = Path(self.path, self._normalize_file_name(config_path))
        if path not in self._documents:
            self._documents[path] = read_document(path)
        self._includes += 1
        self._nodes += self._documents[path].nodes
        # Hydra visits each file about three times, and a stock experiment has about 30.
        if self._includes > 4 * MAX_INCLUDES or self._nodes > 4 * MAX_NODES:
            raise AuditError(f"{self.path} includes more than {MAX_INCLUDES} files or {MAX_NODES:,} values.")
        return self._documents[path]

    def load_config(self, config_path: str) -> ConfigResult:
        document = self.document(config_path)
        entries = document.content.get("defaults") or []
        if not isinstance(entries, list) or re.search(r"\$\{(?![\w/@.-]+\})", str(entries)):
            raise AuditError(f"{Path(self.path, config_path)}: defaults must be a list, and cannot call a resolver.")
        entries = [entry for entry in entries if not _about_hydra(next(iter(entry)) if type(entry) is dict else entry)]
        header = self._get_header_dict(document.text)
        return ConfigResult(self.provider, self.full_path(), DictConfig({"defaults": entries}), header)


class _Repository(ConfigRepository):
    def __init__(self, source: _Folder) -> None:
        self.sources = [source]


def _about_hydra(key: Any) -> bool:
    """Hydra's own logging, launchers and search path play no part in the chain."""
    return re.match(r"(override |optional )*/?hydra([./@]|$)", str(key)) is not None


@contextmanager
def _hydra_version(base: str) -> Iterator[None]:
    """Compose by the rules that SPT asks for, and put back the caller's."""
    state = version.VersionBase.instance()
    previous = state.getbase()
    version.setbase(base)
    try:
        yield
    finally:
        state.version_base = previous


def _swap(value: Any, old: str, new: str) -> Any:
    if isinstance(value, dict):
        return {key: _swap(item, old, new) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_swap(item, old, new) for item in value]
    return value.replace(old, new) if isinstance(value, str) else value


def _explain(error: BaseException) -> str:
    """Hydra's or OmegaConf's message on one line, without the search path, links and internals that end it."""
    message = re.split(r"Config search path:|See https://|\n +full_key:", str(error))[0].replace(_HIDDEN, _OPEN)
    lines = [line.strip().rstrip(".") for line in message.replace("\n\t", " ").splitlines() if line.strip()]
    return f"{'. '.join(lines) or 'Hydra cannot compose it'}.".replace("?.", "?")

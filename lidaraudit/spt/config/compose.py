"""Composes a Hydra folder or a single file, with its overrides, into one tree of plain values that is unresolved.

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
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Override, OverrideType
from hydra.errors import HydraException, MissingConfigException
from omegaconf import DictConfig, OmegaConf

from lidaraudit.errors import AuditError
from lidaraudit.spt.config.documents import MAX_NODES, YamlDocument, read_document
from lidaraudit.spt.config.private_api import apply_override, config_file_name, expand_defaults, with_value
from lidaraudit.spt.config.training import MIXED_SPLITS, SWITCHES, WHOLE_CONFIG, map_text
from lidaraudit.wording import did_you_mean

MAX_INCLUDES = 500
MAX_OVERRIDE_LENGTH = 10_000

_ROOT_FILE = "train.yaml"
_GROUPS = ("experiment", "datamodule", "model", "trainer", "debug")
# Keys that SPT knows and a single file often omits. Setting one without `+` is not a typing mistake.
_OPTIONAL_KEYS = frozenset(
    {f"datamodule.{key}" for key in (*SWITCHES, "xy_tiling", "pc_tiling", "custom_hash", "dataloader.batch_size")}
    | {f"datamodule.{key}" for key in MIXED_SPLITS}
    | {"test", "trainer.limit_val_batches"}
    | {"trainer.max_epochs", "trainer.devices", "trainer.num_nodes", "model.net.nano", "model.net.point_cnn_blocks"}
)
# Merging makes OmegaConf follow interpolations, with whatever resolvers the process has, Python's own `eval` among
# them. So they are hidden until the tree is whole.
_OPEN, _HIDDEN = "${", "$\0{"


class _ConfigFolder:
    """Reads the files of a Hydra folder, each once, and limits how much they may include."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._documents: dict[Path, YamlDocument] = {}
        self._includes = self._nodes = 0

    def document(self, name: str) -> YamlDocument:
        path = self._folder / config_file_name(name)
        if path not in self._documents:
            self._documents[path] = read_document(path)
        self._includes += 1
        self._nodes += self._documents[path].nodes
        # Hydra visits each file about three times, and a stock experiment has about 30.
        if self._includes > 4 * MAX_INCLUDES or self._nodes > 4 * MAX_NODES:
            raise AuditError(f"{self._folder} includes more than {MAX_INCLUDES} files or {MAX_NODES:,} values.")
        return self._documents[path]

    def defaults(self, name: str) -> tuple[str, list[Any]]:
        """A file's text, and its defaults list without the entries that set up Hydra itself."""
        document = self.document(name)
        entries = document.content.get("defaults") or []
        if not isinstance(entries, list) or re.search(r"\$\{(?![\w/@.-]+\})", str(entries)):
            raise AuditError(f"{self._folder / name}: defaults must be a list, and cannot call a resolver.")
        kept = [entry for entry in entries if not _about_hydra(next(iter(entry)) if type(entry) is dict else entry)]
        return document.text, kept


def compose(path: Path, overrides: Sequence[str]) -> dict[Any, Any]:
    """The config at `path` as training would compose it, with each `${...}` left as it is written."""
    parsed = [override for override in map(_parse, overrides) if not _about_hydra(override.key_or_group)]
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
    return with_value(override, _hide_interpolations(override.value()))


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
    tree = _apply(OmegaConf.create(_hide_interpolations(content)), overrides)
    # A bare datamodule may refer to its keys as ${voxel} or as ${datamodule.voxel}.
    return {**tree.get("datamodule", {}), **tree} if bare else tree


def _compose_folder(folder: Path, overrides: list[Override]) -> dict[Any, Any]:
    source = _ConfigFolder(folder)
    try:
        defaults = expand_defaults(folder, _ROOT_FILE, overrides, source.defaults)
    except MissingConfigException as error:
        missing = str(error.missing_cfg_file)
        files = [file.relative_to(folder).with_suffix("").as_posix() for file in folder.rglob("*.yaml")]
        raise AuditError(f"{folder} has no config file {missing}.{did_you_mean(missing, files)}") from error
    parts = []
    for default in defaults.defaults:
        content = source.document(str(default.config_path)).content
        part = {key: _hide_interpolations(value) for key, value in content.items() if key != "defaults"}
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
            apply_override(tree, override)
        except HydraException as error:
            raise HydraException(f"{error}\n{_similar_key(tree, override.key_or_group)}") from error
    return map_text(OmegaConf.to_container(tree), lambda text: text.replace(_HIDDEN, _OPEN))


def _similar_key(tree: DictConfig, key: str) -> str:
    section, _, name = key.rpartition(".")
    siblings = OmegaConf.select(tree, section)
    if not isinstance(siblings, DictConfig) or name in siblings:
        return ""
    return did_you_mean(name, map(str, siblings)).strip()


def _about_hydra(key: Any) -> bool:
    """Hydra's own logging, launchers and search path play no part in the chain."""
    return re.match(r"(override |optional )*/?hydra([./@]|$)", str(key)) is not None


@contextmanager
def _hydra_version(base: str) -> Iterator[None]:
    """Compose by the rules of the Hydra version that SPT asks for, and then put back the caller's."""
    state = version.VersionBase.instance()
    previous = state.getbase()
    version.setbase(base)
    try:
        yield
    finally:
        state.version_base = previous


def _hide_interpolations(value: Any) -> Any:
    return map_text(value, lambda text: text.replace(_OPEN, _HIDDEN))


def _explain(error: BaseException) -> str:
    """Hydra's or OmegaConf's message on one line, without the search path, links and internals that end it."""
    message = re.split(r"Config search path:|See https://|\n +full_key:", str(error))[0].replace(_HIDDEN, _OPEN)
    lines = [line.strip().rstrip(".") for line in message.replace("\n\t", " ").splitlines() if line.strip()]
    return f"{'. '.join(lines) or 'Hydra cannot compose it'}.".replace("?.", "?")

"""The only module that uses the private parts of Hydra and OmegaConf. Check it when either has a new release.

Their public functions would import plugins, use the resolvers of the whole process, and read files without limits.
"""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

from hydra._internal.config_loader_impl import ConfigLoaderImpl
from hydra._internal.config_repository import ConfigRepository
from hydra._internal.core_plugins.file_config_source import FileConfigSource
from hydra._internal.defaults_list import DefaultsList, create_defaults_list
from hydra.core.override_parser.types import Override
from hydra.plugins.config_source import ConfigResult
from omegaconf import DictConfig, grammar_parser
from omegaconf._utils import get_yaml_loader
from omegaconf.grammar_visitor import GrammarVisitor

DefaultsReader = Callable[[str], tuple[str, list[Any]]]
"""Given the name of a config in a folder, returns the text of its file and its defaults list."""


def yaml_loader() -> Any:
    """The PyYAML loader class that reads as OmegaConf does: 1e6 is a number, and a duplicate key is an error."""
    return get_yaml_loader()


def config_file_name(name: str) -> str:
    """The file that a name in a defaults list stands for."""
    return FileConfigSource._normalize_file_name(name)


def expand_defaults(folder: Path, root: str, overrides: list[Override], read: DefaultsReader) -> DefaultsList:
    """The configs to merge, in order, and the overrides that are left to apply to the result."""
    repository = _Repository(_Source(folder, read))
    return create_defaults_list(repository, root, overrides, prepend_hydra=False, skip_missing=False)


def with_value(override: Override, value: Any) -> Override:
    return replace(override, _value=value)


def apply_override(tree: DictConfig, override: Override) -> None:
    ConfigLoaderImpl._apply_overrides_to_config([override], tree)


def interpolate(text: str, look_up: Callable[[str], Any], call: Callable[[str, tuple], Any], *, decode: bool) -> Any:
    """Evaluate `text` in OmegaConf's grammar, with `look_up(key)` for references and `call(name, args)` for resolvers.

    With `decode`, it is read as `oc.decode` reads it: as a number, a list and so on, and not as text.
    """
    rule, mode = ("singleElement", "VALUE_MODE") if decode else ("configValue", "DEFAULT_MODE")
    visitor = GrammarVisitor(lambda key, _: look_up(key), lambda name, args, args_str: call(name, args), memo=None)
    return visitor.visit(grammar_parser.parse(text, rule, mode))


class _Source(FileConfigSource):
    """A config folder of which Hydra sees only each file's package and defaults list."""

    def __init__(self, folder: Path, read: DefaultsReader) -> None:
        super().__init__("main", f"file://{folder}")
        self._read = read

    def load_config(self, config_path: str) -> ConfigResult:
        text, defaults = self._read(config_path)
        header = self._get_header_dict(text)
        return ConfigResult(self.provider, self.full_path(), DictConfig({"defaults": defaults}), header)


class _Repository(ConfigRepository):
    """A search path of one folder. Hydra's own constructor would import its plugins."""

    def __init__(self, source: _Source) -> None:
        self.sources = [source]

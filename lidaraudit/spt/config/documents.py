"""Reads one YAML file into plain values, as OmegaConf does but with limits on its size and depth."""

import re
import unicodedata
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

from lidaraudit.errors import AuditError
from lidaraudit.spt.config.private_api import yaml_loader

# A whole stock config is about 30 kB and 3,000 nodes, 10 deep.
MAX_BYTES = 1_000_000
MAX_NODES = 50_000
MAX_DEPTH = 40
MAX_SCALAR_LENGTH = 20_000


@dataclass(frozen=True)
class YamlDocument:
    """One YAML file: its text, its values, and how many values it unfolds into."""

    text: str
    content: dict[Any, Any]
    nodes: int


def read_document(path: Path) -> YamlDocument:
    try:
        with path.open("rb") as file:
            raw = file.read(MAX_BYTES + 1)
        if len(raw) > MAX_BYTES:
            raise ValueError(f"it is larger than {MAX_BYTES:,} bytes")
        loader = _LimitedLoader(raw)
        content = loader.get_single_data()
    except OSError as error:
        raise AuditError(f"Cannot read the config {path}: {error.strerror}.") from error
    except yaml.reader.ReaderError as error:
        raise AuditError(f"{path} is not YAML text in UTF-8: {error.reason} at position {error.position}.") from error
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        cause = ", ".join(filter(None, (error.context, error.problem)))
        raise AuditError(f"{path}{line}: not valid YAML: {cause}.") from error
    except Exception as error:  # PyYAML lets through whatever a conversion such as `!!int` raises.
        raise AuditError(f"Cannot read the config {path}: {error}.") from error
    if not isinstance(content, dict | None):
        raise AuditError(f"{path} is not a config: it should hold lines of `key: value`.")
    return YamlDocument(raw.decode(loader.encoding).removeprefix("\ufeff"), content or {}, loader.nodes)


class _LimitedLoader(yaml_loader()):  # type: ignore[misc]
    """A YAML loader with limits. An alias counts as all that it stands for, or a small file could become huge."""

    def __init__(self, raw: bytes) -> None:
        super().__init__(raw)
        self.nodes = self._depth = self._deepest = 0
        self._extents: dict[yaml.Node, tuple[int, int]] = {}  # the values in each node, and its height

    def compose_node(self, parent: yaml.Node | None, index: Any) -> yaml.Node:
        if self.check_event(yaml.AliasEvent):
            node = super().compose_node(parent, index)
            # An alias inside its own anchor has no extent yet, and would unfold without end.
            self._count(*self._extents.get(node, (0, MAX_DEPTH + 1)))
            return node
        before, deepest, self._deepest = self.nodes, self._deepest, 0
        self._count(1, 1)
        self._depth += 1
        node = super().compose_node(parent, index)
        self._depth -= 1
        if isinstance(node, yaml.ScalarNode):
            if len(node.value) > MAX_SCALAR_LENGTH:
                raise ValueError(f"a value is longer than {MAX_SCALAR_LENGTH:,} characters")
            _refuse_odd_spaces(node, is_key=parent is not None and index is None)
            self._count(len(node.value) // 100, 0)  # Long text costs as much as several values.
        self._extents[node] = (self.nodes - before, self._deepest - self._depth)
        self._deepest = max(self._deepest, deepest)
        return node

    def _count(self, nodes: int, height: int) -> None:
        self.nodes += nodes
        self._deepest = max(self._deepest, self._depth + height)
        if self._deepest > MAX_DEPTH:
            raise ValueError(f"it is nested more than {MAX_DEPTH} deep")
        if self.nodes > MAX_NODES:
            raise ValueError(f"it holds more than {MAX_NODES:,} values")


def _refuse_odd_spaces(node: yaml.ScalarNode, *, is_key: bool) -> None:
    """YAML reads an unusual space as a letter, so a key with one in or beside it would be ignored with no error."""
    text = node.value if is_key else "" if node.style else "".join(re.findall(r"(?:^-?|:)(.)", node.value))
    if found := [each for each in text if each != " " and unicodedata.category(each) in ("Zs", "Cf")]:
        what = "a non-breaking space" if found[0] == "\xa0" else f"the invisible character U+{ord(found[0]):04X}"
        raise ValueError(f"{'the key on ' * is_key}line {node.start_mark.line + 1} holds {what}")

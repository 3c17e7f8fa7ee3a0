"""Writes results as strict JSON, for the report that scripts read and for the files that commands leave."""

import json
import math
from collections.abc import Mapping
from dataclasses import fields, is_dataclass
from enum import Enum
from pathlib import Path
from typing import Any

from lidaraudit.wording import encodable

JSON_SCHEMA = 1


def as_json(value: Any) -> str:
    # GitHub's runner obeys `##[` anywhere in a log. It can only be inside a string, where the escape means the same.
    return json.dumps(plain(value), indent=2, allow_nan=False).replace("##[", "##\\u005b") + "\n"


def plain(value: Any) -> Any:
    """The value as dicts, lists, strings and finite numbers."""
    if isinstance(value, Enum):
        return value.value
    if isinstance(value, str | Path):
        return encodable(value)
    if isinstance(value, float):
        return value if math.isfinite(value) else None
    if is_dataclass(value):
        return {field.name: plain(getattr(value, field.name)) for field in fields(value)}
    if isinstance(value, Mapping):
        return {encodable(key): plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [plain(item) for item in value]
    return value

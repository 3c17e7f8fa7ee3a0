import copy
from functools import cache

import pytest

from lidaraudit.spt.config import load
from tests.audit.trees import CONFIG
from tests.cli.conftest import _plain_environment, cli

__all__ = ["_plain_environment", "cli"]

_load_config = load.load_config
_load_once = cache(_load_config)


@pytest.fixture(autouse=True)
def _sample_config_loaded_once(monkeypatch):
    """Loading it takes a third of a short run. Each test gets its own copy, so that none affects another."""

    def load_config(path, overrides=()):
        return copy.deepcopy(_load_once(path, tuple(overrides))) if path == CONFIG else _load_config(path, overrides)

    monkeypatch.setattr(load, "load_config", load_config)

import pytest

from lidaraudit.skeleton.engine import Pacer
from tests.cli.conftest import cli

__all__ = ["cli"]


@pytest.fixture(autouse=True)
def large_first_pieces(monkeypatch):
    """Each round of trials has a new engine, which starts with 16 batches at a time. No result depends on that size."""
    start = Pacer.__init__

    def start_larger(self, *arguments):
        start(self, *arguments)
        self.size = 1024

    monkeypatch.setattr(Pacer, "__init__", start_larger)

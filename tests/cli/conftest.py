import sys

import pytest

from lidaraudit.cli import main
from tests.cli.running import Run


@pytest.fixture(autouse=True)
def _plain_environment(monkeypatch):
    for name in ("GITHUB_STEP_SUMMARY", "FORCE_COLOR", "NO_COLOR", "LIDARAUDIT_DEBUG"):
        monkeypatch.delenv(name, raising=False)


@pytest.fixture
def cli(monkeypatch, capsys):
    """In this process, which spares importing torch again for each test."""

    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["lidaraudit", *map(str, arguments)])
        with pytest.raises(SystemExit) as exit:
            main()
        return Run(exit.value.code, *capsys.readouterr())

    return run

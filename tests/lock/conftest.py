import pytest

from tests.cli.conftest import cli  # noqa: F401
from tests.live.conftest import _forked_drivers  # noqa: F401
from tests.lock.rig import CHECKOUT, make_project


@pytest.fixture(autouse=True)
def _project(_isolated, monkeypatch):
    monkeypatch.setenv("PYTHONDONTWRITEBYTECODE", "1")
    make_project()


@pytest.fixture
def run(cli):  # noqa: F811
    return lambda *arguments: cli(*arguments, "--format", "json")


@pytest.fixture
def init(run):
    return lambda *overrides: run("init", "--spt", CHECKOUT, *(w for each in overrides for w in ("--set", each)))

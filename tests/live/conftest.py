import shutil
import subprocess
from pathlib import Path
from types import SimpleNamespace

import pytest

from lidaraudit.spt import process
from tests.cli.conftest import cli  # noqa: F401
from tests.cli.running import REPORTED, clouds
from tests.guard import forked
from tests.guard.rig import CHECKOUT


@pytest.fixture(autouse=True)
def _forked_drivers(request, monkeypatch):
    """Only a test marked `real_workers` starts each driver in a new interpreter."""
    if not request.node.get_closest_marker("real_workers"):
        monkeypatch.setattr(process, "subprocess", SimpleNamespace(Popen=forked.popen, PIPE=subprocess.PIPE))


@pytest.fixture
def checkout():
    """A toy SPT with its data, in a folder named as users name theirs."""
    folder = Path(shutil.copytree(CHECKOUT, "mon dépôt"))
    clouds(folder / "data", *REPORTED, "islet")
    return folder


@pytest.fixture
def replay(cli, checkout):  # noqa: F811
    def run(*overrides, flags=(), names=REPORTED):
        files = [checkout / "data" / f"{name}.h5" for name in names]
        settings = [word for override in overrides for word in ("--set", override)]
        return cli("replay", *files, "--config", checkout, "--spt", checkout, "--format", "json", *settings, *flags)

    return run

import shutil
from pathlib import Path

import pytest

from tests.cli.conftest import cli  # noqa: F401
from tests.cli.running import REPORTED, clouds
from tests.guard.rig import CHECKOUT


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

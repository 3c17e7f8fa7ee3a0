import pytest
import torch

from tests.cli.conftest import _plain_environment, cli  # noqa: F401
from tests.cuda.pretend import pretend_gpu


@pytest.fixture(scope="package")
def _cache(tmp_path_factory):
    return tmp_path_factory.mktemp("skeletons")


@pytest.fixture(autouse=True)
def _one_cache(_isolated, _cache, monkeypatch):
    """Reading the clouds again would take most of each test's time."""
    monkeypatch.setenv("LIDARAUDIT_CACHE_DIR", str(_cache))


@pytest.fixture
def gpu():
    """The pretend device, which a test can make fail."""
    with pretend_gpu() as device:
        yield device
    assert device.violations == []


@pytest.fixture
def cuda(request):
    """A real CUDA device where there is one, and otherwise the pretend one."""
    if not torch.cuda.is_available():
        request.getfixturevalue("gpu")

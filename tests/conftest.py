import signal

import pytest

# A shell starts background jobs with Ctrl-C ignored, which the processes that we interrupt would inherit.
signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture(autouse=True)
def _isolated(tmp_path, tmp_path_factory, monkeypatch):
    """Each test has its own working folder and cache."""
    monkeypatch.setenv("LIDARAUDIT_CACHE_DIR", str(tmp_path_factory.mktemp("cache")))
    monkeypatch.chdir(tmp_path)

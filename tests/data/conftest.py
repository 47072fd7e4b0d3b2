import logging

import pytest

from tests.data.layout_writers import class_folders, small_set


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    """Where the default index cache goes."""
    folder = tmp_path / "user cache" / "dndfnet"
    monkeypatch.setenv("XDG_CACHE_HOME", str(folder.parent))
    return folder


@pytest.fixture(autouse=True)
def plain_logging(monkeypatch):
    """A command that ran earlier in this process has taken the log away from `caplog`."""
    monkeypatch.setattr(logging.getLogger("dndfnet"), "propagate", True)


@pytest.fixture(scope="session")
def data():
    return small_set()


@pytest.fixture
def root(tmp_path, data):
    return class_folders(tmp_path / "images", data)

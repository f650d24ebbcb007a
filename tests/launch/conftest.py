import psutil
import pytest

from tests.support import ROOT


@pytest.fixture
def no_torch(monkeypatch):
    """Workers and standbys have no torch, and so start at once."""
    monkeypatch.setenv("PYTHONPATH", str(ROOT / "tests/launcher/no_torch"))


@pytest.fixture
def new_children(shared_etcd):
    """Gives the processes that this one has started since the test began, and that still run."""
    before = set(psutil.Process().children(recursive=True))
    return lambda: set(psutil.Process().children(recursive=True)) - before

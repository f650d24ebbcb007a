import contextlib

import pytest

from tests.launcher.launchers import Launchers


@pytest.fixture
def launchers(tmp_path, url):
    with contextlib.closing(Launchers(tmp_path, url)) as launchers:
        yield launchers

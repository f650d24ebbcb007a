import contextlib
import os

import pytest

from tests.hosts.crew import Crew
from tests.hosts.journal import Journal
from tests.hosts.namespace import obstacle
from tests.hosts.site import Site


@pytest.fixture(autouse=True)
def separate_hosts():
    if reason := obstacle():
        (pytest.fail if os.environ.get("CI") else pytest.skip)(reason)


@pytest.fixture
def make_site():
    """Takes the arguments of `Network`."""
    with contextlib.ExitStack() as stack:
        yield lambda **layout: stack.enter_context(Site(**layout))


@pytest.fixture
def site(make_site):
    return make_site()


@pytest.fixture
def crew_on(tmp_path):
    return lambda site: Crew(site, Journal(tmp_path / "journal"))


@pytest.fixture
def crew(crew_on, site):
    return crew_on(site)

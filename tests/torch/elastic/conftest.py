import pytest

from tests.torch.elastic.test_property import node
from tests.torch.nodes import starter


@pytest.fixture
def start():
    with starter() as start:
        yield start


@pytest.fixture(scope="session")
def undisturbed(shared_etcd):
    """What the realistic loop ends with on one node, with nothing sharded."""
    with starter() as start:
        return start(node, f"{shared_etcd.url}/undisturbed", "alone", (1, 1), linger=0).recv()

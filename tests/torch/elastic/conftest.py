import pytest

from tests.torch.nodes import starter


@pytest.fixture
def start():
    with starter() as start:
        yield start

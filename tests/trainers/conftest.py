import contextlib

import pytest

from tests.torch.zygote import Zygote
from tests.trainers.jobs import Job


@pytest.fixture(scope="session")
def zygote():
    """The frameworks take many seconds to import, so only this process does, and once."""
    ours = [f"tests.trainers.{name}" for name in ("agent", "hugging_face", "with_lightning")]
    with Zygote(*ours, "asyncrdzv._launcher", "torch._dynamo") as zygote:
        yield zygote


@pytest.fixture
def new_job(zygote, url, tmp_path):
    with contextlib.ExitStack() as stack:

        def make(script, name="job"):
            job = Job(zygote, f"{url}/{name}", tmp_path / name, script)
            return stack.enter_context(contextlib.closing(job))

        yield make

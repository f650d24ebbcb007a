import contextlib

import pytest

from tests.torch.zygote import Zygote
from tests.trainers.jobs import Job


@pytest.fixture(scope="session")
def zygote(tmp_path_factory):
    """The frameworks take many seconds to import, so only this process does, and once."""
    scripts = ("agent", "hugging_face", "hugging_face_setups", "lightning_setups", "with_lightning")
    ours = [f"tests.trainers.{name}" for name in scripts]
    with contextlib.ExitStack() as stack:
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv("HF_HUB_OFFLINE", "1")  # TRL would send telemetry.
            patch.setenv("HF_DATASETS_CACHE", str(tmp_path_factory.mktemp("datasets")))
            zygote = stack.enter_context(Zygote(*ours, "asyncrdzv._launcher", "torch._dynamo"))
        yield zygote


@pytest.fixture
def new_job(zygote, url, tmp_path):
    with contextlib.ExitStack() as stack:

        def make(script, name="job"):
            job = Job(zygote, f"{url}/{name}", tmp_path / name, script)
            return stack.enter_context(contextlib.closing(job))

        yield make

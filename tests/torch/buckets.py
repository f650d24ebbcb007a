"""An S3 server on loopback. Its clients get made-up credentials, and can reach nothing else."""

import contextlib
import os
import uuid

import fsspec
import pytest

SECRET = "a-made-up-secret"


def variables(endpoint):
    return {
        "AWS_ENDPOINT_URL": endpoint,
        "AWS_ENDPOINT_URL_S3": endpoint,
        "AWS_ACCESS_KEY_ID": "made-up",
        "AWS_SECRET_ACCESS_KEY": SECRET,
        "AWS_DEFAULT_REGION": "us-east-1",
        "AWS_EC2_METADATA_DISABLED": "true",
        "AWS_CONFIG_FILE": os.devnull,
        "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
        "AWS_MAX_ATTEMPTS": "1",
        "NO_PROXY": "127.0.0.1",
        "no_proxy": "127.0.0.1",
    }


class Bucket:
    """`url` is a folder in a new bucket."""

    def __init__(self, endpoint):
        self.endpoint, self.name = endpoint, uuid.uuid4().hex
        self.url = f"s3://{self.name}/runs/one"
        self.files = fsspec.filesystem("s3", skip_instance_cache=True, use_listings_cache=False)
        self.files.mkdir(self.name)

    def keys(self):
        return sorted(key.split("/", 3)[-1] for key in self.files.find(self.name))


@pytest.fixture(scope="session")
def s3_endpoint():
    with pytest.MonkeyPatch.context() as patch, contextlib.ExitStack() as stack:
        patch.setenv("AWS_EC2_METADATA_DISABLED", "true")
        from moto.server import ThreadedMotoServer

        server = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
        server.start()
        stack.callback(server.stop)
        yield "http://{}:{}".format(*server.get_host_and_port())


@pytest.fixture
def bucket(s3_endpoint, monkeypatch):
    monkeypatch.delenv("AWS_PROFILE", raising=False)
    for name, value in variables(s3_endpoint).items():
        monkeypatch.setenv(name, value)
    return Bucket(s3_endpoint)


def with_s3(pipe, endpoint, main, *args, **options):
    """The `main` of a node, which does not inherit the test's variables."""
    os.environ.pop("AWS_PROFILE", None)
    os.environ.update(variables(endpoint))
    return main(pipe, *args, **options)

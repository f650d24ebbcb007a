"""What `checkpoint_dir` may be, and what becomes of a URL's secrets."""

import os
import re
import traceback
from pathlib import Path

import pytest

from asyncrdzv import ConfigError
from asyncrdzv.torch._checkpoint.folder import CheckpointFolder
from asyncrdzv.torch._checkpoint.location import Location


@pytest.mark.parametrize(
    "given",
    [
        *(Path("s3://bucket/run"), os.path.abspath("gs://bucket/run"), "S3:/bucket", "s3:bucket"),
        *("s3//bucket/run", "s3:\\\\bucket", "s3 ://bucket", "out/s3://bucket", "://bucket"),
        *(Path("simplecache::s3://bucket"), Path("lakefs://repo/main"), " az:/container"),
    ],
)
def test_no_spelling_of_a_url_is_a_local_folder(given):
    with pytest.raises(ConfigError, match="looks like a URL"):
        Location.parse(given)


@pytest.mark.parametrize("given", ["s3://", "gs:/// "])
def test_a_url_needs_a_bucket(given):
    with pytest.raises(ConfigError, match="has no bucket"):
        Location.parse(given)


class CloudPath(os.PathLike):
    def __fspath__(self):
        return "/cache/bucket/run"

    def __str__(self):
        return "s3://bucket/run"


@pytest.mark.parametrize("given", [" S3://bucket/run/\n", "s3://bucket/run//", CloudPath()])
def test_a_url_is_tidied(given):
    assert Location.parse(given) == Location("s3://bucket/run", is_url=True)


@pytest.mark.parametrize("path", ["/runs/12:30/a", "/mnt/server:/runs", "/s3/bucket", "/a b/c@d?"])
def test_a_path_stays_one(path):
    assert Location.parse(path) == Location.parse(f"file://{path}") == Location(path, is_url=False)


@pytest.mark.parametrize(
    ("url", "message"),
    [
        ("nothing://user:hunter2@host/run", "Protocol not known: nothing"),
        ("memory://user:hun/ter2@host/run", "takes no password"),
        ("memory://host/run?sig=hunter2", "takes no password and no query"),
    ],
)
def test_a_refusal_has_no_secret(url, message):
    with pytest.raises(ConfigError, match=message) as raised:
        CheckpointFolder(url, "job").check()
    assert not re.search(r"\bhun\b|ter2", "".join(traceback.format_exception(raised.value)))


def test_a_drivers_message_loses_its_secrets(monkeypatch):
    monkeypatch.setenv("AWS_SESSION_TOKEN", "the-session-token\n")
    location = Location.parse("sftp://user:p%40ss@host/run")
    message = "login p@ss, header the-session-token, at https://host/run?sig=abc failed"
    assert str(location) == "sftp://user:***@host/run"
    assert location.without_secrets(message) == "login ***, header ***, at https://host/run failed"

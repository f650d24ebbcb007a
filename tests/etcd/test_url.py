import traceback

import pytest

from asyncrdzv import ConfigError, Job, Rendezvous, Store
from asyncrdzv._etcd import parse_url


@pytest.mark.parametrize(
    ("typed", "clean"),
    [
        ("etcd://a:1", "etcd://a:1/asyncrdzv"),
        ("  ETCD://A:1/ \n", "etcd://a:1/asyncrdzv"),
        ("a", "etcd://a:2379/asyncrdzv"),
        ("localhost:1", "etcd://localhost:1/asyncrdzv"),
        ("[::1]:2379", "etcd://[::1]:2379/asyncrdzv"),
        ("etcd://[::1],b", "etcd://[::1]:2379,b:2379/asyncrdzv"),
        ("http://a:1/, HTTP://b:2/", "etcd://a:1,b:2/asyncrdzv"),
        ("https://a:1,https://b:2/Team/x/", "etcds://a:1,b:2/Team/x"),
        ("etcds://a:1, b:2, a:1/p", "etcds://a:1,b:2/p"),
        ("etcd://me:secret@a/my%20team", "etcd://a:2379/my%20team"),
    ],
)
def test_forms_that_people_type(typed, clean):
    assert str(parse_url(typed)) == clean


@pytest.mark.parametrize(
    ("url", "cause"),
    [
        ("", "not empty"),
        (None, "a string"),
        ("etcd://", "host name"),
        ("tcp://a:1", "scheme 'tcp'"),
        ("etcd://a:port", "port from 1 to 65535"),
        ("etcd://a:70000", "port from 1 to 65535"),
        ("etcd://a:0", "port from 1 to 65535"),
        ("etcd://a:1;b:2", "separated by commas"),
        ("etcd://a:1 b:2", "separated by commas"),
        ("etcd://a:1,,b:2", "separated by commas"),
        ("127.0.0..1", "host name"),
        ("etcds://a?cacert=~nobody-here/ca.pem", "is missing"),
        ("etcds://a?cacert=" + "x" * 300, "is missing"),
        ("etcd://::1", "IPv6"),
        ("etcd:/a:1", "host name"),
        ("http://a:1,https://b:2", "different schemes"),
        ("etcd://a/p,b/p", "after the last endpoint"),
        ("etcd://a?ca=x", "option 'ca'"),
        (f"etcd://a?cacert={__file__}", "begin it with etcds://"),
        (f"etcds://a?cert={__file__}", "both cert and key"),
        ("etcds://a?cacert=/no/such.pem", "cacert file '/no/such.pem' is missing"),
        ("etcd://me@a", "ASYNCRDZV_PASSWORD"),
    ],
)
def test_a_malformed_url_names_the_cause(url, cause, monkeypatch):
    monkeypatch.delenv("ASYNCRDZV_PASSWORD", raising=False)
    with pytest.raises(ConfigError, match=cause):
        parse_url(url)


@pytest.mark.parametrize(
    ("login", "password"),
    [("me:p%40ss%2F", "p@ss/"), ("me:a@b:c,d#e", "a@b:c,d#e"), ("me", "from the environment")],
)
def test_passwords(login, password, monkeypatch):
    monkeypatch.setenv("ASYNCRDZV_PASSWORD", "from the environment")
    cluster = parse_url(f"etcd://{login}@a:1").cluster
    assert (cluster.user, cluster.password, str(cluster)) == ("me", password, "a:1")


@pytest.mark.parametrize(
    "form",
    [
        "etcd://me:{}@a:bad",
        "etcd://me:{}",
        "etcd://me:1/{}@a",
        "etcd://me:1?{}@a",
        "etcd://me:1?{}=x@a",
        "etcds://me:1?cacert={}@a",
        "tcp://me:{}@a",
        "me:{}://x@a",
        "etcd://a?password={}",
    ],
)
def test_no_error_repeats_a_password(form):
    url = form.format("hunter" + "2")
    with pytest.raises(ConfigError) as caught:
        parse_url(url)
    assert "hunter2" not in "".join(traceback.format_exception(caught.value))


def test_no_repr_has_the_password():
    url = "etcd://me:hunter2@127.0.0.1:1"
    things = parse_url(url), Job(url, "j"), Store(url, prefix="p")
    for thing in (*things, Rendezvous(url, run_id="j", min_nodes=1)):
        assert "127.0.0.1" in repr(thing)
        assert "hunter2" not in repr(thing)

from datetime import timedelta

import pytest

from asyncrdzv import ConfigError
from asyncrdzv._agent.conf import read_conf
from asyncrdzv._etcd import parse_url


@pytest.mark.parametrize(
    ("config", "options"),
    [
        ({"timeout": 900}, {"join_timeout": 900}),
        ({"join_timeout": "5", "timeout": 900}, {"join_timeout": 5}),
        ({"Timeout": "5", "timeout": 900}, {"join_timeout": 5}),
        ({"join_timeout": "None", "timeout": 900}, {"join_timeout": None}),
        ({"last_call_timeout": "0.5"}, {"last_call": 0.5}),
        ({"Last-Call": timedelta(minutes=1)}, {"last_call": 60}),
        ({"read_timeout": "60"}, {"store_timeout": 60}),
        ({"keep_alive_interval": "2"}, {"lease_ttl": 6}),
        ({"keep_alive_max_attempt": "4"}, {"lease_ttl": 20}),
        ({"keep_alive_interval": "1", "keep_alive_max_attempt": "1"}, {"lease_ttl": 2}),
        ({"keep_alive_interval": "1", "lease_ttl": "30"}, {"lease_ttl": 30}),
        ({"is_host": "1", "store_type": "tcp", "heartbeat_timeout": "5", "rank": 0}, {}),
        ({"lifeline": "False"}, {"lifeline": False}),
        ({"lifeline": "29400"}, {"lifeline": 29400}),
        ({"node_unit": "2", "node_id": "007"}, {"node_unit": 2, "node_id": "007"}),
        ({"straggler_timeout": "30"}, {"straggler_timeout": 30}),
    ],
)
def test_keys_become_options(config, options):
    assert read_conf("localhost", config).options == options


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"join_timout": "5"}, "no key 'join_timout'; the nearest is 'join_timeout'"),
        ({"ssl_key": "a"}, "no key 'ssl_key'; the nearest is 'ssl_cert_key'"),
        ({"join_timeout": "5m"}, "join_timeout must be 0 or more seconds.* not '5m'"),
        ({"last_call": "-1"}, "last_call must be 0 or more seconds"),
        ({"lease_ttl": "nan"}, "lease_ttl must be 0 or more seconds"),
        ({"node_unit": "1.5"}, "node_unit must be a whole number"),
        ({"lifeline": "maybe"}, "lifeline must be true, false or a port"),
        ({"protocol": "tcp"}, "protocol must be http or https"),
        ({"last_call": "1", "last_call_timeout": "2"}, "last_call and last_call_timeout set"),
    ],
)
def test_a_bad_key_or_value_is_named(config, message):
    with pytest.raises(ConfigError, match=message):
        read_conf("localhost", config)


def test_a_password_is_sent_to_the_environment_and_not_repeated():
    with pytest.raises(ConfigError, match="ASYNCRDZV_PASSWORD") as caught:
        read_conf("localhost", {"password": "hunter2"})
    assert "hunter2" not in str(caught.value)
    assert "hunter2" not in repr(read_conf("etcd://me:hunter2@localhost", {}))


@pytest.mark.parametrize("endpoint", ["", " ", "localhost:0", "127.0.0.1:0"])
def test_no_endpoint_asks_for_a_private_etcd(endpoint):
    assert read_conf(endpoint, {}).url is None


@pytest.mark.parametrize(
    ("endpoint", "config", "url"),
    [
        ("localhost", {}, "etcd://localhost:2379/asyncrdzv"),
        ("localhost:1", {"protocol": "HTTPS"}, "etcds://localhost:1/asyncrdzv"),
        ("https://localhost:1", {"protocol": "https"}, "etcds://localhost:1/asyncrdzv"),
        ("localhost:1/", {"etcd_prefix": "/team/a b?"}, "etcd://localhost:1/team/a%20b%3F"),
        ("http://[::1]:1, http://[::1]:2/", {"etcd_prefix": "p"}, "etcd://[::1]:1,[::1]:2/p"),
    ],
)
def test_keys_complete_the_endpoint(endpoint, config, url):
    assert str(parse_url(read_conf(endpoint, config).url)) == url


@pytest.mark.parametrize(
    "names", [("cacert", "cert", "key"), ("ca_cert", "ssl_cert", "ssl_cert_key")]
)
def test_certificates_go_by_the_names_of_both_etcd_backends(tmp_path, names):
    files = [tmp_path / f"{name} & co+.pem" for name in names]
    for file in files:
        file.touch()

    conf = read_conf("localhost", {"protocol": "https", **dict(zip(names, files, strict=True))})

    cluster = parse_url(conf.url).cluster
    assert [cluster.cacert, cluster.cert, cluster.key] == files


@pytest.mark.parametrize(
    ("endpoint", "key", "value"),
    [
        ("etcd://localhost", "protocol", "https"),
        ("localhost/one", "etcd_prefix", "other"),
        ("etcds://localhost?cacert=one", "cacert", "other"),
    ],
)
def test_what_is_set_twice_is_refused(endpoint, key, value):
    with pytest.raises(ConfigError, match=f"both --rdzv-endpoint and --rdzv-conf set {key}"):
        read_conf(endpoint, {key: value})

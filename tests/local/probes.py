"""Ask an etcd member over HTTP, without the client under test."""

import re
import urllib.request
from urllib.parse import urlsplit


def address(member):
    parts = urlsplit(member.url)
    return parts.hostname, parts.port


def fetch(member, path, timeout=30, context=None):
    opener = urllib.request.build_opener(
        urllib.request.ProxyHandler({}), urllib.request.HTTPSHandler(context=context)
    )
    with opener.open(member.url.replace("etcd", "http", 1) + path, timeout=timeout) as reply:
        return reply.read().decode()


def metric(member, name):
    return float(re.search(rf"^{name} (\S+)$", fetch(member, "/metrics"), re.MULTILINE)[1])


def healthy(member):
    # /health gives up after a second, which a loaded machine can take.
    return metric(member, "etcd_server_has_leader") == 1

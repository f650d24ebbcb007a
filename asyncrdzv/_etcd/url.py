"""URLs of etcd clusters. No message here repeats a part of a URL that could be a password."""

import contextlib
import os
import re
import socket
from collections.abc import Iterable
from pathlib import Path
from urllib.parse import quote, unquote, urlsplit

from attrs import field, frozen

from asyncrdzv.errors import ConfigError

_USES_TLS = {"etcd": False, "http": False, "etcds": True, "https": True}
_FILES = ("cacert", "cert", "key")
#: It shows no password, which the command would mask like a real one.
_FORM = "write etcd://[user@]host[:port][,host...][/prefix][?cacert=&cert=&key=]"
_MAX_PREFIX_BYTES = 1024


@frozen
class Endpoint:
    host: str
    port: int

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"


@frozen
class Cluster:
    """All that it takes to connect. Users of equal clusters share a connection."""

    endpoints: tuple[Endpoint, ...]
    tls: bool = False
    user: str | None = None
    #: Without a user it is root's, and is sent only if etcd asks for a login.
    password: str | None = field(default=None, repr=False)
    cacert: Path | None = None
    cert: Path | None = None
    key: Path | None = None

    @property
    def login_name(self) -> str:
        return self.user or "root"

    def __str__(self) -> str:
        return ",".join(map(str, self.endpoints))


@frozen
class Url:
    cluster: Cluster
    prefix: str

    def __str__(self) -> str:
        return f"{'etcds' if self.cluster.tls else 'etcd'}://{self.cluster}{quote(self.prefix)}"


def parse_url(text: str) -> Url:
    if not isinstance(text, str) or not text.strip():
        raise _malformed("it must be a string that is not empty")
    scheme, rest = _split_scheme(text.strip())
    # etcdctl's lists repeat the scheme: http://a:2379,http://b:2379
    rest = re.sub(rf"/?,\s*{scheme}://", ",", rest, flags=re.IGNORECASE)
    rest, _, query = rest.partition("?")
    authority, _, path = rest.partition("/")
    if "@" in path or "@" in query.partition("=")[0]:
        raise _malformed("a '/' or '?' in a password, or an '@' in a prefix, needs %-encoding")
    if "://" in rest:
        raise _malformed("its endpoints have different schemes")
    if "," in path:
        raise _malformed("the prefix goes after the last endpoint, and holds no comma")
    login, _, hosts = authority.rpartition("@")
    user, password = _login(login)
    files = _files(query)
    if files and not _USES_TLS[scheme]:
        raise _malformed(f"{' and '.join(files)} need TLS, so begin it with etcds://")
    endpoints = tuple(dict.fromkeys(_endpoint(host.strip()) for host in hosts.split(",")))
    prefix = unquote(path).strip("/") or "asyncrdzv"
    if len(prefix.encode(errors="replace")) > _MAX_PREFIX_BYTES or not prefix.isprintable():
        raise _malformed(f"its prefix must be printable text of at most {_MAX_PREFIX_BYTES} bytes")
    return Url(Cluster(endpoints, _USES_TLS[scheme], user, password, **files), f"/{prefix}")


def route_source(endpoints: Iterable[Endpoint], flags: int = 0) -> str | None:
    """This machine's address on its route to them. Sends nothing, but may look up a name."""
    for endpoint in endpoints:
        with contextlib.suppress(OSError):
            found = socket.getaddrinfo(
                endpoint.host, endpoint.port, type=socket.SOCK_DGRAM, flags=flags
            )
            family, kind, _, _, address = min(found, key=lambda info: info[0] != socket.AF_INET)
            with socket.socket(family, kind) as probe:
                probe.connect(address)
                return str(probe.getsockname()[0])
    return None


def _malformed(cause: str) -> ConfigError:
    return ConfigError(f"bad etcd URL: {cause}; {_FORM}")


def _split_scheme(text: str) -> tuple[str, str]:
    match = re.match(r"([a-z][a-z0-9+.-]*)://", text, re.IGNORECASE)
    if not match:
        return "etcd", text
    scheme = match[1].lower()
    if scheme not in _USES_TLS:
        raise _malformed(f"the scheme {scheme!r} is none of {', '.join(_USES_TLS)}")
    return scheme, text[match.end() :]


def _login(login: str) -> tuple[str | None, str | None]:
    if not login:
        return None, os.environ.get("ASYNCRDZV_PASSWORD") or None
    user, _, password = map(unquote, login.partition(":"))
    password = password or os.environ.get("ASYNCRDZV_PASSWORD", "")
    if not user or not password:
        raise _malformed("a login needs a user, and a password there or in ASYNCRDZV_PASSWORD")
    return user, password


def _endpoint(text: str) -> Endpoint:
    endpoint = None
    # Raised outside the handler, since urlsplit's error quotes its input.
    with contextlib.suppress(ValueError):
        parts = urlsplit(f"//{text}")
        host = (parts.hostname or "").encode("idna").decode()
        if re.fullmatch(r"[\w.:%-]+", host, re.ASCII) and parts.port != 0 and "#" not in text:
            endpoint = Endpoint(host, parts.port or 2379)
    if endpoint is None or text.endswith(":"):
        raise _malformed(
            "endpoints are separated by commas, and each is a host name, an IPv4 address or an "
            "[IPv6] address, with an optional port from 1 to 65535"
        )
    return endpoint


def _files(query: str) -> dict[str, Path]:
    files = {}
    for option in filter(None, query.split("&")):
        name, _, value = option.partition("=")
        name = name.strip().lower()
        if name not in _FILES:
            shown = f" {name!r}" if name.isidentifier() and "@" not in query else ""
            raise _malformed(f"the option{shown} is none of {', '.join(_FILES)}")
        if value:
            files[name] = path = Path(os.path.expanduser(unquote(value))).absolute()
            if not (os.path.isfile(path) and os.access(path, os.R_OK)):
                shown = "" if "@" in query else f" {str(path)!r}"
                raise ConfigError(f"the {name} file{shown} is missing or not readable")
    if ("cert" in files) != ("key" in files):
        raise _malformed("a client certificate needs both cert and key")
    return files

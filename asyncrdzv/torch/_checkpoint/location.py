"""Where checkpoints go: a local path or a URL of fsspec, and the secrets that a URL may hold."""

import os
import re
from pathlib import Path
from typing import Self
from urllib.parse import unquote

import fsspec
from attrs import field, frozen

from asyncrdzv._runtime.text import printable, redacted
from asyncrdzv.errors import ConfigError

_SCHEME = r"[a-z][a-z0-9+._-]+"
_CLOUDS = "s3[an]?|gc?s|az|abfss?|wasbs?|adl|r2|oss|hdfs|s?ftp|https?"
#: A URL that has lost a slash or its colon, as it does in a `Path`, or by a slip of the finger.
_MANGLED = re.compile(rf"\s*({_SCHEME}::?[/\\]|({_CLOUDS})(\s*:|;?//))", re.IGNORECASE)
#: The same inside a path, as after `os.path.abspath`.
_INNER_SCHEME = re.compile(rf"(?<=[/:])({_SCHEME}):(?=[/\\])", re.IGNORECASE)
_PASSWORD = re.compile(r":/+[^/:@]*:(?!\d+/)(.+)@")
_SECRET_VARIABLE = re.compile("SECRET|TOKEN|PASSWORD|_KEY|CONNECTION_STRING")
_SHORTEST_SECRET = 8


def looks_like_a_url(text: str) -> bool:
    """Whether `text` is a URL in any spelling, and so must not become a local folder."""
    inner = {scheme.lower() for scheme in _INNER_SCHEME.findall(text)}
    return bool(
        "://" in text
        or _MANGLED.match(text)
        or inner.intersection(fsspec.available_protocols())
        or any(re.fullmatch(_CLOUDS, scheme) for scheme in inner)
    )


@frozen
class Location:
    """A checked `checkpoint_dir`. As a `str` it has no secrets."""

    text: str = field(repr=False)
    is_url: bool

    @classmethod
    def parse(cls, given: object) -> Self:
        # The path objects of cloud libraries give a local cache as their `__fspath__`.
        is_path = isinstance(given, os.PathLike) and "://" not in str(given)
        text = os.fspath(given) if is_path else str(given)  # type: ignore[call-overload]
        if not (text and isinstance(text, str)) or not (
            isinstance(given, str | os.PathLike) or "://" in text
        ):
            raise ConfigError(
                "checkpoint_dir must be the path or the URL of a folder that all nodes share, not "
                f"{given!r}"
            )
        if not looks_like_a_url(text):
            return cls(str(Path(text).expanduser().absolute()), is_url=False)
        if not (schemes := re.match(rf"({_SCHEME}::)*{_SCHEME}://", text.strip(), re.IGNORECASE)):
            raise ConfigError(
                "checkpoint_dir looks like a URL, but does not begin like s3://bucket/folder; give "
                "a URL as a str, since Path and os.path drop one of its slashes"
            )
        scheme, rest = schemes[0].lower(), text.strip()[schemes.end() :]
        if scheme in ("file://", "local://"):
            return cls.parse(re.sub("^localhost/", "/", rest))
        if not rest.strip("/"):
            raise ConfigError(f"checkpoint_dir has no bucket or folder after {scheme}")
        return cls(scheme + rest.rstrip("/"), is_url=True)

    @property
    def secrets(self) -> list[str]:
        """The URL's password and its query."""
        password = _PASSWORD.search(self.text)
        found = [password[1] if password else "", self.text.partition("?")[2]]
        return [each for each in found if each and self.is_url]

    def __str__(self) -> str:
        text = self.text
        for secret in self.secrets:
            text = text.replace(f":{secret}@", ":***@").replace(f"?{secret}", "")
        return text

    def without_secrets(self, message: str) -> str:
        """A driver's message, which may quote parts of the URL or its own credentials."""
        if not self.is_url:
            return message
        parts = {part for secret in self.secrets for part in re.split("[/&?#@]", secret)}
        parts |= {part.partition("=")[2] for part in parts} | set(self.secrets)
        parts |= {unquote(part) for part in parts} | {
            value.strip()
            for name, value in os.environ.items()
            if _SECRET_VARIABLE.search(name) and len(value) >= _SHORTEST_SECRET
        }
        for part in sorted(filter(None, parts), key=len, reverse=True):
            message = message.replace(part, "***")
        return printable(redacted(re.sub(r"(://\S+?)\?[^\s\"']+", r"\1", message)))

"""Text that leaves the process: for a terminal, or for etcd."""

import re


def redacted(message: str) -> str:
    """Errors quote arguments, and a URL among them may hold a password."""
    return re.sub(r"([^\s:/@]+:)(?!//)\S*@", r"\1***@", message)


def printable(text: str) -> str:
    """One line, with no control character for a terminal to obey."""
    return text if text.isprintable() else repr(text)

"""The `asyncrdzv` command."""

from asyncrdzv._cli.entry import main

__all__ = ["main"]

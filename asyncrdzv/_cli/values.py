"""Parses the values of the flags of `asyncrdzv run`."""

import argparse
import math
import re
import signal
from collections.abc import Callable
from typing import Any, Self

from asyncrdzv._launcher.options import NUMA_BINDINGS, Streams

_MOST_WORKERS = 1024
_DEVICES = ("gpu", "xpu", "cpu", "auto")


class FromVariable(str):
    """A flag's value that an environment variable has given."""

    variable: str

    def __new__(cls, text: str, variable: str) -> Self:
        value = super().__new__(cls, text)
        value.variable = variable
        return value


def origin(value: object) -> str:
    """The words to put after a value in a message, if the user has not typed it."""
    return f" (from the variable {value.variable})" if isinstance(value, FromVariable) else ""


def is_on(switch: bool | str) -> bool:
    return str(switch).strip().lower() not in ("0", "false", "no", "off")


def _expecting(what: str) -> Callable[[Callable[[str], Any]], Callable[[str], Any]]:
    """Makes a flag's type of a function that raises `ValueError` or `KeyError`."""

    def decorate(parse: Callable[[str], Any]) -> Callable[[str], Any]:
        def checked(text: str) -> Any:
            try:
                return parse(text.strip())
            except (ValueError, KeyError):
                problem = f"must be {what}, not {text!r}{origin(text)}"
                raise argparse.ArgumentTypeError(problem) from None

        return checked

    return decorate


def _items(text: str) -> list[str]:
    return [item for item in re.split(r"[,\s]+", text) if item]


def _within(number: Any, low: float, high: float = math.inf) -> Any:
    if not low <= number < high:
        raise ValueError(number)
    return number


@_expecting("a whole number, 0 or more")
def count(text: str) -> int:
    return int(_within(int(text), 0))


@_expecting("0 or more seconds, as a plain number")
def seconds(text: str) -> float:
    return float(_within(float(text), 0))


@_expecting(f"a number from 1 to {_MOST_WORKERS}, or one of {', '.join(_DEVICES)}")
def workers(text: str) -> int | str:
    return text.lower() if text.lower() in _DEVICES else _within(int(text), 1, _MOST_WORKERS + 1)


@_expecting("local ranks, such as 0,1")
def ranks(text: str) -> frozenset[int]:
    return frozenset(_within(int(item), 0) for item in _items(text))


@_expecting("names of modules, such as transformers,torch.nn.parallel")
def modules(text: str) -> list[str]:
    if not all(part.isidentifier() for name in _items(text) for part in name.split(".")):
        raise ValueError(text)
    return _items(text)


@_expecting("0, 1, 2 or 3, or one of those for each local rank, such as 0:1,1:3")
def streams(text: str) -> dict[int | None, Streams]:
    pairs = (item.rpartition(":") for item in text.split(","))
    return {int(rank) if rank else None: Streams(_within(int(n), 0, 4)) for rank, _, n in pairs}


@_expecting("signals that can be caught, such as SIGTERM,SIGUSR1")
def signals(text: str) -> tuple[signal.Signals, ...]:
    found = [signal.Signals["SIG" + name.removeprefix("SIG")] for name in _items(text.upper())]
    if not found or {signal.SIGKILL, signal.SIGSTOP, signal.SIGCHLD} & set(found):
        raise ValueError(text)
    return tuple(dict.fromkeys(found))


@_expecting(f"one of {', '.join(NUMA_BINDINGS)}")
def numa_binding(text: str) -> str:
    return NUMA_BINDINGS[NUMA_BINDINGS.index(text.lower().replace("_", "-"))]


def filters(text: str) -> tuple[str, ...]:
    """Texts with commas between them. Two commas stand for one within a text."""
    return tuple(filter(None, (t.replace("\0", ",") for t in text.replace(",,", "\0").split(","))))


def conf(text: str) -> dict[str, str]:
    found = {}
    for item in filter(str.strip, text.split(",")):
        key, _, value = (part.strip() for part in item.partition("="))
        if not (key and value):
            raise argparse.ArgumentTypeError(
                f"must be KEY=VALUE,..., and {key!r} has no value{origin(text)}"
            )
        found[key] = value
    return found

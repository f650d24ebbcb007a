"""The check of a framework's version, which an adapter makes when it is imported."""

import importlib
import re
import warnings

Version = tuple[int, int]


def check_version(package: str, oldest: Version, newest: Version) -> None:
    """Refuse a version below the oldest that works, and warn of one above the newest tested."""
    text = importlib.import_module(package).__version__
    found = tuple(map(int, re.findall(r"\d+", text)[:2]))
    supported = "{} {}.{} to {}.{}".format(package, *oldest, *newest)
    problem = f"ElasticTrainer supports {supported}, and this is {text}"
    if found < oldest:
        raise ImportError(f"{problem}; upgrade {package}")
    if found > newest:
        warnings.warn(f"{problem}; that may well work, but it is untested", stacklevel=2)

"""Prints pip constraints that hold each dependency in pyproject.toml to its lower bound."""

import re
import tomllib
from pathlib import Path

PYPROJECT = Path(__file__).parents[2] / "pyproject.toml"


def lower_bounds():
    """By name, for the package and for the extras that users install."""
    project = tomllib.loads(PYPROJECT.read_text())["project"]
    extras = [each for name, each in project["optional-dependencies"].items() if name != "dev"]
    bounds = {}
    for requirements in (project["dependencies"], *extras):
        for requirement in requirements:
            if requirement.startswith(f"{project['name']}["):  # Another of these extras.
                continue
            if not (match := re.match(r"([\w.-]+)>=([\d.]+)", requirement)):
                raise ValueError(f"give {requirement!r} in {PYPROJECT} a lower bound, with >=")
            bounds[match[1]] = match[2]
    return bounds


if __name__ == "__main__":
    for name, version in lower_bounds().items():
        print(f"{name}=={version}")

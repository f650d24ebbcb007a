"""Programs that need torch. The launcher runs them by their paths, with the workers' Python."""

import os
import sys
from pathlib import Path


def python() -> str:
    """The workers' interpreter, chosen as torchrun chooses it."""
    return os.environ.get("PYTHON_EXEC", sys.executable)


def command(name: str) -> list[str]:
    return [python(), str(Path(__file__).with_name(f"{name}.py"))]

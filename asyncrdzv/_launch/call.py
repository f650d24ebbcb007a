"""Carries a function to a worker, and its result back, through the launcher's private folder."""

import asyncio
import inspect
import io
import linecache
import marshal
import os
import pickle
import sys
from collections.abc import Callable
from pathlib import Path
from types import CodeType
from typing import Any

import cloudpickle

from asyncrdzv._rendezvous.node.heartbeat import HeartbeatSender
from asyncrdzv.errors import ConfigError

#: The variable that names that folder.
FOLDER = "ASYNCRDZV_LAUNCH_FOLDER"
FUNCTION_FILE = "function"


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    """Keeps the file names in code, which cloudpickle drops, and which tracebacks need."""

    def reducer_override(self, value: object) -> Any:
        if isinstance(value, CodeType):
            return marshal.loads, (marshal.dumps(value),)
        return super().reducer_override(value)


def pack(function: Callable[[], object]) -> bytes:
    """The function, the path to the modules that it names, and the source of a notebook's cells."""
    cells = {
        name: entry
        for name, entry in linecache.cache.copy().items()
        if len(entry) == 4 and entry[1] is None  # It has no file, and so no time.
    }
    packed = io.BytesIO()
    pickle.dump((sys.path, cells), packed)
    try:
        _Pickler(packed).dump(function)
    except Exception as error:
        raise ConfigError(
            f"cannot send {function!r} to the workers: {error}. It takes along the variables that "
            "it uses, so make a Rendezvous, a lock or an open file inside it"
        ) from error
    return packed.getvalue()


def read_result(folder: Path) -> bytes | None:
    """The pickled result of the last rank 0, if it has returned."""
    files = folder.glob("result-*")
    last = max(files, key=lambda file: int(file.name.removeprefix("result-")), default=None)
    return last.read_bytes() if last else None


def _main() -> None:
    folder, local_rank = Path(os.environ.pop(FOLDER)), int(os.environ["LOCAL_RANK"])
    with (folder / FUNCTION_FILE).open("rb") as file:
        sys.path[:], cells = pickle.load(file)
        linecache.cache.update(cells)
        function = pickle.load(file)
    result = function()
    if inspect.iscoroutine(result):
        result = asyncio.run(result)
    # Among workers that never join, the first stands for rank 0.
    node = HeartbeatSender.latest
    rank, token = (node.rank, node.token) if node and node.token else (local_rank, 0)
    if rank == 0:
        partial = folder / f"partial-{local_rank}"
        with partial.open("wb") as output:
            _Pickler(output).dump(result)
        partial.replace(folder / f"result-{token}")


if __name__ == "__main__":
    _main()

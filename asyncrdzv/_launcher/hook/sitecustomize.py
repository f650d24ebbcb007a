"""Runs in a Python worker before its script. In a standby it imports torch, and then waits.

A standby is a plain `python -u train.py`, held here while the interpreter starts. So Python itself
runs the script, and nothing of ours is in its tracebacks, its arguments or its `__main__`.
"""

import atexit
import contextlib
import gc
import importlib
import json
import os
import signal
import sys
import time
import traceback
from collections.abc import Iterator
from types import TracebackType
from typing import Any

#: The first optimizer imports `_dynamo`, which takes as long as torch does.
_TORCH = ("torch", "torch.distributed", "torch._dynamo")
_PR_SET_PDEATHSIG = 1


def _remove_traces(pythonpath: str | None) -> None:
    folder = os.path.dirname(__file__)
    sys.path.remove(folder)
    sys.path_importer_cache.pop(folder, None)
    del sys.modules[__name__], os.environ["PYTHONPATH"]
    if pythonpath is not None:
        os.environ["PYTHONPATH"] = pythonpath


def _die_with_the_launcher() -> None:
    """The launcher's guard sees to that too, unless it is killed at the same moment."""
    if sys.platform == "linux":
        import ctypes

        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)


def _note_uncaught_errors() -> None:
    """Write the file that torch's `record` decorator would, for the launcher's final message."""
    pid, earlier = os.getpid(), sys.excepthook

    def note(error: BaseException | None) -> None:
        path = os.environ.get("TORCHELASTIC_ERROR_FILE")
        if error is None or not path or os.getpid() != pid:
            return
        details = {
            "py_callstack": "".join(traceback.format_exception(error)),
            "timestamp": str(int(time.time())),
        }
        text = "".join(traceback.format_exception_only(error)).strip()
        with contextlib.suppress(OSError), open(path, "x") as file:
            json.dump({"message": {"message": text, "extraInfo": details}}, file)

    def excepthook(
        kind: type[BaseException], error: BaseException, stack: TracebackType | None
    ) -> None:
        try:
            note(error)
        finally:
            earlier(kind, error, stack)

    sys.excepthook = excepthook
    atexit.register(lambda: note(getattr(sys, "last_value", None)))  # The script may set its own.


@contextlib.contextmanager
def _shown_as_standby() -> Iterator[None]:
    """For `ps` and `top`. The command line is the worker's already."""
    name = None
    with contextlib.suppress(OSError), open("/proc/self/comm", "r+b", buffering=0) as file:
        name = file.read().rstrip(b"\n")
        file.write(b"standby")
    yield
    if name:
        with contextlib.suppress(OSError), open("/proc/self/comm", "wb") as file:
            file.write(name)


def _script_folder() -> str:
    """What Python will put first on `sys.path`."""
    if sys.argv[0] == "-m":
        return os.getcwd()
    path = os.path.realpath(sys.argv[0])
    return path if os.path.isdir(path) else os.path.dirname(path)


@contextlib.contextmanager
def _kept_for_good() -> Iterator[None]:
    """Hide what torch's imports make from the garbage collector, since they live to the end.

    Looking through them takes a fifth of the imports' time, and then over a second at the exit of a
    worker that has failed, while the whole job waits.
    """
    enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        if enabled:
            gc.enable()


def _preload(modules: list[str]) -> str:
    """Returns what has gone wrong, or nothing."""
    folder, environment = _script_folder(), set(os.environ)
    if not sys.flags.safe_path:
        sys.path.insert(0, folder)
    for name in (*_TORCH, *modules):
        try:
            with _kept_for_good() if name in _TORCH else contextlib.nullcontext():
                importlib.import_module(name)
        except BaseException as error:
            no_torch = isinstance(error, ModuleNotFoundError) and error.name == "torch"
            if name in modules or not no_torch:
                return f"cannot import {name!r}: {type(error).__name__}: {error}"
        if (cuda := sys.modules.get("torch.cuda")) and cuda.is_initialized():
            return f"would hold a GPU, because importing {name!r} has started CUDA"
    if "TORCHINDUCTOR_CACHE_DIR" not in environment:  # torch sets it whenever it finds it missing.
        os.environ.pop("TORCHINDUCTOR_CACHE_DIR", None)
    if not sys.flags.safe_path and folder in sys.path:
        sys.path.remove(folder)
    return ""


def _stand_by(channel: int, modules: list[str]) -> None:
    os.set_inheritable(channel, False)
    with _shown_as_standby(), open(channel, "rb") as orders:
        problem = _preload(modules)
        os.write(channel, json.dumps(problem[:2000]).encode() + b"\n")
        if not (line := orders.readline()):  # The launcher has gone.
            os._exit(1)
    order = json.loads(line)
    os.environ.update(order["env"])
    for stream, path in order["streams"].items():
        with open(path, "ab") as file:
            os.dup2(file.fileno(), int(stream))
    if problem:
        print(f"asyncrdzv: this worker's standby {problem}", file=sys.stderr)
        os._exit(1)
    importlib.invalidate_caches()


def _prepare(settings: dict[str, Any]) -> None:
    try:
        _die_with_the_launcher()
        _note_uncaught_errors()
        if settings["channel"] is not None:
            _stand_by(settings["channel"], settings["preload"])
    except BaseException as error:  # Python would go on, and run the script with no rank.
        if not isinstance(error, KeyboardInterrupt | ConnectionError):
            traceback.print_exc()
        os._exit(1)


def _main(settings: dict[str, Any]) -> None:
    _remove_traces(settings["pythonpath"])
    try:
        importlib.import_module("sitecustomize")  # The site's own, which this one has hidden.
    except BaseException as error:
        theirs = error
    else:
        return _prepare(settings)
    _prepare(settings)
    raise theirs  # Python ignores the error that says that there is none.


if __name__ == "sitecustomize" and "ASYNCRDZV_HOOK" in os.environ:
    _main(json.loads(os.environ.pop("ASYNCRDZV_HOOK")))

"""What NCCL needs beyond gloo: its settings, a GPU, and a look at what its collectives have done.

A collective of NCCL's returns before it has run, and raises nothing if it then fails.
"""

import os
from collections.abc import Iterable
from datetime import timedelta

import torch
import torch.distributed as dist

from asyncrdzv.torch import _compat

_ERROR_HANDLING = "TORCH_NCCL_ASYNC_ERROR_HANDLING"
_STATIC_LAUNCHER = "TORCHINDUCTOR_USE_STATIC_CUDA_LAUNCHER"
_DEFAULTS = {
    # After an error, abort the communicator and not the whole process.
    _ERROR_HANDLING: "2",
    # Do so at once, not after a minute's wait for debug dumps, and do not poll etcd for those.
    "TORCH_NCCL_WAIT_TIMEOUT_DUMP_MILSEC": "1",
    "TORCH_NCCL_DUMP_ON_TIMEOUT": "0",
    # The watchdog would end the process over a CUDA error that an abort has caused.
    "TORCH_NCCL_RETHROW_CUDA_ERRORS": "0",
    # NVIDIA's own restart within a process asks for this.
    "NCCL_NVLS_ENABLE": "0",
}


def configure(backend: str, timeout: timedelta) -> None:
    """Set what the user has not. Even beside a default group of gloo's, a mesh may use NCCL."""
    if not ("nccl" in backend or dist.is_nccl_available()):
        return
    # That is torchrun's default and not the user's, and kills every survivor at a timeout.
    if os.environ.get(_ERROR_HANDLING) == "1" and dist.is_torchelastic_launched():
        del os.environ[_ERROR_HANDLING]
    # It limits the time to connect, for those who choose nonblocking communicators.
    connecting = {"TORCH_NCCL_NONBLOCKING_TIMEOUT": str(int(timeout.total_seconds()) + 1)}
    for name, value in (_DEFAULTS | connecting).items():
        os.environ.setdefault(name, value)
    # It holds the GIL while a kernel waits behind a stuck collective, so nothing could abort that.
    if _STATIC_LAUNCHER not in os.environ:
        os.environ[_STATIC_LAUNCHER] = "0"
        _compat.turn_off_static_launcher()


def choose_gpu(backend: str, used: Iterable[torch.device]) -> None:
    """Make this rank's GPU the current one. `used` are the devices of its parameters.

    `DeviceMesh` would choose by `LOCAL_RANK` too, but not once a recovery has started CUDA.
    """
    if "nccl" not in backend:
        return
    if len(gpus := {each.index for each in used if each.type == "cuda"}) == 1:
        torch.cuda.set_device(gpus.pop())
    elif not torch.cuda.is_initialized():
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]) % torch.cuda.device_count())


def in_use() -> bool:
    """Whether any group of this process has NCCL."""
    return bool(_groups())


def has_failed() -> bool:
    """Wait for this thread's collectives, and say whether NCCL's watchdog has given up on any."""
    if in_use() and torch.cuda.is_initialized():
        torch.cuda.current_stream().synchronize()
    return has_an_error()


def has_an_error() -> bool:
    """`has_failed` without the wait, for any thread."""
    return any(_compat.cuda_backend(each).get_error().name != "SUCCESS" for each in _groups())


class Backlog:
    """Follows the groups that are first used from now on, through torch's flight recorder.

    It makes no call to CUDA, which from another thread may block, or spoil a graph's capture.
    """

    def __init__(self) -> None:
        self._earlier = _compat.nccl_progress().keys()

    def any_unfinished(self) -> bool | None:
        """Whether some collective has been enqueued and has not ended. `None` with no recorder."""
        groups = [each for key, each in _compat.nccl_progress().items() if key not in self._earlier]
        return any(enqueued != ended for enqueued, ended in groups) if groups else None


def _groups() -> list[dist.ProcessGroup]:
    return [group for group, names in _compat.all_groups().items() if "nccl" in names]

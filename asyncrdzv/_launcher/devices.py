"""How many workers `--nproc-per-node gpu` and its like stand for."""

import os

import anyio
import psutil

from asyncrdzv._launcher import programs
from asyncrdzv.errors import ConfigError


async def count_workers(wanted: int | str) -> int:
    """`"default"` is that of `--in-process`: one for each GPU, or else one."""
    if isinstance(wanted, int):
        return wanted
    if wanted == "cpu":
        return _cores()
    if count := await _devices(wanted if wanted in ("gpu", "xpu") else "any"):
        return count
    if wanted in ("gpu", "xpu"):
        raise ConfigError(
            f"--nproc-per-node is {wanted}, and torch finds no {wanted.upper()} on this host; "
            "check the driver and the container's devices, or give a number"
        )
    return _cores() if wanted == "auto" else 1


def _cores() -> int:
    return len(psutil.Process().cpu_affinity()) if psutil.LINUX else os.cpu_count() or 1


async def _devices(kind: str) -> int:
    """Asked in another process, so that this one holds no GPU."""
    try:
        done = await anyio.run_process([*programs.command("count_devices"), kind], check=False)
    except OSError as error:
        raise ConfigError(f"cannot run {programs.python()!r}: {error.strerror}") from None
    if done.returncode:
        cause = done.stderr.decode(errors="replace").strip().rpartition("\n")[2]
        raise ConfigError(
            f"cannot count this host's GPUs ({cause}); give --nproc-per-node a number"
        )
    return int(done.stdout.split()[-1])

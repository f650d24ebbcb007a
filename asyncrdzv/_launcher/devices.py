"""This host's devices: how many workers they stand for, and what each worker gets of them."""

import os

import anyio
import psutil

from asyncrdzv._launcher import programs
from asyncrdzv._launcher.numa import cpus_near
from asyncrdzv._launcher.options import Options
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


async def bind_cpus(mode: str, workers: int) -> tuple[set[int], ...]:
    """The CPUs of each worker under `--numa-binding`."""
    gpus = (await _ask(programs.command("locate_gpus"), "locate", "remove --numa-binding")).split()
    if len(gpus) < workers or not psutil.LINUX:
        raise ConfigError(
            f"--numa-binding needs Linux and a GPU for each of {workers} workers, and torch finds "
            f"{len(gpus)}; remove the flag"
        )
    return tuple(cpus_near(gpus, mode, os.sched_getaffinity(0)))


def local_rank_variables(options: Options, local_rank: int) -> dict[str, str]:
    """What tells a worker its GPU."""
    if not options.virtual_local_rank:
        return {"LOCAL_RANK": str(local_rank)}
    if (visible := os.environ.get("CUDA_VISIBLE_DEVICES")) is None:
        return {"LOCAL_RANK": "0", "CUDA_VISIBLE_DEVICES": str(local_rank)}
    if local_rank >= len(gpus := visible.split(",")):
        raise ConfigError(
            f"--virtual-local-rank needs a GPU for each worker, and CUDA_VISIBLE_DEVICES is "
            f"{visible!r}; lower --nproc-per-node"
        )
    return {"LOCAL_RANK": "0", "CUDA_VISIBLE_DEVICES": gpus[local_rank].strip()}


def _cores() -> int:
    return len(psutil.Process().cpu_affinity()) if psutil.LINUX else os.cpu_count() or 1


async def _devices(kind: str) -> int:
    command = [*programs.command("count_devices"), kind]
    return int(await _ask(command, "count", "give --nproc-per-node a number"))


async def _ask(command: list[str], verb: str, remedy: str) -> str:
    """The last line that a program prints. It is another process, so that this one holds no GPU."""
    try:
        done = await anyio.run_process(command, check=False)
    except OSError as error:
        raise ConfigError(f"cannot run {programs.python()!r}: {error.strerror}") from None
    if done.returncode:
        cause = done.stderr.decode(errors="replace").strip().rpartition("\n")[2]
        raise ConfigError(f"cannot {verb} this host's GPUs ({cause}); {remedy}")
    return done.stdout.decode(errors="replace").splitlines()[-1]

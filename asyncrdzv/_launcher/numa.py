"""`--numa-binding`: which CPUs are near each worker's GPU, by Linux's sysfs."""

import itertools
from collections.abc import Sequence
from pathlib import Path

from asyncrdzv.errors import ConfigError


def cpus_near(
    gpus: Sequence[str], mode: str, allowed: set[int], sysfs: Path = Path("/sys")
) -> list[set[int]]:
    """The CPUs, of those `allowed`, for the GPU at each of these PCI addresses."""

    def read(path: str) -> set[int]:
        ranges = (each.split("-") for each in (sysfs / path).read_text().strip().split(",") if each)
        return allowed & {n for ends in ranges for n in range(int(ends[0]), int(ends[-1]) + 1)}

    def groups(cpus: set[int], shared: str) -> list[tuple[int, ...]]:
        found = (cpus & read(f"devices/system/cpu/cpu{cpu}/{shared}") for cpu in cpus)
        return sorted({tuple(sorted(group)) for group in found})

    def choose(node: set[int], turn: int, sharers: int) -> set[int]:
        """For the GPU with this turn among those that share a NUMA node."""
        if mode == "node" or not node:
            return node
        if mode == "socket":
            return read(f"devices/system/cpu/cpu{min(node)}/topology/core_siblings_list")
        if mode == "core-complex":
            complexes = groups(node, "cache/index3/shared_cpu_list")
            return set(complexes[turn % len(complexes)])
        cores = groups(node, "topology/thread_siblings_list")
        own = cores[turn * len(cores) // sharers : (turn + 1) * len(cores) // sharers]
        return set(itertools.chain(*own))

    try:
        nodes = [read(f"bus/pci/devices/{gpu}/local_cpulist") for gpu in gpus]
        chosen = [choose(n, nodes[:at].count(n), nodes.count(n)) for at, n in enumerate(nodes)]
    except OSError as error:
        raise ConfigError(f"--numa-binding cannot read {error.filename}; remove the flag") from None
    if not all(chosen):
        raise ConfigError(
            f"--numa-binding {mode} leaves no CPU for GPU {chosen.index(set())}; give the "
            "launcher more CPUs, or remove the flag"
        )
    return chosen

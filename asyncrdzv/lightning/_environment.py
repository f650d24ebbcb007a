"""Tells Lightning the rank, which it would otherwise work out from `devices` and `num_nodes`."""

import os

import torch
from lightning.fabric.plugins.environments.cluster_environment import ClusterEnvironment


class Environment(ClusterEnvironment):
    """Reads torchrun's variables anew each time. Without them, the process is a group of one."""

    @property
    def creates_processes_externally(self) -> bool:
        return True

    @property
    def main_address(self) -> str:
        return os.environ.get("MASTER_ADDR", "127.0.0.1")

    @property
    def main_port(self) -> int:
        return _number("MASTER_PORT", 0)

    @staticmethod
    def detect() -> bool:
        return "RANK" in os.environ and "LOCAL_RANK" in os.environ

    def world_size(self) -> int:
        return _number("WORLD_SIZE", 1)

    def global_rank(self) -> int:
        return _number("RANK", 0)

    def local_rank(self) -> int:
        return _number("LOCAL_RANK", 0)

    def node_rank(self) -> int:
        return _number("GROUP_RANK", 0)

    def set_world_size(self, size: int) -> None:
        pass

    def set_global_rank(self, rank: int) -> None:
        pass


def _number(variable: str, default: int) -> int:
    return int(os.environ.get(variable, default))


def devices_up_to_local_rank(chosen: list[torch.device]) -> list[torch.device]:
    """The devices that Lightning has `chosen`, and then the other GPUs, if it has too few."""
    count, pool = max(len(chosen), _number("LOCAL_RANK", 0) + 1), chosen
    if chosen[0].type == "cuda":
        visible = (torch.device("cuda", index) for index in range(torch.cuda.device_count()))
        pool = [*chosen, *(each for each in visible if each not in chosen)]
    return [pool[index % len(pool)] for index in range(count)]

"""This rank's place among the ranks that take different samples."""

import weakref

import torch.distributed as dist

from asyncrdzv.errors import ConfigError

#: By default group: the data-parallel rank and size, once something relies on them.
_places = weakref.WeakKeyDictionary[object, tuple[int, int]]()


def data_place(*, binding: bool = False) -> tuple[int, int]:
    """The rank and the size, in which a tensor-parallel group counts as one.

    `binding` says that samples will be dealt out by it, so that it must not change any more.
    """
    if not dist.is_initialized():
        return 0, 1
    place = _places.get(dist.group.WORLD, (dist.get_rank(), dist.get_world_size()))
    if binding:
        _places[dist.group.WORLD] = place
    return place


def set_data_place(rank: int, size: int) -> None:
    """For as long as the default group lasts."""
    if _places.setdefault(dist.group.WORLD, (rank, size)) != (rank, size):
        raise ConfigError(
            "the ranks of a tensor-parallel group need the same samples, and these are already "
            "being dealt out otherwise; attach the model before you make an ElasticLoader or "
            "take a batch, and use one tensor-parallel size in a round"
        )

"""Ranks that compute one copy of a model together, and so need the same samples and draws."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

from torch.nn import Linear, Module

from asyncrdzv._protocol.records import Settings
from asyncrdzv.errors import ConfigError
from asyncrdzv.torch._c10d.collectives import Collectives, tensor_of
from asyncrdzv.torch._data.place import set_data_place
from asyncrdzv.torch._randomness import RandomState
from asyncrdzv.torch._snapshot.transfer import Send, transfer
from asyncrdzv.torch._state.details import Values, parts_of
from asyncrdzv.torch._tensors.tree import is_dtensor


def find_group(
    objects: Values, sharded: Mapping[str, Any], settings: Settings, group: Collectives
) -> list[int]:
    """The ranks of this one's tensor-parallel group. It refuses a job that could split one.

    FSDP2's dimensions come first in a tensor's mesh, up to the one that it shards over. Any later
    one that cuts the tensor is tensor-parallel, unless FSDP2 averages other tensors' gradients over
    those ranks, as it does under expert parallelism.
    """
    bare = _meshes_without_fsdp(objects)
    averaging, candidates = {group.rank}, []
    for mesh, placements in {(each.device_mesh, each.placements) for each in sharded.values()}:
        cutting = [axis for axis, each in enumerate(placements) if not each.is_replicate()]
        if cutting and mesh.get_coordinate() is not None:
            if mesh not in bare:
                averaging.update(_ranks_along(mesh, range(cutting.pop(0) + 1)))
            candidates.append((mesh, cutting))
    found = [group.rank]
    for mesh, axes in candidates:
        apart = [axis for axis in axes if len(averaging & {*_ranks_along(mesh, [axis])}) == 1]
        found = max(found, _ranks_along(mesh, apart), key=len)
    if not (bare and len(found) == group.world_size):  # That mesh may follow the world's size.
        _check_sizes(len(found), group.world_size, settings)
    return found


def share_inputs(ranks: Sequence[int], group: Collectives) -> None:
    """Give the `ranks` of each group one data-parallel rank, and their first's random numbers.

    This is a collective of all groups.
    """
    first, others = ranks[0], tuple(ranks[1:])
    draws = bytearray(json.dumps(RandomState.capture().dump()).encode() if others else b"")
    answers = group.gather([first, len(draws)])
    if len(firsts := sorted({each for each, _ in answers})) < group.world_size:
        set_data_place(firsts.index(first), len(firsts))
    if others:
        draws = draws if group.rank == first else bytearray(answers[first][1])
        transfer(group, [Send(first, others, tensor_of(draws))], over_gloo=True)
        RandomState.load(json.loads(draws)).restore()


def _meshes_without_fsdp(objects: Values) -> set[Any]:
    """Those of sharded linear layers outside `fully_shard`, which a lone host may do without."""
    from torch.distributed.fsdp import FSDPModule  # A slow import.

    meshes: dict[bool, set[Any]] = {True: set(), False: set()}
    for _, model in parts_of(objects, Module):
        layers = [*model.modules()]
        linears = (each for each in layers if isinstance(each, Linear))
        weights: list[Any] = [each for layer in linears for each in layer.parameters()]
        meshes[any(isinstance(each, FSDPModule) for each in layers)].update(
            each.device_mesh for each in weights if is_dtensor(each)
        )
    return meshes[False] - meshes[True]


def _ranks_along(mesh: Any, axes: Sequence[int]) -> list[int]:
    """Those whose place in `mesh` differs from this rank's only in these dimensions."""
    index = [slice(None) if axis in axes else at for axis, at in enumerate(mesh.get_coordinate())]
    return sorted(mesh.mesh[tuple(index)].flatten().tolist())


def _check_sizes(size: int, world_size: int, settings: Settings) -> None:
    largest = settings.usable(settings.max_nodes)
    possible = [world_size, *range(largest, settings.min_nodes - 1, -settings.step)[:2]]
    if odd := next((each for each in possible if each % size), 0):
        raise ConfigError(
            f"the model is tensor-parallel over {size} ranks, and this job "
            f"{'has' if odd == world_size else 'may come to have'} {odd}, which no such mesh fits; "
            f"give the rendezvous a nodes_per_host or node_unit that is a multiple of {size}"
        )

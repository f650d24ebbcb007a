"""The guard that shows which tensors have been written to."""

import pytest
import torch
import torch.distributed as dist
from torch.distributed.tensor import DeviceMesh, DTensor, Shard

from asyncrdzv.torch._snapshot.guard import MutationGuard


@pytest.mark.parametrize("name", ["same", "longer", "new"])
def test_one_that_is_made_from_an_earlier_one_watches_its_own_tensors(name):
    same, memory, old = torch.zeros(1000), torch.zeros(1000), torch.zeros(1000)
    earlier = MutationGuard({"same": same, "longer": memory[:500], "new": old})
    same.add_(1)
    tensors = {"same": same, "longer": memory, "new": torch.zeros(1000)}
    guard = MutationGuard(tensors, earlier=earlier)
    old.add_(1)
    assert not [*guard.all_changed()]
    tensors[name].data[500:] += 0.1
    assert [*guard.all_changed()] == [name]


def test_a_write_to_one_element_of_a_shard_is_seen():
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    try:
        sharded = DTensor.from_local(torch.zeros(2**16), DeviceMesh("cpu", [0]), [Shard(0)])
        guard = MutationGuard({"weight": (weight := torch.nn.Parameter(sharded, False))})
        with torch.no_grad():
            weight.to_local()[5] = 1
        assert guard.changed() == "weight"
    finally:
        dist.destroy_process_group()

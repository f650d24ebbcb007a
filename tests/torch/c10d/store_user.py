"""Forks ranks that use DDP, DeviceMesh and a distributed checkpoint on a standalone EtcdStore."""

import multiprocessing
import sys

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Shard, distribute_tensor

from asyncrdzv.torch import EtcdStore


def main(rank, url, folder):
    store = EtcdStore(url, prefix="p")
    dist.init_process_group("gloo", store=store, rank=rank, world_size=4)
    del store

    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(1, 1, bias=False))
    model(torch.tensor([[float(rank)]])).sum().backward()
    assert model.module.weight.grad.item() == 1.5

    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "tp"))
    total = torch.tensor(rank)
    dist.all_reduce(total, group=mesh.get_group("tp"))
    assert total.item() == (1, 1, 5, 5)[rank]

    whole = torch.arange(16.0).reshape(4, 4)
    dcp.save({"w": distribute_tensor(whole, mesh, [Shard(0), Shard(1)])}, checkpoint_id=folder)
    loaded = {"w": torch.zeros(4, 4)}
    dcp.load(loaded, checkpoint_id=folder)
    assert torch.equal(loaded["w"], whole)
    dist.barrier()
    del model  # If DDP is the last to let go of the group, torch can deadlock.
    dist.destroy_process_group()


if __name__ == "__main__":
    context = multiprocessing.get_context("fork")  # Safe: this process has not used etcd.
    ranks = [context.Process(target=main, args=(rank, *sys.argv[1:])) for rank in range(4)]
    for each in ranks:
        each.start()
    for each in ranks:
        each.join()
    print([each.exitcode for each in ranks])

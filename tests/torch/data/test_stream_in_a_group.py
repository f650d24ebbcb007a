"""`ElasticStream` in a plain process group, with a checkpoint of the user's."""

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp

from asyncrdzv import ConfigError
from asyncrdzv.torch import ElasticStream
from asyncrdzv.torch._data import pooling
from tests.torch.data.sources import Packed, take, undisturbed
from tests.torch.nodes import starter

BATCH, OPTIONS = 500, {"lanes": 3, "shuffle_buffer": 10}


@pytest.fixture
def on_ranks(tmp_path):
    def run(size, work, *args):
        store = dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
        with starter() as start:
            nodes = [start(rank_main, store.port, r, size, work, *args) for r in range(size)]
            return [node.recv() for node in nodes]

    return run


def rank_main(pipe, port, rank, size, work, *args):
    dist.init_process_group(
        "gloo", store=dist.TCPStore("127.0.0.1", port), rank=rank, world_size=size
    )
    result = work(rank, *args)
    dist.barrier()
    return result


def save(rank, folder):
    stream = ElasticStream(Packed, BATCH, collate_fn=list, **OPTIONS)
    for _ in range(2):
        take(stream, 4)
        saved = stream.state_dict()
    if rank == 0:
        torch.save(saved, folder / "stream.pt")
    dcp.save({"stream": stream}, checkpoint_id=folder / "dcp")
    return saved


def resume_in_pairs(rank, folder):
    """Two ranks at a time have the same share, as under tensor parallelism."""
    stream = ElasticStream(
        Packed, BATCH, collate_fn=list, num_replicas=2, rank=rank // 2, **OPTIONS
    )
    dcp.load({"stream": stream}, checkpoint_id=folder / "dcp")
    assert stream.state_dict() == torch.load(folder / "stream.pt", weights_only=True)
    (share,) = take(stream, 1)
    assert Packed.made < 2 * 700
    return share, stream.state_dict()


def test_all_ranks_get_the_same_state_which_resumes_at_another_size(on_ranks, tmp_path):
    first, second = on_ranks(2, save, tmp_path)
    assert first == second
    shares, states = zip(*on_ranks(4, resume_in_pairs, tmp_path), strict=True)
    assert shares[0::2] == shares[1::2]
    assert shares[0] + shares[2] == undisturbed(Packed, BATCH, 9, **OPTIONS)[8]
    assert all(each == states[0] for each in states)
    assert [row[3] for row in states[0]["places"]] == [1500] * 3


def misuse(rank):
    stream = ElasticStream(Packed, BATCH, collate_fn=list, **OPTIONS)
    for lonely in 0, 1:
        take(stream, 1)
        if rank == lonely:
            usual, pooling.ALONE_SECONDS = pooling.ALONE_SECONDS, 0.1
            with pytest.raises(ConfigError, match="is a collective, and only 1 of 2 ranks"):
                stream.state_dict()
            pooling.ALONE_SECONDS = usual
        dist.barrier()
    assert stream.state_dict()["step"] == 2
    take(stream, rank)
    with pytest.raises(ConfigError, match=r"'step': 2} on rank 0, and .*'step': 3} on rank 1"):
        stream.state_dict()


def test_a_call_by_one_rank_or_at_another_step_fails_clearly(on_ranks):
    on_ranks(2, misuse)

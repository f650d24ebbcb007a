"""Moving tensors between ranks. Whole snapshots, replicas and pieces of shards all go this way."""

import itertools
from collections.abc import Container, Iterable, Iterator, Sequence
from typing import NamedTuple, Protocol, cast

import torch

from asyncrdzv._runtime import log
from asyncrdzv.errors import StaleRoundError
from asyncrdzv.torch._c10d.collectives import Collectives, Messages
from asyncrdzv.torch._checksum import block_checksum

# From this size on a tensor travels by itself, which saves copying it.
_LARGE_BYTES = 2**18
# About so much is under way on each route. It may need that much memory on the group's device.
_BATCH_BYTES = 2**26
_NO_SUM = -1

#: Tensors that travel as one.
_Message = list[torch.Tensor]


class Peers(Protocol):
    """All that a transfer over gloo needs of a group."""

    rank: int

    def exchange(self, outgoing: Messages, incoming: Messages) -> None: ...


class Send(NamedTuple):
    """`source` sends its `tensor`, and each of the `targets` receives into its own."""

    source: int
    targets: tuple[int, ...]
    tensor: torch.Tensor
    #: What to call a shard that arrives damaged.
    name: str = ""


def transfer(peers: Peers, sends: Iterable[Send], *, over_gloo: bool = False) -> None:
    """Carry out the sends that involve this rank, which all list in the same order.

    They go over the group's own device, and must then have one source, unless it is `over_gloo`.
    Only then may `peers` be less than the default group.
    """
    collectives = cast(Collectives, peers)
    me, device = peers.rank, "cpu" if over_gloo else collectives.device
    routes: dict[tuple[int, tuple[int, ...]], list[torch.Tensor]] = {}
    for source, targets, tensor, _ in sends:
        if targets and tensor.numel() and (me == source or me in targets):
            routes.setdefault((source, targets), []).append(tensor)
    for batches in itertools.zip_longest(*map(_batches, routes.values()), fillvalue=[]):
        outgoing, incoming, arriving = [], [], []
        for (source, targets), messages in zip(routes, batches, strict=True):
            for message in messages:
                wire = _on_the_wire(message, device, sending=source == me)
                if not over_gloo and len(targets) == collectives.world_size - 1:
                    collectives.broadcast(wire, source)
                elif source == me:
                    outgoing += [(target, wire) for target in targets]
                else:
                    incoming.append((source, wire))
                if source != me and wire.data_ptr() != message[0].data_ptr():
                    arriving.append((message, wire))
        peers.exchange(outgoing, incoming)
        for message, wire in arriving:
            for tensor, part in zip(message, wire.split([t.nbytes for t in message]), strict=True):
                aligned = part.clone() if part.storage_offset() % tensor.itemsize else part
                tensor.copy_(aligned.view(tensor.dtype).view(tensor.shape))
    if not over_gloo:
        collectives.confirm()


def transfer_checked(peers: Peers, sends: Sequence[Send]) -> None:
    """Move shards over gloo, with their checksums. A damaged one fails the round."""
    me, routes = peers.rank, _by_route(sends)
    sums = {
        route: torch.tensor([_checksum(m) if route[0] == me else 0 for m in its], device="cpu")
        for route, its in routes.items()
    }
    transfer(peers, [*sends, *(Send(*route, each) for route, each in sums.items())], over_gloo=True)
    for route, its in routes.items():
        for send, right in zip(its, sums[route].tolist(), strict=True):
            if send.source != me and _checksum(send) != right:
                text = f"{send.name} was damaged on its way from rank {send.source}"
                log.warning("%s, so the ranks go back to their last commit", text)
                raise StaleRoundError(f"{text}; check both hosts' memory and network")


def leave_out_equal(peers: Peers, sends: Sequence[Send], names: Container[str]) -> list[Send]:
    """The sends that are needed. A target may have the bytes of those with these `names` already.

    Each send has one target, and only that one's `names` count. Both ends must call this.
    """
    me, routes = peers.rank, _by_route(sends)
    offers = {
        route: torch.tensor(
            [_checksum(m) if route[0] != me and m.name in names else _NO_SUM for m in its],
            device="cpu",
        )
        for route, its in routes.items()
    }
    backwards = [Send(target, (source,), each) for (source, (target,)), each in offers.items()]
    transfer(peers, backwards, over_gloo=True)
    needed = {
        route: torch.tensor(
            [
                route[0] != me or offer == _NO_SUM or offer != _checksum(send)
                for send, offer in zip(its, offers[route].tolist(), strict=True)
            ],
            device="cpu",
        )
        for route, its in routes.items()
    }
    transfer(peers, [Send(*route, each) for route, each in needed.items()], over_gloo=True)
    return [m for r, its in routes.items() for m in itertools.compress(its, needed[r].tolist())]


def _by_route(sends: Iterable[Send]) -> dict[tuple[int, tuple[int, ...]], list[Send]]:
    routes: dict[tuple[int, tuple[int, ...]], list[Send]] = {}
    for send in sends:
        routes.setdefault(send[:2], []).append(send)
    return routes


def _checksum(send: Send) -> int:
    return block_checksum(_as_bytes(send.tensor.contiguous()))


def _batches(tensors: list[torch.Tensor]) -> Iterator[list[_Message]]:
    ends = itertools.accumulate((tensor.nbytes for tensor in tensors), initial=0)
    numbered = zip(ends, tensors, strict=False)
    for _, group in itertools.groupby(numbered, lambda each: each[0] // _BATCH_BYTES):
        batch = [tensor for _, tensor in group]
        small = [tensor for tensor in batch if tensor.nbytes < _LARGE_BYTES]
        yield [[each] for each in batch if each.nbytes >= _LARGE_BYTES] + [small] * bool(small)


def _on_the_wire(message: _Message, device: str, *, sending: bool) -> torch.Tensor:
    """The bytes of a message on `device`: the tensor's own memory if that will do."""
    first = message[0]
    if len(message) == 1 and first.is_contiguous() and first.device.type == device:
        return _as_bytes(first)
    if sending:
        return torch.cat([_as_bytes(tensor.contiguous()).to(device) for tensor in message])
    return torch.empty(sum(each.nbytes for each in message), dtype=torch.uint8, device=device)


def _as_bytes(tensor: torch.Tensor) -> torch.Tensor:
    """A contiguous tensor's own memory. One of a single element may have any stride."""
    return tensor.as_strided([tensor.numel()], [1]).view(torch.uint8)

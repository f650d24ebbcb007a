"""The way of a commit with shards, from the live tensors until all its replicas have arrived."""

from collections.abc import Sequence
from concurrent.futures import Future

import torch
from attrs import evolve

from asyncrdzv._training.commit import KeepPlan
from asyncrdzv.torch._c10d.collectives import Collectives
from asyncrdzv.torch._snapshot.background import BackgroundGroup, BackgroundPeers
from asyncrdzv.torch._snapshot.capture import LiveState, Snapshot
from asyncrdzv.torch._snapshot.copier import Copier
from asyncrdzv.torch._snapshot.pool import BufferPool
from asyncrdzv.torch._snapshot.shards import Part, ShardStore, copy_parts


class Staging:
    """One round's. A commit is staged in other memory than the last one, which stays whole.

    It takes that one's place only after a barrier has shown that every replica has arrived. Its
    snapshot and its shards are always swapped together.
    """

    def __init__(self, copier: Copier, shards: ShardStore) -> None:
        self._copier, self._shards = copier, shards
        #: The staged commit, from `begin` to `finish`.
        self.snapshot: Snapshot | None = None
        #: Says whether it is to be kept, which it is not if any rank's copy was spoilt.
        self._sent: Future[bool] = Future()
        #: The memory of the commit before the last.
        self._spare: list[torch.Tensor] = []

    @property
    def has_ended(self) -> bool:
        """Whether `finish` has something to do, and need not wait."""
        return bool(self.snapshot and self._sent.done())

    @property
    def has_arrived(self) -> bool:
        return self.has_ended and not self._sent.exception()

    def begin(
        self,
        live: LiveState,
        plan: KeepPlan,
        group: Collectives,
        background: BackgroundGroup | None,
    ) -> None:
        """Copy a commit, and send its replicas. This is a collective."""
        copier, copies = self._copier, self._shards.copies
        packed, commit = live.snapshot.packed, live.snapshot.shard_commit
        assert commit
        sources, count = [*packed.blocks, *live.shards], len(packed.blocks)
        spare, self._spare = copier.writable(self._spare), []
        blocks = copier.allocate(sources, spare, thorough=plan.thorough)
        copier.copy(sources, blocks)
        sets = self._shards.sets.items()
        earlier = next((each for at, each in sets if at.token == commit.token), None)
        shards = self._shards.add(commit, Part.of(live.sharded, blocks[count:]), group.rank)
        pool = BufferPool()
        pool.give(_other_than(blocks, spare))

        def send(peers: BackgroundPeers) -> bool:
            is_whole = copier.offload.wait_aside()
            copy_parts(shards, copies, peers, pool, earlier)
            return peers.all_agree(is_whole)

        if plan.in_background and background:
            self._sent = background.submit(send)
        else:
            if copies or plan.thorough:  # Otherwise nobody reads the copy yet.
                copier.offload.wait()
            copy_parts(shards, copies, group, pool, earlier)
            group.table()
            self._sent = Future()
            self._sent.set_result(True)
        self.snapshot = evolve(live.snapshot, packed=evolve(packed, blocks=blocks[:count]))

    def finish(self, last: Snapshot | None, group: Collectives) -> Snapshot | None:
        """Wait for the replicas, and return the commit to hold, which may still be the `last`.

        The shards of all others are dropped, and their memory will serve the next commit.
        """
        assert self.snapshot
        assert self.snapshot.shard_commit
        is_whole = self._sent.result() if self._sent.done() else group.wait_for(self._sent)
        kept, token = self.snapshot if is_whole else last, self.snapshot.shard_commit.token
        self.snapshot = None
        commit = kept.shard_commit if kept else None
        dropped = [each for each in self._shards.keep_only(commit) if each.commit.token == token]
        spare = [block for each in dropped for block in each.blocks()]
        spare += last.packed.blocks if last else []
        if kept:
            shards = self._shards.sets[commit].blocks() if commit else ()
            self._spare = _other_than([*kept.packed.blocks, *shards], spare)
        return kept


def _other_than(used: Sequence[torch.Tensor], blocks: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    addresses = {block.data_ptr() for block in used}
    return [block for block in blocks if block.data_ptr() not in addresses]

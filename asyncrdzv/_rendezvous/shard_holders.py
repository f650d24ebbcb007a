"""The live nodes outside a round, which may hold shards that it lacks."""

import asyncio
import contextlib
from collections.abc import Iterator
from concurrent import futures
from typing import Any

from asyncrdzv._etcd import Lease, Span, keep_alive, ops
from asyncrdzv._protocol.hosts import can_form_a_round, in_whole_hosts
from asyncrdzv._protocol.keys import escape_id
from asyncrdzv._protocol.records import decode, encode
from asyncrdzv._rendezvous.handles import NodeHandle, RoundHandle
from asyncrdzv._rendezvous.progress import JobProgress, list_members, members_in
from asyncrdzv._runtime import bridge
from asyncrdzv._runtime.time import NEVER, Deadline
from asyncrdzv._training.recovery import Holder
from asyncrdzv.errors import EtcdConnectionError, RendezvousError

_ANSWER_SECONDS = 1.0
#: A node that has not asked for the next round so long after the last one broke may be stuck.
_STUCK_SECONDS = 1.0


class ShardHolders:
    """Finds those nodes, and lets the others find this one.

    A node that waits in `join` has its member's key. One that is stuck in a collective is left out
    as a straggler and loses that, so it writes another, on a lease of its own.
    """

    def __init__(self, node: NodeHandle, progress: JobProgress) -> None:
        self._job, self._config, self._exit_intent = node.job, node.config, node.exit_intent
        self._progress, self._settings = progress, node.config.settings
        self._has_shards = self._is_joining = False
        self._offer: futures.Future[None] = futures.Future()

    def close(self) -> None:
        self._offer.cancel()
        self._exit_intent.keeps_place = False

    def note_commit(self, *, has_shards: bool) -> None:
        self._has_shards = self._exit_intent.keeps_place = has_shards

    def note_handed_on(self) -> None:
        """Other ranks have this node's shards, so it may become a spare."""
        self._exit_intent.keeps_place = False

    @contextlib.contextmanager
    def joining(self) -> Iterator[None]:
        self._is_joining = True
        try:
            yield
        finally:
            self._is_joining = False

    def offer(self, round: RoundHandle) -> None:
        """From now on, tell the others of this node's shards if it is slow to leave `round`."""
        self._offer.cancel()
        self._settings = round.settings
        self._offer = bridge.submit(self._keep_offering(round))

    def outside(self, round: RoundHandle) -> list[Holder]:
        """The live nodes outside `round` that have been in an earlier one."""
        job, inside = self._job, {entry.registration for entry in round.roster}
        reads = ops.get(job.members), ops.get(Span.under(job.keys.training_holders))
        try:
            found = bridge.block(
                job.connection.read(*reads, deadline=Deadline(_ANSWER_SECONDS))
            ).found
        except EtcdConnectionError:
            return [Holder(round.token, ready=False)]
        outside = [
            member for member in members_in(found[0].kvs) if member.registration not in inside
        ]
        offers = (decode(dict[str, Any], kv.key, kv.value) for kv in found[1].kvs)
        tokens = {member.node_id: member.gave_up for member in outside}
        tokens |= {offer["node_id"]: int(offer["token"]) for offer in offers}
        ready = {member.node_id for member in in_whole_hosts(outside, self._settings)}
        return [Holder(token, name in ready) for name, token in tokens.items() if token]

    def can_form_a_round(self) -> bool:
        with contextlib.suppress(RendezvousError):
            members, _ = bridge.block(list_members(self._job, Deadline(_ANSWER_SECONDS)))
            return can_form_a_round(members, self._settings)
        return False

    async def _keep_offering(self, round: RoundHandle) -> None:
        job, config = self._job, self._config
        await round.broken()
        await asyncio.sleep(min(_STUCK_SECONDS, config.straggler_timeout / 4))
        if self._is_joining or not self._has_shards:
            return
        lease, key = Lease(config.lease_ttl), job.keys.training_holders + escape_id(config.node_id)
        offer = ops.put(key, encode({"node_id": config.node_id, "token": round.token}), lease.id)
        self._exit_intent.holds_shards = True
        renewing = job.connection.tasks.start(keep_alive(job.connection, lease.id, lease.ttl))
        try:
            await lease.grant(job.connection, NEVER)
            await job.connection.txn((), [offer], deadline=NEVER)
            await self._progress.trained_after(round.token)
        finally:
            self._exit_intent.holds_shards = False
            renewing.cancel()
            job.revoke_soon(lease.id, lease.ttl)

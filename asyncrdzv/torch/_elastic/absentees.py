"""Nodes that wait for the rest of their host, and may hold shards that a round lacks."""

import itertools
from enum import Enum, auto

from asyncrdzv._etcd import ops
from asyncrdzv._protocol.hosts import Hosts
from asyncrdzv._protocol.records import Member, decode
from asyncrdzv._rendezvous import RoundHandle
from asyncrdzv._runtime import bridge, log
from asyncrdzv._runtime.time import Deadline
from asyncrdzv.errors import EtcdConnectionError
from asyncrdzv.torch._elastic.preemption import Notice
from asyncrdzv.torch._state.collectives import Collectives

_LOOK_SECONDS = 0.5


class News(Enum):
    #: None of them is left, or they have not come in time.
    NO_HOPE = auto()
    #: The round has changed, so the next one may have them.
    CHANGED = auto()
    #: The host of one is whole again, and the round has no room for it.
    NO_ROOM = auto()


class Absentees:
    """The live nodes outside a round that have been in an earlier one."""

    def __init__(
        self, round: RoundHandle, collectives: Collectives, notice: Notice, patience: float
    ) -> None:
        self._round, self._collectives = round, collectives
        self._notice, self._patience = notice, patience

    def wait(self, token: int, *, can_make_room: bool) -> News:
        """For those that were in the round with `token`, or a later one. It is a collective."""
        round, deadline = self._round, Deadline(self._patience)
        is_full = len(round.roster) == round.settings.max_nodes
        for looks in itertools.count():
            any_left, any_whole = self._look(token) if round.rank == 0 else (False, False)
            changed, hopeful, crowded = self._collectives.count(
                round.state != "current" or self._notice.given,
                any_left and not deadline.passed,
                any_whole and is_full and can_make_room,
            )
            if changed or crowded or not hopeful:
                break
            if not looks:
                log.warning(
                    "%s lacks shards that the rest of an incomplete host may hold; waiting for "
                    "that host's replacement, for up to join_timeout",
                    round,
                )
            bridge.block(round.changed(Deadline(_LOOK_SECONDS)))
        return News.CHANGED if changed else News.NO_ROOM if hopeful else News.NO_HOPE

    def _look(self, token: int) -> tuple[bool, bool]:
        """Whether there are any, and whether the host of one is whole."""
        job, inside = self._round.job, {entry.registration for entry in self._round.roster}
        try:
            read = job.connection.read(ops.get(job.members), deadline=Deadline(_LOOK_SECONDS))
            kvs = bridge.block(read).found[0].kvs
        except EtcdConnectionError:
            return True, False
        members = (decode(Member.load, kv.key, kv.value) for kv in kvs)
        outside = [member for member in members if member.registration not in inside]
        hosts = Hosts(self._round.settings.nodes_per_host or 1)
        for member in outside:
            hosts.add(member)
        holders = [member for member in outside if member.gave_up >= token]
        return bool(holders), any(member.host_identity in hosts.whole for member in holders)

"""The test that the ranks of a round make together, at the barrier before their process group."""

from collections.abc import Sequence
from typing import NamedTuple

import anyio

from asyncrdzv._protocol import reach
from asyncrdzv._protocol.reach import MOST_ADDRESSES, AddressGroup, PeerInfo
from asyncrdzv._protocol.records import decode, encode
from asyncrdzv._rendezvous import interfaces
from asyncrdzv._rendezvous.gather import Gathers
from asyncrdzv._rendezvous.reach.healing import Blocker
from asyncrdzv._rendezvous.reach.prober import Prober, reached_addresses
from asyncrdzv._rendezvous.reports import some
from asyncrdzv._rendezvous.round_state import RoundState
from asyncrdzv._runtime.time import Deadline


class Route(NamedTuple):
    """How this rank is to connect to the others."""

    #: `None` leaves the choice to the backend.
    interface: str | None = None
    #: For each of rank 0's addresses, the one that all ranks have reached.
    rank_zero: dict[str, str] | None = None
    #: Some rank is of the first release, and takes no part in anything newer.
    mixed: bool = False
    #: Each rank's `PeerInfo.training`, if their protocols differ. Then nothing has been tested.
    protocols: Sequence[tuple[int, int]] = ()


class SurveyResult(NamedTuple):
    """What a survey has found."""

    route: Route
    #: Why the round cannot train, if it cannot.
    trouble: str = ""
    #: If this node is one that must go: the nodes that stay, and that it cannot connect with.
    blockers: Sequence[Blocker] = ()
    #: This node's seniority from now on, if the round trains.
    seniority: int = 0


class Survey:
    """One rank's part in one test. On a single host, nothing is called.

    Nor is anything called if a rank sends no `PeerInfo`, as released nodes do, or has no address.
    """

    def __init__(self, round: RoundState, gathers: Gathers, prober: Prober, seniority: int) -> None:
        self._round = round
        self._gathers = gathers
        self._prober = prober
        self._seniority = seniority

    async def run(
        self,
        barrier: str,
        only_interface: str | None,
        deadline: Deadline,
        training: tuple[int, int],
    ) -> SurveyResult:
        """Meet the others at `barrier`. `only_interface` is the user's choice, if there is one."""
        expected, own = await self._own_interfaces(only_interface)
        prober = self._prober
        mine = PeerInfo(tuple(own), prober.port, prober.greeting, self._seniority, training)
        notes = await self._gathers.barrier_with_notes(barrier, encode(mine.dump()), deadline)
        peers = [decode(PeerInfo.load, barrier.encode(), note) for note in notes if note]
        numbers = (peer.training for peer in peers)
        protocols = [next(numbers) if note else (0, 0) for note in notes]
        if any(protocol != training[0] for protocol, _ in protocols):
            return SurveyResult(Route(protocols=protocols), seniority=self._seniority)
        seniority = 1 + max(peer.seniority for peer in peers)
        if len(peers) < len(notes) or not all(peer.addresses for peer in peers):
            return SurveyResult(Route(expected, mixed=len(peers) < len(notes)), seniority=seniority)
        if len(hosts := reach.hosts_of(peers)) == 1:
            return SurveyResult(Route(), seniority=seniority)
        results = await self._call_each_other(peers, hosts, deadline)
        verdict = reach.judge(hosts, results)
        here = next(place for place, host in enumerate(hosts) if self._round.rank in host.ranks)
        if not verdict.cut_off:
            rank_zero = dict.fromkeys(hosts[0].addresses, verdict.kept[0])
            return SurveyResult(Route(own[verdict.kept[here]], rank_zero), seniority=seniority)
        if here in verdict.kept:
            names = self._describe(
                [(hosts[each], hosts[each].addresses) for each in verdict.cut_off]
            )
            return SurveyResult(Route(), f"{self._round} cannot train: no connection with {names}")
        tried = [
            (hosts[each], reach.addresses_reached(hosts, results, each, list(verdict.kept)))
            for each in verdict.cut_off[here]
        ]
        roster = self._round.record.roster
        return SurveyResult(
            Route(),
            f"{self._round.me.node_id!r}, at {', '.join(own)}, cannot reach "
            f"{self._describe(tried)} by TCP, or cannot be reached from there, so "
            f"{self._round.job} goes on without it",
            [
                Blocker([(roster[rank], peers[rank]) for rank in host.ranks], addresses)
                for host, addresses in tried
            ],
        )

    async def _own_interfaces(self, only: str | None) -> tuple[str | None, dict[str, str]]:
        """The one to take without a test, if any; and the names of all, by address, best first."""
        usable = interfaces.usable_interfaces()
        if only:
            return None, {each.address: each.name for each in usable if each.name == only}
        # The machine's name comes before etcd's network: gloo goes by it, and sites rely on that.
        named = await interfaces.addresses_of_own_name() if len(usable) > 1 else ()
        hints = self._round.me.host, *named, await self._round.connection.local_address()
        expected = interfaces.owners(usable, hints)
        ordered = list(dict.fromkeys(expected + usable))[:MOST_ADDRESSES]
        return expected[0].name if expected else None, {each.address: each.name for each in ordered}

    async def _call_each_other(
        self, peers: Sequence[PeerInfo], hosts: Sequence[AddressGroup], deadline: Deadline
    ) -> list[bytes]:
        callers = [host.ranks[0] for host in hosts]
        found = bytearray(len(hosts) if self._round.rank in callers else 0)

        async def call(place: int) -> None:
            found[place] = await reached_addresses(peers[callers[place]])

        async with anyio.create_task_group() as calls:
            for place in range(len(found)):
                if callers[place] != self._round.rank:
                    calls.start_soon(call, place)
        results = await self._gathers.all_gather("asyncrdzv/reach", bytes(found), deadline)
        return [results[rank] for rank in callers]

    def _describe(self, hosts: Sequence[tuple[AddressGroup, Sequence[str]]]) -> str:
        roster = self._round.record.roster
        return some(
            [
                f"{some([repr(roster[rank].node_id) for rank in host.ranks], 3)} "
                f"({', '.join(addresses)})"
                for host, addresses in hosts
            ]
        )

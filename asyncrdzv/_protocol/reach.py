"""Which of a round's hosts can train together, given who could connect to whom.

Each rank sends a `PeerInfo`. Ranks with the same addresses are one host, whose lowest rank calls
every address of every other host. All ranks get all results, and so reach the same `Verdict`.
"""

import ipaddress
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple, Self

from attrs import asdict, frozen

#: A result is one byte, with a bit for each address.
MOST_ADDRESSES = 8


@frozen
class PeerInfo:
    """What a rank tells the others before they connect."""

    #: One for each interface that it could train on, the best first. Empty if there is none.
    addresses: tuple[str, ...]
    #: Where it takes test calls, on all of them, and what it then says.
    port: int
    greeting: str
    #: Counts the rounds that it has trained in, going on from its peers' count. 0 for a newcomer.
    seniority: int
    #: Under `run_elastic`: its training protocol, and the token of the last round it trained in.
    training: tuple[int, int] = (0, 0)

    def dump(self) -> dict[str, Any]:
        return asdict(self)

    @classmethod
    def load(cls, fields: Any) -> Self:
        addresses = tuple(str(ipaddress.ip_address(each)) for each in fields["addresses"])
        port, seniority = int(fields["port"]), int(fields["seniority"])
        protocol, token = map(int, fields.get("training", (0, 0)))
        greeting = str(fields["greeting"])
        return cls(addresses[:MOST_ADDRESSES], port, greeting, seniority, (protocol, token))


class AddressGroup(NamedTuple):
    """The ranks that have the same addresses, and so the same network."""

    addresses: tuple[str, ...]
    ranks: tuple[int, ...]
    #: How many of them were members of the last round that trained.
    veterans: int


class Verdict(NamedTuple):
    """Hosts are named by their place in the list that `judge` was given."""

    #: The hosts that go on, each with the address at which all the others of them reach it.
    kept: dict[int, str]
    #: The rest, each with the kept hosts that it has no connection with, in one direction or both.
    cut_off: dict[int, list[int]]


def hosts_of(peers: Sequence[PeerInfo]) -> list[AddressGroup]:
    """In order of their lowest ranks. `peers` are by rank."""
    ranks: dict[tuple[str, ...], list[int]] = {}
    for rank, peer in enumerate(peers):
        ranks.setdefault(peer.addresses, []).append(rank)
    latest = max(peer.seniority for peer in peers)
    return [
        AddressGroup(addresses, tuple(own), sum(peers[rank].seniority == latest for rank in own))
        for addresses, own in ranks.items()
    ]


def judge(hosts: Sequence[AddressGroup], results: Sequence[bytes]) -> Verdict:
    """Bit k of `results[a][b]` says whether host a has reached address k of host b."""
    # gloo cannot mix IPv4 and IPv6, so each is tried by itself. A tie goes to rank 0's choice.
    families = dict.fromkeys(":" in address for host in hosts for address in host.addresses)
    verdicts = [_judge_family(hosts, results, ipv6) for ipv6 in families]
    return max(verdicts, key=lambda verdict: _weight(hosts, verdict.kept))


def addresses_reached(
    hosts: Sequence[AddressGroup], results: Sequence[bytes], host: int, by: Sequence[int]
) -> list[str]:
    """Those of one host's addresses that all of the hosts `by` have reached."""
    return [
        address
        for bit, address in enumerate(hosts[host].addresses)
        if all(results[caller][host] >> bit & 1 for caller in by if caller != host)
    ]


def _judge_family(hosts: Sequence[AddressGroup], results: Sequence[bytes], ipv6: bool) -> Verdict:
    everyone = range(len(hosts))
    callers: dict[int, set[int]] = {}
    chosen: dict[int, str] = {}
    for host in everyone:
        choices = [
            (address, {each for each in everyone if results[each][host] >> bit & 1} | {host})
            for bit, address in enumerate(hosts[host].addresses)
            if (":" in address) == ipv6
        ]
        if choices:
            chosen[host], callers[host] = max(choices, key=lambda each: _weight(hosts, each[1]))
    linked = {
        host: {other for other in callers[host] if host in callers.get(other, ())}
        for host in callers
    }
    kept = _largest_linked_part(hosts, linked)
    cut_off = {
        host: sorted(kept - linked.get(host, set())) for host in everyone if host not in kept
    }
    return Verdict({host: chosen[host] for host in sorted(kept)}, cut_off)


def _largest_linked_part(hosts: Sequence[AddressGroup], linked: dict[int, set[int]]) -> set[int]:
    """Hosts that are all linked with each other, with the most veterans, and then the most ranks.

    It is exact for a network that has fallen into parts. For a tangle of single cuts, where that
    would take exponential time, it keeps the best connected hosts first.
    """
    kept: set[int] = set()
    candidates = set(linked)
    while not all(candidates <= linked[host] for host in candidates):
        # Many hosts have the same links, so weigh each set of them once.
        options = {frozenset(linked[host] & candidates): host for host in sorted(candidates)[::-1]}
        best = max(
            options.items(),
            key=lambda each: (hosts[each[1]].veterans > 0, _weight(hosts, each[0]), -each[1]),
        )[0]
        kept |= {host for host in best if best <= linked[host]}
        candidates = set(best) - kept
    return kept | candidates


def _weight(hosts: Sequence[AddressGroup], part: Iterable[int]) -> tuple[int, int]:
    members = [hosts[host] for host in part]
    return sum(host.veterans for host in members), sum(len(host.ranks) for host in members)

"""Whole hosts: with `nodes_per_host`, nodes get their ranks only together with their host."""

from collections.abc import Collection, Iterable, Mapping

from asyncrdzv._protocol import ranks
from asyncrdzv._protocol.records import Member, Round, Settings


class Hosts:
    """The live members, by `Member.host_identity`. A change for one looks only at its host.

    A host is whole if it has a node for each of its `size` places. A node with a `local_rank` fits
    only that place, and one without fits any.
    """

    def __init__(self, size: int) -> None:
        self.size = size
        #: By identity, and then by registration. Each host is in exactly one of the two.
        self.whole: dict[str, dict[int, Member]] = {}
        self.incomplete: dict[str, dict[int, Member]] = {}

    def add(self, member: Member) -> None:
        nodes = self._take(member.host_identity)
        nodes[member.registration] = member
        self._file(member.host_identity, nodes)

    def remove(self, member: Member) -> None:
        nodes = self._take(member.host_identity)
        del nodes[member.registration]
        self._file(member.host_identity, nodes)

    def count(self, barred: Collection[Member]) -> int:
        """How many hosts are whole without these nodes."""
        out = {member.registration for member in barred}
        touched = self.whole.keys() & {member.host_identity for member in barred}
        return len(self.whole) - sum(bool(self.lacking(self._rest(each, out))) for each in touched)

    def lacking(self, nodes: Iterable[Member]) -> int:
        """How many places these nodes of one host leave empty."""
        places = [member.local_rank for member in nodes]
        return max(0, len(set(range(self.size)).difference(places)) - places.count(None))

    def stranded(self) -> list[Member]:
        """The nodes that wait for the rest of their host."""
        return [member for nodes in self.incomplete.values() for member in nodes.values()]

    def roster(self, last: Round, barred: Collection[Member], size: int) -> list[Member]:
        """The next roster, of `size` nodes. Hosts get their places as single nodes would."""
        out = {member.registration for member in barred}
        rests = (self._rest(identity, out) for identity in self.whole)
        groups = [self._in_order(nodes, last.ranks) for nodes in rests if not self.lacking(nodes)]
        survivors, newcomers = {}, []
        for group in groups:
            had = [last.ranks[m.registration] for m in group if m.registration in last.ranks]
            if had:
                survivors[had[0] // self.size] = group
            else:
                newcomers.append(group)
        chosen = ranks.place(survivors, newcomers, size // self.size, _turn)
        # Rank 0 is where programs look for the state, so a replacement gets it only if it must.
        first = max(range(len(chosen)), key=lambda at: (chosen[at][0].gave_up, at == 0, at))
        chosen[0], chosen[first] = chosen[first], chosen[0]
        return [member for group in chosen for member in group]

    def _in_order(self, nodes: list[Member], last: Mapping[int, int]) -> list[Member]:
        """One node for each place. A survivor keeps its own, and those left over wait."""
        places: dict[int, Member] = {}
        anywhere = []
        for member in sorted(nodes, key=lambda m: (m.local_rank is None, -m.gave_up, m.node_id)):
            rank = last.get(member.registration)
            if member.local_rank is not None:
                places.setdefault(member.local_rank, member)
            elif rank is not None and rank % self.size not in places:
                places[rank % self.size] = member
            else:
                anywhere.append(member)
        filling = iter(anywhere)
        return [places.get(place) or next(filling) for place in range(self.size)]

    def _rest(self, identity: str, out: Collection[int]) -> list[Member]:
        return [member for each, member in self.whole[identity].items() if each not in out]

    def _take(self, identity: str) -> dict[int, Member]:
        return self.whole.pop(identity, None) or self.incomplete.pop(identity, {})

    def _file(self, identity: str, nodes: dict[int, Member]) -> None:
        if nodes:
            (self.incomplete if self.lacking(nodes.values()) else self.whole)[identity] = nodes


def can_form_a_round(members: Iterable[Member], settings: Settings) -> bool:
    """Whether these members are enough for `min_nodes`."""
    return settings.usable(len(in_whole_hosts(members, settings))) >= settings.min_nodes


def in_whole_hosts(members: Iterable[Member], settings: Settings) -> list[Member]:
    """Those that can take part as far as `nodes_per_host` goes."""
    if not settings.nodes_per_host:
        return list(members)
    hosts = Hosts(settings.nodes_per_host)
    for member in members:
        hosts.add(member)
    return [member for nodes in hosts.whole.values() for member in nodes.values()]


def _turn(group: list[Member]) -> tuple[int, str, str]:
    """A host that has worked in a later round comes first, since it may hold a later state."""
    return -max(member.gave_up for member in group), group[0].host, group[0].host_identity

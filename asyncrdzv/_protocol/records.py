"""The JSON records in etcd. A reader ignores fields that it does not know.

A registration is one life of a node in a run. Its id is that of its lease, written in hex.
"""

import functools
import itertools
import json
import math
import re
from collections.abc import Callable, Mapping
from typing import Any, Literal, NamedTuple, Self, TypeVar, get_args

from attrs import asdict, field, frozen

from asyncrdzv._protocol.history import Origin
from asyncrdzv.errors import RendezvousError

T = TypeVar("T")

FORMAT = 1
#: That of a run with `nodes_per_host`. It turns away the first release, whose coordinator would
#: ignore the field, and so break the rule.
WHOLE_HOSTS_FORMAT = 1.1
#: That of the notice to ranks whose training protocol has no number. Their releases cannot read
#: it, and so leave with an error that asks for an upgrade.
REFUSAL_FORMAT = 1.2

State = Literal["current", "outdated", "broken", "over"]
Reason = Literal["died", "left", "arrived", "rejoined", "evicted", "finished", "resized"]
STATES: tuple[State, ...] = get_args(State)
#: The reasons that mean that a node has gone against its will.
LOSSES: tuple[Reason, ...] = ("died", "evicted")


def advances(old: State, new: State) -> bool:
    return STATES.index(new) > STATES.index(old)


class DamagedError(RendezvousError):
    """A value in etcd is not one that this release can read."""


_ENCODER = json.JSONEncoder(ensure_ascii=False, separators=(",", ":"))


def encode(fields: object) -> bytes:
    return _ENCODER.encode(fields).encode()


def decode(load: Callable[[Any], T], key: bytes, value: bytes) -> T:
    name = key.decode(errors="replace")
    try:
        fields = json.loads(value.decode())
        if (version := fields.get("format", FORMAT)) > REFUSAL_FORMAT:
            raise DamagedError(
                f"{name!r} in etcd has format {version}, and this asyncrdzv reads format {FORMAT}; "
                "upgrade asyncrdzv on this node, or use another run_id"
            )
        return load(fields)
    except (ValueError, TypeError, LookupError, AttributeError, RecursionError):
        raise DamagedError(
            f"{name!r} in etcd is damaged, or another program wrote it; delete it with etcdctl, "
            "run `asyncrdzv reset --force`, or use another prefix"
        ) from None


def _checked(value: object, kind: type[T]) -> T:
    if not isinstance(value, kind):
        raise TypeError(value)
    return value


def _master(fields: Any) -> str:
    master: str = fields.get("master", "")
    if master != "" and not re.fullmatch(r"(?s).+:[0-9]{1,5}", master):
        raise ValueError(master)
    return master


def _small_leases(fields: Any) -> bool:
    return fields.get("small_leases") is True


def _dump_small_leases(small_leases: bool) -> dict[str, bool]:
    return {"small_leases": True} if small_leases else {}


def _one_of(value: T, choices: tuple[T, ...]) -> T:
    return choices[choices.index(value)]


@frozen
class Settings:
    """`control/run`: what all nodes of a run share. The key's create revision names the run."""

    min_nodes: int
    max_nodes: int
    node_unit: int = 1
    nodes_per_host: int | None = None
    #: An operator has changed the range, so a node's own `min_nodes` and `max_nodes` do not count.
    resized: bool = field(default=False, kw_only=True)
    #: The first round waits for so many nodes, if the range has room for them.
    first_round: int = field(default=0, kw_only=True)

    @property
    def step(self) -> int:
        """Every world's size is a multiple of this."""
        return math.lcm(self.node_unit, self.nodes_per_host or 1)

    def usable(self, count: int) -> int:
        """The largest world that `count` nodes allow, whether or not it reaches `min_nodes`."""
        return min(count - count % self.step, self.max_nodes)

    def dump(self) -> dict[str, Any]:
        whole_hosts = {"format": WHOLE_HOSTS_FORMAT, "nodes_per_host": self.nodes_per_host}
        later = {"resized": self.resized, "first_round": self.first_round}
        return {
            "format": FORMAT,
            "min_nodes": self.min_nodes,
            "max_nodes": self.max_nodes,
            "node_unit": self.node_unit,
            **(whole_hosts if self.nodes_per_host else {}),
            **{name: value for name, value in later.items() if value},
        }

    @classmethod
    def load(cls, fields: Any) -> Self:
        numbers = [_checked(fields[name], int) for name in ("min_nodes", "max_nodes", "node_unit")]
        if "nodes_per_host" in fields:
            numbers.append(_checked(fields["nodes_per_host"], int))
        if min(numbers) < 1:
            raise ValueError(numbers)
        first_round = _checked(fields.get("first_round", 0), int)
        return cls(*numbers, resized=fields.get("resized") is True, first_round=first_round)


_FLAGS = ("drains", "resizes", "takes_requests", "keeps_place")


@frozen
class Member:
    """`members/<node_id>`, and `control/coordinator`: one registration."""

    node_id: str
    registration: int
    host: str = ""
    meta: Mapping[str, str] = field(factory=dict, hash=False)
    #: Whether it wants a round's keys on small leases, and would help to keep those alive.
    small_leases: bool = field(default=False, kw_only=True)
    #: With `nodes_per_host`: its launcher, and its place among that launcher's nodes, if known.
    host_id: str = field(default="", kw_only=True)
    local_rank: int | None = field(default=None, kw_only=True)
    lifeline: str = ""
    #: The fencing token of the last round that it has given up.
    gave_up: int = 0
    #: The `host:port` at which it will serve the others if its next round makes it rank 0.
    master: str = ""
    lifeline_options: "LifelineOptions | None" = None
    #: Whether it leaves when `control/drain/<registration>` asks it to.
    drains: bool = False
    #: Whether its release follows a change of the run's range.
    resizes: bool = field(default=False, kw_only=True)
    #: Whether it trains, and carries out what is asked under `training/requests/`.
    takes_requests: bool = field(default=False, kw_only=True)
    #: It has shards that it has not handed on, so a lower maximum must not yet make it a spare.
    keeps_place: bool = field(default=False, kw_only=True)

    @property
    def host_identity(self) -> str:
        """What the nodes of one host share. Names can repeat, so a launcher gives its own."""
        return self.host_id or self.host

    @property
    def roster_entry(self) -> "RosterEntry":
        return RosterEntry(self.node_id, self.registration, self.lifeline, self.lifeline_options)

    def dump(self) -> dict[str, Any]:
        options = self.lifeline_options
        return {
            "node_id": self.node_id,
            "registration": f"{self.registration:x}",
            "host": self.host,
            "meta": dict(self.meta),
            **_dump_small_leases(self.small_leases),
            **({"host_id": self.host_id} if self.host_id else {}),
            **({} if self.local_rank is None else {"local_rank": self.local_rank}),
            "lifeline": self.lifeline,
            "gave_up": self.gave_up,
            "master": self.master,
            **({"lifeline_options": options.dump()} if options else {}),
            **{name: True for name in _FLAGS if getattr(self, name)},
        }

    @classmethod
    def load(cls, fields: Any) -> Self:
        return cls(
            _checked(fields["node_id"], str),
            int(fields["registration"], 16),
            _checked(fields["host"], str),
            {name: _checked(text, str) for name, text in fields["meta"].items()},
            _checked(fields["lifeline"], str),
            _checked(fields["gave_up"], int),
            _master(fields),
            LifelineOptions.load(fields.get("lifeline_options")),
            **{name: fields.get(name) is True for name in _FLAGS},
            small_leases=_small_leases(fields),
            host_id=_checked(fields.get("host_id", ""), str),
            local_rank=_checked(fields["local_rank"], int) if "local_rank" in fields else None,
        )


@frozen
class LifelineOptions:
    """What a node's watchers may do beyond calling its lifeline's address."""

    #: Its other IP addresses, on which it listens with the same port.
    other_hosts: tuple[str, ...] = ()
    #: If it is set, the node takes heartbeats, and may be removed after so long a silence.
    unreachable_timeout: float | None = None

    def dump(self) -> dict[str, Any]:
        return {name: value for name, value in asdict(self).items() if value}

    @classmethod
    def load(cls, fields: Any) -> Self | None:
        if not isinstance(fields, dict):
            return None
        timeout = fields.get("unreachable_timeout")
        if timeout is not None and not 0 < timeout < math.inf:
            raise ValueError(timeout)
        return cls(tuple(_checked(each, str) for each in fields.get("other_hosts", ())), timeout)


class RosterEntry(NamedTuple):
    """One line of a roster. Every member receives all of them, so it holds little."""

    node_id: str
    registration: int
    lifeline: str = ""
    lifeline_options: LifelineOptions | None = None

    def dump(self) -> list[Any]:
        options = [self.lifeline_options.dump()] if self.lifeline_options else []
        return [self.node_id, f"{self.registration:x}", self.lifeline, *options]


@frozen(eq=False)
class Round:
    """`control/round`: the roster in rank order. The key's revision is the fencing token."""

    number: int
    roster: tuple[RosterEntry, ...]
    #: That of rank 0, so that nobody has to ask for it.
    master: str = ""
    #: The losses in the round before, if its `Changes` did not name them all.
    lost: tuple["Cause", ...] = ()
    #: Whether every rank has asked for `Member.small_leases`.
    small_leases: bool = False
    #: Unless its coordinator keeps no history.
    origin: Origin | None = None
    #: `min_nodes` and `max_nodes` as the round formed, if the run has been resized.
    range: tuple[int, int] | None = None

    @functools.cached_property
    def ranks(self) -> dict[int, int]:
        """By registration."""
        return {entry.registration: rank for rank, entry in enumerate(self.roster)}

    def dump(self) -> dict[str, Any]:
        roster = [entry.dump() for entry in self.roster]
        fields = {"number": self.number, "master": self.master, "roster": roster}
        fields |= {"origin": self.origin.dump()} if self.origin else {}
        fields |= {"range": self.range} if self.range else {}
        return fields | _dump_lost(self.lost) | _dump_small_leases(self.small_leases)

    @classmethod
    def load(cls, fields: Any) -> Self:
        # Every node reads every line in each round, so this goes by columns, without a Python loop.
        roster = fields["roster"]
        ids, hexes, lifelines, *more = itertools.zip_longest(*roster)
        if set(map(type, roster)) != {list} or set(map(type, ids + lifelines)) != {str}:
            raise TypeError(roster)
        options = map(LifelineOptions.load, more[0]) if more else [None] * len(ids)
        lines = zip(ids, map(int, hexes, itertools.repeat(16)), lifelines, options, strict=True)
        entries = tuple(map(tuple.__new__, itertools.repeat(RosterEntry), lines))
        number = _checked(fields["number"], int)
        origin = Origin.load(fields["origin"]) if "origin" in fields else None
        range = (int(fields["range"][0]), int(fields["range"][1])) if "range" in fields else None
        round = cls(
            number, entries, _master(fields), _lost(fields), _small_leases(fields), origin, range
        )
        if len(round.ranks) != len(entries):
            raise ValueError(roster)
        return round


@functools.lru_cache(maxsize=8)
def decode_round(key: bytes, value: bytes) -> Round:
    """Nodes of one process share the one large record."""
    return decode(Round.load, key, value)


@frozen
class Cause:
    """Why a round reached `state`. `nodes` pairs each of the first few with its rank."""

    state: State
    reason: Reason
    nodes: tuple[tuple[Member, int | None], ...] = ()

    def dump(self) -> dict[str, Any]:
        nodes = [member.dump() | {"rank": rank} for member, rank in self.nodes]
        fields = {"state": self.state, "reason": self.reason, "nodes": nodes}
        # Earlier releases refuse a reason that they do not know.
        return fields | (
            {"reason": "rejoined", "resized": True} if self.reason == "resized" else {}
        )

    @classmethod
    def load(cls, fields: Any) -> Self:
        return cls(
            _one_of(fields["state"], STATES),
            "resized" if fields.get("resized") else _one_of(fields["reason"], get_args(Reason)),
            tuple((Member.load(node), node["rank"]) for node in fields["nodes"]),
        )


@frozen
class Changes:
    """`control/change`: one cause for each state that the round with `token` has reached."""

    token: int
    causes: tuple[Cause, ...] = ()
    #: Losses that changed no state, since the round was broken already.
    lost: tuple[Cause, ...] = ()

    @property
    def state(self) -> State:
        return self.causes[-1].state if self.causes else "current"

    def dump(self) -> dict[str, Any]:
        causes = [cause.dump() for cause in self.causes]
        return {"token": self.token, "causes": causes} | _dump_lost(self.lost)

    @classmethod
    def load(cls, fields: Any) -> Self:
        causes = tuple(map(Cause.load, fields["causes"]))
        return cls(_checked(fields["token"], int), causes, _lost(fields))


def _lost(fields: Any) -> tuple[Cause, ...]:
    return tuple(map(Cause.load, fields.get("lost", ())))


def _dump_lost(lost: tuple[Cause, ...]) -> dict[str, Any]:
    return {"lost": [cause.dump() for cause in lost]} if lost else {}


How = Literal["left", "straggled", "evicted", "replaced", "reset"]


@frozen
class Departure:
    """`left/<registration>` and `evicted/<registration>`: why a member's key was deleted."""

    how: How
    registration: int
    #: The round that it left in good order, or 0.
    token: int = 0

    def dump(self) -> dict[str, Any]:
        return {"how": self.how, "registration": f"{self.registration:x}", "token": self.token}

    @classmethod
    def load(cls, fields: Any) -> Self:
        how = _one_of(fields["how"], get_args(How))
        return cls(how, int(fields["registration"], 16), _checked(fields["token"], int))


@frozen
class Ousted:
    """`control/ousted`: tells the nodes last removed, who watch nothing else, that they were."""

    how: How
    #: Empty for a reset, which removes everyone.
    registrations: tuple[int, ...] = ()
    #: They were only idle, and may yet come back, so nobody kills them for so many seconds.
    grace: float = 0

    def dump(self) -> dict[str, Any]:
        fields = {"how": self.how, "registrations": [f"{each:x}" for each in self.registrations]}
        return fields | ({"grace": self.grace} if self.grace else {})

    @classmethod
    def load(cls, fields: Any) -> Self:
        registrations = tuple(int(each, 16) for each in fields["registrations"])
        grace = float(fields.get("grace", 0))
        return cls(_one_of(fields["how"], get_args(How)), registrations, grace)

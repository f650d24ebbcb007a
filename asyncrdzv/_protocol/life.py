"""A node's life as a state machine. Every transition is in the table at the end of this file.

A node is in exactly one `Phase`. The user's calls and the news from etcd are `Input`s. `step`
gives the phase that an input leads to, and the `Action`s that the node must then carry out. It
gives `None` for news that means nothing in that phase, such as a spare hearing again that it is
not needed. Nothing here has I/O or a clock: `LocalNode` feeds the inputs, and does the actions.

The usual life is a loop:

    OUTSIDE -> REGISTERING -> WAITING -> WORKING -> GIVING_UP -> REJOINING -> WORKING -> ...

Three things hold after any sequence of inputs, and the tests check them against the whole table:

1. The user is inside `join()` exactly while the phase is in `IN_JOIN`. So each call gets one
   answer, `RETURN_ROUND` or `RAISE`, on the step that leaves those phases, or at once if the
   call cannot begin.
2. The node has a live `Registration`, which gets and keeps its lease and its key, exactly while
   the phase is in `REGISTERED`. So each `REGISTER` is followed by one `WITHDRAW` or `DROP_LEASE`.
3. Nothing leads out of `EVICTED`.
"""

from enum import Enum, auto
from typing import NamedTuple


class Phase(Enum):
    #: It has not joined, or has left.
    OUTSIDE = auto()
    #: It takes out a lease, and writes its key.
    REGISTERING = auto()
    #: It has no rank, and the next round may need it.
    WAITING = auto()
    #: A round runs that does not need it. Its `join_timeout` does not run.
    SPARE = auto()
    #: It has a rank, and the user has the membership.
    WORKING = auto()
    #: It writes that it has given up its round.
    GIVING_UP = auto()
    #: It waits for the others to give up that round too. The round's store still works.
    REJOINING = auto()
    #: It lost its place while it worked. The next `join()` brings it back as a newcomer.
    LOST = auto()
    #: It could not connect to its peers, and has left so that they can go on.
    CUT_OFF = auto()
    #: It tests those connections from outside the job. Like a spare, it has no `join_timeout`.
    PROBING = auto()
    #: The run has finished. It stays registered, so that its round's store works until it leaves.
    FINISHED = auto()
    #: The run has finished, and it is no longer in it. Only after `leave()` can it join another.
    DISMISSED = auto()
    #: An error ended its membership, and the next `join()` raises that.
    FAILED = auto()
    #: A bug ended its membership, and the next `join()` or `leave()` raises that.
    CRASHED = auto()
    #: An operator, or a node with the same id, has removed it for good.
    EVICTED = auto()


class Input(Enum):
    #: The user calls `join()`.
    JOIN = auto()
    #: The user calls `leave()`, or cancels `join()`.
    LEAVE = auto()
    #: Its key is in etcd.
    ADMITTED = auto()
    #: etcd has noted that it gave up its round.
    GAVE_UP = auto()
    #: That write has failed, with an error for the user.
    WRITE_FAILED = auto()
    #: A round that it has not given up has a rank for it.
    RANKED = auto()
    #: The latest round has no rank for it, and is current.
    PASSED_OVER = auto()
    #: The latest round has no rank for it, and must regroup.
    REGROUPING = auto()
    #: The test before a process group has shown that it cannot train with the others.
    ISOLATED = auto()
    #: It can connect to them again, or they have gone.
    HEALED = auto()
    #: Somebody has called `finish()`.
    RUN_FINISHED = auto()
    #: Its lease has lapsed, it was left out as silent or as a straggler, or the run has gone.
    PLACE_LOST = auto()
    EVICTION = auto()
    #: An error for the user: a timeout, other settings than the job's, or a damaged record.
    ERROR = auto()
    #: One of its background tasks has raised an exception that nobody expected.
    BUG = auto()


class Action(Enum):
    #: Begin a new registration.
    REGISTER = auto()
    #: Write that the node has given up its round.
    GIVE_UP = auto()
    #: End the registration, and tell the others why.
    WITHDRAW = auto()
    #: End the registration by revoking its lease, which the others take for a death.
    DROP_LEASE = auto()
    #: Begin to wait for `HEALED`.
    PROBE = auto()
    #: Answer `join()` with the round.
    RETURN_ROUND = auto()
    #: Answer the user's call with the latest error that an input has brought.
    RAISE = auto()


class Step(NamedTuple):
    phase: Phase
    actions: tuple[Action, ...]


def step(phase: Phase, input: Input) -> Step | None:
    return TRANSITIONS.get((phase, input))


_P, _I, _A = Phase, Input, Action

#: It has given up a round that is not over yet.
_BETWEEN_ROUNDS = {_P.GIVING_UP, _P.REJOINING}
_WITHOUT_A_ROUND = {_P.WAITING, _P.SPARE}
_WITH_A_MEMBERSHIP = {_P.WORKING, _P.FINISHED}
#: It is in `join()`, and has a registration.
_ASKING = {_P.REGISTERING, *_WITHOUT_A_ROUND, *_BETWEEN_ROUNDS}

IN_JOIN = frozenset({*_ASKING, _P.PROBING})
REGISTERED = frozenset(_ASKING | _WITH_A_MEMBERSHIP)
#: It has nothing to do with the run any more. If it joins again, that is as a stranger.
GONE = frozenset({_P.OUTSIDE, _P.DISMISSED, _P.FAILED, _P.CRASHED, _P.EVICTED})
#: It waits for other nodes, and `join_timeout` runs. A request to etcd has that limit by itself.
TIMED = frozenset({_P.WAITING, _P.REJOINING})

# fmt: off
_TABLE = [
    # From                          On               To              Do
    ({_P.OUTSIDE, _P.LOST},         _I.JOIN,         _P.REGISTERING, [_A.REGISTER]),
    ({_P.WORKING},                  _I.JOIN,         _P.GIVING_UP,   [_A.GIVE_UP]),
    ({_P.FINISHED},                 _I.JOIN,         _P.FINISHED,    [_A.RAISE]),
    ({_P.DISMISSED},                _I.JOIN,         _P.DISMISSED,   [_A.RAISE]),
    ({_P.EVICTED},                  _I.JOIN,         _P.EVICTED,     [_A.RAISE]),
    ({_P.FAILED, _P.CRASHED},       _I.JOIN,         _P.OUTSIDE,     [_A.RAISE]),

    ({_P.REGISTERING},              _I.ADMITTED,     _P.WAITING,     []),
    ({_P.GIVING_UP},                _I.GAVE_UP,      _P.REJOINING,   []),
    ({_P.GIVING_UP},                _I.WRITE_FAILED, _P.OUTSIDE,     [_A.WITHDRAW, _A.RAISE]),
    (_WITHOUT_A_ROUND,              _I.RANKED,       _P.WORKING,     [_A.RETURN_ROUND]),
    (_BETWEEN_ROUNDS,               _I.RANKED,       _P.WORKING,     [_A.RETURN_ROUND]),
    ({_P.WAITING},                  _I.PASSED_OVER,  _P.SPARE,       []),
    (_BETWEEN_ROUNDS,               _I.PASSED_OVER,  _P.SPARE,       []),
    ({_P.SPARE},                    _I.REGROUPING,   _P.WAITING,     []),
    (_BETWEEN_ROUNDS,               _I.REGROUPING,   _P.WAITING,     []),

    ({_P.WORKING},                  _I.RUN_FINISHED, _P.FINISHED,    []),
    (_BETWEEN_ROUNDS,               _I.RUN_FINISHED, _P.FINISHED,    [_A.RAISE]),
    (_WITHOUT_A_ROUND,              _I.RUN_FINISHED, _P.DISMISSED,   [_A.WITHDRAW, _A.RAISE]),
    ({_P.LOST},                     _I.RUN_FINISHED, _P.DISMISSED,   []),

    (_ASKING,                       _I.PLACE_LOST,   _P.REGISTERING, [_A.DROP_LEASE, _A.REGISTER]),
    ({_P.WORKING},                  _I.PLACE_LOST,   _P.LOST,        [_A.DROP_LEASE]),
    ({_P.FINISHED},                 _I.PLACE_LOST,   _P.DISMISSED,   [_A.DROP_LEASE]),
    (_ASKING,                       _I.EVICTION,     _P.EVICTED,     [_A.DROP_LEASE, _A.RAISE]),
    (_WITH_A_MEMBERSHIP,            _I.EVICTION,     _P.EVICTED,     [_A.DROP_LEASE]),
    (_ASKING,                       _I.ERROR,        _P.OUTSIDE,     [_A.WITHDRAW, _A.RAISE]),
    (_WITH_A_MEMBERSHIP,            _I.ERROR,        _P.FAILED,      [_A.DROP_LEASE]),
    (_ASKING,                       _I.BUG,          _P.OUTSIDE,     [_A.DROP_LEASE, _A.RAISE]),
    (_WITH_A_MEMBERSHIP,            _I.BUG,          _P.CRASHED,     [_A.DROP_LEASE]),

    (_ASKING,                       _I.LEAVE,        _P.OUTSIDE,     [_A.WITHDRAW, _A.RAISE]),
    (_WITH_A_MEMBERSHIP,            _I.LEAVE,        _P.OUTSIDE,     [_A.WITHDRAW]),
    ({_P.LOST, _P.DISMISSED},       _I.LEAVE,        _P.OUTSIDE,     []),
    ({_P.FAILED, _P.CUT_OFF},       _I.LEAVE,        _P.OUTSIDE,     []),
    ({_P.CRASHED},                  _I.LEAVE,        _P.OUTSIDE,     [_A.RAISE]),

    ({_P.WORKING},                  _I.ISOLATED,     _P.CUT_OFF,     [_A.WITHDRAW]),
    ({_P.CUT_OFF},                  _I.JOIN,         _P.PROBING,     [_A.PROBE]),
    ({_P.PROBING},                  _I.HEALED,       _P.REGISTERING, [_A.REGISTER]),
    ({_P.PROBING},                  _I.RUN_FINISHED, _P.DISMISSED,   [_A.RAISE]),
    ({_P.PROBING},                  _I.ERROR,        _P.OUTSIDE,     [_A.RAISE]),
    ({_P.PROBING},                  _I.BUG,          _P.OUTSIDE,     [_A.RAISE]),
    ({_P.PROBING},                  _I.LEAVE,        _P.OUTSIDE,     [_A.RAISE]),
    ({_P.CUT_OFF, _P.LOST},         _I.BUG,          _P.CRASHED,     []),
]
# fmt: on

TRANSITIONS = {
    (phase, input): Step(to, tuple(actions))
    for phases, input, to, actions in _TABLE
    for phase in phases
}

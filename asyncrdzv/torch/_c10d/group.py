"""torch's default process group, for the length of one round."""

import contextlib
import functools
import re
import sys
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future
from datetime import timedelta

import torch
import torch.distributed as dist

from asyncrdzv._rendezvous import BlockingMembership, Membership, RoundHandle, handle_of
from asyncrdzv._rendezvous.reach import Route
from asyncrdzv._runtime import bridge, log
from asyncrdzv._runtime.time import Deadline, Duration, seconds
from asyncrdzv._store.layout import Text
from asyncrdzv.errors import ConfigError, StaleRoundError
from asyncrdzv.torch._c10d import debug, nccl
from asyncrdzv.torch._c10d.abort import abort_collectives, abort_when_broken
from asyncrdzv.torch._c10d.failures import is_transport_error, may_be_a_collectives
from asyncrdzv.torch._c10d.hangs import hang_detector
from asyncrdzv.torch._c10d.interface import gloo_interface
from asyncrdzv.torch._c10d.store import EtcdStore
from asyncrdzv.torch._c10d.stuck import StuckWatch
from asyncrdzv.torch._c10d.variables import round_variables
from asyncrdzv.torch._compat import all_groups, default_timeout

_NO_INTERFACE = "/"

#: Destroyed groups that something still held, until the next group has started.
_outliving: list[dist.ProcessGroup] = []


class _CollectiveError(StaleRoundError, RuntimeError):
    """A collective failed. It is a RuntimeError too, as the one that torch raised was."""


class GroupStore(EtcdStore):
    """Lets gloo wait long for its peers' addresses, though its timeout to connect is short."""

    starting = True

    def wait(self, keys: Iterable[Text], timeout: Duration | None = None) -> None:
        super().wait(keys, None if self.starting else timeout)


@contextlib.contextmanager
def default_group(
    membership: Membership | BlockingMembership,
    backend: str | None,
    timeout: Duration | None,
    users_thread: threading.Thread,
) -> Iterator[dist.ProcessGroup]:
    """The work of `process_group`, which any thread may do for the user's."""
    if not isinstance(membership, Membership | BlockingMembership):
        raise ConfigError(
            f"process_group takes what join() returns, not a {type(membership).__name__}"
        )
    backend = clean_backend(backend, on_gpu=torch.cuda.is_available())
    limit = group_timeout(timeout)
    route = find_route(handle_of(membership), backend, limit)
    if route.protocols:
        raise StaleRoundError("other ranks of this round are in run_elastic; use another run_id")
    # A rank that joins again may just be done before the others, whose collectives will still end.
    with open_group(
        membership, backend, limit, route, abort_on_rejoin=False, users_thread=users_thread
    ) as aborted:
        if not route.mixed:  # A rank of the first release would take it for the user's collective.
            _wait_until_all_are_connected()
        assert dist.group.WORLD is not None
        yield dist.group.WORLD
        if dist.is_initialized() and (nccl.has_failed() or (aborted.done() and nccl.in_use())):
            raise StaleRoundError("NCCL was aborted or timed out, so the last results may be wrong")


def group_timeout(timeout: Duration | None) -> timedelta:
    if timeout is None:
        return dist.constants.default_pg_timeout
    if seconds("timeout", timeout) < 0.001:
        raise ConfigError(f"timeout must be at least a millisecond, not {timeout!r}")
    return timedelta(seconds=seconds("timeout", timeout))


def connect_timeout(timeout: timedelta, world_size: int) -> timedelta:
    """gloo's timeout while it connects. It waits five times this long for a peer that has died."""
    return min(timeout, timedelta(seconds=2 + world_size / 20))


def clean_backend(backend: str | None, *, on_gpu: bool) -> str:
    """Choose the backend, and check that a default group can be made with it now."""
    if dist.is_initialized():
        raise ConfigError(
            "this process already has a default process group; remove the init_process_group "
            "call, or destroy that group first"
        )
    if backend is None:
        return "cpu:gloo,cuda:nccl" if on_gpu else "gloo"
    backend = str(backend).replace(" ", "").lower()
    for name in (part.rpartition(":")[2] for part in backend.split(",")):
        if not dist.is_backend_available(name):
            raise ConfigError(f"this torch has no backend {name!r}; 'gloo' works everywhere")
    return backend


def find_route(
    round: RoundHandle, backend: str, timeout: timedelta, training: tuple[int, int] = (0, 0)
) -> Route:
    """Meet the other ranks through etcd, before any collective, and test the connections."""
    barrier, deadline = "asyncrdzv/process_group", Deadline(timeout.total_seconds())
    if "gloo" in backend or "nccl" in backend:
        return bridge.block(round.connect(barrier, gloo_interface.users, deadline, training))
    # Other backends may need no TCP between the ranks, and may not count their collectives.
    route = bridge.block(round.connect(barrier, _NO_INTERFACE, deadline, training))
    _warn_of_no_watch(backend)
    return route._replace(mixed=True)


@functools.cache
def _warn_of_no_watch(backend: str) -> None:
    log.warning(
        "the backend %r cannot be watched, so a hung rank is neither named nor left out before "
        "the collectives' timeout, whatever hang_timeout says; gloo and NCCL can",
        backend,
    )


@contextlib.contextmanager
def open_group(
    membership: Membership | BlockingMembership,
    backend: str,
    timeout: timedelta,
    route: Route,
    *,
    abort_on_rejoin: bool,
    users_thread: threading.Thread | None = None,
    save_if_stuck: Callable[[], bool] | None = None,
) -> Iterator[Future[None]]:
    """`process_group`, with a future that is done once the collectives are being aborted."""
    nccl.configure(backend, timeout)
    round, thread = handle_of(membership), users_thread or threading.current_thread()
    excepthook = sys.excepthook
    aborted: Future[None] = Future()
    until_the_end = contextlib.ExitStack()
    store = GroupStore.from_membership(membership)
    try:
        stuck = StuckWatch(round, thread, timeout.total_seconds(), save_if_stuck)
        until_the_end.enter_context(stuck.watching())
        until_the_end.enter_context(default_timeout(timeout))
        until_the_end.enter_context(debug.noting_checkers())
        gloo_interface.use(route)
        _start(round, store, backend, timeout)
        _let_go()
        until_the_end.enter_context(round_variables(round))
        # A rank of the first release would not say where it is, and so pass for hung.
        watch = contextlib.nullcontext() if route.mixed else hang_detector.watching(round, thread)
        with abort_when_broken(round, on_rejoin=abort_on_rejoin) as aborted, watch:
            yield aborted
    except BaseException as error:
        # An aborted NCCL collective returns garbage, which may lead to any error at all.
        garbage = isinstance(error, Exception) and aborted.done() and nccl.in_use()
        broken = membership.state in ("broken", "over")
        lost = garbage or is_transport_error(error) or (broken and may_be_a_collectives(error))
        # Destroying is not enough to free the peers: a live DDP object keeps the connections.
        abort_collectives()
        if isinstance(error, Exception) and nccl.in_use():
            round.abandon()
        if lost:
            cause = _likely_cause(error, timeout, len(round.roster))
            raise _CollectiveError(
                f"a collective of round {membership.round} failed, most likely because {cause}; "
                f"call join() for the next round. torch said: {error}"
            ) from error
        raise
    finally:
        sys.excepthook = excepthook  # Each init wraps it once more, with that round's rank.
        if dist.is_initialized():
            _destroy()
        until_the_end.close()
        store.close()
        gloo_interface.forget()


def hold_until_the_next_group() -> None:
    """For groups in which no rank waits any more: gloo's threads take 20 ms to end."""
    _outliving.extend(group for group, names in all_groups().items() if "nccl" not in names)


def _likely_cause(error: BaseException, timeout: timedelta, world_size: int) -> str:
    """gloo's `send` and `recv` keep the timeout with which their group has connected."""
    limit = connect_timeout(timeout, world_size)
    waited = re.search(r"Timed out waiting (\d+)ms", str(error))  # torch may round it down.
    if waited and limit < timeout and abs(int(waited[1]) / 1000 - limit.total_seconds()) < 0.01:
        return (
            f"send and recv wait only {limit.total_seconds():g} s on the default group, whatever "
            "`timeout` says (on a group from new_group they wait longer)"
        )
    return "a member died or hung"


def _wait_until_all_are_connected() -> None:
    """A rank that ended its group at once would fail the peers that gloo is still connecting."""
    if "cpu:gloo" in dist.get_backend_config():
        dist.all_reduce(torch.zeros((), device="cpu"))


def _let_go() -> None:
    if groups := [*_outliving]:
        _outliving.clear()
        threading.Thread(target=groups.clear, name="asyncrdzv-let-go").start()


def _destroy() -> None:
    """Destroy all groups, but hold on to those that a DDP object may hold too.

    The last to let go of a group waits for gloo's threads, and one that has just ended a
    collective needs the GIL. Python's handle releases it for that wait; DDP would hang for good.
    """
    groups = weakref.WeakSet(all_groups())
    dist.destroy_process_group()
    _outliving.extend(groups)


def _start(round: RoundHandle, store: GroupStore, backend: str, timeout: timedelta) -> None:
    round.groups_made += 1
    store.set_timeout(timeout)
    try:
        dist.init_process_group(
            backend,
            store=dist.PrefixStore(f"asyncrdzv/process_group/{round.groups_made}", store),
            rank=round.rank,
            world_size=len(round.roster),
            timeout=connect_timeout(timeout, len(round.roster)),
        )
    except BaseException:
        if not dist.is_initialized():
            # torch has counted the failed group, and would look for the next under other keys
            # than its peers. Only destroying a default group resets the count.
            dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
        raise
    store.starting = False
    group = dist.group.WORLD
    assert group is not None
    try:
        group.set_timeout(timeout)
    except RuntimeError:
        if not debug.checkers():  # torch 2.9's debug wrapper takes no timeout.
            raise
    debug.set_timeout(timeout)

"""`init_process_group(init_method="etcd://...")`.

Each call is one run of a job that has a single round. The run is marked finished as soon as it
forms, so whoever uses the URL next waits for these processes to let go, and gets an empty store.
"""

import contextlib
import weakref
from collections.abc import Iterator
from datetime import timedelta
from urllib.parse import unquote

import attrs
import torch.distributed as dist

from asyncrdzv._rendezvous import BlockingMembership, BlockingRendezvous
from asyncrdzv._runtime import bridge, handle_of, log
from asyncrdzv.errors import ConfigError, JobFinishedError, StaleRoundError
from asyncrdzv.torch._c10d.interface import gloo_interface
from asyncrdzv.torch._c10d.store import EtcdStore

_OPTIONS = ("rank", "world_size", "run_id")
_DEFAULT_RUN_ID = "init_process_group"
_ANY_RANK = -1


@attrs.define
class _RunEntry:
    """This process's part in one run."""

    rendezvous: BlockingRendezvous
    group: "weakref.ref[dist.ProcessGroup] | None" = None


#: By URL and run id.
_entries: dict[tuple[str, str], _RunEntry] = {}


def register() -> None:
    for scheme in ("etcd", "etcds"):
        try:
            dist.register_rendezvous_handler(scheme, _rendezvous)
        except RuntimeError:
            log.warning("another library already handles init_method=%r", f"{scheme}://")


def _rendezvous(
    url: str, timeout: timedelta = dist.default_pg_timeout, **_: object
) -> Iterator[tuple[dist.Store, int, int]]:
    url, run_id, rank, world_size = _split(url)
    rendezvous = BlockingRendezvous(
        url, run_id=run_id, min_nodes=world_size, join_timeout=timeout, store_timeout=timeout
    )
    group_before = dist.group.WORLD
    if previous := _entries.get((url, run_id)):
        if previous.group and group_before and previous.group() is group_before:
            raise ConfigError(
                "the default process group still uses this init_method; destroy it first, or "
                "give this call another ?run_id="
            )
        previous.rendezvous.leave()
    with contextlib.ExitStack() as on_error:
        on_error.enter_context(rendezvous)
        membership, rank = _form(rendezvous, rank)
        rendezvous.finish()
        on_error.pop_all()
    entry = _entries[url, run_id] = _RunEntry(rendezvous)
    try:
        yield EtcdStore.from_membership(membership), rank, world_size
    finally:
        # This runs when init_process_group drops the generator, on its way out.
        if group_before is None and (group := dist.group.WORLD):
            entry.group = weakref.ref(group, lambda _: _release((url, run_id), entry))


def _release(key: tuple[str, str], entry: _RunEntry) -> None:
    """The group has been collected. This can run in any thread, so it does not block."""
    bridge.soon(handle_of(entry.rendezvous).leave)
    if _entries.get(key) is entry:
        _entries.pop(key, None)


def _form(rendezvous: BlockingRendezvous, rank: int) -> tuple[BlockingMembership, int]:
    while True:
        try:
            membership = rendezvous.join()
            asked = _exchange(membership, rank)
        except StaleRoundError as error:
            log.warning("a process was lost before the group had formed: %s", error)
        except JobFinishedError:
            raise JobFinishedError(
                "the group has formed without this process; start only world_size processes, "
                "and give each job on this etcd its own ?run_id="
            ) from None
        else:
            return membership, _assign(asked)[membership.rank]


def _exchange(membership: BlockingMembership, rank: int) -> list[int]:
    """The ranks that the processes have asked for. They also find gloo's interface."""
    # The space, which released nodes read past, says that this one will come to the barrier.
    asked = membership.all_gather("init_method/rank", f"{rank} ")
    round = handle_of(membership)
    if all(each.endswith(b" ") for each in asked):
        gloo_interface.choose(round, "init_method/connect", round.store.deadline())
    return [int(each) for each in asked]


def _assign(asked: list[int]) -> list[int]:
    """Each process's rank: the one that it asked for, or else the lowest that is free."""
    free = dict.fromkeys(range(len(asked)))
    for rank in asked:
        if rank == _ANY_RANK:
            continue
        if rank not in free:
            raise ConfigError(
                f"two processes asked for rank {rank}; give each its own rank, and each job on "
                "this etcd its own ?run_id="
            )
        del free[rank]
    rest = iter(free)
    return [next(rest) if rank == _ANY_RANK else rank for rank in asked]


def _split(url: str) -> tuple[str, str, int, int]:
    """Take this scheme's own options out of a URL, to which torch has added its arguments."""
    address, _, query = url.partition("?")
    own, others = {}, []
    for option in filter(None, query.split("&")):
        name, _, value = option.partition("=")
        if (name := name.strip().lower()) in _OPTIONS:
            own[name] = unquote(value)
        else:
            others.append(option)
    try:
        rank, world_size = int(own.get("rank", _ANY_RANK)), int(own.get("world_size", -1))
    except ValueError:
        raise ConfigError("rank and world_size in an init_method must be whole numbers") from None
    if world_size < 1:
        raise ConfigError("an etcd:// init_method needs world_size, as an argument or in the URL")
    if not _ANY_RANK <= rank < world_size:
        raise ConfigError(
            f"rank {rank} is outside a world of {world_size}; give 0 to {world_size - 1}, or "
            "leave it out to have one assigned"
        )
    url = f"{address}?{'&'.join(others)}" if others else address
    return url, own.get("run_id", _DEFAULT_RUN_ID), rank, world_size

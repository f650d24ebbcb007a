"""`Rendezvous`: one node's place in one job."""

import asyncio
import os
from collections.abc import Mapping
from typing import Any, Self

import anyio

from asyncrdzv._etcd import parse_url
from asyncrdzv._rendezvous import config, environment
from asyncrdzv._rendezvous.handles import NodeHandle
from asyncrdzv._rendezvous.job_handle import JobHandle
from asyncrdzv._rendezvous.membership import Membership
from asyncrdzv._runtime import Facade, bridge
from asyncrdzv._runtime.time import Duration, seconds, timeout_seconds


class Rendezvous(Facade[NodeHandle]):
    """One node's place in one job. Use it with `async with`, or without in a notebook.

    If an exception ends the `async with` block, the other nodes see a death, and not a leave.
    Durations are seconds or `timedelta`, and a timeout may be `None`.

    Args:
        url: Where etcd is: `etcd://host:2379`.
        run_id: The job's name.
        min_nodes: The smallest world.
        max_nodes: The largest world; `min_nodes` if not given. Further nodes wait as spares.
        node_unit: Every world's size is a multiple of this.
        nodes_per_host: Only hosts with this many nodes take part, and a host's ranks are
            consecutive, in the order of the variable `LOCAL_RANK`. The nodes of one host are those
            with the same `ASYNCRDZV_HOST_ID` in their environment, or else the same `host`.
        last_call: How long to wait for more nodes after the latest has arrived.
        lease_ttl: How long a silent node keeps its place; at least 2 s.
        straggler_timeout: How long to wait for the rest once half the members have rejoined.
        join_timeout: How long `join` waits. A spare waits for as long as a round runs.
        store_timeout: How long the store, `barrier` and `all_gather` wait.
        node_id: This node's name, unique if not given. It replaces a node of the same name.
        host: This machine's name, if not its own. Newcomers get ranks in order of host. If it is
            one of the machine's IP addresses, the lifeline listens there.
        meta: Up to 4 KiB of strings for the other nodes and for observers.
        lifeline: Whether nodes watch each other over TCP, to notice a dead process at once; or
            the port on which to listen for that.
        unreachable_timeout: If neither its peers nor etcd hear from this machine for this long,
            at least 0.5 s, the node is out before its lease ends. A process that is only stopped
            or busy keeps its `lease_ttl`.
    """

    def __init__(
        self,
        url: str,
        *,
        run_id: str,
        min_nodes: int,
        max_nodes: int | None = None,
        node_unit: int = 1,
        nodes_per_host: int | None = None,
        last_call: Duration = 1.0,
        lease_ttl: Duration = 10,
        straggler_timeout: Duration | None = 120,
        join_timeout: Duration | None = 600,
        store_timeout: Duration | None = 300,
        node_id: str | None = None,
        host: str | None = None,
        meta: Mapping[str, str] | None = None,
        lifeline: bool | int = True,
        unreachable_timeout: Duration | None = None,
    ) -> None:
        node_id, host = config.checked_names(node_id, host)
        settings = config.checked_settings(min_nodes, max_nodes, node_unit, nodes_per_host)
        host_id, local_rank = config.place_on_host(settings.nodes_per_host)
        self._handle = NodeHandle(
            JobHandle(parse_url(url), run_id),
            config.Config(
                settings=settings,
                last_call=seconds("last_call", last_call),
                lease_ttl=config.checked_ttl(lease_ttl),
                straggler_timeout=timeout_seconds("straggler_timeout", straggler_timeout),
                join_timeout=timeout_seconds("join_timeout", join_timeout),
                store_timeout=timeout_seconds("store_timeout", store_timeout),
                node_id=node_id,
                host=host,
                host_id=host_id,
                local_rank=local_rank,
                meta=config.checked_meta(meta),
                lifeline_port=config.checked_port(lifeline),
                unreachable_timeout=config.checked_silence(unreachable_timeout, lifeline),
            ),
        )

    @classmethod
    def from_env(cls, **overrides: Any) -> Self:
        """A node with the settings that `launch` or `asyncrdzv run --in-process` has given it.

        Args:
            **overrides: Arguments of the constructor, which win over those settings.

        Raises:
            ConfigError: Names the variables that are missing.
        """
        return environment.build(cls, os.environ, overrides)

    @property
    def run_id(self) -> str:
        """The job's name."""
        return self._handle.job.run_id

    @property
    def node_id(self) -> str:
        """This node's name."""
        return self._handle.config.node_id

    @property
    def node_range(self) -> tuple[int, int]:
        """The `min_nodes` and `max_nodes` that this node was given. A resize changes neither."""
        return self._handle.config.settings.min_nodes, self._handle.config.settings.max_nodes

    def __repr__(self) -> str:
        return f"<Rendezvous of {self._handle}>"

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        with anyio.CancelScope(shield=True):
            await bridge.call(self._handle.exit(error))

    async def join(self) -> Membership:
        """Give up the present round, if any, and wait for the next. Cancelling this leaves.

        Raises:
            JoinTimeoutError: No round formed in time.
            JobFinishedError: The run has finished.
            EvictedError: This node was evicted or replaced.
            ConfigError: The job runs with other settings, or etcd refused the credentials.
            EtcdConnectionError: etcd did not answer in time.
            RendezvousError: `join` or `leave` was called meanwhile, or a bug in asyncrdzv's
                background work has ended the membership.
        """
        try:
            return Membership(await bridge.call(self._handle.join()))
        except asyncio.CancelledError:
            with anyio.CancelScope(shield=True):
                await bridge.call(self._handle.leave_hastily(in_good_order=True))
            raise

    async def leave(self) -> None:
        """Go, in good order. The job continues, and this node may join it again."""
        await bridge.call(self._handle.leave())

    async def finish(self, linger: Duration = 0) -> None:
        """End the run: `join` raises `JobFinishedError`, and members keep their store.

        Args:
            linger: For so long, nodes that arrive get that error too, where later ones start a
                new run. etcd rounds it up to whole seconds, and to at least 2.
        """
        await bridge.call(self._handle.finish(seconds("linger", linger)))

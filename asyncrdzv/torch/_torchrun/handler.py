"""The `RendezvousHandler` behind `torchrun --rdzv-backend asyncrdzv`."""

import asyncio
import atexit
import contextlib
import logging
import os
import signal
import socket

from torch.distributed import TCPStore
from torch.distributed.elastic.rendezvous import (
    RendezvousClosedError,
    RendezvousConnectionError,
    RendezvousHandler,
    RendezvousInfo,
    RendezvousParameters,
    RendezvousTimeoutError,
)

from asyncrdzv._etcd import FullError, connect, parse_url
from asyncrdzv._local import LocalEtcd
from asyncrdzv._rendezvous import BlockingMembership, BlockingRendezvous, MasterAddress
from asyncrdzv._runtime import bridge, facade_over, handle_of, log
from asyncrdzv._store import Store
from asyncrdzv.errors import (
    ConfigError,
    EtcdConnectionError,
    EvictedError,
    JobFinishedError,
    JoinTimeoutError,
    OutcomeUnknownError,
    RendezvousError,
    StaleRoundError,
    StoreTimeoutError,
)
from asyncrdzv.torch._c10d.interface import gloo_interface
from asyncrdzv.torch._c10d.store import EtcdStore
from asyncrdzv.torch._torchrun import master, restart_policy
from asyncrdzv.torch._torchrun.agent import EXIT_BARRIER_KEY, Agent
from asyncrdzv.torch._torchrun.conf import read_conf

#: How long a signalled agent tries to reach etcd.
_SIGNALLED_SECONDS = 2.0


class Handler(RendezvousHandler):
    """One agent's place in a job."""

    def __init__(self, parameters: RendezvousParameters) -> None:
        self._parameters = parameters
        self._conf = conf = read_conf(parameters.endpoint or "", parameters.config)
        self._etcd: LocalEtcd | None = None
        self._agent: Agent | None = None
        self._membership: BlockingMembership | None = None
        self._server: TCPStore | None = None
        self._closed = False

        url = conf.url or self._start_etcd()
        try:
            self._url = parse_url(url)
            self._rendezvous = BlockingRendezvous(
                url,
                run_id=parameters.run_id,
                min_nodes=parameters.min_nodes,
                max_nodes=parameters.max_nodes,
                **{"host": parameters.local_addr, **conf.options},
            )
        except BaseException:
            self._stop_etcd()
            raise
        if parameters.run_id == "none" and not self._etcd:
            log.warning(
                "no --rdzv-id was given, so this node will join any other job on %s that has none; "
                "give each job its own id",
                self._url,
            )
        bridge.block(connect(self._url.cluster).warm_up())
        # After a signal, torchrun exits without calling shutdown().
        atexit.register(self._close, min(conf.close_timeout, _SIGNALLED_SECONDS))

    def get_backend(self) -> str:
        return "asyncrdzv"

    def get_run_id(self) -> str:
        return self._parameters.run_id

    @property
    def use_agent_store(self) -> bool:
        return master.is_shared()

    def next_rendezvous(self) -> RendezvousInfo:
        if self._membership is None and self._agent is None:
            self._meet_agent()
        while True:
            with master.reserve() as reserved:
                self._membership = membership = self._join(reserved)
                serves = membership.rank == 0 and master.is_shared()
                self._server = master.serve(reserved) if serves else None
            try:
                return self._set_up(membership)
            except (
                StaleRoundError,
                StoreTimeoutError,
                OutcomeUnknownError,
                EtcdConnectionError,
                FullError,
            ) as error:
                log.warning("round %d ended before workers started: %s", membership.round, error)

    def num_nodes_waiting(self) -> int:
        """1 after an arrival, and a loss too: that is the agent's only cue for a free restart."""
        return int(self._membership is not None and restart_policy.must_regroup(self._membership))

    def is_closed(self) -> bool:
        change = self._membership and self._membership.changed(0)
        return self._closed or bool(change and change.reason == "finished")

    def set_closed(self) -> None:
        self._rendezvous.finish(self._conf.linger)
        self._closed = True

    def shutdown(self) -> bool:
        """Leave the job. It is finished only if every agent has passed the exit barrier."""
        return self._close(self._conf.close_timeout)

    def _start_etcd(self) -> str:
        if self._parameters.max_nodes > 1:
            raise ConfigError(
                f"a job of up to {self._parameters.max_nodes} nodes needs an etcd that all of them "
                "reach; give --rdzv-endpoint HOST:PORT (`asyncrdzv serve` starts one)"
            )
        self._etcd = LocalEtcd()
        self._etcd.start()
        return self._etcd.url

    def _stop_etcd(self) -> None:
        if self._etcd:
            self._etcd.stop()

    def _meet_agent(self) -> None:
        self._agent = agent = Agent.calling(self)
        if agent is None:
            return
        _follow_torchrun_log_level()
        low, high = self._parameters.min_nodes, self._parameters.max_nodes
        agent.watch_workers(self._is_excused)
        agent.watch_signals(self._announce_stop)
        handle_of(self._rendezvous).farewell.on_drain = lambda: os.kill(os.getpid(), signal.SIGTERM)
        if low < high and agent.spec.max_restarts == 0:
            log.warning(
                "this job is elastic, but --max-restarts is 0: this node will regroup when others "
                "come or go, but will exit at the first failure of its own workers; raise "
                "--max-restarts to have them restarted"
            )

    def _is_excused(self, failure: str) -> bool:
        node = handle_of(self._rendezvous)
        config = node.config
        least_nodes = config.settings.min_nodes + config.settings.node_unit
        grace = restart_policy.GRACE_SECONDS + (
            config.lease_ttl if config.lifeline_port is None else 0
        )
        if self._membership and restart_policy.is_excused(self._membership, least_nodes, grace):
            return True
        node.say_error(failure)
        return False

    def _announce_stop(self) -> None:
        handle_of(self._rendezvous).farewell.say("preempted")
        if self._membership:
            restart_policy.announce_stop(self._membership)

    def _join(self, reserved: socket.socket) -> BlockingMembership:
        address = MasterAddress(self._parameters.local_addr, reserved.getsockname()[1])
        try:
            return BlockingMembership(handle_of(self._rendezvous).join_blocking(address))
        except JoinTimeoutError as error:
            raise RendezvousTimeoutError(str(error)) from None
        except EtcdConnectionError as error:
            raise RendezvousConnectionError(str(error)) from None
        except EvictedError as error:
            raise RendezvousClosedError(str(error)) from None
        except JobFinishedError as error:
            self._closed = True
            if self._agent is None:
                raise RendezvousClosedError(str(error)) from None
            log.warning("job %r has finished; this node has nothing left to do", self.get_run_id())
            # torchrun turns every exception into status 1, RendezvousGracefulExitError too.
            raise SystemExit(0) from None

    def _set_up(self, membership: BlockingMembership) -> RendezvousInfo:
        store = EtcdStore.from_membership(membership)
        round, etcd_host = handle_of(membership), self._url.cluster.endpoints[0].host
        address = master.find(round.master, round.own_master, etcd_host)
        if self._agent:
            # Once we return, an error from the store would end the agent. A node that is
            # interrupted in join() leaves cleanly, which ends a barrier but no wait for a key.
            route = gloo_interface.choose(round, "asyncrdzv/joined", round.store.deadline())
            address = master.reachable(address, route)
            self._agent.assign_ranks(store, membership.rank, membership.world_size)
        return RendezvousInfo(store, membership.rank, membership.world_size, address)

    def _close(self, patience: float) -> bool:
        atexit.unregister(self._close)
        try:
            bridge.block(self._leave(patience))
        except (RendezvousError, TimeoutError):
            log.warning("could not tell etcd that this node has left; its lease will run out")
            self._rendezvous.__exit__(RendezvousError, RendezvousError(), None)
            return False
        finally:
            self._membership = self._server = None
            gloo_interface.forget()
            self._stop_etcd()
        return True

    async def _leave(self, patience: float) -> None:
        node, membership = handle_of(self._rendezvous), self._membership
        # Workers that have succeeded are missed by nobody, even if the exit barrier timed out.
        clean = bool(self._agent and self._agent.succeeded)
        async with asyncio.timeout(patience):
            if membership and (clean or not self._agent):
                store = facade_over(Store, handle_of(membership).store)
                with contextlib.suppress(StaleRoundError):
                    # The agent hides the barrier's errors, so ask the store whether it completed.
                    if await store.check([EXIT_BARRIER_KEY]):
                        await node.finish(self._conf.linger)
                        self._closed = clean = True
            await node.leave(in_good_order=clean, patience=patience)


def _follow_torchrun_log_level() -> None:
    """The process is torchrun's, so `LOGLEVEL` is its user's only say in what is logged."""
    if (level := os.environ.get("LOGLEVEL")) and not log.hasHandlers():
        handler = logging.StreamHandler()
        handler.setFormatter(logging.Formatter("%(asctime)s %(levelname)s %(name)s: %(message)s"))
        log.addHandler(handler)
        log.setLevel(level)

"""The `RendezvousHandler` behind `torchrun --rdzv-backend asyncrdzv`."""

import atexit
import logging
import os
import signal
import socket
import threading
from types import FrameType

from torch.distributed import TCPStore
from torch.distributed.elastic.multiprocessing import SignalException
from torch.distributed.elastic.rendezvous import (
    RendezvousClosedError,
    RendezvousConnectionError,
    RendezvousHandler,
    RendezvousInfo,
    RendezvousParameters,
    RendezvousStoreInfo,
    RendezvousTimeoutError,
)

from asyncrdzv._agent import ending, master, restart_policy
from asyncrdzv._agent.conf import NNODES_VARIABLE, check_private_etcd, read_conf, warn_of_no_id
from asyncrdzv._etcd import connect, parse_url
from asyncrdzv._local import LocalEtcd
from asyncrdzv._rendezvous import (
    BlockingMembership,
    BlockingRendezvous,
    MasterAddress,
    Membership,
)
from asyncrdzv._runtime import bridge, handle_of, log
from asyncrdzv.errors import EtcdConnectionError, EvictedError, JobFinishedError, JoinTimeoutError
from asyncrdzv.torch._c10d.interface import gloo_interface
from asyncrdzv.torch._c10d.store import EtcdStore
from asyncrdzv.torch._torchrun.agent import Agent


class Handler(RendezvousHandler):
    """One agent's place in a job."""

    def __init__(self, parameters: RendezvousParameters) -> None:
        self._parameters = parameters
        self._conf = conf = read_conf(parameters.endpoint or "", parameters.config)
        self._etcd: LocalEtcd | None = None
        self._agent: Agent | None = None
        self._membership: Membership | None = None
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
            warn_of_no_id(self._url)
        bridge.block(connect(self._url.cluster).warm_up())
        # After a signal, torchrun exits without calling shutdown().
        atexit.register(self._close, signalled=True)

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
                membership = self._join(reserved)
                self._membership = Membership(handle_of(membership))
                serves = membership.rank == 0 and master.is_shared()
                self._server = _serve(reserved) if serves else None
            try:
                return self._set_up(membership)
            except master.REJOIN_ERRORS as error:
                log.warning("round %d ended before workers started: %s", membership.round, error)

    def num_nodes_waiting(self) -> int:
        """1 after an arrival, and a loss too: that is the agent's only cue for a free restart."""
        membership = self._membership
        return int(bool(membership and bridge.drive(restart_policy.must_regroup(membership))))

    def is_closed(self) -> bool:
        change = self._membership and bridge.drive(self._membership.changed(0))
        return self._closed or bool(change and change.reason == "finished")

    def set_closed(self) -> None:
        self._rendezvous.finish(self._conf.linger)
        self._closed = True

    def shutdown(self) -> bool:
        """Leave the job. It is finished only if every agent has passed the exit barrier."""
        return self._close(signalled=False)

    def _start_etcd(self) -> str:
        check_private_etcd(self._parameters.max_nodes)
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
        os.environ[NNODES_VARIABLE] = f"{self._parameters.min_nodes}:{self._parameters.max_nodes}"
        agent.watch_workers(self._is_excused)
        agent.watch_signals(self._announce_stop)
        agent.kill_stranded(lambda: bool((now := self._membership) and now.state == "broken"))
        handle_of(self._rendezvous).exit_intent.on_drain = lambda: os.kill(
            os.getpid(), signal.SIGTERM
        )
        restart_policy.warn_of_no_restarts(
            handle_of(self._rendezvous).config, agent.spec.max_restarts
        )
        # torchrun listens only once workers have started, and until then a container's first
        # process would ignore the signal.
        on_main_thread = threading.current_thread() is threading.main_thread()
        if on_main_thread and signal.getsignal(signal.SIGTERM) == signal.SIG_DFL:
            signal.signal(signal.SIGTERM, self._stop_early)

    def _stop_early(self, number: int, frame: FrameType | None) -> None:
        handle_of(self._rendezvous).exit_intent.say("preempted")
        raise SignalException(f"Process {os.getpid()} got signal: {number}", signal.Signals(number))

    def _is_excused(self, failure: str, status: int) -> bool:
        node, own_fault = handle_of(self._rendezvous), restart_policy.is_own_fault(status)
        if self._membership and bridge.block(
            restart_policy.judge(self._membership, node.config, own_fault)
        ):
            return True
        node.say_error(failure, reason="died" if own_fault else "error")
        return False

    def _announce_stop(self) -> None:
        handle_of(self._rendezvous).exit_intent.say("preempted")
        if self._membership:
            bridge.block(restart_policy.announce_stop(self._membership))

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
            route = gloo_interface.choose(round, master.JOINED, round.store.deadline())
            address = master.reachable(address, route)
            self._agent.assign_ranks(store, membership.rank, membership.world_size)
        place = membership.rank, membership.world_size
        return RendezvousInfo(store, *place, RendezvousStoreInfo(*address))

    def _close(self, *, signalled: bool) -> bool:
        atexit.unregister(self._close)
        if self._agent:
            self._agent.close()
        node, succeeded = handle_of(self._rendezvous), bool(self._agent and self._agent.succeeded)
        done = self._membership if succeeded or not self._agent else None
        try:
            finished = bridge.block(
                ending.leave(node, done, self._conf, succeeded=succeeded, signalled=signalled)
            )
        finally:
            self._membership = self._server = None
            gloo_interface.forget()
            self._stop_etcd()
        self._closed |= bool(finished)
        return finished is not None


def _serve(reserved: socket.socket) -> TCPStore:
    """An empty TCPStore, which takes the socket over and lives as long as the result."""
    port = reserved.getsockname()[1]
    return TCPStore(
        "127.0.0.1",
        port,
        is_master=True,
        wait_for_workers=False,
        master_listen_fd=reserved.detach(),
    )


def _follow_torchrun_log_level() -> None:
    """The process is torchrun's, so `LOGLEVEL` is its user's only say in what is logged."""
    if (level := os.environ.get("LOGLEVEL")) and not log.hasHandlers():
        handler = logging.StreamHandler()
        handler.setFormatter(logging.Formatter("%(asctime)s %(levelname)s %(name)s: %(message)s"))
        log.addHandler(handler)
        log.setLevel(level)

"""What the backend needs of torchrun's agent beyond the `RendezvousHandler` interface.

That interface cannot say that a failure was a peer's fault. Left alone, the agent exits when a
peer dies while ranks are assigned, and spends a restart when a dead peer takes its workers down.
So three methods are wrapped, on the one agent that calls us. torch documents all three for
agents' subclasses.
"""

import inspect
import sys
import threading
from collections.abc import Callable
from typing import Any

from torch.distributed import Store
from torch.distributed.elastic.agent.server import (
    RunResult,
    SimpleElasticAgent,
    WorkerGroup,
    WorkerState,
)
from torch.distributed.elastic.multiprocessing import SignalException
from torch.distributed.elastic.rendezvous import RendezvousHandler

from asyncrdzv._agent import stranded
from asyncrdzv.torch._compat import AGENT_ASSIGN, AGENT_MONITOR, AGENT_STOP


class Agent:
    """The agent that drives a handler."""

    def __init__(self, agent: SimpleElasticAgent) -> None:
        self._agent = agent
        self._assign = getattr(agent, AGENT_ASSIGN)
        self.spec = agent.get_worker_group().spec
        #: Whether its workers have all ended well.
        self.succeeded = False
        self._closed = threading.Event()

    @classmethod
    def calling(cls, handler: RendezvousHandler) -> "Agent | None":
        """The agent up the stack. torch gives a handler no reference to it."""
        frame = inspect.currentframe()
        while frame := frame and frame.f_back:
            # Reading the locals of every frame would keep a copy of them alive.
            if frame.f_code.co_varnames[:1] != ("self",):
                continue
            caller = frame.f_locals.get("self")
            if (
                isinstance(caller, SimpleElasticAgent)
                and caller.get_worker_group().spec.rdzv_handler is handler
            ):
                return cls(caller)
        return None

    def assign_ranks(self, store: Store, rank: int, world_size: int) -> None:
        """Run the agent's exchange now, while it can be retried, and keep its result ready."""
        workers = self._assign(store, rank, world_size, self.spec)
        setattr(self._agent, AGENT_ASSIGN, lambda *_, **__: workers)

    def watch_workers(self, is_excused: Callable[[str, int], bool]) -> None:
        """Report failed workers as healthy if `is_excused`, which implies a changed round.

        The agent then asks for `num_nodes_waiting()`, and restarts them for free. `is_excused` is
        told how the first of them has failed, and its exit code.
        """
        monitor = getattr(self._agent, AGENT_MONITOR)

        def monitor_workers(worker_group: WorkerGroup) -> RunResult:
            result: RunResult = monitor(worker_group)
            self.succeeded = result.state == WorkerState.SUCCEEDED
            if result.state == WorkerState.FAILED and is_excused(*_first_failure(result)):
                return RunResult(state=WorkerState.HEALTHY)
            return result

        setattr(self._agent, AGENT_MONITOR, monitor_workers)

    def watch_signals(self, signalled: Callable[[], None]) -> None:
        """Call `signalled` before the agent passes a signal on to its workers."""
        stop = getattr(self._agent, AGENT_STOP)

        def shutdown(*args: Any, **kwargs: Any) -> None:
            try:
                if isinstance(sys.exception(), SignalException):
                    signalled()
            finally:
                stop(*args, **kwargs)

        setattr(self._agent, AGENT_STOP, shutdown)

    def kill_stranded(self, round_is_broken: Callable[[], bool]) -> None:
        """From now on until `close`. It takes a thread, since the agent's own waits for them."""

        def watch() -> None:
            workers = stranded.StrandedWorkers()
            while not self._closed.wait(stranded.LOOK_SECONDS):
                pids = [each.id for each in self._agent.get_worker_group().workers if each.id]
                workers.look(pids, round_is_broken=round_is_broken())

        threading.Thread(target=watch, name="asyncrdzv-stranded", daemon=True).start()

    def close(self) -> None:
        self._closed.set()


def _first_failure(result: RunResult) -> tuple[str, int]:
    if not result.failures:
        return "its workers failed", 1
    rank, failure = min(result.failures.items(), key=lambda each: each[1].timestamp)
    # A script with torch's `record` decorator leaves its error there.
    said = failure.message.get("message") if isinstance(failure.message, dict) else None
    text = f"the worker of rank {rank} exited with {failure.exitcode}"
    return f"{text}: {said}" if said else text, failure.exitcode

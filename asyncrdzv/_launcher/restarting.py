"""The mode for a torchrun script: the launcher is the node, and each round gets new workers."""

import asyncio
import contextlib
import functools
import os
import signal
from typing import NoReturn

import anyio

from asyncrdzv._agent import ending, master, restart_policy, stranded
from asyncrdzv._agent.conf import NNODES_VARIABLE
from asyncrdzv._launcher.context import LauncherContext
from asyncrdzv._launcher.failure import OWN, PEER, Failure, HostFailedError, JobFailedError
from asyncrdzv._launcher.job_failure import HostInRound, JobFailure
from asyncrdzv._launcher.ranks import assign_ranks, pass_exit_barrier
from asyncrdzv._launcher.store_server import StoreServer
from asyncrdzv._launcher.waiting import first_of, wait_for_own_signal
from asyncrdzv._launcher.worker import Worker
from asyncrdzv._protocol.ranks import NODE_RANK
from asyncrdzv._rendezvous import MasterAddress, Membership, Rendezvous
from asyncrdzv._runtime import bridge, handle_of, log
from asyncrdzv.errors import ConfigError, JobFinishedError, RendezvousError

_FIRST_REPORT = "asyncrdzv/failure/report"
_REPORT_SECONDS = 1.0


class Restarting:
    """Does what a torchrun agent does with our backend. No worker runs while it is in `join`."""

    def __init__(self, context: LauncherContext) -> None:
        self._context, self._options = context, context.options
        low, high = self._options.nnodes
        self._node = handle_of(
            Rendezvous(
                context.url,
                run_id=context.job.run_id,
                min_nodes=low,
                max_nodes=high,
                **context.node_options,
            )
        )
        self._workers = context.worker_group(lambda _: self._constant_variables())
        self._store_server = StoreServer(context.children)
        self._job_failure = JobFailure(context.job)
        #: The round that it is in. There is none while it waits for the next.
        self._membership: Membership | None = None
        self._restarts = 0
        self._succeeded = False

    async def run(self) -> None:
        stop, node = self._context.stop, self._node
        restart_policy.warn_of_no_restarts(node.config, self._options.max_restarts)
        node.exit_intent.on_drain = functools.partial(
            asyncio.get_running_loop().call_soon_threadsafe, stop.make, signal.SIGTERM
        )
        try:
            await first_of(
                self._play_rounds, self._wait_for_signal, self._job_failure.raise_when_declared
            )
        except JobFailedError as error:
            node.say_error(str(error))
            raise
        finally:
            with anyio.CancelScope(shield=True):
                node.exit_intent.on_drain = None
                await self._workers.close(stop.signal or signal.SIGTERM)
                await ending.leave(
                    node,
                    self._membership if self._succeeded else None,
                    self._context.conf,
                    succeeded=self._succeeded,
                    signalled=stop.signal is not None,
                )
                self._store_server.close()

    async def _wait_for_signal(self) -> None:
        await self._context.stop.wait()
        self._node.exit_intent.say("preempted")

    async def _play_rounds(self) -> None:
        context = self._context
        if complaint := await context.health.complaint():
            await context.stay_out(complaint)
        # Before it joins, so that a running job does not stand still while this host imports.
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(self._workers.warm_up)
            tasks.start_soon(self._store_server.get_ready)
        while not self._succeeded:
            try:
                membership, workers = await self._start_round()
            except JobFinishedError:
                log.warning("%s has finished; this host has nothing left to do", context.job)
                return
            try:
                await first_of(
                    functools.partial(self._supervise, membership, workers),
                    functools.partial(_kill_stranded, membership, workers),
                )
            except anyio.get_cancelled_exc_class():
                with anyio.CancelScope(shield=True):
                    await restart_policy.announce_stop(membership)
                raise

    async def _start_round(self) -> tuple[Membership, list[Worker]]:
        server = self._store_server
        while True:
            self._membership = None
            await server.get_ready()
            with master.reserve() as listener:
                address = MasterAddress(self._options.local_addr, listener.getsockname()[1])
                membership = Membership(await bridge.call(self._node.join(address)))
                self._membership = membership
                server.serve(listener if membership.rank == 0 else None)
            try:
                return membership, await self._start_workers(membership)
            except master.REJOIN_ERRORS as error:
                log.warning("round %d ended before workers started: %s", membership.round, error)

    async def _start_workers(self, membership: Membership) -> list[Worker]:
        await self._check_node_rank(membership)
        round, size = handle_of(membership), self._context.size
        etcd_host = self._context.job.url.cluster.endpoints[0].host
        address = master.find(round.master, round.own_master, etcd_host)
        interface = os.environ.get("GLOO_SOCKET_IFNAME", "").partition(",")[0].strip()
        route = await bridge.call(
            round.connect(master.JOINED, interface or None, round.store.deadline())
        )
        address = master.reachable(address, route)
        first = await assign_ranks(membership, self._options.role, size)
        shared = {
            "WORLD_SIZE": first.world_size,
            "ROLE_WORLD_SIZE": first.role_world_size,
            "GROUP_RANK": membership.rank,
            "GROUP_WORLD_SIZE": membership.world_size,
            "MASTER_ADDR": address.master_addr,
            "MASTER_PORT": address.master_port,
            "TORCHELASTIC_RESTART_COUNT": self._restarts,
            "TORCHELASTIC_USE_AGENT_STORE": self._store_server.ready,
            **(
                {"GLOO_SOCKET_IFNAME": route.interface} if route.interface and not interface else {}
            ),
        }
        workers = []
        for n in range(size):
            variables = shared | {"RANK": first.rank + n, "ROLE_RANK": first.role_rank + n}
            workers.append(self._workers.start(n, {name: str(v) for name, v in variables.items()}))
            workers[-1].rank = first.rank + n
        return workers

    async def _check_node_rank(self, membership: Membership) -> None:
        wanted = self._options.node_rank
        if wanted in (None, membership.rank):
            return
        nodes = await membership.nodes()
        rivals = [n for n in nodes if n.rank == wanted and n.meta.get(NODE_RANK) == str(wanted)]
        if rivals and self._options.static:
            raise ConfigError(
                f"host {rivals[0].host!r} has --node-rank {wanted} too; give each host its own"
            )
        why = "another host has that too" if rivals else "the job was resized, or has older nodes"
        log.warning("this host has rank %d and --node-rank %d: %s", membership.rank, wanted, why)

    def _constant_variables(self) -> dict[str, str]:
        options, nccl = self._options, "TORCH_NCCL_ASYNC_ERROR_HANDLING"
        return {
            "LOCAL_WORLD_SIZE": str(self._context.size),
            NNODES_VARIABLE: "{}:{}".format(*options.nnodes),
            "ROLE_NAME": options.role,
            "TORCHELASTIC_MAX_RESTARTS": str(options.max_restarts),
            "TORCHELASTIC_RUN_ID": self._context.job.run_id,
            "TORCHELASTIC_SIGNALS_TO_HANDLE": ",".join(each.name for each in options.signals),
            nccl: os.environ.get(nccl, "1"),
        }

    async def _supervise(self, membership: Membership, workers: list[Worker]) -> None:
        """Returns once the workers have ended, and raises if there are to be no more."""
        await first_of(
            lambda: _outcome(workers), lambda: restart_policy.wait_for_regroup(membership)
        )
        if all(worker.child.poll() == 0 for worker in workers):
            self._succeeded = True
            try:
                await pass_exit_barrier(membership)
            except RendezvousError as error:
                log.warning("this host is done, and does not wait for the others: %s", error)
        elif failures := [worker.failure() for worker in workers if worker.has_failed]:
            first = min(failures, key=lambda each: (not each.is_its_own, each.at))
            await wait_for_own_signal(first.status)
            cause = OWN if any(each.cause == OWN for each in failures) else first.cause
            await self._deal_with(first, cause, membership)
        else:
            if (change := await membership.changed(0)) and change.reason == "left":
                log.warning("%s; stopping the workers, to go on without it", change)
            await self._workers.stop()

    async def _deal_with(self, failure: Failure, cause: str, membership: Membership) -> None:
        node, most = self._node, self._options.max_restarts
        report = await _first_report(membership, failure)
        # A script in a shell also exits with 1 when it loses a peer, if it has ever had one.
        if cause == "exit 1" and membership.rank == 0 and await self._store_server.was_used():
            cause = PEER
        round = HostInRound(membership.fencing_token, membership.rank, membership.world_size)
        await self._job_failure.note([round], cause)
        excused = await restart_policy.judge(membership, node.config, failure.is_its_own)
        await self._workers.stop()
        if complaint := await self._context.health.complaint():
            node.say_error(f"{complaint}\nbefore that, {failure}", reason="unhealthy")
            await self._context.stay_out(complaint, report)
        if excused and (cause == PEER or not await self._job_failure.is_everywhere(round)):
            return
        node.say_error(str(failure), reason="died" if failure.is_its_own else "error")
        if self._restarts == most:
            await self._job_failure.end_job_if_everywhere(
                round, failure, report, lambda: membership.state == "current"
            )
            raise HostFailedError(f"a worker has failed, and no restart is left of {most}", report)
        self._restarts += 1
        log.warning("restart %d of %d, after %s", self._restarts, most, report.partition("\n")[0])


async def _outcome(workers: list[Worker]) -> None:
    """Wait until one has failed, or all have ended."""

    async def watch(worker: Worker) -> None:
        await worker.child.ended.wait()
        if worker.child.poll():
            tasks.cancel_scope.cancel()

    async with anyio.create_task_group() as tasks:
        for worker in workers:
            tasks.start_soon(watch, worker)


async def _kill_stranded(membership: Membership, workers: list[Worker]) -> NoReturn:
    watch, pids = stranded.StrandedWorkers(), [worker.child.pid for worker in workers]
    while True:
        await anyio.sleep(stranded.LOOK_SECONDS)
        watch.look(pids, round_is_broken=membership.state == "broken")


async def _first_report(membership: Membership, failure: Failure) -> str:
    """The report of the round's first failure, on whichever host that was."""
    own = failure.report()
    with contextlib.suppress(RendezvousError), anyio.move_on_after(_REPORT_SECONDS):
        first = await membership.store.compare_set(_FIRST_REPORT, b"", own.encode(errors="replace"))
        return first.decode(errors="replace")
    return own

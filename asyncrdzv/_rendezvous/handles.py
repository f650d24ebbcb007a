"""The private interface to a node and to a round, for the public classes and for adapters.

`handle_of` gives these for a rendezvous and a membership, blocking or not. Their coroutines run on
the background loop, so hand them to the bridge.
"""

import contextlib
import traceback
import weakref
from collections.abc import Callable, Iterator

import anyio
from attrs import evolve

from asyncrdzv._etcd import ops
from asyncrdzv._protocol.history import Training
from asyncrdzv._protocol.records import RosterEntry, Settings, State, advances, decode
from asyncrdzv._rendezvous.config import Config
from asyncrdzv._rendezvous.gather import Gathers
from asyncrdzv._rendezvous.job_handle import JobHandle
from asyncrdzv._rendezvous.node import HASTY, PATIENT, LocalNode, MasterAddress
from asyncrdzv._rendezvous.node.connectivity import Connectivity
from asyncrdzv._rendezvous.node.heartbeat import Heartbeat, HeartbeatSender
from asyncrdzv._rendezvous.reach import Route
from asyncrdzv._rendezvous.reports import Change, Node, change_of
from asyncrdzv._rendezvous.round_state import RoundState
from asyncrdzv._rendezvous.stalls import ThreadSample, Watchdog
from asyncrdzv._runtime import Work, bridge
from asyncrdzv._runtime.time import NEVER, Deadline
from asyncrdzv._store import StoreHandle
from asyncrdzv._store.session import Session
from asyncrdzv.errors import RendezvousError

#: How long an interrupted caller waits for its leave, which goes on in the background.
_INTERRUPTED_SECONDS = 0.5
_POLL_SECONDS = 1.0


class NodeHandle:
    """One node of this process. The node leaves once nothing refers to its handle.

    Its rounds and their stores refer to it, and nothing on the background loop does.
    """

    def __init__(self, job: JobHandle, config: Config) -> None:
        self.job = job
        self.config = config
        self._node = LocalNode(job, config)
        self.exit_intent = self._node.exit_intent
        weakref.finalize(self, bridge.soon, self._node.leave_unasked).atexit = False

    def __str__(self) -> str:
        return f"node {self.config.node_id!r} in {self.job} at {self.job.url}"

    async def join(self, master: MasterAddress | None = None) -> "RoundHandle":
        """Give up the present round, if any, and wait for the next."""
        return RoundHandle(self, await self._node.join(master), self._node.connectivity)

    def join_blocking(self, master: MasterAddress | None = None) -> "RoundHandle":
        """`join` for the caller's own thread. An interrupt makes the node leave."""
        try:
            return bridge.block(self.join(master))
        except RendezvousError:
            raise
        except BaseException:
            bridge.block(self.leave_hastily(in_good_order=True))
            raise

    async def leave(self, *, in_good_order: bool = True, patience: float = PATIENT) -> None:
        """Unless it goes in good order, the others take it for dead."""
        await self._node.leave(in_good_order, patience)

    async def leave_hastily(self, *, in_good_order: bool) -> None:
        """Leave for a caller that has been interrupted, or has an error of its own to raise."""
        with contextlib.suppress(RendezvousError):  # A bug of ours, which has been logged.
            await self._node.leave(in_good_order, HASTY, Deadline(_INTERRUPTED_SECONDS))

    def say_error(self, text: str, reason: str = "error") -> None:
        """Give the history an error as the reason for the node's next leave or rejoin."""
        self.exit_intent.say(reason, self.job.without_passwords(text))

    @property
    def heartbeat(self) -> HeartbeatSender | None:
        """`None` unless a launcher has started this process."""
        return self._node.heartbeat

    def send_heartbeat_to(self, path: str, url: str) -> None:
        """Keep the launcher that listens at `path` informed. Call this before `join`."""
        first = Heartbeat(url=url, run_id=self.job.run_id, node_id=self.config.node_id)
        self._node.heartbeat = HeartbeatSender(path, first, self.exit_intent)

    def expect_in_first_round(self, nodes: int) -> None:
        """If this node starts a run, its first round waits for so many. Call this before `join`."""
        self.config = evolve(self.config, settings=evolve(self.config.settings, first_round=nodes))
        self._node.configure(self.config)

    def exit(self, error: BaseException | None) -> Work[None]:
        """Leave at the end of a `with` block, which `error` has ended. Await the result."""
        if error is None or (isinstance(error, SystemExit) and error.code in (None, 0)):
            return self.leave()
        self.say_error("".join(traceback.format_exception_only(error)).strip())
        return self.leave_hastily(in_good_order=False)

    async def finish(self, linger: float) -> None:
        await self._node.finish(linger)


class RoundHandle:
    """One node's view of one round. Any thread may read it, and the loop changes only `state`."""

    def __init__(self, node: NodeHandle, round: RoundState, connectivity: Connectivity) -> None:
        self._round = round
        self._connectivity = connectivity
        self._gathers = Gathers(round)
        self.job = round.job
        self.exit_intent, self.heartbeat = node.exit_intent, node.heartbeat
        self.number = round.record.number
        self.token = round.token
        self.rank = round.rank
        #: By rank.
        self.roster: tuple[RosterEntry, ...] = round.record.roster
        #: As the round formed, and so the same on all ranks, whatever their own arguments.
        self.settings = node.config.settings
        if range := round.record.range:
            self.settings = evolve(self.settings, min_nodes=range[0], max_nodes=range[1])
        #: The lease of the run's keys.
        self.run_lease = round.lease
        #: The addresses that rank 0 and this node gave to `join`, as `host:port`, or empty.
        self.master, self.own_master = round.record.master, round.me.master
        #: The round's store. It keeps the node alive.
        self.store = StoreHandle(Session(round), node.config.store_timeout, f"of {round}", node)
        #: How many default groups, and how many async ones, have been made in this round.
        self.groups_made = self.async_groups_made = 0

    def __str__(self) -> str:
        return str(self._round)

    @property
    def state(self) -> State:
        return self._round.state

    def latest_resize(self) -> tuple[int, int, int] | None:
        """The revision, `min_nodes` and `max_nodes` of the last resize since the round formed."""
        run = self._round.control.get(self.job.keys.run)
        if run is None or run.mod_revision <= self.token:
            return None
        settings = decode(Settings.load, run.key, run.value)
        return run.mod_revision, settings.min_nodes, settings.max_nodes

    async def changed(self, deadline: Deadline) -> Change | None:
        """Wait until the round is not current, and return the first cause."""
        round = self._round
        await round.changed.until(lambda: round.causes, deadline)
        return change_of(round.causes[0]) if round.causes else None

    async def broken(self) -> Change:
        """Wait until the round is broken or over, and return the cause of that."""
        round = self._round
        await round.changed.until(lambda: advances("outdated", round.state))
        return change_of(next(each for each in round.causes if each.state != "outdated"))

    def abandon(self) -> None:
        """Have this rank's rejoin or leave end the others' collectives. NCCL would tell nobody."""
        self._round.abandoned = True

    async def wait_until_abandoned(self) -> None:
        """Return once a rank has rejoined after `abandon`, or this one is out of the round."""
        get = ops.get(self._round.abandoned_key)
        while not self._round.over:
            with contextlib.suppress(RendezvousError):
                if (await self.job.connection.read(get, deadline=NEVER)).by_key():
                    return
            await anyio.sleep(_POLL_SECONDS)

    async def nodes(self, deadline: Deadline) -> list[Node]:
        return await self._round.nodes(deadline)

    async def barrier(self, name: str, deadline: Deadline) -> None:
        await self._gathers.barrier(name, deadline)

    async def all_gather(self, name: str, value: bytes, deadline: Deadline) -> list[bytes]:
        return await self._gathers.all_gather(name, value, deadline)

    async def connect(
        self,
        barrier: str,
        only_interface: str | None,
        deadline: Deadline,
        training: tuple[int, int] = (0, 0),
    ) -> Route:
        """A barrier, at which the ranks also test whether and how they can connect for training.

        If some cannot, it raises `StaleRoundError` on all. Those have then left the job, and their
        next `join` waits until they can. `only_interface` is the user's choice, if there is one.
        """
        return await self._connectivity.test(
            self._round, self._gathers, barrier, only_interface, deadline, training
        )

    @contextlib.contextmanager
    def accompanied_by(self, work: Callable[[], Work[None]]) -> Iterator[None]:
        """For the caller's own thread: run `work` meanwhile, as one of the node's tasks."""

        async def own() -> None:
            task = self._round.tasks.start(work())
            try:
                await anyio.sleep_forever()
            finally:
                task.cancel()

        owner = bridge.submit(own())
        try:
            yield
        finally:
            owner.cancel()

    def watchdog(self, look: Callable[[], ThreadSample], thread: int) -> Watchdog:
        """A watch for ranks that hang, to accompany a process group."""
        return Watchdog(self._round, look, thread)

    def note_training(self, training: Training) -> None:
        """Tell the history that training begins, without waiting for that."""
        if origin := self._round.record.origin:
            job, token = self.job, self.token
            bridge.soon(
                lambda: job.add_to_history(token, origin, "training", training, Deadline(5))
            )

"""What a node tells the launcher that has started its process, several times a second."""

import json
import socket
import threading
from typing import ClassVar, Self

import anyio
from attrs import asdict, evolve, field, frozen

from asyncrdzv._protocol.life import GONE, REGISTERED, Phase
from asyncrdzv._protocol.records import Ousted
from asyncrdzv._rendezvous.node.exit_intent import ExitIntent
from asyncrdzv._rendezvous.round_state import RoundState
from asyncrdzv._runtime import Task, bridge

HEARTBEAT_SECONDS = 0.25
_AFTER_THE_RUN = Phase.FINISHED, Phase.DISMISSED


@frozen(kw_only=True)
class Heartbeat:
    """It comes from the background loop, so there is none while the process is frozen."""

    url: str = field(repr=False)
    run_id: str
    node_id: str
    #: Its latest, if it has ever had one.
    rank: int | None = None
    #: The fencing token and the size of the round in which it had that rank.
    token: int = 0
    world_size: int = 0
    #: As far as it knows, it has a key in etcd.
    registered: bool = False
    #: It was removed as hung or as a straggler, and has not called `join` since.
    left_out: bool = False
    #: For how long it is then not to be killed, since it may only have been idle.
    grace: float = 0
    #: As in `ExitIntent`.
    stuck: bool = False
    #: A process that is silent for so many seconds is replaced, even if it is the job's last.
    most_silence: float | None = None
    has_trained: bool = False
    drained: bool = False
    evicted: bool = False
    #: It has seen its run finish, and has had no round since.
    finished: bool = False

    @classmethod
    def load(cls, message: bytes) -> Self:
        return cls(**json.loads(message))

    def send(self, path: str) -> bool:
        """Never waits. False if the launcher is behind, so that it is worth another try."""
        try:
            with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as sock:
                sock.setblocking(False)
                sock.sendto(json.dumps(asdict(self)).encode(), path)
        except OSError as error:
            return isinstance(error, FileNotFoundError | ConnectionRefusedError)
        return True


class HeartbeatSender:
    """Sends a node's heartbeat at each step of its life, and in between while it is in the run."""

    #: That of the last node in this process to take a step. `launch` reads its rank here.
    latest: ClassVar[Heartbeat | None] = None

    def __init__(self, path: str, first: Heartbeat, exit_intent: ExitIntent) -> None:
        self._path = path
        self._heartbeat = first
        self._exit_intent = exit_intent
        self._repeating: Task | None = None
        self._most_silence: float | None = None
        self._sending = threading.Lock()

    def limit_silence(self, seconds: float | None) -> None:
        """Tell the launcher at once, since the calling thread may take the GIL for good next."""
        self._most_silence = seconds
        self._send()

    def note(self, phase: Phase, round: RoundState | None, *, ousted: Ousted | None) -> None:
        last = self._heartbeat
        if round:
            size = len(round.record.roster)
            last = evolve(last, rank=round.rank, token=round.token, world_size=size)
        HeartbeatSender.latest = self._heartbeat = evolve(
            last,
            registered=phase in REGISTERED and phase is not Phase.REGISTERING,
            left_out=bool(ousted) and phase in (Phase.LOST, Phase.DISMISSED),
            grace=ousted.grace if ousted else 0,
            evicted=phase is Phase.EVICTED,
            finished=phase in _AFTER_THE_RUN or (last.finished and phase is not Phase.WORKING),
        )
        if self._repeating:
            self._repeating.cancel()
        if not self._send() or phase not in GONE:
            self._repeating = bridge.tasks.start(self._repeat(until_sent=phase in GONE))

    async def _repeat(self, *, until_sent: bool) -> None:
        while True:
            await anyio.sleep(HEARTBEAT_SECONDS)
            if self._send() and until_sent:
                return

    def _send(self) -> bool:
        with self._sending:  # Or an older heartbeat could overtake that of `limit_silence`.
            beat, intent = self._heartbeat, self._exit_intent
            return evolve(
                beat,
                drained=intent.drained,
                has_trained=intent.has_trained,
                left_out=beat.left_out and not intent.holds_shards,
                stuck=intent.stuck,
                most_silence=self._most_silence,
            ).send(self._path)

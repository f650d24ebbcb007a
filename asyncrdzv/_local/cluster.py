"""`LocalEtcd`: which members to start, with which flags."""

import asyncio
import os
import subprocess
import sys
import time
from collections.abc import Callable, Generator, Sequence
from contextlib import closing
from pathlib import Path
from typing import Any, Self

import attrs

from asyncrdzv._local.binary import find_etcd
from asyncrdzv._local.guard import Guard
from asyncrdzv._local.member import LocalMember
from asyncrdzv._local.process import POLL_SECONDS, START_SECONDS, EtcdProcess
from asyncrdzv._runtime import facade_over, handle_of
from asyncrdzv._runtime.time import Deadline
from asyncrdzv.errors import ConfigError, RendezvousError

MAX_MEMBERS = 9
SWEEP_BYTES = 512_000_000
#: etcd trims its log once in so many entries, and always keeps so many of the latest in memory.
_SNAPSHOT_COUNT, _KEPT_ENTRIES = 1000, 5000
_ADMIN_SCRIPT = Path(__file__).parents[1] / "_etcd" / "admin.py"
_ADMIN_SOCKET = "member{}-admin:0"
OPEN_TO_ALL = (
    "Anyone who can reach its port can read and change every job; set ASYNCRDZV_PASSWORD on all "
    "hosts to keep others out"
)


@attrs.frozen
class Options:
    """What `serve`, the launcher and the tests may choose beyond `LocalEtcd`'s arguments."""

    host: str = "127.0.0.1"
    port: int = 0
    data_dir: Path | None = None
    tls: bool = False
    flags: Callable[[int], Sequence[str]] = lambda index: ()
    #: The password of the user root, which a lone member then requires.
    password: str = attrs.field(default="", repr=False)
    #: After each so many bytes of writes, old values are freed, and there is no quota. With `None`
    #: it fills up as a site's etcd does.
    sweep_bytes: int | None = None


class LocalEtcd:
    """A private etcd on loopback, for tests, notebooks and one machine.

    Use it in `with` or `async with`, or call `start()` and `stop()`. It has its own ports and
    temporary folder, and ends with this process, even after SIGKILL.

    The program is `ASYNCRDZV_ETCD`, else `etcd` on PATH, else, with the extra `[local]`,
    conda-forge's build, which is downloaded once into the user's cache.

    Args:
        members: How many servers form the cluster, from 1 to 9. Three survive the loss of one.
    """

    def __init__(self, *, members: int = 1) -> None:
        if type(members) is not int or not 1 <= members <= MAX_MEMBERS:
            raise ConfigError(
                f"members must be a whole number from 1 to {MAX_MEMBERS}, not {members!r}"
            )
        self._size = members
        self._options = Options(sweep_bytes=SWEEP_BYTES)
        self._guard: Guard | None = None
        self._members: tuple[LocalMember, ...] = ()

    def __repr__(self) -> str:
        return f"<LocalEtcd {self.url if self._members else 'not running'}>"

    @property
    def members(self) -> tuple[LocalMember, ...]:
        """Its servers, each with `url`, `pid`, `kill()`, `pause()`, `resume()` and `restart()`."""
        if not self._members:
            raise RendezvousError("this LocalEtcd is not running; call start(), or use `with`")
        return self._members

    @property
    def url(self) -> str:
        """The URL that names every member, such as `etcd://127.0.0.1:40123`."""
        first, *others = (member.url for member in self.members)
        return ",".join([first, *(url.partition("://")[2] for url in others)])

    def start(self) -> Self:
        """Start it empty, unless it runs already, and return it once it serves clients."""
        with closing(self._starting(find_etcd())) as steps:
            for _ in steps:
                time.sleep(POLL_SECONDS)
        return self

    def stop(self) -> None:
        """End every member and delete its data. Does nothing if it is not running."""
        if self._guard:
            self._guard.close()
        self._guard, self._members = None, ()

    def __enter__(self) -> Self:
        return self.start()

    def __exit__(self, *exc_info: object) -> None:
        self.stop()

    async def __aenter__(self) -> Self:
        program = await asyncio.to_thread(find_etcd)
        with closing(self._starting(program)) as steps:
            for _ in steps:
                await asyncio.sleep(POLL_SECONDS)
        return self

    async def __aexit__(self, *exc_info: object) -> None:
        self.stop()

    def _starting(self, program: str) -> Generator[None, None, None]:
        """Start the members, yielding until they serve. An error or `close()` undoes it."""
        if self._guard:
            return
        try:
            guard = self._guard = Guard()
            if self._options.password:
                yield from self._protecting(guard, program)
            yield from self._launching(guard, program, on_network=True)
            if every := self._options.sweep_bytes:
                folder, entries = self._options.data_dir or ".", _SNAPSHOT_COUNT + _KEPT_ENTRIES
                sockets = map(_ADMIN_SOCKET.format, range(self._size))
                self._administer(guard, "sweep", folder, every, entries, *sockets)
        except BaseException:
            self.stop()
            raise

    def _protecting(self, guard: Guard, program: str) -> Generator[None, None, None]:
        """Set the password in a first run that only this user can reach."""
        yield from self._launching(guard, program, on_network=False)
        script = self._administer(guard, "protect", _ADMIN_SOCKET.format(0))
        while script.poll() is None:
            yield
        self._members[0].kill()
        if script.returncode:
            cause = (guard.folder / "protect.log").read_text(errors="replace").strip()
            if "authentication failed" in cause:
                raise ConfigError(
                    f"the data in {self._options.data_dir} has another password; set "
                    "ASYNCRDZV_PASSWORD to that one, or choose another folder"
                )
            raise RendezvousError(f"could not set etcd's password: {cause}")

    def _launching(
        self, guard: Guard, program: str, *, on_network: bool
    ) -> Generator[None, None, None]:
        self._members = tuple(
            self._launch(guard, program, index, on_network) for index in range(self._size)
        )
        deadline = Deadline(START_SECONDS)
        while not all(handle_of(member).started(deadline) for member in self._members):
            yield

    def _administer(self, guard: Guard, task: str, *arguments: object) -> subprocess.Popen[bytes]:
        env = os.environ | {
            "ASYNCRDZV_PASSWORD": self._options.password,
            "PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path)),
        }
        command = [sys.executable, "-P", "-S", str(_ADMIN_SCRIPT), task, *map(str, arguments)]
        return guard.spawn(command, env, guard.folder / f"{task}.log")

    def _launch(self, guard: Guard, program: str, index: int, on_network: bool) -> LocalMember:
        options = self._options
        host = f"[{options.host}]" if ":" in options.host else options.host
        address = f"{host}:{options.port or guard.reserve_port()}"
        secure = "s" if options.tls else ""
        name = f"member{index}"
        # Unix sockets are in the private folder, and etcd wants a port in their names.
        peers = {f"member{i}": f"unix://member{i}:0" for i in range(self._size)}
        clients = [f"http{secure}://{address}"] if on_network else []
        if options.password or options.sweep_bytes:
            clients.append(f"unix://{_ADMIN_SOCKET.format(index)}")
        swept = ["--quota-backend-bytes=-1", f"--snapshot-count={_SNAPSHOT_COUNT}"]
        # A lone member has no rival, so a short election only makes it start sooner.
        heartbeat_ms = 10 if self._size == 1 else 100
        command = [
            program,
            f"--name={name}",
            f"--data-dir={(options.data_dir or Path()) / name}",
            f"--listen-client-urls={','.join(clients)}",
            f"--advertise-client-urls=http{secure}://{address}",
            f"--listen-peer-urls={peers[name]}",
            f"--initial-advertise-peer-urls={peers[name]}",
            "--initial-cluster=" + ",".join(f"{peer}={url}" for peer, url in peers.items()),
            f"--heartbeat-interval={heartbeat_ms}",
            f"--election-timeout={10 * heartbeat_ms}",
            "--pre-vote=true",  # A member that was starved or paused does not unseat the leader.
            "--auto-compaction-mode=periodic",
            "--auto-compaction-retention=5m",
            "--enable-grpc-gateway=false",
            "--logger=zap",
            *(swept if options.sweep_bytes else ()),
            *options.flags(index),
        ]
        process = EtcdProcess(guard, name, f"etcd{secure}://{address}", command, self._has_quorum)
        return facade_over(LocalMember, process)

    def _has_quorum(self) -> bool:
        return 2 * sum(handle_of(member).running for member in self._members) > self._size


class _CustomEtcd(LocalEtcd):
    """A `LocalEtcd` with options that are not public."""

    def __init__(self, members: int, options: Options) -> None:
        super().__init__(members=members)
        self._options = options


def custom_etcd(*, members: int = 1, **options: Any) -> LocalEtcd:
    """A `LocalEtcd`, not yet started, with the given `Options`."""
    return _CustomEtcd(members, Options(**options))


def served_etcd(**options: Any) -> LocalEtcd:
    """The etcd of `serve` or of a launcher, which requires `ASYNCRDZV_PASSWORD` if that is set."""
    password = os.environ.get("ASYNCRDZV_PASSWORD", "")
    return custom_etcd(password=password, sweep_bytes=SWEEP_BYTES, **options)

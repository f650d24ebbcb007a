"""The etcd that a launcher runs: for itself, or for all hosts of the job."""

import contextlib
import ipaddress
import os
import socket
from collections.abc import Awaitable, Callable
from urllib.parse import quote

import anyio
import psutil

from asyncrdzv._agent.conf import Conf
from asyncrdzv._etcd import parse_url
from asyncrdzv._job import Job, Status, list_jobs
from asyncrdzv._launcher import guests
from asyncrdzv._launcher.context import StopRequest
from asyncrdzv._launcher.failure import HostFailedError, JobFailedError, UnhealthyError, first_error
from asyncrdzv._launcher.options import Options, SharedEtcd
from asyncrdzv._launcher.waiting import first_of
from asyncrdzv._local import OPEN_TO_ALL, LocalEtcd, served_etcd
from asyncrdzv._runtime import bridge, handle_of, log
from asyncrdzv._runtime.time import Deadline
from asyncrdzv.errors import ConfigError, EtcdConnectionError, RendezvousError

_POLL_SECONDS = 0.2
_RETRY_SECONDS = 10.0
#: A host that fails its health check at once gives the others this long to arrive.
_ARRIVAL_SECONDS = 30.0
#: A wait for the others is logged once it has lasted this long.
_QUIET_SECONDS = 1.0


async def with_private_etcd(work: Callable[[str], Awaitable[None]]) -> None:
    """Run `work` with the URL of an etcd on loopback."""
    async with served_etcd() as etcd:
        await first_of(lambda: work(etcd.url), lambda: _keep_running(etcd))


class SharedEtcdUser:
    """Serves the job's etcd if that falls to this launcher, and else is a guest there."""

    def __init__(self, options: Options, conf: Conf, run_id: str, stop: StopRequest) -> None:
        assert options.shared_etcd
        assert conf.url
        self._options, self._shared, self._stop = options, options.shared_etcd, stop
        self._url = parse_url(conf.url)
        self._run_id = run_id
        self._join_timeout = conf.options["join_timeout"]
        if self._url.cluster.tls:
            raise ConfigError(
                "a launcher's etcd has no TLS; run `asyncrdzv serve --cert`, and give its URL as "
                "--rdzv-endpoint"
            )

    async def run(self, work: Callable[[], Awaitable[None]]) -> None:
        """Run `work`. The launcher that serves etcd returns only once the others have gone."""
        is_mine = self._shared.is_mine
        if is_mine is None:
            is_mine = await first_of(self._has_the_address, self._stop.wait)
        async with contextlib.AsyncExitStack() as stack:
            if is_mine and (etcd := await self._bind(stack)):
                # The address may lead to another host, if two have --node-rank 0.
                own_url = etcd.url.replace("0.0.0.0", "127.0.0.1") + quote(self._url.prefix)
                await first_of(lambda: self._as_server(work, own_url), lambda: _keep_running(etcd))
            elif is_mine is not None:
                await self._as_guest(work)

    async def _has_the_address(self) -> bool:
        """In a cluster that is starting, the name may take a while to resolve."""
        host, deadline = self._shared.host, Deadline(self._join_timeout or float("inf"))
        if (found := await _is_this_machine(host)) is None:
            log.warning("the name %r does not resolve; trying again", host)
        while found is None:
            if deadline.passed:
                raise HostFailedError(f"the name {host!r} does not resolve; check its spelling")
            await anyio.sleep(1)
            found = await _is_this_machine(host)
        return found

    async def _bind(self, stack: contextlib.AsyncExitStack) -> LocalEtcd | None:
        """Start etcd. Returns `None` if another launcher of this machine has been quicker."""
        shared, alone = self._shared, self._options.nnodes[1] == 1
        # As with torchrun's store, the others may know this machine by any of its addresses.
        host = _loopback(shared) if alone else None
        try:
            etcd = await stack.enter_async_context(
                served_etcd(host=host or "0.0.0.0", port=shared.port)
            )
        except RendezvousError as error:
            if "address already in use" not in str(error):
                raise
            if shared.is_mine:
                raise HostFailedError(
                    f"port {shared.port} is in use, so this host cannot serve the job's etcd "
                    "there; stop the job that has it, or choose another port"
                ) from None
            return None
        if not alone:
            log.warning(
                "this host serves the job's etcd at %s, so the job cannot survive its loss. To "
                "avoid that, run etcd elsewhere (`asyncrdzv serve`), and give --rdzv-endpoint "
                "etcd://HOST",
                self._url.cluster,
            )
        if not (host or os.environ.get("ASYNCRDZV_PASSWORD")):
            log.warning("this host's etcd has no password. %s", OPEN_TO_ALL)
        return etcd

    async def _as_guest(self, work: Callable[[], Awaitable[None]]) -> None:
        try:
            async with guests.present(self._url):
                await work()
        except EtcdConnectionError:
            raise HostFailedError(
                f"no launcher serves the job's etcd at {self._url.cluster}; check that one runs "
                "on that host, and that this host reaches the port"
            ) from None

    async def _as_server(self, work: Callable[[], Awaitable[None]], url: str) -> None:
        arrivals, error = Deadline(_ARRIVAL_SECONDS), None
        try:
            await work()
        except Exception as caught:
            error = first_error(caught)
        is_over = isinstance(error, JobFailedError) or not (error or self._stop.signal)
        if not isinstance(error, UnhealthyError) or self._options.nnodes[1] == 1:
            arrivals = Deadline(0)
        why = f" ({str(error).splitlines()[0]})" if error and str(error) else ""
        await first_of(lambda: self._stay(url, arrivals, is_over, why), self._stop.repeated.wait)
        if error:
            raise error

    async def _stay(self, url: str, arrivals: Deadline, is_over: bool, why: str) -> None:
        """Wait until no other host needs etcd."""
        quiet: Deadline | None = Deadline(_QUIET_SECONDS)
        with contextlib.suppress(RendezvousError):
            while (needed := await self._is_needed(url, is_over)) or not arrivals.passed:
                arrivals = Deadline(0) if needed or self._stop.signal else arrivals
                if quiet and quiet.passed:
                    quiet = None
                    log.warning(
                        "this host trains no more%s, and serves etcd until the other hosts have "
                        "gone; a second signal ends that",
                        why,
                    )
                await anyio.sleep(_POLL_SECONDS if quiet else 5 * _POLL_SECONDS)

    async def _is_needed(self, url: str, is_over: bool) -> bool:
        status = await Job(url, self._run_id).status()
        # torchrun's agents are members and no guests. This host's dead workers may be too.
        has_agents = not self._options.in_process and bool(status.nodes or status.spares)
        if is_over:
            # Hosts that are in their next command wait for that of this host, under any id.
            others = [
                await job.status() for job in await list_jobs(url) if job.run_id != self._run_id
            ]
            if any(each.nodes for each in others):
                return True
            if _lacks_nodes(status) or (not has_agents and any(map(_lacks_nodes, others))):
                return False
        return has_agents or await bridge.call(guests.count(parse_url(url))) > 0


def _lacks_nodes(status: Status) -> bool:
    return status.state == "forming" and len(status.spares) < status.min_nodes


async def _keep_running(etcd: LocalEtcd) -> None:
    """Restart etcd whenever it ends. Slurm's SIGTERM reaches it too, before the last save."""
    process = handle_of(etcd.members[0])
    while True:
        await anyio.sleep(_POLL_SECONDS)
        if process.is_ending():
            log.info("this host's etcd has ended, and is restarted")
            try:
                await anyio.to_thread.run_sync(process.restart)
            except RendezvousError as error:  # The workers can train on without it.
                log.warning("cannot restart this host's etcd, and will try again: %s", error)
                await anyio.sleep(_RETRY_SECONDS)


def _loopback(shared: SharedEtcd) -> str | None:
    """The address to listen on, if the endpoint's is one that no other machine could use."""
    with contextlib.suppress(ValueError):
        address = ipaddress.ip_address("127.0.0.1" if shared.host == "localhost" else shared.host)
        return str(address) if address.is_loopback else None
    return None


async def _is_this_machine(host: str) -> bool | None:
    """`None` if the name does not resolve."""
    # On Kubernetes, a pod's name is the first part of the names of its services.
    if socket.gethostname().lower() in (host, host.partition(".")[0]):
        return True
    try:
        found = await anyio.getaddrinfo(host, None, type=socket.SOCK_STREAM)
    except OSError:
        return None
    own = {entry.address for entries in psutil.net_if_addrs().values() for entry in entries}
    addresses = (ipaddress.ip_address(info[4][0]) for info in found)
    return any(each.is_loopback or each.is_unspecified or str(each) in own for each in addresses)

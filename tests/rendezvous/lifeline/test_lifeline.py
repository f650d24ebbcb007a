import asyncio
import contextlib
import errno
import math
import socket

import pytest

from asyncrdzv._protocol.records import RosterEntry
from asyncrdzv._rendezvous.lifeline import listener as listener_module
from asyncrdzv._rendezvous.lifeline import sockets
from asyncrdzv._rendezvous.lifeline.line import Line, LineState
from asyncrdzv._rendezvous.lifeline.listener import _MOST_CALLERS, Listener
from asyncrdzv._runtime import Tasks, bridge, handle_of
from tests.support import form, logged, nobody_listening, node, start, waiting

HELLO = b"asyncrdzv 0000000000000007\n"


async def dies(seat, **options):
    """True once a line calls the node dead, and false once it has given up."""
    verdict = asyncio.get_running_loop().create_future()

    class Observed(Line):
        def close(self):
            super().close()
            self._loop.call_soon(self.note_silence)

        def note_silence(self):
            if not (verdict.done() or self._socket or self._timer):
                verdict.set_result(False)

    def note(state):
        if state is LineState.DEAD:
            verdict.set_result(True)

    with contextlib.closing(Observed(seat, note, Tasks(None), **options)):
        return await verdict


@contextlib.asynccontextmanager
async def scripted(*answers):
    """A listener that gives each caller the next answer and hangs up; `None` is silence."""
    script, held = iter(answers), []

    def serve(reader, writer):
        answer = next(script, None)
        held.append(writer)
        if answer is not None:
            writer.write(answer)
            writer.close()

    server = await asyncio.start_server(serve, "127.0.0.1", 0)
    yield RosterEntry("n", 7, f"127.0.0.1:{server.sockets[0].getsockname()[1]}")
    server.close()
    for writer in held:
        writer.close()


async def test_a_node_that_was_never_reachable_is_not_called_dead():
    with nobody_listening() as address:
        assert not await dies(RosterEntry("n", 7, address))
    async with scripted(HELLO.replace(b"7", b"8")) as seat:
        assert not await dies(seat)


@pytest.mark.parametrize(
    "address", ["localhost:{}", "127.0.0.1:{}0000", "127.0.0.1:x{}", "{}", "::1%\0:{}"]
)
async def test_an_address_that_is_not_numeric_is_not_dialled(address):
    async with scripted(HELLO, HELLO.replace(b"7", b"8")) as seat:
        port = seat.lifeline.rpartition(":")[2]
        assert not await dies(seat._replace(lifeline=address.format(port)))


async def test_another_node_on_the_port_proves_a_death():
    async with scripted(HELLO, b"", HELLO.replace(b"7", b"8")) as seat:
        assert await dies(seat)


@pytest.mark.parametrize("then", [[None], [HELLO, HELLO], [b"SSH-2.0-something else entirely\n"]])
async def test_a_cut_followed_by_silence_or_noise_proves_nothing(then):
    async with scripted(HELLO, *then) as seat:
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(dies(seat), 0.3)


@pytest.mark.parametrize("code", [errno.ETIMEDOUT, errno.EHOSTUNREACH, errno.ECONNRESET])
@pytest.mark.parametrize("step", ["connect", "recv"])
async def test_a_link_that_loses_packets_proves_nothing(monkeypatch, step, code):
    """The first three calls after the cut fail as the kernel fails them; the next is answered."""

    def fail(*_):
        raise OSError(code, "lost")

    lossy = type("Lossy", (socket.socket,), {step: fail})
    kinds = iter([socket.socket, lossy, lossy, lossy, socket.socket])
    monkeypatch.setattr(sockets, "create", lambda host: sockets.adopt(next(kinds)()))
    unheard = [HELLO] * (3 if step == "recv" else 0)
    async with scripted(HELLO, *unheard, HELLO + b".") as seat:
        assert not await dies(seat)
    assert next(kinds, None) is None


async def test_a_clean_close_is_no_death():
    async with scripted(HELLO + b".") as seat:
        assert not await dies(seat)


async def test_strangers_get_a_greeting_and_little_else(monkeypatch):
    monkeypatch.setattr(listener_module, "_MAKE_WAY_SECONDS", math.inf)
    listener = Listener("127.0.0.1", 0, 7, Tasks(None))
    host, port = listener.address.split(":")
    reader, writer = await asyncio.open_connection(host, port)
    assert await reader.readline() == HELLO
    writer.write(b"revoke everything")
    with contextlib.suppress(ConnectionError):
        assert await reader.read() == b""
    crowd = [await asyncio.open_connection(host, port) for _ in range(_MOST_CALLERS + 5)]
    assert await crowd[-1][0].read() == HELLO
    assert await crowd[0][0].read() == HELLO  # The oldest has made way, for the first too many.
    held = [caller.getpeername() for caller in listener._callers]
    assert held == [each.get_extra_info("sockname") for _, each in crowd[1 : _MOST_CALLERS + 1]]
    listener.close(clean=False)
    for _, each in [*crowd, (reader, writer)]:
        each.close()


async def test_a_port_in_use_costs_only_the_lifeline(url):
    with socket.create_server(("127.0.0.1", 0)) as taken, logged("no lifeline") as warning:
        assert (await node(url, "a", lifeline=taken.getsockname()[1]).join()).rank == 0
        assert "Address already in use" in await warning


@pytest.mark.parametrize(
    ("host", "listens_on"),
    [
        ("127.0.0.2", "127.0.0.2"),
        *((each, "127.0.0.1") for each in ("0.0.0.0", "::", "gpu-7", "a\0b")),
    ],
)
async def test_it_listens_on_the_given_address_or_else_on_the_route_to_etcd(url, host, listens_on):
    _, (membership,) = await form(url, "a", host=host)
    assert handle_of(membership).roster[0].lifeline.rpartition(":")[0] == listens_on


async def test_a_chosen_port_and_no_lifeline(url):
    with socket.socket() as reserved:
        reserved.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        reserved.bind(("127.0.0.1", 0))
        port = reserved.getsockname()[1]
        _, (chosen,) = await form(url, "a", lifeline=port)
    _, (without,) = await form(url, "a", run_id="other", lifeline=False)
    assert [handle_of(m).roster[0].lifeline for m in (chosen, without)] == [f"127.0.0.1:{port}", ""]


async def test_a_spare_stops_calling_a_listener_that_is_full():
    async with scripted(*[HELLO] * 50) as seat:
        assert not await dies(seat, insists=False)


async def test_spares_do_not_insist_and_ranks_do(url):
    (a, _), _ = await form(url, "ab")
    spare = node(url, "s", 2)
    joining = await start(spare.join())
    await waiting(url, "s")

    async def insists(each):
        local = handle_of(each)._node
        await local._phase_changed.until(lambda: local.phase.name in ("WORKING", "SPARE"))
        return {node._insists for node in local._registration._lifeline._watched.values()}

    assert [await bridge.call(insists(each)) for each in (a, spare)] == [{True}, {False}]
    joining.cancel()


async def test_a_listener_takes_heartbeats_and_nothing_else():
    listener = Listener("127.0.0.1", 0, 7, Tasks(None))
    reader, writer = await asyncio.open_connection(*listener.address.split(":"))
    writer.write(b"???")
    assert await reader.readline() == HELLO
    with pytest.raises(TimeoutError):
        await asyncio.wait_for(reader.read(), 0.1)
    writer.write(b"?!")
    assert await reader.read() == b""
    listener.close(clean=False)
    writer.close()

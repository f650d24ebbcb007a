import asyncio
import contextlib
import socket

import pytest

from asyncrdzv._protocol.records import Seat
from asyncrdzv._rendezvous.lifeline import _MOST_CALLERS, Listener, _dies
from tests.support import form, logged, nobody_listening, node

HELLO = b"asyncrdzv 0000000000000007\n"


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
    yield Seat("n", 7, f"127.0.0.1:{server.sockets[0].getsockname()[1]}")
    server.close()
    for writer in held:
        writer.close()


async def test_a_node_that_was_never_reachable_is_not_called_dead():
    with nobody_listening() as address:
        assert not await _dies(Seat("n", 7, address))
    async with scripted(HELLO.replace(b"7", b"8")) as seat:
        assert not await _dies(seat)


async def test_another_node_on_the_port_proves_a_death():
    async with scripted(HELLO, b"", HELLO.replace(b"7", b"8")) as seat:
        assert await _dies(seat)


@pytest.mark.parametrize("then", [[None], [HELLO, HELLO], [b"SSH-2.0-something else entirely\n"]])
async def test_a_cut_followed_by_silence_or_noise_proves_nothing(then):
    async with scripted(HELLO, *then) as seat:
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(_dies(seat), 0.3)


async def test_a_farewell_is_no_death():
    async with scripted(HELLO + b".") as seat:
        assert not await _dies(seat)


async def test_strangers_get_a_greeting_and_little_else():
    listener = Listener("127.0.0.1", 0, 7)
    host, port = listener.address.split(":")
    reader, writer = await asyncio.open_connection(host, port)
    assert await reader.readline() == HELLO
    writer.write(b"revoke everything")
    with contextlib.suppress(ConnectionError):
        assert await reader.read() == b""
    crowd = [await asyncio.open_connection(host, port) for _ in range(_MOST_CALLERS + 5)]
    assert await crowd[-1][0].read() == HELLO
    assert len(listener._callers) == _MOST_CALLERS
    listener.close(farewell=False)
    for _, each in [*crowd, (reader, writer)]:
        each.close()


async def test_a_port_in_use_costs_only_the_lifeline(url):
    with socket.create_server(("127.0.0.1", 0)) as taken, logged("no lifeline") as warning:
        assert (await node(url, "a", lifeline=taken.getsockname()[1]).join()).rank == 0
        assert "Address already in use" in await warning


async def test_a_chosen_port_and_no_lifeline(url):
    with socket.socket() as reserved:
        reserved.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        reserved.bind(("127.0.0.1", 0))
        port = reserved.getsockname()[1]
        _, (chosen,) = await form(url, "a", lifeline=port)
    _, (without,) = await form(url, "a", run_id="other", lifeline=False)
    assert [m._tenure.me.lifeline for m in (chosen, without)] == [f"127.0.0.1:{port}", ""]

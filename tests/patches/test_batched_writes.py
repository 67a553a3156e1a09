"""What the API server writes in one pass of its loop leaves together, and whole."""

import asyncio
import contextlib
import socket
from unittest import mock

import aiohttp
import pytest
import uvicorn
import uvloop
from vllm.entrypoints.launchers.utils.batched_writes import BatchedWriteProtocol

writes = []


class Recorded(BatchedWriteProtocol):
    def connection_made(self, transport):
        spy = mock.Mock(wraps=transport)
        spy.write = lambda data: writes.append(data) or transport.write(data)
        super().connection_made(spy)


@contextlib.asynccontextmanager
async def session_with(app):
    writes.clear()
    config = uvicorn.Config(app, http=Recorded, lifespan="off", log_config=None)
    config.load()
    server = uvicorn.Server(config)
    server.lifespan = config.lifespan_class(config)
    with socket.create_server(("127.0.0.1", 0)) as listener:
        url = f"http://127.0.0.1:{listener.getsockname()[1]}"
        await server.startup([listener])
        async with aiohttp.ClientSession(url) as session:
            yield session
        await server.shutdown()


def streaming(passes):
    """An app that sends each list of bodies in a pass of its own."""

    async def app(scope, receive, send):
        await send(dict(type="http.response.start", status=200))
        for bodies in passes:
            await asyncio.sleep(0)
            for body in bodies:
                await send(dict(type="http.response.body", body=body, more_body=True))
        await send(dict(type="http.response.body"))

    return app


@pytest.mark.parametrize("connection", ["keep-alive", "close"])
def test_a_pass_is_one_write(connection):
    async def read():
        async with session_with(streaming([[b"a", b"b"], [b"c"]])) as session:
            reply = await session.get("/", headers={"Connection": connection})
            return await reply.read()

    assert uvloop.run(read()) == b"abc"
    assert writes[1:] == [b"1\r\na\r\n1\r\nb\r\n", b"1\r\nc\r\n0\r\n\r\n"]


@pytest.mark.parametrize("leaves", [False, True])
def test_a_client_that_does_not_read_holds_the_app_back(leaves, caplog):
    passes = iter([[bytes(2**20)]] * 64)

    async def read():
        async with session_with(streaming(passes)) as session:
            reply = await session.get("/")
            for _ in range(500):
                await asyncio.sleep(0)
            assert passes.__length_hint__() > 16
            if leaves:
                reply.close()
            else:
                assert len(await reply.read()) == 64 * 2**20

    uvloop.run(read())
    assert not [record for record in caplog.records if record.levelname == "ERROR"]


def test_a_websocket_writes_directly():
    async def app(scope, receive, send):
        await receive()
        await send(dict(type="websocket.accept"))
        await send(dict(type="websocket.send", text=(await receive())["text"]))
        await send(dict(type="websocket.close", code=4000))

    async def talk():
        async with session_with(app) as session, session.ws_connect("/") as peer:
            await peer.send_str("🌧")
            return [(await peer.receive()).data for _ in range(2)]

    assert uvloop.run(talk()) == ["🌧", 4000]

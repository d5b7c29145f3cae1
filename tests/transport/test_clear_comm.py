"""``encryption=False``: who gets a connection, and what crosses it."""

import asyncio
import ssl
from contextlib import asynccontextmanager
from importlib.metadata import entry_points

import pytest
from distributed import Security
from distributed.comm import connect, listen, parse_address
from distributed.comm.registry import get_backend

from dask_oarnight.transport import clear_comm, tls

SCHEME = f"{tls.CLEAR_PROTOCOL}://"


@pytest.fixture
def credentials(tmp_path):
    clear_comm.register()

    def make(name, **options):
        pem = tmp_path / name
        if not pem.exists():
            pem.write_text(tls.new_certificate(name))
        return Security(tls_ca_file=str(pem), tls_worker_cert=str(pem), **options)

    return make


@asynccontextmanager
async def echoing(security):
    """Yields the address, and the messages that were heard."""
    heard = []

    async def echo(comm):
        heard.append(await comm.read())
        await comm.write(heard[-1])
        await comm.close()

    async with listen(f"{SCHEME}127.0.0.1", echo, **security.get_listen_args("worker")) as listener:
        yield listener.contact_address, heard


async def ask(address, message, **arguments):
    """One try: Dask's ``connect`` would repeat a refused one until its timeout."""
    scheme, location = parse_address(address)
    comm = await get_backend(scheme).get_connector().connect(location, **arguments)
    await comm.write(comm.handshake_info())
    await comm.read()
    await comm.write(message)
    answer = await comm.read()
    await comm.close()
    return answer


@pytest.mark.parametrize("version", [ssl.TLSVersion.TLSv1_2, ssl.TLSVersion.TLSv1_3])
def test_peers_with_the_certificate_talk_over_a_plain_socket(credentials, version):
    own = credentials("own", tls_max_version=version)

    async def talk():
        async with echoing(own) as (address, _):
            comm = await connect(address, **own.get_connection_args("worker"))
            assert not isinstance(comm.stream.socket, ssl.SSLSocket)
            await comm.write(block := bytes(range(256)) * 2**14)
            assert await comm.read() == block
            await comm.close()

    asyncio.run(talk())


@pytest.mark.parametrize("caller", ["another certificate", "no certificate", "plain TCP"])
def test_a_caller_without_the_certificate_is_not_heard(credentials, caller, caplog):
    context = credentials("other").get_connection_args("worker")["ssl_context"]
    if caller == "no certificate":
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        context.check_hostname = False

    async def call():
        async with echoing(credentials("own")) as (address, heard):
            # The caller has no doubts, so that the refusal is the listener's.
            context.load_verify_locations(credentials("own").tls_ca_file)
            target = address.replace(SCHEME, "tcp://") if caller == "plain TCP" else address
            with pytest.raises(OSError, match=r"(?i)alert|closed|reset|pipe|EOF"):
                await ask(target, "hello", ssl_context=context)
            assert not heard

    asyncio.run(call())
    assert "did not prove itself" in caplog.text


def test_a_listener_without_the_certificate_is_told_nothing(credentials):
    async def call():
        async with echoing(credentials("other")) as (address, heard):
            with pytest.raises(OSError, match="does not show this run's certificate"):
                await connect(address, **credentials("own").get_connection_args("worker"))
            assert not heard

    asyncio.run(call())


def test_a_handshake_that_is_relayed_from_another_port_is_refused(credentials, monkeypatch):
    own = credentials("own")

    async def pump(source, sink):
        try:
            while chunk := await source.read(2**16):
                sink.write(chunk)
        finally:
            sink.close()

    async def call_through_a_relay():
        async with echoing(own) as (address, _):

            async def relay(reader, writer):
                far_reader, far_writer = await asyncio.open_connection(*address[len(SCHEME) :].split(":"))
                await asyncio.gather(
                    pump(reader, far_writer), pump(far_reader, writer), return_exceptions=True
                )

            async with await asyncio.start_server(relay, "127.0.0.1", 0) as server:
                port = server.sockets[0].getsockname()[1]
                return await ask(f"{SCHEME}127.0.0.1:{port}", "hello", **own.get_connection_args("worker"))

    with pytest.raises(OSError, match=r"(?i)unrecognized.name"):
        asyncio.run(call_through_a_relay())
    # It is this guard that refuses, and not a fault of the relay.
    monkeypatch.setattr(clear_comm, "_refuse_relays", lambda *_: None)
    assert asyncio.run(call_through_a_relay()) == "hello"


def test_no_side_goes_without_a_certificate(credentials):
    with pytest.raises(TypeError, match="needs the run's certificate"):
        listen(f"{SCHEME}127.0.0.1", print)
    with pytest.raises(TypeError, match=r"Run\.connect"):
        asyncio.run(connect(f"{SCHEME}127.0.0.1:1"))


def test_a_silent_caller_is_dropped_when_the_listener_stops(credentials):
    own = credentials("own")

    async def stay_silent():
        async with echoing(own) as (address, _):
            reader, writer = await asyncio.open_connection(*address[len(SCHEME) :].split(":"))
            assert await ask(address, "hello", **own.get_connection_args("worker")) == "hello"
        assert await reader.read() == b""
        writer.close()

    asyncio.run(stay_silent())


def test_dasks_commands_find_the_back_end(credentials):
    (entry,) = entry_points(group="distributed.comm.backends", name=tls.CLEAR_PROTOCOL)
    assert isinstance(get_backend(tls.CLEAR_PROTOCOL), entry.load())

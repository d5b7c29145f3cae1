"""The guard against OpenSSL's shared error queue: on the real fault where it exists, and on a model anywhere."""

import socket
import ssl
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from types import SimpleNamespace

import pytest
from distributed import Security

from dask_oarnight.transport.openssl import isolate_socket_errors


@pytest.fixture(autouse=True)
def unguarded(monkeypatch):
    monkeypatch.setattr(ssl.SSLContext, "sslsocket_class", ssl.SSLSocket)


def error_of_an_idle_read_after_a_broken_pipe_elsewhere():
    security = Security.temporary()
    serving = security.get_listen_args("scheduler")["ssl_context"]
    calling = security.get_connection_args("client")["ssl_context"]

    with ExitStack() as stack, ThreadPoolExecutor(1) as pool:

        def connect():
            near, far = socket.socketpair()
            accepted = pool.submit(serving.wrap_socket, far, server_side=True)
            near, far = stack.enter_context(calling.wrap_socket(near)), stack.enter_context(accepted.result())
            # The first read takes in the session tickets, which would empty the queue.
            far.send(b"1")
            assert near.recv(1) == b"1"
            return near, far

        (broken, gone), (healthy, peer) = connect(), connect()
        gone.close()
        with pytest.raises(OSError):  # noqa: PT011 - which one depends on OpenSSL
            broken.send(b"lost")

        healthy.setblocking(False)
        with pytest.raises((ssl.SSLWantReadError, ConnectionError)) as raised:
            healthy.recv(5)
        if raised.type is ssl.SSLWantReadError:
            peer.send(b"hello")
            assert healthy.recv(5) == b"hello"
        return raised.type


def test_a_broken_pipe_on_one_socket_is_not_blamed_on_another():
    if error_of_an_idle_read_after_a_broken_pipe_elsewhere() is ssl.SSLWantReadError:
        pytest.skip(f"This Python, with {ssl.OPENSSL_VERSION}, lacks the fault.")
    isolate_socket_errors()
    assert error_of_an_idle_read_after_a_broken_pipe_elsewhere() is ssl.SSLWantReadError


@pytest.mark.parametrize(("method", "argument"), [("recv", 5), ("send", b"hello"), ("do_handshake", False)])
def test_a_socket_raises_only_its_own_errors_and_leaves_none_behind(monkeypatch, method, argument):
    queue, calls = [], []

    def refuse_cipher(*_):
        queue.clear()
        raise ssl.SSLError

    def call(is_broken):
        def operation(*_):
            if is_broken:
                queue.append(BrokenPipeError())
            if queue:
                raise queue[0]
            calls.append(method)

        near, far = socket.socketpair()
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        with far, context.wrap_socket(near, server_hostname="peer", do_handshake_on_connect=False) as wrapped:
            wrapped._sslobj = SimpleNamespace(read=operation, write=operation, do_handshake=operation)
            getattr(wrapped, method)(argument)

    monkeypatch.setattr(ssl, "OPENSSL_VERSION_INFO", (3, 5, 0, 0, 0))
    monkeypatch.setattr(ssl.SSLContext, "set_ciphers", refuse_cipher)
    isolate_socket_errors()

    queue.append(ConnectionResetError("another socket's"))
    call(is_broken=False)
    assert calls == [method]
    with pytest.raises(BrokenPipeError):
        call(is_broken=True)
    assert not queue

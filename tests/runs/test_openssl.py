"""Debian 12's OpenSSL 3.0 lacks the fault: run this with conda-forge's Python to see it guarded."""

import socket
import ssl
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import pytest
from distributed import Security

from dask_oarnight.runs.openssl import IsolatedSocket


def test_a_broken_pipe_on_one_socket_is_not_blamed_on_another():
    security = Security.temporary()
    serving = security.get_listen_args("scheduler")["ssl_context"]
    calling = security.get_connection_args("client")["ssl_context"]
    calling.sslsocket_class = IsolatedSocket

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
        with pytest.raises(ssl.SSLWantReadError):
            healthy.recv(5)
        peer.send(b"hello")
        assert healthy.recv(5) == b"hello"

"""Works around CPython's gh-148594, which closes healthy Dask connections under a recent OpenSSL, such as conda's.

A broken pipe on one TLS socket stays in OpenSSL's error queue, and the next read of any other
socket in that thread is blamed for it.
"""

import ssl
from collections.abc import Callable
from contextlib import suppress
from functools import wraps
from typing import Any


def _empty_error_queue() -> None:
    """Python has no call for this, but does it after refusing a cipher."""
    with suppress(ssl.SSLError):
        ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT).set_ciphers("no such cipher")


def _isolated(method: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(method)
    def call(*args: Any, **keywords: Any) -> Any:
        try:
            return method(*args, **keywords)
        except ConnectionError:
            _empty_error_queue()
        # If the error was this socket's own, it comes again.
        try:
            return method(*args, **keywords)
        except ConnectionError:
            _empty_error_queue()
            raise

    return call


class IsolatedSocket(ssl.SSLSocket):
    """A TLS socket that is not misled by errors which others left in OpenSSL's queue."""

    read = _isolated(ssl.SSLSocket.read)
    send = _isolated(ssl.SSLSocket.send)
    do_handshake = _isolated(ssl.SSLSocket.do_handshake)
    unwrap = _isolated(ssl.SSLSocket.unwrap)


def isolate_socket_errors() -> None:
    """For the whole process, because Dask makes its own TLS contexts."""
    if ssl.OPENSSL_VERSION_INFO >= (3, 1) and ssl.SSLContext.sslsocket_class is ssl.SSLSocket:
        ssl.SSLContext.sslsocket_class = IsolatedSocket

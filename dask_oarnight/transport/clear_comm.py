"""Dask's comm back end for ``encryption=False``: a mutual TLS handshake, TLS's own closure, then plain TCP."""

import asyncio
import hashlib
import logging
import socket
import ssl
from collections.abc import Awaitable, Callable
from typing import Any

import dask.config
from distributed.comm import Comm, CommClosedError
from distributed.comm.addressing import parse_host_port, unparse_host_port
from distributed.comm.core import BaseListener, Connector, FatalCommClosedError
from distributed.comm.registry import backends
from distributed.comm.tcp import TCP, TCPBackend
from distributed.comm.utils import ensure_concrete_host
from distributed.system import MEMORY_LIMIT
from tornado import netutil
from tornado.iostream import IOStream

from dask_oarnight.transport.tls import CLEAR_PROTOCOL

logger = logging.getLogger("dask_oarnight.comm")


def _address(endpoint: tuple[Any, ...]) -> str:
    return f"{CLEAR_PROTOCOL}://{unparse_host_port(*endpoint[:2])}"


def _connection_name(caller: tuple[Any, ...], listener: tuple[Any, ...]) -> str:
    """Sent as TLS's server name, which ties the handshake to this one connection.

    Else another user could listen on a dead worker's port, relay a caller's handshake, and keep the line.
    """
    return hashlib.sha256(f"{_address(caller)} {_address(listener)}".encode()).hexdigest()[:48]


def _refuse_relays(connection: Any, name: str | None, _: object) -> int | None:
    is_direct = name == _connection_name(connection.getpeername(), connection.getsockname())
    return None if is_direct else ssl.ALERT_DESCRIPTION_UNRECOGNIZED_NAME


def _context(arguments: dict[str, Any]) -> ssl.SSLContext:
    context = arguments.get("ssl_context")
    if not isinstance(context, ssl.SSLContext) or context.verify_mode != ssl.CERT_REQUIRED:
        raise TypeError(f"{CLEAR_PROTOCOL}:// needs the run's certificate. Connect with Run.connect().")
    return context


async def _complete(step: Callable[[], object], descriptor: int) -> None:
    """Repeat a step of TLS each time that its socket is ready, until it is done."""
    loop, ready = asyncio.get_running_loop(), asyncio.Event()
    while True:
        try:
            step()
            return
        except ssl.SSLWantReadError:
            loop.add_reader(descriptor, ready.set)
        except ssl.SSLWantWriteError:
            loop.add_writer(descriptor, ready.set)
        try:
            await ready.wait()
        finally:
            ready.clear()
            loop.remove_reader(descriptor)
            loop.remove_writer(descriptor)


async def _authenticate(plain: socket.socket, context: ssl.SSLContext, name: str | None) -> None:
    """The caller gives a ``name``. Each side waits for the other's closure, and so learns of a refusal."""
    plain.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    with context.wrap_socket(
        plain.dup(), server_side=name is None, server_hostname=name, do_handshake_on_connect=False
    ) as secured:
        await _complete(secured.do_handshake, secured.fileno())
        await _complete(secured.unwrap, secured.fileno())


async def _open(
    plain: socket.socket, context: ssl.SSLContext, deserialize: bool, target: tuple[str, int] | None = None
) -> Comm:
    """Call ``target``, or answer a call. The socket is closed unless the peer proves itself."""
    try:
        plain.setblocking(False)
        if target:
            await asyncio.get_running_loop().sock_connect(plain, target)
        here, there = plain.getsockname(), plain.getpeername()
        await _authenticate(plain, context, _connection_name(here, there) if target else None)
    except BaseException:
        plain.close()
        raise
    stream = IOStream(plain, max_buffer_size=MEMORY_LIMIT // 2)
    return TCP(stream, _address(here), _address(target or there), deserialize)


class _Connector(Connector):
    async def connect(self, address: str, deserialize: bool = True, **arguments: Any) -> Comm:
        context, (host, port) = _context(arguments), parse_host_port(address)
        plain = socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET)
        try:
            return await _open(plain, context, deserialize, (host, port))
        except ssl.SSLCertVerificationError as error:
            raise FatalCommClosedError(f"{address} does not show this run's certificate.") from error


class _Listener(BaseListener):
    # A worker asks for it.
    prefix = f"{CLEAR_PROTOCOL}://"

    def __init__(
        self, address: str, serve: Callable[[Comm], Awaitable[None]], deserialize: bool, **arguments: Any
    ) -> None:
        super().__init__()
        self._context = _context(arguments)
        self._context.sni_callback = _refuse_relays
        self._host, self._port = parse_host_port(address, 0)
        self._serve, self._deserialize = serve, deserialize
        self._allows_offload = arguments.get("allow_offload", True)
        self._on_stop: list[Callable[[], object]] = []
        self._calls: set[asyncio.Task[None]] = set()
        self._unproven: set[asyncio.Task[Any] | None] = set()

    async def start(self) -> None:
        backlog = int(dask.config.get("distributed.comm.socket-backlog"))
        family = socket.AF_INET6 if ":" in self._host else socket.AF_INET
        listening = socket.create_server((self._host, self._port), family=family, backlog=backlog)
        listening.setblocking(False)
        self._host, self._port = listening.getsockname()[:2]
        self._on_stop = [netutil.add_accept_handler(listening, self._accept), listening.close]

    def stop(self) -> None:
        while self._on_stop:
            self._on_stop.pop(0)()
        for call in self._calls & self._unproven:
            call.cancel()

    def _accept(self, plain: socket.socket, caller: tuple[Any, ...]) -> None:
        call = asyncio.create_task(self._answer(plain, caller))
        for calls in (self._calls, self._unproven):
            calls.add(call)
            call.add_done_callback(calls.discard)

    async def _answer(self, plain: socket.socket, caller: tuple[Any, ...]) -> None:
        try:
            comm = await _open(plain, self._context, self._deserialize)
        except OSError as error:
            logger.warning("%s did not prove itself to %s: %s", _address(caller), self.listen_address, error)
            return
        self._unproven.discard(asyncio.current_task())
        comm.allow_offload = self._allows_offload
        try:
            await self.on_connection(comm)
        except CommClosedError:
            return
        await self._serve(comm)

    def get_host_port(self) -> tuple[str, int]:
        return self._host, self._port

    @property
    def listen_address(self) -> str:
        return _address((self._host, self._port))

    @property
    def contact_address(self) -> str:
        return _address((ensure_concrete_host(self._host), self._port))


class ClearBackend(TCPBackend):
    """Addresses are TCP's. A ``dask worker`` command finds this class by its entry point."""

    def get_connector(self) -> Connector:
        return _Connector()

    def get_listener(
        self, loc: str, handle_comm: Callable[[Comm], Awaitable[None]], deserialize: bool, **arguments: Any
    ) -> BaseListener:
        return _Listener(loc, handle_comm, deserialize, **arguments)


def register() -> None:
    """Spares this process a search through the entry points of every package."""
    backends[CLEAR_PROTOCOL] = ClearBackend()

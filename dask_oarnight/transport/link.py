"""The line from each process of a job to its supervisor: JSON messages, over TLS with the run's certificate.

Files would not do: NFS can hide a new one for a minute, and cannot tell that a node has been cut off.
"""

import asyncio
import socket
import ssl
import threading
from collections.abc import AsyncIterator, Iterator
from contextlib import suppress
from functools import cache
from pathlib import Path

from dask_oarnight import observer
from dask_oarnight.transport.messages import Answer, Message, decode

LONGEST_MESSAGE = 2**24
# The kernel probes a silent peer, so a loaded node is not taken for a dead one. It gives up in 30 s.
_KEEPALIVE = {"TCP_KEEPIDLE": 10, "TCP_KEEPINTVL": 5, "TCP_KEEPCNT": 4, "TCP_USER_TIMEOUT": 30_000}


@cache
def tls(certificate: Path, server: bool = False) -> ssl.SSLContext:
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER if server else ssl.PROTOCOL_TLS_CLIENT)
    context.check_hostname = False
    context.verify_mode = ssl.CERT_REQUIRED
    context.load_cert_chain(certificate)
    context.load_verify_locations(certificate)
    return context


class Link:
    """One end of a link, in an event loop."""

    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self.reader, self.writer = reader, writer
        connection = writer.get_extra_info("socket")
        with suppress(OSError, AttributeError):  # Only Linux has all of these options.
            connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
            for name, value in _KEEPALIVE.items():
                connection.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), value)

    @classmethod
    async def open(cls, address: tuple[str, int], certificate: Path) -> "Link":
        host, port = address
        return cls(*await asyncio.open_connection(host, port, ssl=tls(certificate), limit=LONGEST_MESSAGE))

    def send(self, message: Message) -> None:
        if not self.writer.is_closing():
            self.writer.write(message.encode())

    async def receive(self, expected: type[Answer] | None = None) -> Message | None:
        """The next message, or None once the peer is gone."""
        try:
            return decode(await self.reader.readline(), expected)
        except (OSError, ValueError):
            return None

    async def __aiter__(self) -> AsyncIterator[Message]:
        while message := await self.receive():
            yield message

    async def splice(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        """Carry raw bytes both ways between this link and another stream, until either ends."""

        async def pump(source: asyncio.StreamReader, sink: asyncio.StreamWriter) -> None:
            with suppress(OSError):  # A broken stream has ended too.
                while chunk := await source.read(2**16):
                    sink.write(chunk)
                    await sink.drain()
            sink.close()

        await asyncio.gather(pump(self.reader, writer), pump(reader, self.writer))


class BlockingLink:
    """For the user's processes, whose event loop, if they have one, is not ours."""

    def __init__(self, address: tuple[str, int], certificate: Path) -> None:
        connection = observer.hushed(socket.create_connection)(address, timeout=30)
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self._socket = tls(certificate).wrap_socket(connection)
        self._socket.settimeout(None)
        self._in_openssl = threading.Lock()

    def send(self, message: Message) -> None:
        with self._in_openssl:
            self._socket.sendall(message.encode())

    def receive_all(self, expected: type[Answer] | None = None) -> Iterator[Message]:
        with self._socket, self._socket.makefile("rb") as lines:
            while True:
                with self._in_openssl:
                    line = lines.readline()
                if not line:
                    return
                yield decode(line, expected)

    def hang_up(self) -> None:
        """From another thread. Once this returns, the link's own thread is out of OpenSSL for good."""
        with suppress(OSError):  # It is closed already.
            # The subclass's method would drop the TLS state that the other thread is using.
            socket.socket.shutdown(self._socket, socket.SHUT_RDWR)
        self._in_openssl.acquire()

"""TLS for the step stream. It works in memory, so that both kinds of `Io` can carry it."""

import socket
import ssl

from attnd._transport._io import Bytes, Io

_READ_BYTES = 256 << 10


class TlsSession:
    """Sends and receives as an `Io` does, on one socket."""

    def __init__(self, io: Io, context: ssl.SSLContext, server_name: str) -> None:
        self._io = io
        self._incoming, self._outgoing = ssl.MemoryBIO(), ssl.MemoryBIO()
        self._ssl = context.wrap_bio(self._incoming, self._outgoing, server_hostname=server_name)
        self._buffer = memoryview(bytearray(_READ_BYTES))

    async def shake_hands(self, link: socket.socket, deadline: float) -> None:
        while True:
            try:
                return self._ssl.do_handshake()
            except ssl.SSLWantReadError:
                await self._fill(link, deadline)

    async def send(self, link: socket.socket, parts: list[Bytes], deadline: float) -> None:
        self._ssl.write(b"".join(parts))  # Each write would be a record of its own.
        await self._io.send(link, [self._outgoing.read()], deadline)

    async def receive(self, link: socket.socket, into: memoryview, deadline: float) -> int:
        while True:
            try:
                return self._ssl.read(len(into), into)  # type: ignore[arg-type,return-value]
            except ssl.SSLWantReadError:
                await self._fill(link, deadline)
            except (ssl.SSLEOFError, ssl.SSLZeroReturnError):
                return 0

    async def _fill(self, link: socket.socket, deadline: float) -> None:
        if self._outgoing.pending:
            await self._io.send(link, [self._outgoing.read()], deadline)
        if count := await self._io.receive(link, self._buffer, deadline):
            self._incoming.write(self._buffer[:count])
        else:
            self._incoming.write_eof()

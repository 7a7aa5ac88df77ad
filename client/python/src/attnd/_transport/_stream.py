"""gRPC, spoken directly on a socket: one unary call after another, or one stream of steps.

grpcio hands each streamed message between threads, which costs several times a decode kernel. One
stream whose requests and responses alternate needs little of HTTP/2 (RFC 9113), so here a step is
one send and one receive on the calling thread, and tensors are sent from where they lie.
"""

import contextlib
import math
import os
import select
import socket
import struct
import time
from typing import NoReturn
from urllib.parse import unquote

import hpack
import numpy as np

from attnd import errors
from attnd._transport._io import Bytes, Carrier, Io, cut, end_turn, taking_turns
from attnd._transport._settings import Settings
from attnd._transport._target import host_and_port
from attnd._transport._tls import TlsSession

SERVICE = "/attnd.v1.Attnd/"

_PREFACE = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n"
# Frame types, flags and settings.
_DATA, _HEADERS, _RST_STREAM, _SETTINGS = 0, 1, 3, 4
_PING, _GOAWAY, _WINDOW_UPDATE, _CONTINUATION = 6, 7, 8, 9
_END_STREAM, _ACK, _END_HEADERS, _PADDED, _PRIORITY = 0x1, 0x1, 0x4, 0x8, 0x20
_ENABLE_PUSH, _INITIAL_WINDOW_SIZE, _MAX_FRAME_SIZE = 2, 4, 5
# The resets of a server that is there, and may take the call later.
_PASSING = {7: "REFUSED_STREAM", 8: "CANCEL", 11: "ENHANCE_YOUR_CALM"}

_FRAME = struct.Struct(">IBI")  # Length << 8 | type, flags, stream.
_SETTING = struct.Struct(">HI")
_MESSAGE = struct.Struct(">BI")  # Whether it is compressed, and its length.

_CONNECTION, _STREAM = 0, 1
_DEFAULT_WINDOW = 65535
_DEFAULT_FRAME = 16384
_OUR_WINDOW = 2**31 - 1
_OUR_FRAME = 1 << 20
_LAST_STREAM = 2**31 - 1
# How long sent bytes may go unacknowledged before a balanced call tries another server.
_UNACKNOWLEDGED_MS = 10_000


def _frame(kind: int, flags: int, stream: int, payload: Bytes) -> bytes:
    return _FRAME.pack(len(payload) << 8 | kind, flags, stream) + payload


def _window_update(stream: int, size: int) -> bytes:
    return _frame(_WINDOW_UPDATE, 0, stream, size.to_bytes(4))


def _opening() -> bytes:
    ours = {_ENABLE_PUSH: 0, _INITIAL_WINDOW_SIZE: _OUR_WINDOW, _MAX_FRAME_SIZE: _OUR_FRAME}
    return (
        _PREFACE
        + _frame(_SETTINGS, 0, _CONNECTION, b"".join(_SETTING.pack(*s) for s in ours.items()))
        + _window_update(_CONNECTION, _OUR_WINDOW - _DEFAULT_WINDOW)
    )


def _timeout(deadline: float) -> str:
    """As the header grpc-timeout has it, in at most eight digits."""
    seconds = max(deadline - time.monotonic(), 1e-3)
    return f"{math.ceil(seconds * 1e3)}m" if seconds < 1e4 else f"{math.ceil(seconds / 60)}M"


def _unpadded(flags: int, payload: memoryview) -> memoryview:
    return payload[1 : len(payload) - payload[0]] if flags & _PADDED else payload


class Stream:
    """A connection with one call at a time. It serves one caller, and is spent after any error."""

    def __init__(self, io: Carrier, link: socket.socket, settings: Settings) -> None:
        self._io = io
        self._link = link
        self._settings = settings
        self._scheme = "https" if isinstance(io, TlsSession) else "http"
        self._outbox = _opening()  # Leaves with the next send.
        self._inbox = np.empty(2 * _OUR_FRAME, np.uint8).data  # Its pages come as they are used.
        self._start = self._filled = 0  # The part of the inbox that is not handled yet.
        self._pieces: list[Bytes] = []  # Of the response so far.
        self._received = 0
        self._unacknowledged = [0, 0]
        self._decoder = hpack.Decoder()
        self._header_block = b""
        self._id = -1  # Of the current call's stream.
        self._greeted = self._going_away = self._ended = self._succeeded = False
        # What the server lets us send.
        self._frame_size = _DEFAULT_FRAME
        self._initial_window = _DEFAULT_WINDOW
        self._windows = [_DEFAULT_WINDOW, _DEFAULT_WINDOW]

    @staticmethod
    async def open(io: Io, settings: Settings, deadline: float) -> "Stream":
        stage = ""
        try:
            link = await io.connect(settings.address, deadline)
            if settings.among_several and hasattr(socket, "TCP_USER_TIMEOUT"):
                link.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, _UNACKNOWLEDGED_MS)
            if (tls := settings.secrets.tls()) is None:
                return Stream(io, link, settings)
            stage = "the handshake failed: "
            with contextlib.ExitStack() as on_failure:
                on_failure.enter_context(link)
                session = TlsSession(io, tls.context, host_and_port(settings.authority)[0])
                await session.shake_hands(link, deadline)
                on_failure.pop_all()
            return Stream(session, link, settings)
        except OSError as error:
            if time.monotonic() >= deadline:
                raise errors.DeadlineExceeded("no answer") from None
            raise errors.Unavailable(stage + (str(error) or "it does not answer")) from None

    def close(self) -> None:
        """Also cancels a call in progress, even if a forked process has the socket too."""
        with contextlib.suppress(OSError):
            if self._settings.pid == os.getpid():
                self._link.shutdown(socket.SHUT_RDWR)
        self._link.close()

    def __del__(self) -> None:
        self._link.close()

    def __reduce__(self) -> NoReturn:
        raise errors.Unsupported(
            "a connected client and its pools and weights cannot be copied or pickled: make a new "
            "client in each process"
        )

    def reusable(self) -> bool:
        """Whether it can take another call, as far as can be told without sending one."""
        poll = select.poll()
        poll.register(self._link, getattr(select, "POLLRDHUP", select.POLLHUP))
        return not (self._going_away or self._id == _LAST_STREAM or poll.poll(0))

    def begin(self, path: str, deadline: float | None = None) -> None:
        """Starts a call, whose headers leave with its first message."""
        headers = {
            ":method": "POST",
            ":scheme": self._scheme,
            ":path": path,
            ":authority": self._settings.authority,
            "content-type": "application/grpc",
            "te": "trailers",
            **({} if deadline is None else {"grpc-timeout": _timeout(deadline)}),
            **dict(self._settings.secrets.metadata()),
        }
        block = hpack.Encoder().encode([(*each, True) for each in headers.items()], huffman=False)
        self._id += 2
        self._outbox += _frame(_HEADERS, _END_HEADERS, self._id, block)
        self._windows[_STREAM], self._unacknowledged[_STREAM] = self._initial_window, 0
        self._ended = self._succeeded = False

    async def call(self, path: str, request: bytes, deadline: float) -> bytes:
        self.begin(path, deadline)
        return bytes(await self.exchange([request], deadline, last=True))

    async def exchange(self, parts: list[Bytes], deadline: float, last: bool = False) -> memoryview:
        """Sends the request that `parts` make up. The response is valid until the next one."""
        try:
            try:
                await self._send(parts, deadline, last)
            except (BrokenPipeError, ConnectionResetError) as error:
                if isinstance(error, errors.Error):
                    raise
                last = True  # The server may have said why before it closed the connection.
                self._outbox = b""
            if taking_turns.get():
                await end_turn()
            while last and not self._succeeded:
                await self._read(deadline)
            return await self._receive(deadline)
        except (OSError, hpack.HPACKError) as error:
            if isinstance(error, errors.Draining | errors.DeadlineExceeded):
                raise
            if time.monotonic() >= deadline:
                raise errors.DeadlineExceeded("no answer") from None
            if isinstance(error, errors.TurnedAway):
                raise
            stage = "" if self._greeted else "the handshake failed: "
            raise errors.Unavailable(f"{stage}{error}") from None

    async def _send(self, parts: list[Bytes], deadline: float, last: bool) -> None:
        size = sum(map(len, parts))
        parts = [_MESSAGE.pack(0, size), *parts]
        left = _MESSAGE.size + size
        while left:
            size = min(left, self._frame_size, *self._windows)
            if size <= 0:
                await self._read(deadline)
                continue
            left -= size
            self._windows[_CONNECTION] -= size
            self._windows[_STREAM] -= size
            payload, parts = cut(parts, size) if left else (parts, [])
            flags = _END_STREAM if last and not left else 0
            header = self._outbox + _FRAME.pack(size << 8 | _DATA, flags, self._id)
            self._outbox = b""
            await self._io.send(self._link, [header, *payload], deadline)

    async def _receive(self, deadline: float) -> memoryview:
        while (message := self._whole_message()) is None:
            await self._read(deadline)
        self._pieces, self._received = [], 0
        return message

    def _whole_message(self) -> memoryview | None:
        pieces = self._pieces
        if self._received < _MESSAGE.size:
            return None
        if len(pieces[0]) < _MESSAGE.size:
            pieces[:] = [b"".join(pieces)]
        if self._received < _MESSAGE.size + _MESSAGE.unpack_from(pieces[0])[1]:
            return None
        return memoryview(pieces[0] if len(pieces) == 1 else b"".join(pieces))[_MESSAGE.size :]

    async def _read(self, deadline: float) -> None:
        """Waits for more bytes, and handles the frames that are then whole."""
        if self._succeeded:
            raise errors.Unavailable("the server ended the call without its answer")
        if self._outbox:
            outbox, self._outbox = self._outbox, b""
            with contextlib.suppress(BrokenPipeError, ConnectionResetError):
                await self._io.send(self._link, [outbox], deadline)
        inbox, start, filled = self._inbox, self._start, self._filled
        if len(inbox) - start < _FRAME.size + _OUR_FRAME or not self._pieces:
            # Goes back to the inbox's start, where pieces of the response may lie.
            self._pieces[:] = map(bytes, self._pieces)
            if 0 < start < filled:
                inbox[: filled - start] = inbox[start:filled]
            start, filled = 0, filled - start
        count = await self._io.receive(self._link, inbox[filled:], deadline)
        if not count:
            raise errors.Unavailable("the connection was closed")
        filled += count
        while filled - start >= _FRAME.size:
            head, flags, stream = _FRAME.unpack_from(inbox, start)
            if head >> 8 > _OUR_FRAME:
                raise errors.Unavailable("the peer does not speak HTTP/2")
            end = start + _FRAME.size + (head >> 8)
            if end > filled:
                break
            self._handle(head & 0xFF, flags, stream, inbox[start + _FRAME.size : end])
            start = end
        self._start, self._filled = start, filled

    def _handle(self, kind: int, flags: int, stream: int, payload: memoryview) -> None:
        if stream not in (_CONNECTION, self._id) or (stream and self._succeeded):
            return  # It is about a call that has ended.
        if kind == _DATA:
            self._pieces.append(piece := _unpadded(flags, payload))
            self._received += len(piece)
            for index, number in enumerate((_CONNECTION, self._id)):
                self._unacknowledged[index] += len(payload)
                if self._unacknowledged[index] > _OUR_WINDOW // 2:
                    self._outbox += _window_update(number, self._unacknowledged[index])
                    self._unacknowledged[index] = 0
        elif kind == _WINDOW_UPDATE:
            self._windows[_STREAM if stream else _CONNECTION] += int.from_bytes(payload)
        elif kind == _PING and not flags & _ACK:
            self._outbox += _frame(_PING, _ACK, _CONNECTION, payload)
        elif kind == _SETTINGS and not flags & _ACK:
            self._apply(payload)
        elif kind in (_HEADERS, _CONTINUATION):
            self._take_headers(flags, payload)
        elif kind == _RST_STREAM:
            if (code := int.from_bytes(payload)) in _PASSING:
                raise errors.TurnedAway(f"the stream was reset with {_PASSING[code]}")
            raise errors.Unavailable(f"the stream was reset with code {code}")
        elif kind == _GOAWAY:
            self._going_away = True
            if int.from_bytes(payload[:4]) < self._id:
                raise errors.TurnedAway("the connection takes no more calls")

    def _apply(self, settings: memoryview) -> None:
        self._greeted = True
        for name, value in _SETTING.iter_unpack(settings):
            if name == _MAX_FRAME_SIZE:
                self._frame_size = value
            elif name == _INITIAL_WINDOW_SIZE:
                self._windows[_STREAM] += value - self._initial_window
                self._initial_window = value
        self._outbox += _frame(_SETTINGS, _ACK, _CONNECTION, b"")

    def _take_headers(self, flags: int, payload: memoryview) -> None:
        self._header_block += _unpadded(flags, payload)[5 if flags & _PRIORITY else 0 :]
        self._ended |= bool(flags & _END_STREAM)
        if not flags & _END_HEADERS:
            return
        block, self._header_block = self._header_block, b""
        headers = {name: value for name, value in self._decoder.decode(block, raw=True)}
        if (http := headers.get(b":status", b"200")) != b"200" and b"grpc-status" not in headers:
            kind = errors.Unavailable if http in (b"429", b"502", b"503", b"504") else errors.Error
            raise kind(f"the answer has HTTP status {http.decode('latin-1')}, and is not gRPC's")
        if not self._ended:
            return
        if (code := int(headers.get(b"grpc-status", 2))) == 0:
            self._succeeded = True
            return
        message = unquote(headers.get(b"grpc-message", b""))
        raise errors.from_status(
            code, message, trailers=[name.decode("latin-1") for name in headers]
        )

"""Unary calls, on connections that are kept between them.

They do not go through grpcio, whose threads and poller do not survive a fork.
"""

import itertools
import time

from attnd import errors
from attnd._transport._io import Io
from attnd._transport._settings import Settings
from attnd._transport._stream import SERVICE, Stream

_MOST_IDLE = 16
_HEALTH = "/grpc.health.v1.Health/Check"
_HEALTH_REQUEST = b"\x0a\x0eattnd.v1.Attnd"
_SERVING = b"\x08\x01"
# For how long a server's answer about its health stands, and its silence.
_HEALTH_SECONDS = 1.0
_SILENCE_SECONDS = 30.0
#: How long a server that says nothing may keep a client from the next one.
PROBE_SECONDS = 5.0


class Channel:
    """To one server. Each call in progress has a connection to itself."""

    def __init__(self, io: Io, settings: Settings) -> None:
        self._io = io
        self._settings = settings
        self._idle: list[Stream] = []

    async def call(self, method: str, request: bytes, deadline: float) -> bytes:
        """One attempt. `method` is a name in attnd.proto, or a whole path."""
        self._settings.check_process()
        path = method if method.startswith("/") else SERVICE + method
        async with self._io.turn(deadline):
            stream = self._take() or await Stream.open(self._io, self._settings, deadline)
            try:
                answer = await stream.call(path, request, deadline)
            except BaseException:
                stream.close()
                raise
            if len(self._idle) < _MOST_IDLE:
                self._idle.append(stream)
            return answer

    def close(self) -> None:
        self._idle = []

    def _take(self) -> Stream | None:
        try:
            while not (stream := self._idle.pop()).reusable():
                stream.close()
        except IndexError:
            return None
        return stream


class Balancer:
    """Gives calls in turn to those of several servers that pass their health check."""

    def __init__(self, io: Io, settings: Settings) -> None:
        self._channels = [Channel(io, settings.at(address)) for address in settings.balanced]
        self._turns = itertools.count(time.monotonic_ns())
        # Why each server is passed over, if it is, and until when that stands.
        self._health: dict[Channel, tuple[str, float]] = {}

    async def call(self, method: str, request: bytes, deadline: float) -> bytes:
        channel = await self._choose(deadline)
        try:
            return await channel.call(method, request, deadline)
        except (errors.Unavailable, errors.DeadlineExceeded):
            self._health.pop(channel, None)
            raise

    def close(self) -> None:
        for channel in self._channels:
            channel.close()

    async def _choose(self, deadline: float) -> Channel:
        first, count = next(self._turns), len(self._channels)
        for offset in range(count):
            channel = self._channels[(first + offset) % count]
            fault, until = self._health.get(channel, ("", 0))
            if time.monotonic() >= until:
                fault = await self._check(channel, deadline)
            if not fault:
                return channel
            next(self._turns)
        self._health.clear()
        raise errors.Unavailable(fault)

    async def _check(self, channel: Channel, deadline: float) -> str:
        # Half the time at most, so that another server can still take the call.
        now, seconds = time.monotonic(), _HEALTH_SECONDS
        until = now + min(PROBE_SECONDS, (deadline - now) / 2)
        try:
            answer = await channel.call(_HEALTH, _HEALTH_REQUEST, until)
            fault = "" if answer == _SERVING else "it fails its health check"
        except errors.Unavailable as error:
            fault = str(error)
        except errors.DeadlineExceeded:
            fault = "it does not answer"
            seconds = _SILENCE_SECONDS * (until - now) / PROBE_SECONDS
        self._health[channel] = fault, time.monotonic() + seconds
        return fault

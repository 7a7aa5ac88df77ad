"""The only code that differs between the blocking client and the asyncio one.

All else is written once, as coroutines that wait through an `Io`. `BlockingIo` never suspends, so
`run` can finish such a coroutine without an event loop. Deadlines are on `time.monotonic`.
"""

import asyncio
import contextlib
import contextvars
import os
import socket
import struct
import time
import types
from collections.abc import AsyncIterator, Callable, Coroutine, Generator
from typing import Any, Protocol, TypeVar

from attnd import errors
from attnd._transport._target import host_and_port

R = TypeVar("R")
Bytes = bytes | bytearray | memoryview
Turn = contextlib.AbstractAsyncContextManager[None]

# How often a blocked socket looks at the clock, as a struct timeval. Python's own timeouts would
# add a system call to each send and receive.
_TICK = struct.pack("ll", 0, 20_000)
_CONNECT_SECONDS = 10.0
# Each call in progress takes a socket, and a program may start any number of tasks.
_MOST_CALLS = 64
# A yield that lasts this long has given another thread a time slice, so the core is contended.
_LONG_YIELD_SECONDS = 0.0005
# Polling then stops for this many times the time lost, which bounds its cost.
_BACK_OFF = 200
_LONGEST_BACK_OFF_SECONDS = 2.0

#: Whether `BlockingIo.together` is running the coroutine, which may then await `end_turn`.
taking_turns = contextvars.ContextVar("taking_turns", default=False)


@types.coroutine
def end_turn() -> Generator[None, None, None]:
    yield


def run(coroutine: Coroutine[Any, Any, R]) -> R:
    """Finishes a coroutine that waits only through a `BlockingIo`."""
    try:
        coroutine.send(None)
    except StopIteration as finished:
        result: R = finished.value
        return result
    raise AssertionError("a blocking call was suspended")


class Carrier(Protocol):
    """Socket calls raise OSError, which is TimeoutError at the deadline."""

    async def send(self, link: socket.socket, parts: list[Bytes], deadline: float) -> None: ...
    async def receive(self, link: socket.socket, into: memoryview, deadline: float) -> int: ...


class Io(Carrier, Protocol):
    def turn(self, deadline: float) -> Turn: ...
    async def connect(self, address: str, deadline: float) -> socket.socket: ...
    async def together(self, calls: list[Coroutine[Any, Any, R]]) -> list[R | errors.Error]: ...
    async def sleep(self, seconds: float) -> None: ...
    async def offload(self, work: Callable[[], R]) -> R: ...


def _open_socket(address: str, deadline: float) -> socket.socket:
    seconds = min(max(deadline - time.monotonic(), 1e-3), _CONNECT_SECONDS)
    link = socket.create_connection(host_and_port(address), seconds)
    link.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return link


class BlockingIo:
    def __init__(self, poll_seconds: float = 0) -> None:
        self._poll_seconds = poll_seconds
        self._poll_again_at = 0.0

    def turn(self, deadline: float) -> Turn:
        return contextlib.nullcontext()

    async def together(self, calls: list[Coroutine[Any, Any, R]]) -> list[R | errors.Error]:
        """Each call is sent before any answer is awaited, all on the calling thread.

        Other threads would have neither the caller's CUDA stream nor its inference mode.
        """
        results: dict[int, R | errors.Error] = {}
        before = taking_turns.set(True)
        try:
            while waiting := [index for index in range(len(calls)) if index not in results]:
                for index in waiting:
                    try:
                        calls[index].send(None)
                    except StopIteration as finished:
                        results[index] = finished.value
                    except errors.Error as error:
                        results[index] = error
        finally:
            taking_turns.reset(before)
            for call in calls:
                call.close()
        return [results[index] for index in range(len(calls))]

    async def connect(self, address: str, deadline: float) -> socket.socket:
        link = _open_socket(address, deadline)
        link.setblocking(True)
        link.setsockopt(socket.SOL_SOCKET, socket.SO_RCVTIMEO, _TICK)
        link.setsockopt(socket.SOL_SOCKET, socket.SO_SNDTIMEO, _TICK)
        return link

    async def send(self, link: socket.socket, parts: list[Bytes], deadline: float) -> None:
        left = sum(map(len, parts))
        while True:
            try:
                sent = link.sendmsg(parts)
            except BlockingIOError:
                sent = 0
            left -= sent
            if not left:
                return
            _, parts = cut(parts, sent)
            if time.monotonic() >= deadline:
                raise TimeoutError

    async def receive(self, link: socket.socket, into: memoryview, deadline: float) -> int:
        # Waking a thread that has gone to sleep can take as long as the kernel.
        poll_until = time.monotonic() + self._poll_seconds
        while (now := time.monotonic()) < deadline:
            polling = self._poll_again_at <= now < poll_until
            try:
                return link.recv_into(into, 0, socket.MSG_DONTWAIT if polling else 0)
            except BlockingIOError:
                if polling:
                    os.sched_yield()
                    if (lost := time.monotonic() - now) > _LONG_YIELD_SECONDS:
                        self._poll_again_at = now + min(lost * _BACK_OFF, _LONGEST_BACK_OFF_SECONDS)
        raise TimeoutError

    async def sleep(self, seconds: float) -> None:
        time.sleep(seconds)

    async def offload(self, work: Callable[[], R]) -> R:
        return work()


class AsyncIo:
    def __init__(self) -> None:
        self._turns = asyncio.Semaphore(_MOST_CALLS)

    @contextlib.asynccontextmanager
    async def turn(self, deadline: float) -> AsyncIterator[None]:
        try:
            async with asyncio.timeout(deadline - time.monotonic()):
                await self._turns.acquire()
        except TimeoutError:
            raise errors.DeadlineExceeded("no answer") from None
        try:
            yield
        finally:
            self._turns.release()

    async def together(self, calls: list[Coroutine[Any, Any, R]]) -> list[R | errors.Error]:
        async def outcome(call: Coroutine[Any, Any, R]) -> R | errors.Error:
            try:
                return await call
            except errors.Error as error:
                return error

        return await asyncio.gather(*map(outcome, calls))

    async def connect(self, address: str, deadline: float) -> socket.socket:
        link = await asyncio.to_thread(_open_socket, address, deadline)
        link.setblocking(False)
        return link

    async def send(self, link: socket.socket, parts: list[Bytes], deadline: float) -> None:
        with contextlib.suppress(BlockingIOError):
            _, parts = cut(parts, link.sendmsg(parts))
        for part in parts:
            async with asyncio.timeout(deadline - time.monotonic()):
                await asyncio.get_running_loop().sock_sendall(link, part)

    async def receive(self, link: socket.socket, into: memoryview, deadline: float) -> int:
        async with asyncio.timeout(deadline - time.monotonic()):
            return await asyncio.get_running_loop().sock_recv_into(link, into)

    async def sleep(self, seconds: float) -> None:
        await asyncio.sleep(seconds)

    async def offload(self, work: Callable[[], R]) -> R:
        return await asyncio.to_thread(work)


def cut(parts: list[Bytes], size: int) -> tuple[list[Bytes], list[Bytes]]:
    """The first `size` bytes of `parts` and the rest, without a copy."""
    for index, part in enumerate(parts):
        if len(part) > size:
            view = memoryview(part)
            return [*parts[:index], view[:size]], [view[size:], *parts[index + 1 :]]
        size -= len(part)
    return parts, []

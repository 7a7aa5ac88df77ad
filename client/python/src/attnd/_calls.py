"""Runs the calls of the C++ client, on the calling thread or beside an event loop."""

import asyncio
import atexit
import math
import numbers
from collections.abc import Callable, Coroutine
from dataclasses import dataclass
from typing import Any, NoReturn, Self, TypeVar

from attnd import _core, errors

R = TypeVar("R")

atexit.register(_core.shutdown)


def seconds(name: str, value: object) -> float:
    if isinstance(value, bool) or not isinstance(value, numbers.Real) or math.isnan(value):
        raise errors.InvalidArgument(f"{name} is {value!r}, but must be a number of seconds")
    return float(value)


@dataclass(frozen=True, slots=True)
class Calls:
    blocks: bool
    timeout: float
    reconnect_seconds: float

    def __reduce__(self) -> NoReturn:
        raise errors.Unsupported(
            "a client and its pools and weights cannot be copied or pickled: make a new client in "
            "each process"
        )

    async def run(
        self, function: Callable[..., Any], timeout: float | None, *arguments: Any
    ) -> Any:
        limit = self.timeout if timeout is None else seconds("timeout", timeout)
        if self.blocks:
            return function(True, limit, self.reconnect_seconds, *arguments)
        loop, ended = asyncio.get_running_loop(), asyncio.Event()
        pending, descriptor = function(False, limit, self.reconnect_seconds, *arguments)
        try:
            loop.add_reader(descriptor, ended.set)
            await ended.wait()
            return _core.finish(pending)
        except asyncio.CancelledError:
            _core.cancel(pending, False)
            await ended.wait()  # So that the loop is not held up below.
            raise
        finally:
            _core.cancel(pending, True)  # The call uses `arguments` until this returns.
            loop.remove_reader(descriptor)


class Resource:
    """An object of the C++ client. It is freed when it is closed or dropped, or Python exits."""

    _calls: Calls
    _native: Any

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    async def close(self) -> None:
        await self._calls.run(_core.close, None, self._native)


def finish(coroutine: Coroutine[Any, Any, R]) -> R:
    """For a coroutine whose `Calls` block, and which therefore never waits."""
    try:
        coroutine.send(None)
    except StopIteration as finished:
        result: R = finished.value
        return result
    raise AssertionError("a blocking call was suspended")

"""Which of a target's servers a call goes to.

Stateless calls go to each healthy server in turn. State needs a connection to its server's own
address, which outlasts that server's place in DNS.
"""

import contextlib
import functools
import itertools
import time
import weakref
from collections.abc import Awaitable, Callable
from typing import TypeVar

from attnd import errors
from attnd._transport._channel import PROBE_SECONDS
from attnd._transport._connection import Connection, request_id
from attnd._transport._io import Io
from attnd._transport._settings import Settings
from attnd._transport._target import Target, are_several_servers
from attnd.v1 import attnd_pb2 as pb

R = TypeVar("R")
Use = Callable[[Connection, pb.GetStatusResponse], Awaitable[R]]
Found = tuple[Connection, pb.GetStatusResponse]

_LOOKUP_SECONDS = 30.0


class Servers:
    def __init__(self, io: Io, target: Target, settings: Settings) -> None:
        self.settings = settings
        #: Whether the target is one IP address.
        self.fixed = not target.is_name and len(target.listed) == 1
        #: Where the last pool or weight went.
        self.home: Connection | None = None
        self._io = io
        self._target = target
        self._opened: weakref.WeakSet[Connection] = weakref.WeakSet()
        self._by_address: weakref.WeakValueDictionary[str, Connection]
        self._by_address = weakref.WeakValueDictionary()
        self._listed: list[Connection] = []  # Others last as long as their state does.
        self._any = self._open(settings.at(target.listed[0]))
        self._any_addresses: list[str] = []
        self._lookup_due = 0.0
        self._turns = itertools.count(request_id())

    def deadline(self, timeout: float | None) -> float:
        return self._any.deadline(timeout)

    def refuse_calls(self) -> None:
        for connection in list(self._opened):
            connection.closed = True

    def close(self) -> None:
        for connection in list(self._opened):
            connection.channel.close()

    def at(self, address: str) -> Connection:
        if self.fixed:
            return self._any
        known = self._by_address.get(address)
        return known or self._by_address.setdefault(address, self._open(self.settings.at(address)))

    async def any(self) -> Connection:
        """For stateless calls."""
        if self.fixed or time.monotonic() < self._lookup_due:
            return self._any
        if self._any_addresses:  # They serve on if the lookup is slow, or fails.
            self._lookup_due = time.monotonic() + _LOOKUP_SECONDS
        with contextlib.suppress(errors.Unavailable):  # The call then says what is wrong.
            addresses = await self._addresses()
            balanced = tuple(addresses) if are_several_servers(addresses) else ()
            if addresses != self._any_addresses and (balanced or self._any_addresses):
                name = self._target.text if balanced else self._target.listed[0]
                self._any = self._open(self.settings.at(name, balanced))
            self._any_addresses = addresses
            self._lookup_due = time.monotonic() + _LOOKUP_SECONDS
        return self._any

    async def place(self, use: Use[R], deadline: float, near: Connection | None = None) -> R:
        """Makes state on `near` unless that is gone or draining, or else on the next with room."""

        async def attempt() -> R:
            addresses = await self._addresses()
            start = next(self._turns) % len(addresses)
            order = addresses[start:] + addresses[:start]
            if near is not None:
                order = [*dict.fromkeys([near.settings.address, *order])]
            failures: list[errors.Error] = []
            for address in order:
                connection = self.at(address)
                try:
                    status = await self._probe(address, addresses, deadline, draining=False)
                    made = await use(connection, status)
                except (errors.Unavailable, errors.ResourceExhausted) as error:
                    if connection is near and isinstance(error, errors.ResourceExhausted):
                        raise
                    failures.append(error)
                    next(self._turns)
                else:
                    self.home = connection
                    return made
            raise _telling(failures)

        return await self._any.retry(attempt, deadline, on_state=False)

    async def answering(self, deadline: float, draining: bool) -> list[Found]:
        """Each server once, though it may have several addresses. There is at least one."""
        attempt = functools.partial(self._survey, deadline, draining)
        found, _ = await self._any.retry(attempt, deadline, on_state=False)
        return found

    async def search(self, use: Use[R], deadline: float) -> R:
        """Offers another client's handle to each server, as a refused call changes nothing.

        It is lost only if no server is left that might hold it.
        """

        async def attempt() -> R | errors.Error:  # `use` has its own retries.
            found, silent = await self._survey(deadline, draining=True)
            for server in found:
                try:
                    return await use(*server)
                except errors.CacheLost as error:
                    lost = error
                except errors.Error as error:
                    return error
            if silent:
                raise silent[0]
            return lost

        answer = await self._any.retry(attempt, deadline, on_state=False)
        if isinstance(answer, errors.Error):
            raise answer
        return answer

    async def _survey(
        self, deadline: float, draining: bool
    ) -> tuple[list[Found], list[errors.Error]]:
        """Those that answer, and the errors of others that may still be there."""
        addresses = await self._addresses()
        found: dict[int, Found] = {}
        failures: list[errors.Error] = []
        for address in addresses:
            try:
                status = await self._probe(address, addresses, deadline, draining)
                found.setdefault(status.epoch, (self.at(address), status))
            except errors.Unavailable as error:
                failures.append(error)
        if not found:
            raise _telling(failures)
        several = are_several_servers(addresses)
        return list(found.values()), [e for e in failures if several and not errors.is_refusal(e)]

    def _open(self, settings: Settings) -> Connection:
        connection = Connection(self._io, settings)
        self._opened.add(connection)
        return connection

    async def _addresses(self) -> list[str]:
        try:
            addresses = await self._any.io.offload(self._target.addresses)
        except OSError as error:
            raise errors.Unavailable(f"its name cannot be resolved: {error}") from None
        self._listed = [self.at(address) for address in addresses]
        return addresses

    async def _probe(
        self, address: str, among: list[str], deadline: float, draining: bool
    ) -> pb.GetStatusResponse:
        patience = PROBE_SECONDS if are_several_servers(among) else float("inf")
        until = min(deadline, time.monotonic() + patience)
        try:
            answer = await self.at(address).channel.call("GetStatus", b"", until)
        except errors.DeadlineExceeded:
            if until == deadline:
                raise
            raise errors.Unavailable(f"{address} does not answer") from None
        status = pb.GetStatusResponse.FromString(answer)
        if status.draining and not draining:
            raise errors.Draining(f"attnd at {address} is draining, and takes no new state")
        return status


def _telling(failures: list[errors.Error]) -> errors.Error:
    """Why no server is to be had. A full one says the most, and that nothing listens the least."""
    return min(failures, key=lambda e: (isinstance(e, errors.Unavailable), errors.is_refusal(e)))

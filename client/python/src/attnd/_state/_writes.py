"""Numbers a pool's writes, and keeps one that failed from landing after a later one."""

import contextlib
import itertools
import os

from attnd import errors
from attnd._transport._connection import Connection, request_id
from attnd.v1 import attnd_pb2 as pb

# A number's low bits are random, so another client's write cannot pass for a retry of ours.
_STRIDE = 1 << 24

# The writers and numbers of the empty writes that are due, by pool. All clients share them.
_fences: dict[int, set[tuple[int, int]]] = {}
os.register_at_fork(after_in_child=_fences.clear)


class Writes:
    def __init__(self, connection: Connection, pool: int) -> None:
        self._connection = connection
        self._pool = pool
        self._numbers = itertools.count(1 + request_id() % _STRIDE, _STRIDE)
        self._taken_over = 0  # The highest write number that another client has used.

    def number(self) -> int:
        return self._taken_over + next(self._numbers)

    def outnumber(self, seen: int) -> None:
        """Makes further write numbers higher than `seen`."""
        if seen >= self.number():
            self._taken_over = max(self._taken_over, seen)

    def failed(self, writer: int) -> None:
        """After any failure on a caller's pool, as even a refusal may follow a lost attempt."""
        _fences.setdefault(self._pool, set()).add((writer, self.number()))

    async def settle(self, deadline: float) -> None:
        """Before a write to a caller's pool: moves on the writers whose writes have failed."""
        if not (due := _fences.get(self._pool)):
            return
        for writer, number in due.copy():
            order = pb.WriteOrder(writer=writer, number=number)
            request = pb.CopyPagesRequest(pool=self._pool, order=order)
            with contextlib.suppress(errors.Aborted):  # It has moved on already.
                await self._connection.call("CopyPages", request, pb.CopyPagesResponse, deadline)
            due.discard((writer, number))

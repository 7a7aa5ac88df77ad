"""A lease that stays alive for as long as its owner does."""

import atexit
import collections
import contextlib
import os
import queue
import threading
import time
import weakref

from google.protobuf.message import Message

from attnd import errors
from attnd._transport._connection import Connection
from attnd._transport._io import BlockingIo, run
from attnd._transport._settings import Settings
from attnd.v1 import attnd_pb2 as pb

# A renewer's orders: a call that frees something, or None to stop. Finalizers give them, and
# may interrupt any thread anywhere, which only this kind of queue allows.
Orders = queue.SimpleQueue[tuple[str, Message] | None]

_LONGEST_PERIOD_SECONDS = 15.0

_renewers: dict[threading.Thread, Orders] = {}
os.register_at_fork(after_in_child=_renewers.clear)


class Lease:
    """Renewed by a thread, so that neither a long pause nor a blocked event loop loses the cache.

    One that is dropped, or still open at exit, is closed by that thread.
    """

    def __init__(self, connection: Connection, lease: pb.Lease) -> None:
        self.handle = lease.lease
        self.region_key = lease.region_key
        self.connection = connection
        orders = Orders()
        renewer = threading.Thread(
            target=_renew,
            args=(connection.settings, lease, orders),
            name="attnd-lease",
            daemon=True,
        )
        _renewers[renewer] = orders
        self._stop = weakref.finalize(self, orders.put, None)
        #: Has the thread make a call that frees something, and does not wait.
        self.discard = orders.put
        renewer.start()

    @staticmethod
    async def open(connection: Connection, deadline: float) -> "Lease":
        request = pb.OpenLeaseRequest(ttl_seconds=connection.settings.lease_seconds)
        return Lease(connection, await connection.call("OpenLease", request, pb.Lease, deadline))

    async def is_alive(self, deadline: float) -> bool:
        request = pb.RenewLeaseRequest(lease=self.handle)
        try:
            await self.connection.call("RenewLease", request, pb.Lease, deadline)
        except errors.CacheLost:
            return False
        return True

    async def free(self, method: str, request: Message) -> None:
        """Raises nothing. If the server does not answer now, the thread tries again."""
        if not await self.connection.try_free(method, request):
            self.discard((method, request))

    async def close(self) -> None:
        self._stop()
        await self.connection.try_free("CloseLease", pb.CloseLeaseRequest(lease=self.handle))


def _renew(settings: Settings, lease: pb.Lease, orders: Orders) -> None:
    connection = Connection(BlockingIo(), settings)
    period = min(lease.ttl_seconds / 4, _LONGEST_PERIOD_SECONDS)
    renewal = pb.RenewLeaseRequest(lease=lease.lease).SerializeToString()
    due = time.monotonic() + period
    unfreed: collections.deque[tuple[str, Message]] = collections.deque()
    failing = False
    while True:
        with contextlib.suppress(queue.Empty):
            wait = 0 if unfreed and not failing else max(due - time.monotonic(), 0)
            if (order := orders.get(timeout=wait)) is None:
                break
            unfreed.append(order)
        if time.monotonic() >= due:
            due, failing = time.monotonic() + period, False
            # It goes on through any outage. Whoever uses the lease next is told if it was lost.
            with contextlib.suppress(errors.Error):
                run(connection.channel.call("RenewLease", renewal, due))
        if unfreed and not failing and orders.empty():
            failing = not run(connection.try_free(*unfreed[0]))
            if not failing:
                unfreed.popleft()
    run(connection.try_free("CloseLease", pb.CloseLeaseRequest(lease=lease.lease)))
    connection.channel.close()
    del _renewers[threading.current_thread()]


@atexit.register
def _close_all() -> None:
    renewers = dict(_renewers)
    for orders in renewers.values():
        orders.put(None)
    for renewer in renewers:
        renewer.join(timeout=2)

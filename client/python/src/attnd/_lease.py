"""A lease that stays alive for as long as its owner does."""

import atexit
import contextlib
import threading
import time
import weakref

from attnd import errors
from attnd._connection import Connection
from attnd._io import BlockingIo, run
from attnd._settings import Settings
from attnd.v1 import attnd_pb2 as pb

# The running keepers, with the events that stop them.
_keepers: dict[threading.Thread, threading.Event] = {}


class Lease:
    """Renewed by a thread, so that neither a long pause nor a blocked event loop loses the cache.

    One that is dropped, or still open at exit, is closed by that thread.
    """

    def __init__(self, connection: Connection, lease: pb.Lease) -> None:
        self.handle = lease.lease
        self._connection = connection
        stop = threading.Event()
        keeper = threading.Thread(
            target=_keep, args=(connection.settings, lease, stop), name="attnd-lease", daemon=True
        )
        _keepers[keeper] = stop
        self._stop = weakref.finalize(self, stop.set)
        keeper.start()

    @staticmethod
    async def open(connection: Connection, deadline: float) -> "Lease":
        request = pb.OpenLeaseRequest(ttl_seconds=connection.settings.lease_seconds)
        return Lease(connection, await connection.call("OpenLease", request, pb.Lease, deadline))

    async def close(self) -> None:
        self._stop()
        await self._connection.farewell("CloseLease", pb.CloseLeaseRequest(lease=self.handle))


def _keep(settings: Settings, lease: pb.Lease, stop: threading.Event) -> None:
    connection = Connection(BlockingIo(settings), settings)
    period = lease.ttl_seconds / 4
    renewal = pb.RenewLeaseRequest(lease=lease.lease).SerializeToString()
    while not stop.wait(period):
        # Whoever uses the lease next is told if it was lost.
        with contextlib.suppress(errors.Error):
            run(connection.io.call("RenewLease", renewal, time.monotonic() + period))
    run(connection.farewell("CloseLease", pb.CloseLeaseRequest(lease=lease.lease)))
    run(connection.io.close())
    del _keepers[threading.current_thread()]


@atexit.register
def _close_all() -> None:
    keepers = dict(_keepers)
    for stop in keepers.values():
        stop.set()
    for keeper in keepers:
        keeper.join(timeout=2)

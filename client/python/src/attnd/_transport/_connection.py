"""Deadlines, retries and the server's limits."""

import itertools
import random
import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import TypeVar

from google.protobuf.message import Message

from attnd import errors
from attnd._transport._channel import Balancer, Channel
from attnd._transport._io import Io
from attnd._transport._settings import Settings, check_seconds
from attnd.v1 import attnd_pb2 as pb

M = TypeVar("M", bound=Message)
R = TypeVar("R")

# An upper bound on what a message holds besides its tensors, sequences and options.
_OVERHEAD_BYTES = 4 << 10
_FREE_SECONDS = 2.0
# The header grpc-timeout cannot say much more.
_LONGEST_SECONDS = 1e8
_STATELESS = {
    "Attend",
    "ExplainPlan",
    "ExplainProjection",
    "GetStatus",
    "OpenLease",
    "Project",
    "Tune",
}


@dataclass(frozen=True)
class Limits:
    """What one message of a split call may hold."""

    bytes: int
    sequences: int

    @staticmethod
    def of(status: pb.GetStatusResponse) -> "Limits":
        # The queue holds a call's request and response at once, and perhaps still the last call's.
        share = status.limits.max_queue_bytes // 4
        return Limits(
            min(status.limits.max_message_bytes, share) - _OVERHEAD_BYTES,
            min(status.limits.max_sequences, share // 1024),
        )


def request_id() -> int:
    """Not from `random`'s shared generator, which programs seed."""
    return random.SystemRandom().randrange(1, 1 << 64)


def on_lost_state(error: errors.Error) -> errors.Error:
    """What an error means for a call on state, which is lost with its server."""
    gone = type(error) is errors.Unavailable and errors.is_refusal(error)
    return errors.ServerLost(f"cache lost: {error}") if gone else error


class Connection:
    def __init__(self, io: Io, settings: Settings) -> None:
        self.io = io
        self.settings = settings
        self.channel = (Balancer if settings.balanced else Channel)(io, settings)
        self.closed = False
        self._status: pb.GetStatusResponse | None = None
        self._jitter = random.Random()

    def deadline(self, timeout: float | None) -> float:
        """Every public call starts here."""
        self.settings.check_process()
        if self.closed:
            raise errors.FailedPrecondition("the client is closed")
        if timeout is not None:
            check_seconds("timeout", timeout)
        seconds = self.settings.timeout if timeout is None else timeout
        return time.monotonic() + min(float(seconds), _LONGEST_SECONDS)

    async def retry(
        self, attempt: Callable[[], Awaitable[R]], deadline: float, on_state: bool = True
    ) -> R:
        """Repeats `attempt` while the server is busy, or briefly out of reach.

        Every call of the wire API is safe to repeat, given the same write number or request id. A
        stateless one that a draining server refuses may find another server, or its successor.
        """
        address = self.settings.address
        lost_at, kind, cause = None, errors.Error, ""
        # It keeps no exception, whose traceback would hold the caller's state until a collection.
        for count in itertools.count():
            try:
                return await attempt()
            except errors.Busy as error:
                # A full queue at the end is no refusal if an earlier attempt may have landed.
                if not (on_state and issubclass(kind, errors.Unavailable)):
                    kind, cause = errors.Busy, str(error)
                lost_at, give_up = None, deadline
            except errors.ResourceExhausted:
                self._status = None  # The server may have restarted with other limits.
                raise
            except errors.TurnedAway as error:
                kind, cause = self._unavailable(error)
                lost_at, give_up = None, deadline
            except errors.Unavailable as error:
                kind, cause = self._unavailable(error)
                if on_state and kind is errors.Draining:
                    break
                self._status = None
                lost_at = lost_at or time.monotonic()
                give_up = min(deadline, lost_at + self.settings.reconnect_seconds)
            except errors.DeadlineExceeded:
                raise errors.DeadlineExceeded(
                    f"attnd at {address} did not answer within the call's timeout"
                ) from None
            pause = 0.002 * 2 ** min(count, 7) * self._jitter.uniform(0.5, 1.5)
            if time.monotonic() + pause >= give_up or self.closed:
                break
            await self.io.sleep(pause)
        raise on_lost_state(kind(cause)) if on_state else kind(cause)

    def _unavailable(self, error: errors.Unavailable) -> tuple[type[errors.Error], str]:
        cause = str(error).removeprefix("cache lost: ")
        kind = errors.Draining if isinstance(error, errors.Draining) else errors.Unavailable
        if cause.startswith("attnd at "):  # A call within the call has said it.
            return kind, cause
        state, hint = kind.__name__.lower(), self.settings.secrets.hint(cause)
        return kind, f"attnd at {self.settings.address} is {state}: {cause}{hint}"

    async def call(self, method: str, request: Message, response: type[M], deadline: float) -> M:
        data = request.SerializeToString()
        on_state = method not in _STATELESS
        answer = await self.retry(
            lambda: self.channel.call(method, data, deadline), deadline, on_state
        )
        return response.FromString(answer)

    async def try_free(self, method: str, request: Message) -> bool:
        """Tries once to free something. Returns false if it is worth trying again."""
        deadline = time.monotonic() + _FREE_SECONDS
        try:
            await self.channel.call(method, request.SerializeToString(), deadline)
        except errors.Error as error:
            return isinstance(error, errors.InvalidArgument | errors.FailedPrecondition)
        return True

    async def status(self, deadline: float, fresh: bool = False) -> pb.GetStatusResponse:
        status = self._status
        if fresh or status is None:
            request = pb.GetStatusRequest()
            status = await self.call("GetStatus", request, pb.GetStatusResponse, deadline)
            self._status = status
        return status

"""What one caller at a time needs to send tensors: regions, a stream and a writer's name."""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Any

from attnd import errors
from attnd._data import _tensors
from attnd._data._payload import Payload, Result
from attnd._state._lease import Lease
from attnd._state._regions import Regions, shared_gpu
from attnd._transport._connection import Connection, request_id
from attnd._transport._io import Bytes
from attnd._transport._stream import SERVICE, Stream
from attnd.v1 import attnd_pb2 as pb

Send = Callable[[list[Bytes]], Awaitable[memoryview]]


@dataclass(slots=True)
class Transfer:
    """The tensors of one message, and where they may travel."""

    payload: Payload
    tensors: list[Any]
    gpu: str  # As `StepSessions.gpu` gives it.
    deadline: float
    out: Any = None  # Where the caller wants the result.
    regions: Regions | None = None  # Those that hold the tensors already.


class StepSession:
    def __init__(self, connection: Connection, regions: Regions | None) -> None:
        self.writer = request_id()
        self._connection = connection
        self._regions = regions
        self._stream: Stream | None = None
        self._batch = b""  # The last that the stream was sent.

    async def call(self, method: str, request: bytes, transfer: Transfer) -> Result[Any]:
        """`request` is encoded, and lacks only its tensors."""

        async def send(fields: list[Bytes]) -> memoryview:
            whole = b"".join([request, *fields])
            return memoryview(await self._connection.channel.call(method, whole, transfer.deadline))

        return await self._connection.retry(
            lambda: self._try(send, transfer), transfer.deadline, on_state=False
        )

    async def step(self, batch: bytes, request: bytes, transfer: Transfer) -> Result[Any]:
        """`batch` is the encoded field. It is sent only when it differs from the stream's last."""

        async def send(fields: list[Bytes]) -> memoryview:
            stream = self._stream or await self._open_stream(transfer.deadline)
            parts = [request, *fields] if batch == self._batch else [batch, request, *fields]
            try:
                answer = await stream.exchange(parts, transfer.deadline)
            except BaseException as error:
                reused = bool(self._batch)
                self.close()
                # There may be a newer token by now, or a successor to a server that has stopped.
                if reused and isinstance(error, errors.Unauthenticated | errors.Draining):
                    raise errors.TurnedAway(str(error)) from None
                raise
            self._batch = batch
            return answer

        return await self._connection.retry(lambda: self._try(send, transfer), transfer.deadline)

    def close(self) -> None:
        if self._stream is not None:
            self._stream.close()
        self._stream, self._batch = None, b""

    __del__ = close

    async def _open_stream(self, deadline: float) -> Stream:
        self._stream = await Stream.open(self._connection.io, self._connection.settings, deadline)
        self._stream.begin(SERVICE + "StepStream")
        return self._stream

    async def _try(self, send: Send, transfer: Transfer) -> Result[Any]:
        payload, out = transfer.payload, transfer.out
        regions = transfer.regions or self._regions
        region = await regions.find(payload, transfer.gpu, transfer.deadline) if regions else None
        if region is None:
            outputs, execution = payload.decode(await send(payload.encode(transfer.tensors)))
        else:
            layout = region.load(payload, transfer.tensors)
            region.busy = True
            execution = bytes(await send([layout.fields]))
            region.busy = False
            outputs = layout.outputs.copy()
            for name, form in payload.outputs.items():
                if name != "out" or out is None:
                    outputs[name] = form.clone(outputs[name])
        if out is None:
            out = outputs.get("out")
        else:
            _tensors.assign(out, outputs["out"])
        return Result(out, outputs.get("lse"), execution, payload.response)


class StepSessions:
    """As many sessions as there have been callers at once, whose regions belong to one lease.

    The session that was used last is taken first, so consecutive calls share a stream and its
    batch.
    """

    def __init__(
        self, connection: Connection, status: pb.GetStatusResponse, lease: Lease | None
    ) -> None:
        self.status = status
        self.lease = lease
        self.closed = False
        self.connection = connection
        self._idle: list[StepSession] = []
        self._gpus: dict[tuple[Any, str], str] = {}

    def take(self) -> StepSession:
        try:
            return self._idle.pop()
        except IndexError:
            return StepSession(self.connection, self.new_regions())

    def new_regions(self) -> Regions | None:
        if self.lease is None or not self.connection.settings.regions:
            return None
        return Regions(self.connection, self.status, self.lease)

    def give(self, session: StepSession) -> None:
        if not self.closed:
            self._idle.append(session)

    def gpu(self, device: Any, wanted: str) -> str:
        """The GPU on which tensors of `device` reach the server's device `wanted`, or ""."""
        name = self._gpus.get((device, wanted))
        if name is None:
            allowed = self.connection.settings.regions
            name = shared_gpu(self.status, device, wanted) if allowed else ""
            self._gpus[device, wanted] = name
        return name

    async def close(self) -> None:
        if self.closed:
            return
        self.closed = True
        # The server unmaps GPU memory before it is freed here.
        idle, self._idle = self._idle, []
        for session in idle:
            session.close()
        if self.lease is not None:
            await self.lease.close()

"""Sends a pool's steps, whole or in pieces."""

import contextlib
import operator
import time
import weakref
from typing import Any, Generic, Self, TypeVar

from attnd import errors
from attnd._data import _tensors
from attnd._data._payload import Result, add_times, describe, describe_product
from attnd._data._tensors import T, Tensor
from attnd._split._batch import Batch, Cutter, Piece, appended_by
from attnd._split._fused import TOKEN_BYTES, FusedCutter
from attnd._state._sessions import StepSession, StepSessions, Transfer
from attnd._state._writes import Writes
from attnd._transport._connection import Limits
from attnd.v1 import attnd_pb2 as pb

_UNDO_SECONDS = 5.0


def keys_and_values(k: Tensor | None, v: Tensor | None) -> dict[str, Any]:
    if k is None and v is not None:
        raise errors.InvalidArgument("v is given, but k is not")
    return {} if k is None else {"k": k} if v is None else {"k": k, "v": v}


class Shared(Generic[T]):
    """A step's tensors, for the caller to write and read in place. They serve one step at a time.

    Once it is closed, they are ordinary tensors.
    """

    def __init__(self, transfer: Transfer) -> None:
        self.out: T = transfer.out
        self._transfer = transfer

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    async def close(self) -> None:
        regions, self._transfer.regions = self._transfer.regions, None
        if regions is not None:
            await regions.close()

    def _claim(self, tensors: list[Any], width: int, deadline: float) -> Transfer | None:
        """For a step whose `out` is ours. If its inputs are ours too, they need no checks."""
        own = self._transfer
        if len(tensors) != len(own.tensors) or width != own.payload.outputs["out"].shape[-1]:
            return None
        if not all(map(operator.is_, tensors, own.tensors)):
            return None
        return Transfer(own.payload, tensors, own.gpu, deadline, own.out, own.regions)


class Buffers(Shared[T]):
    __doc__ = Shared.__doc__

    def __init__(self, transfer: Transfer) -> None:
        super().__init__(transfer)
        self.q: T = transfer.tensors[0]
        self.k: T = transfer.tensors[1]
        self.v: T | None = transfer.tensors[2] if len(transfer.tensors) > 2 else None


class FusedBuffers(Shared[T]):
    __doc__ = Shared.__doc__

    def __init__(self, transfer: Transfer) -> None:
        super().__init__(transfer)
        self.hidden: T = transfer.tensors[0]


S = TypeVar("S", bound=Shared[Any])


class Steps:
    def __init__(self, sessions: StepSessions, pool: pb.Pool) -> None:
        self.limits = Limits.of(sessions.status)
        self._sessions = sessions
        self._handle = pool.pool
        self._device = pool.spec.device
        self._callers = pool.spec.owner == pb.PAGE_OWNER_CALLER
        self._groups = list(pool.spec.groups)
        self._group_of = {n: i for i, group in enumerate(self._groups) for n in group.layers}
        self.writes = Writes(sessions.connection, pool.pool)
        # By the id of their `out`.
        self._buffers: weakref.WeakValueDictionary[int, Shared[Any]]
        self._buffers = weakref.WeakValueDictionary()

    def group(self, layer: int) -> pb.LayerGroup:
        try:
            return self._groups[self._group_of[layer]]
        except KeyError:
            raise errors.InvalidArgument(
                f"layer is {layer}, but the pool has layers {sorted(self._group_of)}"
            ) from None

    async def share(self, kind: type[S], tensors: dict[str, Any], width: int, deadline: float) -> S:
        transfer = self._transfer(tensors, width, False, None, deadline)
        payload, regions = transfer.payload, self._sessions.new_regions()
        on_gpu = payload.device is not None and payload.device.type != "cpu"
        region = await regions.find(payload, transfer.gpu, deadline) if regions else None
        if region is not None and region.on_gpu == on_gpu:
            layout = region.load(payload, transfer.tensors)
            region.expose()
            inputs, out = layout.inputs, layout.outputs["out"]
        else:
            inputs = [form.clone(tensors[name]) for name, form in payload.inputs.items()]
            out = payload.outputs["out"].empty()
        buffers = kind(Transfer(payload, inputs, transfer.gpu, deadline, out, regions))
        self._buffers[id(out)] = buffers
        return buffers

    async def run(
        self,
        batch: Batch,
        request: pb.StepRequest,
        tensors: dict[str, Any],
        out: Any,
        deadline: float,
        width: int | None = None,
    ) -> Result[Any]:
        """`request` lacks its batch, tensors and order. `width` is that of a fused step's out."""
        if batch.pool != self._handle:
            raise errors.InvalidArgument("the batch was made by another pool")
        group = self.group(request.layer)
        width = group.value_dim if width is None else width
        transfer = None
        if out is not None and not request.want_lse and (buffers := self._buffers.get(id(out))):
            transfer = buffers._claim([*tensors.values()], width, deadline)
        transfer = transfer or self._transfer(tensors, width, request.want_lse, out, deadline)
        room = self.limits.bytes - request.ByteSize()
        fits = transfer.payload.size + len(batch.field) <= room
        session = self._sessions.take()
        try:
            if fits and batch.count <= self.limits.sequences:
                return await self._send(session, batch, request, transfer)
            return await self._split(
                session, batch, request, transfer, Limits(room, self.limits.sequences)
            )
        finally:
            self._sessions.give(session)

    async def check(
        self, batch: Batch, request: pb.StepRequest, tensors: dict[str, Any], deadline: float
    ) -> None:
        """Raises what a plain step in the server's pool would, and changes nothing."""
        width, session = self.group(request.layer).value_dim, self._sessions.take()
        try:
            for outline in batch.outlines(self.limits):
                checked = outline.in_phase(pb.STEP_PHASE_CHECK)
                await self._announce(session, checked, request, tensors, width, deadline)
        finally:
            self._sessions.give(session)

    async def undo(self, batches: list[Batch], layer: int) -> bool:
        """Cuts one layer back to the positions of batches that the server took, if it can."""
        deadline = time.monotonic() + _UNDO_SECONDS
        with contextlib.suppress(errors.Error):
            for batch in batches:
                grown = {s.sequence: s.position for s in batch.sequences() if appended_by(s)}
                request = pb.TruncateSequencesRequest(
                    sequences=grown, lengths=grown.values(), layer=layer
                )
                request.order.number = self.writes.number()
                if grown:
                    await self._sessions.connection.call(
                        "TruncateSequences", request, pb.TruncateSequencesResponse, deadline
                    )
            return True
        return False

    def _transfer(
        self, tensors: dict[str, Any], width: int, want_lse: bool, out: Any, deadline: float
    ) -> Transfer:
        if "hidden" in tensors:
            payload = describe_product(pb.StepRequest, tensors, width)
        else:
            payload = describe(pb.StepRequest, tensors, width, want_lse)
        if out is not None:
            payload.check_out(out)
        gpu = self._sessions.gpu(payload.device, self._device)
        return Transfer(payload, [*tensors.values()], gpu, deadline, out)

    async def _send(
        self, session: StepSession, batch: Batch, request: pb.StepRequest, transfer: Transfer
    ) -> Result[Any]:
        writes = "k" in transfer.payload.inputs or "hidden" in transfer.payload.inputs
        if writes and self._callers:
            await self.writes.settle(transfer.deadline)
            request.order.writer = session.writer
        if writes:
            request.order.number = self.writes.number()
        try:
            return await session.step(batch.field, request.SerializeToString(), transfer)
        except BaseException:
            if writes and self._callers:
                self.writes.failed(session.writer)
            raise

    async def _announce(
        self,
        session: StepSession,
        batch: Batch,
        request: pb.StepRequest,
        tensors: dict[str, Any],
        width: int,
        deadline: float,
    ) -> None:
        empty = {name: tensor[:0] for name, tensor in tensors.items()}
        transfer = self._transfer(empty, width, request.want_lse, None, deadline)
        await self._send(session, batch, request, transfer)

    async def _split(
        self,
        session: StepSession,
        batch: Batch,
        request: pb.StepRequest,
        whole: Transfer,
        limits: Limits,
    ) -> Result[Any]:
        """Meets the step's refusals before anything is stored, and undoes it after a late one."""
        payload, deadline = whole.payload, whole.deadline
        tensors = dict(zip(payload.inputs, whole.tensors, strict=True))
        pieces = self._cut(batch, request, whole, limits)
        # Not `whole.out`, which may be an input that a later piece reads.
        outputs = {name: form.empty() for name, form in payload.outputs.items()}
        width = outputs["out"].shape[-1] if outputs else 0
        writes = "k" in tensors or "hidden" in tensors
        reserved: list[Batch] = []
        execution, stored = pb.Execution(), False
        try:
            if writes and self._callers:
                for piece in pieces:
                    checked = piece.batch.in_phase(pb.STEP_PHASE_CHECK)
                    await self._announce(
                        session, checked, *_share(piece, request, tensors), width, deadline
                    )
                if "hidden" in tensors:  # It cannot only append, so a first round fills the slots.
                    pieces = pieces[1:] + pieces
            elif writes:
                for outline in batch.outlines(limits):
                    reserve = outline.in_phase(pb.STEP_PHASE_RESERVE)
                    await self._announce(session, reserve, request, tensors, width, deadline)
                    reserved.append(outline)
            for piece in pieces:
                part, some = _share(piece, request, tensors)
                place = None if piece.queries is None else outputs["out"][piece.queries]
                transfer = self._transfer(some, width, part.want_lse, place, deadline)
                sent = piece.batch.in_phase(pb.STEP_PHASE_PART)
                result, stored = await self._send(session, sent, part, transfer), writes
                if part.want_lse:
                    _tensors.assign(outputs["lse"][piece.queries], result.lse)
                add_times(execution, result.execution)
        except errors.Error as error:
            if reserved and (
                errors.is_in_doubt(error) or not await self.undo(reserved, request.layer)
            ):
                error.add_note(
                    "The step was split, and parts may stand: truncate to its positions."
                )
            elif stored and self._callers:
                error.add_note("The step was split, and some of its slots are written.")
            raise
        if whole.out is not None:
            _tensors.assign(whole.out, outputs["out"])
        out = outputs.get("out") if whole.out is None else whole.out
        return Result(out, outputs.get("lse"), execution)

    def _cut(
        self, batch: Batch, request: pb.StepRequest, whole: Transfer, limits: Limits
    ) -> list[Piece]:
        payload, options, group = whole.payload, request.options, self._group_of[request.layer]
        rows = {name: form.shape[0] for name, form in payload.inputs.items()}
        if "hidden" in rows:
            each = max(payload.row_bytes("hidden") + TOKEN_BYTES, payload.row_bytes("out"))
            causal = options.causal or (
                options.HasField("window_right") and not options.window_right
            )
            fused = FusedCutter(batch, group, limits, each, 0, causal)
            return fused.pieces(rows["hidden"], self._callers)
        each = max(payload.row_bytes("q"), payload.row_bytes("out", "lse"))
        cutter = Cutter(batch, group, limits, each, payload.row_bytes("k", "v"))
        cut = cutter.of_tables if self._callers else cutter.of_sequences
        return list(cut(rows.get("q", 0), rows.get("k", 0)))


def _share(
    piece: Piece, request: pb.StepRequest, tensors: dict[str, Any]
) -> tuple[pb.StepRequest, dict[str, Any]]:
    """A piece's settings, and its rows of the step's tensors."""
    rows = {"hidden": piece.queries, "q": piece.queries, "k": piece.rows, "v": piece.rows}
    part = pb.StepRequest(layer=request.layer)
    if piece.queries is not None:
        part.CopyFrom(request)
        part.ClearField("order")
    return part, {name: t[rows[name]] for name, t in tensors.items() if rows[name] is not None}

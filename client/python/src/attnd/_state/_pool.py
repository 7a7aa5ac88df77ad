"""A KV cache on the server, for asyncio. `_blocking.py` derives the blocking form."""

import dataclasses
from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Any, Self

import numpy as np
from google.protobuf.message import Message
from numpy.typing import NDArray

from attnd import errors
from attnd._data import _tensors
from attnd._data._payload import Result
from attnd._data._tensors import CACHE_TYPES, T, Tensor
from attnd._split._batch import Batch, StepSequence, Tables, runs
from attnd._state._lease import Lease
from attnd._state._sessions import StepSessions
from attnd._state._steps import Buffers, FusedBuffers, Steps, keys_and_values
from attnd._state._weights import FusedLayer
from attnd._transport._connection import Connection, M, request_id
from attnd.v1 import attnd_pb2 as pb

if TYPE_CHECKING:
    from attnd._shard._sharded_pool import ShardedPool

# An upper bound on a page's number in a message.
_PAGE_NUMBER_BYTES = 10


class Sequences(list[int]):
    """The handles of new sequences. As a context manager, it releases those that it then holds."""

    def __init__(self, pool: "Pool | ShardedPool", handles: Iterable[int]) -> None:
        super().__init__(handles)
        self.pool = pool

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.pool._forget(self)


class Pool:
    """Paged K/V for all layers of a model. `Client.create_pool` and `Client.open_pool` give one.

    It has a lease of its own, which it renews, and it numbers its writes. Calls may overlap, as
    long as no two write the same sequence or page.
    """

    def __init__(
        self, connection: Connection, status: pb.GetStatusResponse, lease: Lease, pool: pb.Pool
    ) -> None:
        #: Names the pool to `Client.open_pool`, in any process.
        self.handle = pool.pool
        #: As it was created, with the device filled in.
        self.spec = pool.spec
        #: Of its server.
        self.address = connection.settings.address
        self._connection = connection
        self._lease = lease
        self._sessions = StepSessions(connection, status, lease)
        self._steps = Steps(self._sessions, pool)
        self._type = next(kind for kind in CACHE_TYPES if kind.code == pool.spec.dtype)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    async def close(self) -> None:
        """Frees the sequences made through this object, and the pool if it was created so too."""
        await self._sessions.close()

    async def delete(self, *, timeout: float | None = None) -> None:
        """Frees the pool, whoever created it."""
        request = pb.DeletePoolRequest(pool=self.handle)
        await self._call("DeletePool", request, pb.DeletePoolResponse, timeout)
        await self.close()

    async def inspect(self, *, timeout: float | None = None) -> pb.Pool:
        """The pool's bytes, free pages and number of sequences."""
        request = pb.InspectPoolRequest(pool=self.handle)
        return await self._call("InspectPool", request, pb.Pool, timeout)

    def batch(
        self,
        sequences: Iterable[StepSequence],
        tables: Mapping[int, Tables] | None = None,
        placement: pb.Placement | None = None,
        *,
        positions: Tensor | None = None,
    ) -> Batch:
        """Describes a batch, which then crosses the wire once for all layers that step with it.

        A caller's pool needs `tables`, by the index of each group. For fused steps, `positions`
        [tokens] gives each token's row of the rotary table, if that is not its position as a query.
        All tensors are copied.
        """
        return Batch(self.handle, sequences, tables or {}, placement, positions)

    async def step(
        self,
        batch: Batch,
        layer: int,
        q: T,
        k: T | None = None,
        v: T | None = None,
        options: pb.AttentionOptions | None = None,
        *,
        want_lse: bool = False,
        out: T | None = None,
        timeout: float | None = None,
    ) -> Result[T]:
        """Appends k and v [rows, Hkv, D] to one layer, and attends q [tokens, Hq, Dk] to it.

        Without k it only attends. The result is written to `out` if that is given.
        """
        request = pb.StepRequest(layer=layer, options=options, want_lse=want_lse)
        tensors = {"q": q} | keys_and_values(k, v)
        return await self._steps.run(batch, request, tensors, out, self._deadline(timeout))

    async def fused_step(
        self,
        batch: Batch,
        layer: int,
        hidden: T,
        weights: FusedLayer,
        options: pb.AttentionOptions | None = None,
        *,
        out: T | None = None,
        timeout: float | None = None,
    ) -> Result[T]:
        """Runs a whole attention layer on hidden states [tokens, inputs], and appends its K and V.

        The result is [tokens, outputs], and is written to `out` if that is given.
        """
        request = pb.StepRequest(layer=layer, options=options, fused=weights.message)
        deadline, width = self._deadline(timeout), weights.out.spec.shape[0]
        try:
            return await self._steps.run(batch, request, {"hidden": hidden}, out, deadline, width)
        except errors.CacheLost as error:
            if weights.qkv.address not in ("", self.address):
                error.add_note(
                    f"The pool is at {self.address}, but the weights are at {weights.qkv.address}."
                )
            raise

    async def append(
        self, batch: Batch, layer: int, k: T, v: T | None = None, *, timeout: float | None = None
    ) -> None:
        """A step with no queries."""
        request = pb.StepRequest(layer=layer)
        await self._steps.run(batch, request, keys_and_values(k, v), None, self._deadline(timeout))

    async def buffers(
        self, layer: int, q: T, k: T, v: T | None = None, *, timeout: float | None = None
    ) -> Buffers[T]:
        """Copies of these tensors, and an `out`, in memory that the server shares if it can.

        A step that is given exactly these four then copies nothing, in any layer of this shape.
        """
        tensors = {"q": q} | keys_and_values(k, v)
        width = self._steps.group(layer).value_dim
        return await self._steps.share(Buffers, tensors, width, self._deadline(timeout))

    async def fused_buffers(
        self, hidden: T, weights: FusedLayer, *, timeout: float | None = None
    ) -> FusedBuffers[T]:
        """As `buffers`, with a `hidden` and an `out` for fused steps."""
        deadline, width = self._deadline(timeout), weights.out.spec.shape[0]
        return await self._steps.share(FusedBuffers, {"hidden": hidden}, width, deadline)

    async def create_sequences(self, count: int, *, timeout: float | None = None) -> Sequences:
        """Makes empty sequences in the server's pool."""
        request = pb.CreateSequencesRequest(
            lease=self._lease.handle, pool=self.handle, count=count, request_id=request_id()
        )
        response = await self._call("CreateSequences", request, pb.SequenceHandles, timeout)
        return Sequences(self, response.sequences)

    async def fork(self, parents: Iterable[int], *, timeout: float | None = None) -> Sequences:
        """Makes one child of each parent. They share pages until one of them writes there."""
        request = pb.ForkSequencesRequest(
            lease=self._lease.handle, parents=parents, request_id=request_id()
        )
        response = await self._call("ForkSequences", request, pb.SequenceHandles, timeout)
        return Sequences(self, response.sequences)

    async def truncate(
        self, sequences: Iterable[int], lengths: Iterable[int], *, timeout: float | None = None
    ) -> None:
        """Shortens sequences in every layer. That also undoes a step that failed midway."""
        order = pb.WriteOrder(number=self._steps.writes.number())
        request = pb.TruncateSequencesRequest(sequences=sequences, lengths=lengths, order=order)
        await self._call("TruncateSequences", request, pb.TruncateSequencesResponse, timeout)

    async def inspect_sequences(
        self, sequences: Iterable[int], *, timeout: float | None = None
    ) -> list[pb.SequenceState]:
        """Their lengths and pages. Call it before writing a sequence that another client wrote."""
        request = pb.InspectSequencesRequest(sequences=sequences)
        response = await self._call(
            "InspectSequences", request, pb.InspectSequencesResponse, timeout
        )
        seen = max((state.write_number for state in response.sequences), default=0)
        self._steps.writes.outnumber(seen)
        return list(response.sequences)

    async def release(self, sequences: Iterable[int], *, timeout: float | None = None) -> None:
        """Frees sequences, and the pages that no other one shares."""
        request = pb.ReleaseSequencesRequest(sequences=sequences)
        await self._call("ReleaseSequences", request, pb.ReleaseSequencesResponse, timeout)

    async def read_pages(
        self, layer: int, pages: Iterable[int], *, timeout: float | None = None
    ) -> tuple[NDArray[Any], NDArray[Any] | None]:
        """K and V [pages * page_size, Hkv, D] of a caller's pool. V is None with v_in_k.

        NumPy has no bf16 or fp8, so those come as their bits, in uint16 and uint8.
        """
        deadline = self._deadline(timeout)
        pages, group = list(pages), self._steps.group(layer)
        k, v = (
            np.empty((len(pages) * group.page_size, group.kv_heads, dim), self._type.bits)
            for dim in (group.key_dim, 0 if group.v_in_k else group.value_dim)
        )
        for some, rows in self._page_runs(group, len(pages)):
            request = pb.ReadPagesRequest(pool=self.handle, layer=layer, pages=pages[some])
            response = await self._connection.call(
                "ReadPages", request, pb.ReadPagesResponse, deadline
            )
            k[rows] = _tensors.from_message(response.k, CACHE_TYPES)
            if not group.v_in_k:
                v[rows] = _tensors.from_message(response.v, CACHE_TYPES)
        return k, None if group.v_in_k else v

    async def write_pages(
        self,
        layer: int,
        pages: Iterable[int],
        k: Tensor,
        v: Tensor | None = None,
        *,
        timeout: float | None = None,
    ) -> None:
        """Overwrites pages of a caller's pool with tensors of its type, or with their bits."""
        deadline = self._deadline(timeout)
        pages, group = list(pages), self._steps.group(layer)
        if len(set(pages)) < len(pages):
            raise errors.InvalidArgument("pages names a page twice, but may name it once")
        if stray := [page for page in pages if not 0 <= page < group.pages]:
            raise errors.InvalidArgument(
                f"pages names page {stray[0]}, but each must be 0 to {group.pages - 1}"
            )
        tensors = keys_and_values(k, v)
        kinds = self._type, dataclasses.replace(self._type, library_name=self._type.bits.name)
        for name, tensor in tensors.items():
            shape = _tensors.form_of(name, _tensors.signature(tensor), 3, kinds).shape
            if shape[0] != len(pages) * group.page_size:
                raise errors.InvalidArgument(
                    f"{name} has {shape[0]} rows, but {len(pages)} pages of {group.page_size} "
                    f"take {len(pages) * group.page_size}"
                )
        for some, rows in self._page_runs(group, len(pages)):
            request = pb.WritePagesRequest(pool=self.handle, layer=layer, pages=pages[some])
            for name, tensor in tensors.items():
                getattr(request, name).CopyFrom(_tensors.to_message(name, tensor[rows], 3, kinds))
            await self._write("WritePages", request, pb.WritePagesResponse, deadline)

    async def copy_pages(
        self,
        sources: Iterable[int],
        targets: Iterable[int],
        group: int = 0,
        *,
        timeout: float | None = None,
    ) -> None:
        """Copies pages of a caller's pool, in every layer of one group."""
        request = pb.CopyPagesRequest(
            pool=self.handle, group=group, sources=sources, targets=targets
        )
        await self._write("CopyPages", request, pb.CopyPagesResponse, self._deadline(timeout))

    def _deadline(self, timeout: float | None) -> float:
        if self._sessions.closed:
            raise errors.CacheLost("cache lost: the pool is closed")
        return self._connection.deadline(timeout)

    def _page_runs(self, group: pb.LayerGroup, count: int) -> list[tuple[slice, slice]]:
        """The pages of each message, and their rows."""
        size = group.page_size
        elements = size * group.kv_heads * (group.key_dim + group.value_dim * (not group.v_in_k))
        most = self._steps.limits.bytes // (
            elements * self._type.bits.itemsize + _PAGE_NUMBER_BYTES
        )
        return [(run, slice(run.start * size, run.stop * size)) for run in runs(count, most)]

    async def _call(
        self, method: str, request: Message, response: type[M], timeout: float | None
    ) -> M:
        return await self._connection.call(method, request, response, self._deadline(timeout))

    async def _forget(self, sequences: list[int]) -> None:
        """Releases without errors, which would hide the one that ended a `with` block."""
        if not self._sessions.closed:
            request = pb.ReleaseSequencesRequest(sequences=sequences)
            await self._lease.free("ReleaseSequences", request)

    async def _write(
        self,
        method: str,
        request: pb.WritePagesRequest | pb.CopyPagesRequest,
        response: type[Message],
        deadline: float,
    ) -> None:
        writes = self._steps.writes
        await writes.settle(deadline)
        session = self._sessions.take()
        try:
            request.order.number, request.order.writer = writes.number(), session.writer
            await self._connection.call(method, request, response, deadline)
        except BaseException:
            if self.spec.owner == pb.PAGE_OWNER_CALLER:
                writes.failed(session.writer)
            raise
        finally:
            self._sessions.give(session)

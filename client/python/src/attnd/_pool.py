"""A KV cache on one server or several, for asyncio. `_blocking.py` derives the blocking form."""

import contextlib
import dataclasses
import itertools
import weakref
from collections.abc import Iterable, Mapping
from typing import Any, Generic, TypeVar

import numpy as np

from attnd import _core, _tensors, errors
from attnd._calls import Calls, Resource
from attnd._channel import TRANSPORTS, Channel, Transport, rules_of
from attnd._descriptions import Batch, FusedLayer, StepSequence, Tables
from attnd._results import ATTENTION, FUSED, Kind, Layout, Lists, Result, layout_of
from attnd._sparse import export_extras, select_fields
from attnd._tensors import CACHE_TYPES, F32, DataType, T, Tensor
from attnd.v1 import attnd_pb2 as pb

_ALIGNMENT = 256
MLA_RECORD_BYTES = 656


class Sequences(list[int], contextlib.AbstractAsyncContextManager["Sequences"]):
    """The handles of new sequences. As a context manager, it releases those that it then holds."""

    def __init__(self, pool: "Cache", handles: Iterable[int]) -> None:
        super().__init__(handles)
        self.pool = pool

    async def __aexit__(self, *_: object) -> None:
        await self.pool._discard(self)


class Shared(Resource, Generic[T]):
    """A step's tensors, for the caller to write and read in place. They serve one step at a time.

    After a step has failed, the server may write `out` until the next step. Once it is closed, they
    are ordinary tensors.
    """

    def __init__(self, calls: Calls, region: Any, tensors: list[Any]) -> None:
        self._calls, self._native, self._tensors = calls, region, tensors
        self.out: T = tensors[3]


class Buffers(Shared[T]):
    __doc__ = Shared.__doc__

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self.q: T = self._tensors[0]
        self.k: T = self._tensors[1]
        self.v: T | None = self._tensors[2]


class FusedBuffers(Shared[T]):
    __doc__ = Shared.__doc__

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self.hidden: T = self._tensors[0]


S = TypeVar("S", bound=Shared[Any])


def _places(layout: Layout, tensors: list[Any]) -> list[int]:
    """What can change while PyTorch's tensors stay the same objects."""
    if layout.q.device is None:
        return []
    return [layout.q.stream(), *[each.data_ptr() for each in tensors if each is not None]]


class Cache(Resource):
    """What a pool and a sharded pool have in common."""

    def __init__(self, calls: Calls, native: Any, key: int, spec: pb.PoolSpec) -> None:
        self._calls, self._native = calls, native
        self._key = key  # What its batches name.
        self._groups = {layer: group for group in spec.groups for layer in group.layers}
        self._widths = {layer: group.value_dim for layer, group in self._groups.items()}
        # The tensors of each set of buffers need no more checks. They are kept, so their ids stand.
        self._buffers: dict[tuple[int, ...], tuple[Layout, Any, Any, list[Any]]] = {}
        self._channels: weakref.WeakSet[Channel] = weakref.WeakSet()

    async def close(self) -> None:
        for channel in list(self._channels):
            await channel.close()
        await super().close()

    async def channel(
        self, device: Any = None, transport: Transport = "auto", *, timeout: float | None = None
    ) -> Channel:
        """The quickest way to step a whole model whose tensors are on PyTorch's `device`.

        The default transport is the first of "memory", "ucx" and "stream" that works, but a client
        that uses TLS gets UCX only by naming it.
        """
        if transport not in TRANSPORTS:
            raise errors.InvalidArgument(
                f"transport is {transport!r}, but must be one of {', '.join(TRANSPORTS)}"
            )
        arguments = _tensors.gpu_of(device), TRANSPORTS.index(transport)
        opened = Channel(
            self._calls, self, *await self._call(_core.open_channel, timeout, *arguments)
        )
        self._channels.add(opened)
        return opened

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
        return Batch(self._key, sequences, tables or {}, placement, positions)

    async def step(
        self,
        batch: Batch,
        layer: int,
        q: T,
        k: T | None = None,
        v: T | None = None,
        options: pb.AttentionOptions | None = None,
        *,
        indices: Tensor | None = None,
        bias: Tensor | None = None,
        want_lse: bool = False,
        out: T | None = None,
        timeout: float | None = None,
    ) -> Result[T]:
        """Appends k and v [rows, Hkv, D] to one layer, and attends q [tokens, Hq, Dk] to it.

        Without k it only attends. The result is written to `out` if that is given. `indices` and
        `bias` are as in `Client.attend`.
        """
        kind = ATTENTION, self._width_of(layer), want_lse
        return await self._step(
            batch, layer, options, None, kind, q, k, v, out, timeout, indices, bias
        )

    async def select(
        self,
        batch: Batch,
        layer: int,
        q: T,
        k: T | None,
        count: int,
        options: pb.AttentionOptions | None = None,
        *,
        weights: Tensor | None = None,
        block: int = 0,
        local_blocks: int = 0,
        timeout: float | None = None,
    ) -> Result[T]:
        """Appends index keys k [rows, 1, D], and lists the `count` best for q [tokens, J, D].

        The result serves as `indices`: visible keys in rising order, and then -1.

        Args:
            weights: [tokens, J] in f32. A key scores the sum of weights[j] * relu(scale * q[j].k),
                and the result is [tokens, count].
            block: In place of `weights`: each head lists blocks of this many positions, by their
                largest scale * q[j].k, and the result is [tokens, J, count].
            local_blocks: The query's own block and those before it, this many, are always listed.
        """
        fields = select_fields(count, block, local_blocks, False)
        kind = ATTENTION, Lists(count, block > 0, False), False
        return await self._step(
            batch, layer, options, fields, kind, q, k, None, None, timeout, weights=weights
        )

    async def append(
        self, batch: Batch, layer: int, k: T, v: T | None = None, *, timeout: float | None = None
    ) -> None:
        """A step with no queries."""
        kind = ATTENTION, self._group(layer).value_dim, False
        await self._step(batch, layer, None, None, kind, None, k, v, None, timeout)

    async def create_sequences(self, count: int, *, timeout: float | None = None) -> Sequences:
        """Makes empty sequences in the server's pool."""
        return Sequences(self, await self._call(_core.create_sequences, timeout, count))

    async def fork(self, parents: Iterable[int], *, timeout: float | None = None) -> Sequences:
        """Makes one child of each parent. They share pages until one of them writes there."""
        return Sequences(self, await self._call(_core.fork, timeout, list(parents)))

    async def truncate(
        self, sequences: Iterable[int], lengths: Iterable[int], *, timeout: float | None = None
    ) -> None:
        """Shortens sequences in every layer. That also undoes a step that failed midway."""
        await self._call(_core.truncate, timeout, list(sequences), list(lengths))

    async def inspect_sequences(
        self, sequences: Iterable[int], *, timeout: float | None = None
    ) -> list[pb.SequenceState]:
        """Their lengths and pages. Call it before writing a sequence that another client wrote."""
        answer = await self._call(_core.inspect_sequences, timeout, list(sequences))
        return list(pb.InspectSequencesResponse.FromString(answer).sequences)

    async def release(self, sequences: Iterable[int], *, timeout: float | None = None) -> None:
        """Frees sequences, and the pages that no other one shares."""
        await self._call(_core.release, timeout, list(sequences))

    async def _discard(self, sequences: list[int]) -> None:
        """Releases without errors, for a finalizer or the end of a `with` block."""
        with contextlib.suppress(errors.CacheLost):
            await self._call(_core.discard, None, list(sequences))

    async def _call(self, function: Any, timeout: float | None, *arguments: Any) -> Any:
        return await self._calls.run(function, timeout, self._native, *arguments)

    def _group(self, layer: int) -> pb.LayerGroup:
        if layer not in self._groups:
            raise errors.InvalidArgument(
                f"layer is {layer}, but the pool has layers {sorted(self._groups)}"
            )
        return self._groups[layer]

    async def _step(
        self,
        batch: Batch,
        layer: int,
        options: pb.AttentionOptions | None,
        fields: bytes | None,
        kind: Kind,
        q: Any,
        k: Any,
        v: Any,
        out: Any,
        timeout: float | None,
        indices: Any = None,
        bias: Any = None,
        weights: Any = None,
    ) -> Result[Any]:
        """`fields` are those of the request that a plain step lacks."""
        self._check_batch(batch)
        rules = rules_of(options)
        layout, tensors, written, lse = self._export(kind, q, k, v, out)
        if indices is not None or bias is not None or weights is not None:
            more, extras = export_extras(layout.q, indices, bias, weights)
            fields, tensors = (fields or b"") + more, tensors + extras
        execution = await self._calls.run(
            _core.step, timeout, self._native, batch._native, layer, rules, fields, tensors
        )
        return layout.result(written, lse, execution, out)

    def _check_batch(self, batch: Batch) -> None:
        if batch.pool != self._key:
            raise errors.InvalidArgument("the batch was made by another pool")

    def _width_of(self, layer: int) -> int:
        return self._widths.get(layer) or self._group(layer).value_dim

    def _export(self, kind: Kind, q: Any, k: Any, v: Any, out: Any) -> tuple[Layout, Any, Any, Any]:
        """The tensors' layout, and then as `Layout.export`."""
        if out is not None and not kind[2]:
            known = self._buffers.get((id(q), id(k), id(v), id(out)))
            if known and _places(known[0], known[3]) == known[1]:
                return known[0], known[2], out, None
        layout = layout_of(*kind, q, k, v)
        return layout, *layout.export(q, k, v, out)


class Pool(Cache):
    """Paged K/V for all layers of a model. `Client.create_pool` and `Client.open_pool` give one.

    It has a lease of its own, which it renews, and it numbers its writes. Calls may overlap, as
    long as no two write the same sequence or page. Closing it frees the sequences made through it,
    and the pool if it was created so too.
    """

    def __init__(self, calls: Calls, native: Any, handle: int, spec: bytes, address: str) -> None:
        #: Names the pool to `Client.open_pool`, in any process.
        self.handle = handle
        #: As it was created, with the device filled in.
        self.spec = pb.PoolSpec.FromString(spec)
        #: Of its server.
        self.address = address
        super().__init__(calls, native, handle, self.spec)

    async def delete(self, *, timeout: float | None = None) -> None:
        """Frees the pool, whoever created it."""
        await self._call(_core.delete_pool, timeout)
        await self.close()

    async def inspect(self, *, timeout: float | None = None) -> pb.Pool:
        """The pool's bytes, free pages and number of sequences."""
        return pb.Pool.FromString(await self._call(_core.inspect_pool, timeout))

    async def fused_step(
        self,
        batch: Batch,
        layer: int,
        hidden: T,
        weights: FusedLayer,
        options: pb.AttentionOptions | None = None,
        *,
        indices: Tensor | None = None,
        bias: Tensor | None = None,
        out: T | None = None,
        timeout: float | None = None,
    ) -> Result[T]:
        """Runs a whole attention layer on hidden states [tokens, inputs], and appends its K and V.

        The result is [tokens, outputs], and is written to `out` if that is given.
        """
        kind = FUSED, weights.out.spec.shape[0], False
        step = batch, layer, options, weights._settings, kind, hidden, None, None, out
        try:
            return await self._step(*step, timeout, indices, bias)
        except errors.CacheLost as error:
            if weights.qkv.address not in ("", self.address):
                error.add_note(
                    f"The pool is at {self.address}, but the weights are at {weights.qkv.address}."
                )
            raise

    async def buffers(
        self, layer: int, q: T, k: T, v: T | None = None, *, timeout: float | None = None
    ) -> Buffers[T]:
        """Copies of these tensors, and an `out`, in memory that the server shares if it can.

        The pool's steps then copy none of them.
        """
        layout = layout_of(ATTENTION, self._group(layer).value_dim, False, q, k, v)
        return await self._share(Buffers, layout, [q, k, v, None], timeout)

    async def fused_buffers(
        self, hidden: T, weights: FusedLayer, *, timeout: float | None = None
    ) -> FusedBuffers[T]:
        """As `buffers`, with a `hidden` and an `out` for fused steps."""
        layout = layout_of(FUSED, weights.out.spec.shape[0], False, hidden, None, None)
        return await self._share(FusedBuffers, layout, [hidden, None, None, None], timeout)

    async def read_pages(
        self,
        layer: int,
        pages: Iterable[int],
        *,
        scales: bool = False,
        timeout: float | None = None,
    ) -> tuple[Any, ...]:
        """K and V [pages * page_size, Hkv, D] of a caller's pool. V is None with v_in_k.

        NumPy has no bf16 or fp8, so those come as their bits, in uint16 and uint8. An MLA record
        comes as its 656 bytes. With `scales`, K's and V's scales [pages * page_size, Hkv] follow,
        or None where there are none. A group that keeps them for each token needs that.
        """
        pages, group = list(pages), self._group(layer)
        kind, rows = self._type_of(group), (len(pages) * group.page_size, group.kv_heads)
        by_token = kind.bits.itemsize == 1 and not (
            group.mla_record or group.key_scales or group.value_scales
        )
        if by_token and not scales:
            raise errors.InvalidArgument(
                f"layer {layer} keeps a scale for each token and head, so its pages need them: "
                "read with scales=True, and give all four to write_pages"
            )
        k = np.empty((*rows, MLA_RECORD_BYTES if group.mla_record else group.key_dim), kind.bits)
        v = None if group.v_in_k else np.empty((*rows, group.value_dim), kind.bits)
        own = (np.empty(rows, F32.bits) if by_token and x is not None else None for x in (k, v))
        arrays = k, v, *own
        exported = tuple(
            None if array is None else (each.code, array)
            for array, each in zip(arrays, (kind, kind, F32, F32), strict=True)
        )
        await self._call(_core.read_pages, timeout, layer, pages, exported)
        return arrays if scales else arrays[:2]

    async def write_pages(
        self,
        layer: int,
        pages: Iterable[int],
        k: Tensor,
        v: Tensor | None = None,
        k_scales: Tensor | None = None,
        v_scales: Tensor | None = None,
        *,
        timeout: float | None = None,
    ) -> None:
        """Overwrites pages of a caller's pool with tensors of their type, or with their bits.

        It needs the scales exactly where `read_pages` gives them.
        """
        stored = self._type_of(self._group(layer))

        def export(name: str, tensor: Any, rank: int, kind: DataType) -> Any:
            if tensor is None:
                return None
            kinds = kind, dataclasses.replace(kind, library_name=kind.bits.name)
            form = _tensors.form_of(name, _tensors.signature(tensor), rank, kinds)
            if form.device is None:
                return form.export(np.ascontiguousarray(tensor))
            # As bytes, since not every PyTorch exports fp8.
            bits = tensor.detach().cpu().resolve_neg().contiguous().view(_tensors.torch().uint8)
            return form.type.code, bits.numpy().view(form.type.bits)

        exported = (
            export("k", k, 3, stored),
            export("v", v, 3, stored),
            export("k_scales", k_scales, 2, F32),
            export("v_scales", v_scales, 2, F32),
        )
        await self._call(_core.write_pages, timeout, layer, list(pages), exported)

    async def copy_pages(
        self,
        sources: Iterable[int],
        targets: Iterable[int],
        group: int = 0,
        *,
        timeout: float | None = None,
    ) -> None:
        """Copies pages of a caller's pool, in every layer of one group."""
        await self._call(_core.copy_pages, timeout, group, list(sources), list(targets))

    def _type_of(self, group: pb.LayerGroup) -> DataType:
        return next(kind for kind in CACHE_TYPES if kind.code == (group.dtype or self.spec.dtype))

    async def _share(
        self, kind: type[S], layout: Layout, given: list[Any], timeout: float | None
    ) -> S:
        forms = layout.q, layout.k, layout.v, layout.out
        sizes = (-(-form.size // _ALIGNMENT) * _ALIGNMENT if form else 0 for form in forms)
        *offsets, size = itertools.accumulate(sizes, initial=0)
        region, memory, address = await self._call(_core.share, timeout, size, layout.q.gpu)
        tensors = []
        # Tensors made in PyTorch's inference mode could not be written outside it.
        in_torch = layout.q.device is not None
        with _tensors.torch().inference_mode(False) if in_torch else contextlib.nullcontext():
            for form, offset, source in zip(forms, offsets, given, strict=True):
                shared = form and address and form.size and not form.foreign
                own = form.at(address + offset, memory) if shared else form and form.empty()
                tensors.append(own.to(form.device) if form and form.foreign else own)
                if source is not None:
                    _tensors.assign(tensors[-1], source)
        buffers, key = kind(self._calls, region, tensors), tuple(map(id, tensors))
        if address and not layout.q.foreign:
            self._buffers[key] = (
                layout,
                _places(layout, tensors),
                layout.export(*tensors)[0],
                tensors,
            )
            weakref.finalize(buffers, self._buffers.pop, key)
        return buffers


class ShardedPool(Cache):
    """A `Pool` on each of several servers. `shard_by_heads` and `shard_by_keys` give one.

    Its calls run on those servers at once, and raise `CacheLost` if any server's does. The handles
    of its sequences mean something to this object only.
    """

    def __init__(self, calls: Calls, native: Any, shards: list[Any]) -> None:
        #: In the servers' order: to inspect them, and to read, write or copy a caller's pages.
        self.shards = [Pool(calls, *facts) for facts in shards]
        super().__init__(calls, native, id(self), self.shards[0].spec)

    async def close(self) -> None:
        for shard in self.shards:
            await shard.close()
        await super().close()

"""One cache over several servers, for asyncio. `_blocking.py` derives the blocking form."""

import contextlib
import itertools
import time
import weakref
from collections.abc import Callable, Coroutine, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, Self, TypeVar

from attnd import errors
from attnd._client import Client
from attnd._data import _tensors
from attnd._data._payload import Result, describe
from attnd._data._tensors import CacheType, T
from attnd._shard._sharding import ByHeads, ByKeys, Part, check_tensors, join_executions
from attnd._split._attend import check_rows, merge
from attnd._split._batch import Batch, StepSequence, Tables, check_sequences
from attnd._state._pool import Pool, Sequences
from attnd._state._steps import keys_and_values
from attnd.v1 import attnd_pb2 as pb

R = TypeVar("R")


@dataclass(frozen=True)
class _Spread:
    """A sequence: its handle on each shard, and the shard of its first keys."""

    handles: tuple[int, ...]
    first: int


@dataclass(frozen=True)
class _Dealt:
    """One shard's form of a batch."""

    shard: int
    batch: Batch
    rows: Any = None
    #: The layers of the groups that have passed a check.
    checked: set[int] = field(default_factory=set)


async def shard_by_heads(
    servers: Iterable[Client],
    groups: Iterable[pb.LayerGroup],
    dtype: CacheType | Any,
    *,
    owner: Literal["server", "caller"] = "server",
    device: str = "",
    timeout: float | None = None,
) -> "ShardedPool":
    """A pool whose servers each hold some of the KV heads of every token.

    `servers` may be from `Client.servers`, and each of them gets all of a group's `pages`.
    """
    servers = list(servers)
    return await _create(servers, ByHeads(len(servers)), groups, dtype, owner, device, timeout)


async def shard_by_keys(
    servers: Iterable[Client],
    groups: Iterable[pb.LayerGroup],
    dtype: CacheType | Any,
    range_tokens: int,
    *,
    device: str = "",
    timeout: float | None = None,
) -> "ShardedPool":
    """A pool whose sequences keep `range_tokens` keys on one server and as many on each next one.

    The last takes all the rest. New sequences start on each server in turn.
    """
    servers = list(servers)
    sharding = ByKeys(len(servers), range_tokens)
    return await _create(servers, sharding, groups, dtype, "server", device, timeout)


async def _create(
    servers: list[Client],
    sharding: ByHeads | ByKeys,
    groups: Iterable[pb.LayerGroup],
    dtype: Any,
    owner: Literal["server", "caller"],
    device: str,
    timeout: float | None,
) -> "ShardedPool":
    if not servers:
        raise errors.InvalidArgument("servers is empty, but a sharded pool needs at least one")
    groups, pools = list(groups), []
    async with contextlib.AsyncExitStack() as on_failure:
        for shard, server in enumerate(servers):
            own = sharding.groups(groups, shard)
            pool = await server.create_pool(own, dtype, owner=owner, device=device, timeout=timeout)
            pools.append(await on_failure.enter_async_context(pool))
        on_failure.pop_all()
    return ShardedPool(pools, sharding, groups)


class ShardedPool:
    """A `Pool` on each of several servers. `shard_by_heads` and `shard_by_keys` give one.

    Its calls are those of `Pool`, and raise `CacheLost` if any server's does. The handles of its
    sequences mean something to this object only.
    """

    def __init__(
        self, pools: list[Pool], sharding: ByHeads | ByKeys, groups: list[pb.LayerGroup]
    ) -> None:
        #: In the servers' order: to inspect them, and to read, write or copy a caller's pages.
        self.shards = pools
        self._sharding = sharding
        self._callers = pools[0].spec.owner == pb.PAGE_OWNER_CALLER
        self._kv_heads = {layer: group.kv_heads for group in groups for layer in group.layers}
        self._windowed = any(group.HasField("window_left") for group in groups)
        self._io = pools[0]._connection.io
        self._forked = False
        self._sequences: dict[int, _Spread] = {}
        self._turns = itertools.count()
        self._dealt: weakref.WeakKeyDictionary[Batch, dict[int | None, list[_Dealt]]]
        self._dealt = weakref.WeakKeyDictionary()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    async def close(self) -> None:
        await self._on_each(lambda _, pool: pool.close())

    def batch(
        self,
        sequences: Iterable[StepSequence],
        tables: Mapping[int, Tables] | None = None,
        placement: pb.Placement | None = None,
    ) -> Batch:
        batch = self.shards[0].batch(sequences, tables, placement)
        self._dealt[batch] = {}
        return batch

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
        """Runs on its servers at once. `execution` is that of the slowest, coarse ones first.

        A step that only some servers took is undone if another refused it. If one did not answer,
        the error has a note that says to truncate.
        """
        left = self._clock(timeout)
        tensors = {"q": q} | keys_and_values(k, v)
        width = self.shards[0]._steps.group(layer).value_dim
        payload = describe(pb.StepRequest, tensors, width, want_lse)
        if out is not None:
            payload.check_out(out)
        whole = payload.outputs["out"].empty() if out is None else out
        dealt, parts = self._parts(batch, layer, tensors, options or pb.AttentionOptions())
        await self._check(dealt, parts, layer, left())
        merged = isinstance(self._sharding, ByKeys) and len(parts) > 1
        calls = [
            self.shards[own.shard].step(
                own.batch,
                layer,
                **part.tensors,
                options=part.options,
                want_lse=want_lse or merged,
                out=None if merged else whole if part.heads is None else whole[:, part.heads],
                timeout=left(),
            )
            for own, part in zip(dealt, parts, strict=True)
        ]
        results = await self._write(dealt, calls, layer, k is not None)
        lse = payload.outputs["lse"].empty() if want_lse else None
        if merged:
            total = merge(results)
            _tensors.assign(whole, total.out)
            lse = total.lse if want_lse else None
        elif lse is not None:
            for part, result in zip(parts, results, strict=True):
                _tensors.assign(lse[:, part.heads or slice(None)], result.lse)
        return Result(whole, lse, join_executions(result.execution for result in results))

    async def append(
        self, batch: Batch, layer: int, k: T, v: T | None = None, *, timeout: float | None = None
    ) -> None:
        left, tensors = self._clock(timeout), keys_and_values(k, v)
        describe(pb.StepRequest, tensors, self.shards[0]._steps.group(layer).value_dim, False)
        dealt, parts = self._parts(batch, layer, tensors, pb.AttentionOptions())
        await self._check(dealt, parts, layer, left())
        calls = [
            self.shards[own.shard].append(own.batch, layer, **part.tensors, timeout=left())
            for own, part in zip(dealt, parts, strict=True)
        ]
        await self._write(dealt, calls, layer, True)

    async def create_sequences(self, count: int, *, timeout: float | None = None) -> Sequences:
        firsts = (turn % len(self.shards) for turn in self._turns)
        return await self._make(lambda _, p: p.create_sequences(count, timeout=timeout), firsts)

    async def fork(self, parents: Iterable[int], *, timeout: float | None = None) -> Sequences:
        spreads, self._forked = self._find(parents), True
        return await self._make(
            lambda shard, pool: pool.fork(_on(shard, spreads), timeout=timeout),
            (spread.first for spread in spreads),
        )

    async def truncate(
        self, sequences: Iterable[int], lengths: Iterable[int], *, timeout: float | None = None
    ) -> None:
        left, sequences, lengths = self._clock(timeout), list(sequences), list(lengths)
        if len(lengths) != len(sequences):
            raise errors.InvalidArgument(
                f"lengths has {len(lengths)} entries, but sequences has {len(sequences)}"
            )
        # Each server sees only its own part, so none can refuse for all of them.
        states = await self.inspect_sequences(sequences, timeout=left())
        for index, (length, state) in enumerate(zip(lengths, states, strict=True)):
            if length < 0:
                raise errors.InvalidArgument(f"lengths[{index}] is {length}, but must be 0 or more")
            if length > min(state.lengths):
                raise errors.FailedPrecondition(
                    f"lengths[{index}] is {length}, but a layer has {min(state.lengths)} tokens"
                )
        if self._windowed and isinstance(self._sharding, ByKeys):
            # One shard may have freed keys that a length needs, which forks find out at no risk.
            async with await self.fork(sequences, timeout=left()) as trial:
                await self._cut(trial, lengths, left())
        await self._cut(sequences, lengths, left())

    async def inspect_sequences(
        self, sequences: Iterable[int], *, timeout: float | None = None
    ) -> list[pb.SequenceState]:
        spreads = self._find(sequences)
        states = await self._on_each(
            lambda shard, pool: pool.inspect_sequences(_on(shard, spreads), timeout=timeout)
        )
        return [
            self._sharding.join([own[index] for own in states], spread.first)
            for index, spread in enumerate(spreads)
        ]

    async def release(self, sequences: Iterable[int], *, timeout: float | None = None) -> None:
        known = {n: self._sequences[n] for n in sequences if n in self._sequences}
        await self._on_each(lambda i, pool: pool.release(_on(i, known.values()), timeout=timeout))
        for handle in known:
            self._sequences.pop(handle, None)

    async def _cut(self, sequences: list[int], lengths: list[int], timeout: float | None) -> None:
        spreads = self._find(sequences)

        def cut(shard: int, pool: Pool) -> Coroutine[Any, Any, None]:
            pairs = zip(spreads, lengths, strict=True)
            own = [self._sharding.length_on(shard, s.first, length) for s, length in pairs]
            return pool.truncate(_on(shard, spreads), own, timeout=timeout)

        await self._on_each(cut)

    async def _forget(self, sequences: list[int]) -> None:
        spreads = [spread for n in sequences if (spread := self._sequences.pop(n, None))]
        await self._on_each(lambda shard, pool: pool._forget(_on(shard, spreads)))

    def _clock(self, timeout: float | None) -> Callable[[], float]:
        """Gives the seconds that are left of one call."""
        deadline = self.shards[0]._deadline(timeout)
        return lambda: deadline - time.monotonic()

    def _find(self, sequences: Iterable[int]) -> list[_Spread]:
        try:
            return [self._sequences[handle] for handle in sequences]
        except KeyError as error:
            raise errors.CacheLost(
                f"cache lost: sequence {error} was released, or is not of this sharded pool"
            ) from None

    async def _on_each(self, call: Callable[[int, Pool], Coroutine[Any, Any, R]]) -> list[R]:
        return _values(await self._io.together([call(*each) for each in enumerate(self.shards)]))

    async def _make(
        self, make: Callable[[int, Pool], Coroutine[Any, Any, Sequences]], firsts: Iterable[int]
    ) -> Sequences:
        results = await self._io.together([make(*each) for each in enumerate(self.shards)])
        if any(isinstance(result, errors.Error) for result in results):
            for pool, result in zip(self.shards, results, strict=True):
                if not isinstance(result, errors.Error):
                    await pool._forget(result)
        made = _values(results)
        for handles, first in zip(zip(*made, strict=True), firsts, strict=False):
            self._sequences[handles[0]] = _Spread(handles, first)
        return Sequences(self, made[0])

    def _parts(
        self, batch: Batch, layer: int, tensors: dict[str, Any], options: pb.AttentionOptions
    ) -> tuple[list[_Dealt], list[Part]]:
        sharding, kv_heads = self._sharding, self._kv_heads[layer]
        check_tensors(tensors, options, kv_heads)
        if (forms := self._dealt.get(batch)) is None:
            raise errors.InvalidArgument("the batch was made by another pool")
        chunk = sharding.masked_chunk(options) if isinstance(sharding, ByKeys) else None
        dealt = forms.get(chunk) or forms.setdefault(chunk, self._deal(batch, chunk))
        if isinstance(sharding, ByHeads):
            return dealt, [sharding.part(tensors, options, kv_heads, own.shard) for own in dealt]
        if "k" in tensors:
            check_rows("k", batch.appended, tensors["k"].shape[0])
        return dealt, [sharding.part(tensors, options, d.rows, d is dealt[0]) for d in dealt]

    def _deal(self, batch: Batch, chunk: int | None) -> list[_Dealt]:
        """Leaves out the shards that hold none of the batch's keys."""
        sharding, message = self._sharding, batch.message
        spreads = [] if self._callers else self._find(s.sequence for s in message.sequences)
        if isinstance(sharding, ByHeads):
            return [
                _Dealt(shard, batch.renamed(pool.handle, _on(shard, spreads)))
                for shard, pool in enumerate(self.shards)
            ]
        if message.tables:
            raise errors.InvalidArgument(
                "tables must be empty, as the pool's pages are the server's"
            )
        sequences, dealt = batch.sequences(), []
        check_sequences(sequences)
        for shard, pool in enumerate(self.shards):
            own = sharding.deal(sequences, [spread.first for spread in spreads], chunk, shard)
            for sequence, spread in zip(own.sequences, spreads, strict=True):
                sequence.sequence = spread.handles[shard]
            if own.used:
                dealt.append(
                    _Dealt(shard, pool.batch(own.sequences, None, message.placement), own.rows)
                )
        return dealt

    async def _check(
        self, dealt: list[_Dealt], parts: list[Part], layer: int, timeout: float
    ) -> None:
        """An undo cannot bring back pages that left a window, or share a page again.

        By key range one server may be full while another is not, so all are asked before a group's
        first step.
        """
        if isinstance(self._sharding, ByHeads) or len(dealt) < 2 or "k" not in parts[0].tensors:
            return
        group = self.shards[0]._steps.group(layer)
        if layer in dealt[0].checked or not (self._forked or group.HasField("window_left")):
            return
        deadline, calls = time.monotonic() + timeout, []
        for own, part in zip(dealt, parts, strict=True):
            request = pb.StepRequest(layer=layer, options=part.options)
            steps = self.shards[own.shard]._steps
            calls.append(steps.check(own.batch, request, part.tensors, deadline))
        await self._write(dealt, calls, layer, False)
        dealt[0].checked.update(group.layers)

    async def _write(
        self, dealt: list[_Dealt], calls: list[Coroutine[Any, Any, R]], layer: int, appends: bool
    ) -> list[R]:
        results = await self._io.together(calls)
        try:
            return _values(results)
        except errors.Error as error:
            address = self.shards[dealt[results.index(error)].shard].address
            error.add_note(f"It came from the shard at {address}.")
            if appends and not self._callers and not isinstance(error, errors.CacheLost):
                took = (
                    d
                    for d, r in zip(dealt, results, strict=True)
                    if not isinstance(r, errors.Error)
                )
                if errors.is_in_doubt(error) or not all([await self._undo(d, layer) for d in took]):
                    error.add_note("Some shards may hold the step: truncate to its positions.")
            raise

    async def _undo(self, own: _Dealt, layer: int) -> bool:
        steps = self.shards[own.shard]._steps
        return await steps.undo(list(own.batch.outlines(steps.limits)), layer)


def _on(shard: int, spreads: Iterable[_Spread]) -> list[int]:
    return [spread.handles[shard] for spread in spreads]


def _values(results: list[R | errors.Error]) -> list[R]:
    """Raises the worst error: a lost cache, and then a call that may yet land."""
    if failures := [result for result in results if isinstance(result, errors.Error)]:
        raise max(failures, key=lambda e: (isinstance(e, errors.CacheLost), errors.is_in_doubt(e)))
    return [result for result in results if not isinstance(result, errors.Error)]

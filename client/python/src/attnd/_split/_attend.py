"""Stateless attention, cut to the server's limits: by sequence, KV head, queries and keys."""

import dataclasses
from collections.abc import Awaitable, Callable, Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from attnd import errors
from attnd._data import _tensors
from attnd._data._payload import Payload, Result, add_times, describe
from attnd._data._tensors import BOOL, T, Tensor
from attnd._transport._connection import Limits
from attnd.v1 import attnd_pb2 as pb

# An upper bound on a sequence's message, without its mask's data.
SEQUENCE_BYTES = 128


@dataclass(frozen=True)
class Sequence:
    """One sequence of a stateless batch. It takes the next rows of q, and of k and v."""

    queries: int
    keys: int
    #: The position of the first query. By default the last query stands at the last key.
    query_position: int | None = None
    #: The position of the first key.
    key_position: int = 0
    #: Boolean [queries, n] over the last n keys, shared by all heads. False hides a key.
    mask: Tensor | None = None


def merge(results: Iterable[Result[T]]) -> Result[T]:
    """Joins the results of the same queries on different ranges of keys.

    Sinks must have been given to one range only.
    """
    total = _Sum()
    for result in results:
        total.add(result)
    return total.result()


class _Sum:
    """Keeps f64 between parts, so that many of them add no rounding."""

    def __init__(self) -> None:
        self._last: Result[Any] | None = None
        self._out: NDArray[np.float64] = np.zeros(())
        self._lse: NDArray[np.float64] = np.full((), -np.inf)
        self._execution = pb.Execution()

    def add(self, part: Result[Any]) -> None:
        out, lse = _tensors.to_f64(part.out), _tensors.to_f64(part.lse)
        with np.errstate(invalid="ignore"):
            total = np.logaddexp(self._lse, lse)
            # From the larger of the two: beside a huge lse, `total` has lost the other's share.
            top = np.maximum(self._lse, lse)
            empty = np.isneginf(top)
            old, new = (np.where(empty, 1, np.exp(x - top))[..., None] for x in (self._lse, lse))
        self._out = (self._out * old + out * new) / (old + new)
        self._lse, self._last = total, part
        add_times(self._execution, part.execution)

    def result(self) -> Result[Any]:
        if self._last is None:
            raise errors.InvalidArgument("there are no results to merge")
        out = _tensors.from_f64(self._out, like=self._last.out)
        return Result(out, _tensors.from_f64(self._lse, like=self._last.lse), self._execution)


@dataclass(frozen=True)
class Part:
    """A batch, or a piece of one."""

    q: Any
    k: Any
    v: Any  # A tensor, or the number of k's elements that are the value.
    sequences: list[Sequence]
    options: pb.AttentionOptions

    def tensors(self) -> dict[str, Any]:
        return {"q": self.q, "k": self.k} | ({} if isinstance(self.v, int) else {"v": self.v})

    def payload(self) -> Payload:
        if isinstance(self.v, int):
            if self.v < 1:
                raise errors.InvalidArgument(f"v is {self.v}, but a head size must be at least 1")
            return describe(pb.AttendRequest, self.tensors(), self.v, True)
        shape = _tensors.signature(self.v)[1]
        return describe(pb.AttendRequest, self.tensors(), shape[-1] if shape else 0, True)

    def request(self) -> pb.AttendRequest:
        """All but the tensors and the placement."""
        request = pb.AttendRequest(options=self.options)
        if isinstance(self.v, int):
            request.v_dim_in_k = self.v
        for sequence in self.sequences:
            request.sequences.add(
                queries=sequence.queries,
                keys=sequence.keys,
                query_position=sequence.query_position,
                key_position=sequence.key_position or None,
                mask=mask_message(sequence.mask),
            )
        return request

    def size(self) -> int:
        masks = (s.mask.shape for s in self.sequences if s.mask is not None)
        sequences = SEQUENCE_BYTES * len(self.sequences) + sum(a * b for a, b in masks)
        return self.payload().size + sequences + self.options.ByteSize()

    def rows(self, queries: slice, keys: slice, sequences: list[Sequence]) -> "Part":
        v = self.v if isinstance(self.v, int) else self.v[keys]
        return Part(self.q[queries], self.k[keys], v, sequences, self.options)

    def heads(self, kv_heads: slice, heads: slice) -> "Part":
        options = options_of_heads(self.options, heads)
        v = self.v if isinstance(self.v, int) else self.v[:, kv_heads]
        return Part(self.q[:, heads], self.k[:, kv_heads], v, self.sequences, options)

    def block(self, queries: slice, keys: slice) -> "Part":
        """A piece of the only sequence. Sinks go with its first keys."""
        (whole,) = self.sequences
        part = self.rows(queries, keys, [sequence_block(whole, queries, keys)])
        if keys.start == 0:
            return part
        options = pb.AttentionOptions()
        options.CopyFrom(self.options)
        options.ClearField("sinks")
        return dataclasses.replace(part, options=options)


def sequence_block(whole: Sequence, queries: slice, keys: slice) -> Sequence:
    first = whole.query_position
    if first is None:
        first = whole.key_position + whole.keys - whole.queries
    mask = None
    if whole.mask is not None and (shift := whole.keys - whole.mask.shape[1]) < keys.stop:
        mask = whole.mask[queries, max(keys.start - shift, 0) : keys.stop - shift]
    return Sequence(
        queries.stop - queries.start,
        keys.stop - keys.start,
        first + queries.start,
        whole.key_position + keys.start,
        mask,
    )


def options_of_heads(whole: pb.AttentionOptions, heads: slice) -> pb.AttentionOptions:
    options = pb.AttentionOptions()
    options.CopyFrom(whole)
    options.sinks[:] = whole.sinks[heads]
    options.alibi_slopes[:] = whole.alibi_slopes[heads]
    return options


def check_heads(heads: int, kv_heads: int, options: pb.AttentionOptions) -> None:
    if kv_heads == 0 or heads % kv_heads:
        raise errors.InvalidArgument(f"k has {kv_heads} heads, which does not divide q's {heads}")
    for name in ("sinks", "alibi_slopes"):
        if (count := len(getattr(options, name))) not in (0, heads):
            raise errors.InvalidArgument(
                f"options.{name} has {count} entries, but q has {heads} heads"
            )


def mask_message(mask: Tensor | None) -> pb.Tensor | None:
    return None if mask is None else _tensors.to_message("a mask", mask, 2, (BOOL,))


def halves(count: int) -> tuple[slice, slice]:
    return slice(0, count // 2), slice(count // 2, count)


def check_rows(name: str, counts: list[int], rows: int) -> None:
    if min(counts, default=0) < 0 or sum(counts) != rows:
        raise errors.InvalidArgument(
            f"the sequences take {sum(counts)} rows of {name}, and {min(counts, default=0)} at the "
            f"least, but must take all its {rows} and none a negative number"
        )


Send = Callable[[Part], Awaitable[Result[Any]]]


async def attend(part: Part, limits: Limits, send: Send) -> Result[Any]:
    """How a sequence is cut depends on that sequence alone, so batch_invariant still holds."""
    outputs = part.payload().outputs
    for index, sequence in enumerate(part.sequences):
        if sequence.mask is not None:
            mask = _tensors.signature(sequence.mask)
            _tensors.form_of(f"sequences[{index}].mask", mask, 2, (BOOL,))
    if _fits(part, limits):
        return await send(part)
    _check_cuttable(part)
    result = Result(outputs["out"].empty(), outputs["lse"].empty(), pb.Execution())
    await _Splitter(limits, send, result.execution).fill(part, result.out, result.lse)
    return result


def _fits(part: Part, limits: Limits) -> bool:
    return len(part.sequences) <= limits.sequences and part.size() <= limits.bytes


def _check_cuttable(part: Part) -> None:
    check_heads(part.q.shape[1], part.k.shape[1], part.options)
    check_rows("q", [s.queries for s in part.sequences], part.q.shape[0])
    check_rows("k", [s.keys for s in part.sequences], part.k.shape[0])
    for index, s in enumerate(part.sequences):
        if s.mask is not None and (s.mask.shape[0] != s.queries or s.mask.shape[1] > s.keys):
            raise errors.InvalidArgument(
                f"sequences[{index}].mask has shape {list(s.mask.shape)}, but must be "
                f"[{s.queries}, at most {s.keys}]"
            )


@dataclass(frozen=True)
class _Splitter:
    limits: Limits
    send: Send
    execution: pb.Execution

    async def fill(self, part: Part, out: Any, lse: Any) -> None:
        queries, (keys, kv_heads, _) = part.q.shape[0], part.k.shape
        if _fits(part, self.limits):
            self._keep(await self.send(part), out, lse)
        elif len(part.sequences) > 1:
            row = key = 0
            for half in halves(len(part.sequences)):
                sequences = part.sequences[half]
                rows = slice(row, row := row + sum(s.queries for s in sequences))
                columns = slice(key, key := key + sum(s.keys for s in sequences))
                await self.fill(part.rows(rows, columns, sequences), out[rows], lse[rows])
        elif kv_heads > 1:
            group = part.q.shape[1] // kv_heads
            for half in halves(kv_heads):
                heads = slice(half.start * group, half.stop * group)
                await self.fill(part.heads(half, heads), out[:, heads], lse[:, heads])
        elif queries > 1 and self._queries_are_the_cause(part):
            for half in halves(queries):
                await self.fill(part.block(half, slice(0, keys)), out[half], lse[half])
        else:
            self._keep(await self._by_keys(part), out, lse)

    def _queries_are_the_cause(self, part: Part) -> bool:
        """Fewer queries are better than fewer keys, whose results have to be merged."""
        nothing, half = slice(0, 0), self.limits.bytes // 2
        return (
            part.block(nothing, slice(0, part.k.shape[0])).size() <= half
            or part.block(slice(0, part.q.shape[0]), nothing).size() > half
        )

    async def _by_keys(self, part: Part) -> Result[Any]:
        queries, keys = slice(0, part.q.shape[0]), part.k.shape[0]
        room = self.limits.bytes - part.block(queries, slice(0, 0)).size()
        one_key = part.block(slice(0, 0), slice(0, 1)).payload().size
        mask_column = 0 if part.sequences[0].mask is None else queries.stop
        step = max(1, room // max(1, one_key + mask_column))
        total = _Sum()
        for start in range(0, max(keys, 1), step):
            total.add(await self.send(part.block(queries, slice(start, min(start + step, keys)))))
        return total.result()

    def _keep(self, result: Result[Any], out: Any, lse: Any) -> None:
        _tensors.assign(out, result.out)
        _tensors.assign(lse, result.lse)
        add_times(self.execution, result.execution)

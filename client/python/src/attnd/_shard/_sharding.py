"""How a pool and its steps are dealt to shards. Nothing here calls a server."""

import dataclasses
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np

from attnd import errors
from attnd._split._attend import Sequence, check_heads, options_of_heads, sequence_block
from attnd._split._batch import StepSequence, appended_by
from attnd.v1 import attnd_pb2 as pb

_MOST_RANGE_TOKENS = 1 << 30
_ENDLESS = 1 << 62


@dataclass(frozen=True)
class Part:
    """One shard's arguments for a step."""

    tensors: dict[str, Any]
    options: pb.AttentionOptions
    #: By heads: which of the step's query heads it has.
    heads: slice | None = None


@dataclass(frozen=True)
class ByHeads:
    shards: int

    def groups(self, groups: Iterable[pb.LayerGroup], shard: int) -> list[pb.LayerGroup]:
        parts = []
        for index, whole in enumerate(groups):
            if whole.kv_heads < self.shards:
                raise errors.InvalidArgument(
                    f"groups[{index}].kv_heads is {whole.kv_heads}, but must be at least "
                    f"{self.shards}, one for each server"
                )
            heads, part = self.heads(whole.kv_heads, shard), pb.LayerGroup()
            part.CopyFrom(whole)
            part.kv_heads = heads.stop - heads.start
            for name in ("key_scales", "value_scales"):
                scales, wanted = getattr(part, name), len(whole.layers) * whole.kv_heads
                if len(scales) not in (0, wanted):
                    raise errors.InvalidArgument(
                        f"groups[{index}].{name} has {len(scales)} entries, but must have {wanted}"
                    )
                scales[:] = np.reshape(scales, (-1, whole.kv_heads))[:, heads].ravel().tolist()
            parts.append(part)
        return parts

    def heads(self, kv_heads: int, shard: int) -> slice:
        return slice(kv_heads * shard // self.shards, kv_heads * (shard + 1) // self.shards)

    def part(
        self, tensors: dict[str, Any], options: pb.AttentionOptions, kv_heads: int, shard: int
    ) -> Part:
        own = self.heads(kv_heads, shard)
        some = {name: tensor[:, own] for name, tensor in tensors.items() if name != "q"}
        if "q" not in tensors:
            return Part(some, options)
        group = tensors["q"].shape[1] // kv_heads
        heads = slice(own.start * group, own.stop * group)
        return Part({"q": tensors["q"][:, heads]} | some, options_of_heads(options, heads), heads)

    def length_on(self, shard: int, first: int, length: int) -> int:
        return length

    def join(self, states: list[pb.SequenceState], first: int) -> pb.SequenceState:
        return pb.SequenceState(
            lengths=map(min, zip(*(state.lengths for state in states), strict=True)),
            pages=states[0].pages,
            write_number=max(state.write_number for state in states),
        )


@dataclass(frozen=True)
class Range:
    """What one shard sees of a batch. It has every sequence."""

    sequences: list[StepSequence]
    #: Its rows of k.
    rows: Any
    used: bool


@dataclass(frozen=True)
class ByKeys:
    """Each shard counts positions from its own first key, which changes no rule but `chunk`."""

    shards: int
    range_tokens: int

    def __post_init__(self) -> None:
        if not 1 <= self.range_tokens <= _MOST_RANGE_TOKENS:
            raise errors.InvalidArgument(
                f"range_tokens is {self.range_tokens}, but must be 1 to {_MOST_RANGE_TOKENS}"
            )

    def groups(self, groups: Iterable[pb.LayerGroup], shard: int) -> list[pb.LayerGroup]:
        return list(groups)

    def length_on(self, shard: int, first: int, length: int) -> int:
        """How many of the first `length` keys it holds, if they start on shard `first`."""
        room = _ENDLESS if (shard + 1 - first) % self.shards == 0 else self.range_tokens
        return min(max(length - self._offset(shard, first), 0), room)

    def join(self, states: list[pb.SequenceState], first: int) -> pb.SequenceState:
        """A length counts the keys up to the first range that is not full."""
        lengths = list(states[first].lengths)
        for turn in range(1, self.shards):
            for layer, more in enumerate(states[(first + turn) % self.shards].lengths):
                lengths[layer] += more if lengths[layer] == turn * self.range_tokens else 0
        return pb.SequenceState(
            lengths=lengths,
            pages=map(sum, zip(*(state.pages for state in states), strict=True)),
            write_number=max(state.write_number for state in states),
        )

    def masked_chunk(self, options: pb.AttentionOptions) -> int | None:
        """A chunk becomes a mask where ranges do not start at its edges."""
        return options.chunk if options.chunk > 0 and self.range_tokens % options.chunk else None

    def deal(
        self, sequences: list[StepSequence], firsts: list[int], chunk: int | None, shard: int
    ) -> Range:
        parts: list[StepSequence] = []
        rows: list[int] = []
        row, used = 0, shard == 0 and not sequences
        for whole, first in zip(sequences, firsts, strict=True):
            offset, keys = self._offset(shard, first), whole.position + appended_by(whole)
            start, stop = (self.length_on(shard, first, n) for n in (whole.position, keys))
            entire = Sequence(whole.queries, keys, whole.query_position, 0, whole.mask)
            block = sequence_block(entire, slice(0, whole.queries), slice(offset, offset + stop))
            assert block.query_position is not None
            part = dataclasses.replace(
                whole,
                position=start,
                appended=stop - start,
                query_position=block.query_position - offset,
                mask=block.mask if stop else None,
            )
            if chunk is not None:
                part.mask = _chunk_mask(part.mask, whole.queries, block, chunk)
            parts.append(part)
            at = row + offset - whole.position
            rows += range(at + start, at + stop)
            row += appended_by(whole)
            used |= offset == 0 or stop > 0
        return Range(parts, _as_index(rows), used)

    def part(
        self, tensors: dict[str, Any], options: pb.AttentionOptions, rows: Any, sinks: bool
    ) -> Part:
        if options.batch_invariant and options.sinks:  # The batch decides which shard has them.
            raise errors.Unsupported("a pool sharded by keys cannot be batch_invariant with sinks")
        own = pb.AttentionOptions()
        own.CopyFrom(options)
        if not sinks:
            own.ClearField("sinks")
        if chunk := self.masked_chunk(options):
            own.ClearField("chunk")
            window = own.window_left if own.HasField("window_left") else _ENDLESS
            own.window_left = min(window, chunk - 1)
        return Part({name: t if name == "q" else t[rows] for name, t in tensors.items()}, own)

    def _offset(self, shard: int, first: int) -> int:
        return (shard - first) % self.shards * self.range_tokens


def join_executions(parts: Iterable[pb.Execution]) -> pb.Execution:
    """Servers may have different kernels, and the whole is as coarse as its coarsest part."""
    return max(parts, key=lambda ran: (ran.precision != pb.PRECISION_EXACT, ran.kernel_us))


def check_tensors(tensors: dict[str, Any], options: pb.AttentionOptions, kv_heads: int) -> None:
    """Checks what dealing relies on. Each server checks its own part."""
    if "k" in tensors and tensors["k"].shape[1] != kv_heads:
        raise errors.InvalidArgument(
            f"k has {tensors['k'].shape[1]} heads, but the layer has {kv_heads}"
        )
    if "q" in tensors:
        check_heads(tensors["q"].shape[1], kv_heads, options)


def _chunk_mask(given: Any, queries: int, block: Sequence, chunk: int) -> Any:
    """Hides other chunks too. A window of the chunk's length hides the keys before the mask."""
    assert block.query_position is not None
    width, end = 0 if given is None else given.shape[1], block.key_position + block.keys
    start = min(max(block.query_position - chunk + 1, block.key_position), end - width)
    own = (block.query_position + np.arange(queries)) // chunk
    mask = own[:, None] == np.arange(start, end) // chunk
    if width:
        mask[:, -width:] &= given
    return mask


def _as_index(rows: list[int]) -> Any:
    """A slice where that will do, as it copies nothing."""
    if not rows:
        return slice(0, 0)
    return slice(rows[0], rows[-1] + 1) if rows[-1] - rows[0] < len(rows) else np.array(rows)

"""A batch of attention as PyTorch's tensors, and its check against float64."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch.nn.functional import pad

from bench.lib.cache import Cache, Pool, draw_cache
from bench.lib.harness import Failure, Shape
from bench.lib.numerics import TOLERANCES, relative_error


@dataclass(frozen=True)
class Lists:
    """Each query's list names this many of the keys, or blocks of keys, that it could see."""

    entries: int
    block: int = 1
    heads: int = 1  # 1, or the KV heads.
    rising: bool = False  # In the order that Select gives, and otherwise in a random one.


@dataclass(frozen=True)
class Variant:
    """How a batch differs from a plain prefill of its shape. 0 and "" mean no difference."""

    queries: int | Sequence[int] = 0  # Of every sequence, or of each.
    keys: Sequence[int] = ()  # Of each sequence.
    page_size: int = 0
    shared_keys: int = 0  # The tokens of a prefix that all sequences share.
    kv_dtype: str = ""
    scaling: str = "fixed"  # Of a quantized cache: "fixed", "token" or "record".
    v_in_k: bool = False
    lists: Lists | None = None
    bias: bool = False  # One for each head, query and key, which the sequences share.
    window_left: int = -1
    softcap: float = 0
    sink: float = math.nan
    arithmetic: str = "exact"


PLAIN = Variant()
ALL = slice(None)


def by_block(by_key: torch.Tensor, block: int, filler: float) -> torch.Tensor:
    """[..., keys] as [..., blocks, block], with the last block filled up."""
    filled = pad(by_key, (0, -by_key.shape[-1] % block), value=filler)
    return filled.view(*by_key.shape[:-1], -1, block)


class Batch:
    """Random normal inputs in attnd's layout, and room for results.

    q is [all queries, heads, dim]. K and V are [pages, heads, page size, dim] in shuffled pages,
    or with no page size [tokens, heads, 1, dim] in order.
    """

    def __init__(
        self, shape: Shape, device: str, variant: Variant = PLAIN, pool: Pool | None = None
    ) -> None:
        self.shape = shape
        self.variant = variant
        self.kv_dtype = variant.kv_dtype or shape.dtype
        self.queries, self.keys = (
            torch.tensor(lengths or shape.seq, dtype=torch.int32).expand(shape.batch).contiguous()
            for lengths in (variant.queries, variant.keys)
        )
        tokens = max(variant.page_size, 1)
        counts = [-(-keys // tokens) for keys in self.keys.tolist()]
        self.pages = (torch.randperm if variant.page_size else torch.arange)(sum(counts)).int()
        self.tables = self.pages.split(counts)
        if shared := variant.shared_keys // tokens:
            for table in self.tables[1:]:
                table[:shared] = self.tables[0][:shared]

        pool = pool or Pool(device)
        pages = len(self.pages), shape.kv_heads, tokens
        self.q = pool.draw("q", shape.dtype, int(self.queries.sum()), shape.heads, shape.dim)
        stored = self.kv_dtype, variant.scaling, pages
        self.key_cache = self.value_cache = draw_cache(pool, "k", *stored, shape.dim)
        if not variant.v_in_k:
            self.value_cache = draw_cache(pool, "v", *stored, shape.v_dim)
        self.k, self.v = self.key_cache.stored, self.value_cache.stored
        self.indices = self.bias = None
        if lists := variant.lists:
            self.indices = torch.cat([self._draw_lists(lists, i) for i in range(shape.batch)])
        if variant.bias:
            size = shape.heads, int(self.queries.max()), int(self.keys.max())
            self.bias = pool.draw("bias", shape.dtype, *size)
        self.out = self.q.new_full((*self.q.shape[:-1], shape.v_dim), torch.nan)
        self.lse = torch.empty(self.q.shape[:-1], device=device)
        if device != "cpu":
            torch.cuda.synchronize(device)

    def kv_bytes(self) -> int:
        caches = [self.key_cache] + [self.value_cache] * (not self.variant.v_in_k)
        return int(self.keys.sum()) * self.shape.kv_heads * sum(c.vector_bytes for c in caches)

    def history(
        self, cache: Cache, sequence: int, dtype: torch.dtype, heads: slice = ALL
    ) -> torch.Tensor:
        """One sequence's K or V, as [heads, keys, dim]."""
        pages = cache.read(self.tables[sequence].to(self.q.device), heads, dtype)
        return pages.transpose(0, 1).flatten(1, 2)[:, : int(self.keys[sequence])]

    def sample_rows(self, sequence: int, count: int) -> tuple[int, torch.Tensor]:
        """The row of a sequence's first query, and up to `count` of its queries, evenly spread."""
        first, queries = int(self.queries[:sequence].sum()), int(self.queries[sequence])
        spread = torch.linspace(0, queries - 1, min(count, queries), device=self.q.device)
        return first, spread.long()

    def visible(self, sequence: int, queries: torch.Tensor) -> torch.Tensor:
        """[queries, keys]: whether the rules of position let a query see a key."""
        keys = int(self.keys[sequence])
        positions = queries[:, None] + keys - int(self.queries[sequence])
        behind = positions - torch.arange(keys, device=self.q.device)
        seen = (behind >= 0) | (not self.shape.causal)
        return (
            seen & (behind <= self.variant.window_left) if self.variant.window_left >= 0 else seen
        )

    def _draw_lists(self, lists: Lists, sequence: int) -> torch.Tensor:
        """[queries, heads, entries], with -1 where a query sees too few."""
        device = self.q.device
        drawn = []
        for queries in torch.arange(int(self.queries[sequence]), device=device).split(1024):
            seen = by_block(self.visible(sequence, queries), lists.block, False).any(-1)
            seen = pad(seen, (0, max(0, lists.entries - seen.shape[-1])))
            luck = torch.rand(len(queries), lists.heads, seen.shape[-1], device=device)
            luck, entries = luck.masked_fill_(~seen[:, None], -1).topk(lists.entries)
            entries.masked_fill_(luck < 0, seen.shape[-1])
            entries = entries.sort().values if lists.rising else entries
            drawn.append(entries.masked_fill_(entries == seen.shape[-1], -1).int())
        return torch.cat(drawn)

    def _listed(self, rows: torch.Tensor, kv_head: int, keys: int) -> torch.Tensor:
        """[rows, keys]: whether a query's list, if it has one, names a key."""
        lists = self.variant.lists
        if lists is None or self.indices is None:
            return torch.ones(len(rows), keys, dtype=torch.bool, device=rows.device)
        named = torch.zeros(len(rows), keys + 1, dtype=torch.bool, device=rows.device)
        named.scatter_(1, self.indices[rows, kv_head % lists.heads].long() + 1, True)
        return named[:, 1 + torch.arange(keys, device=rows.device) // lists.block]

    def _error(self, out: torch.Tensor, sequence: int, head: int) -> float:
        shape, variant = self.shape, self.variant
        first, rows = self.sample_rows(sequence, 64)
        kv_head = head // (shape.heads // shape.kv_heads)
        k, v = (
            self.history(cache, sequence, torch.float64, slice(kv_head, kv_head + 1))[0]
            for cache in (self.key_cache, self.value_cache)
        )
        scores = self.q[first + rows, head].double() @ k.T / shape.dim**0.5
        if variant.softcap:
            scores = variant.softcap * (scores / variant.softcap).tanh()
        if self.bias is not None:
            scores += self.bias[head, rows, : len(k)]
        seen = self.visible(sequence, rows) & self._listed(first + rows, kv_head, len(k))
        scores.masked_fill_(~seen, -torch.inf)
        sink = -math.inf if math.isnan(variant.sink) else variant.sink
        weights = pad(scores, (0, 1), value=sink).softmax(-1)[:, :-1]
        return relative_error(out[first + rows, head], weights @ v[:, : shape.v_dim])

    def check(self, out: torch.Tensor | None = None) -> float:
        """Checks 64 rows in each of four heads against float64, and returns the largest error.

        `out` is a peer's result, to check in place of attnd's.
        """
        shape = self.shape
        result = self.out if out is None else out.reshape(self.out.shape)
        heads = {(0, 0), (shape.batch // 2, shape.heads // 3), (shape.batch - 1, shape.heads - 1)}
        heads.add((int(self.queries.argmax()), shape.heads // 2))
        error = math.nan if result.isnan().any() else max(self._error(result, *h) for h in heads)
        if not error <= TOLERANCES.get(self.variant.arithmetic, TOLERANCES[shape.dtype]):
            raise Failure(f"{shape} is wrong: its relative error is {error:.1e}")
        return error

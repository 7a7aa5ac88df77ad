"""A batch of attention as PyTorch's tensors, and its check against float64."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch

from bench.lib.harness import Failure, Shape
from bench.lib.numerics import DTYPES, TOLERANCES, relative_error


@dataclass(frozen=True)
class Variant:
    """How a batch differs from a plain prefill of its shape. 0 and "" mean no difference."""

    queries: int | Sequence[int] = 0  # Of every sequence, or of each.
    keys: Sequence[int] = ()  # Of each sequence.
    page_size: int = 0
    shared_keys: int = 0  # The tokens of a prefix that all sequences share.
    kv_dtype: str = ""
    v_in_k: bool = False
    window_left: int = -1
    softcap: float = 0
    sink: float = math.nan
    arithmetic: str = "exact"


PLAIN = Variant()


class Pool:
    """Random normal values, which batches that run one at a time can share."""

    def __init__(self, device: str) -> None:
        self._device = device
        self._values: dict[tuple[str, str], torch.Tensor] = {}

    def draw(self, role: str, dtype: str, *size: int) -> torch.Tensor:
        """Tensors overlap only if they have the same role."""
        count = math.prod(size)
        held = self._values.get((role, dtype))
        if held is None or len(held) < count:
            wide = DTYPES[dtype] if DTYPES[dtype].itemsize > 1 else torch.bfloat16
            length = count if held is None else max(count, 2 * len(held))
            held = torch.randn(length, device=self._device, dtype=wide).to(DTYPES[dtype])
            self._values[role, dtype] = held
        return held[:count].view(size)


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

        draw = (pool or Pool(device)).draw
        pages = len(self.pages), shape.kv_heads, tokens
        self.q = draw("q", shape.dtype, int(self.queries.sum()), shape.heads, shape.dim)
        self.k = draw("k", self.kv_dtype, *pages, shape.dim)
        self.v = self.k if variant.v_in_k else draw("v", self.kv_dtype, *pages, shape.v_dim)
        self.out = self.q.new_full((*self.q.shape[:-1], shape.v_dim), torch.nan)
        self.lse = torch.empty(self.q.shape[:-1], device=device)
        if device != "cpu":
            torch.cuda.synchronize(device)

    def kv_bytes(self) -> int:
        dims = self.shape.dim + (0 if self.variant.v_in_k else self.shape.v_dim)
        return int(self.keys.sum()) * self.shape.kv_heads * dims * int(self.k.element_size())

    def history(self, cache: torch.Tensor, sequence: int) -> torch.Tensor:
        """One sequence's K or V, as [heads, keys, dim]."""
        pages = self.tables[sequence].to(cache.device)
        stored = cache.view(torch.uint8)[pages].view(cache.dtype).to(self.q.dtype)
        return stored.transpose(0, 1).flatten(1, 2)[:, : int(self.keys[sequence])]

    def _error(self, out: torch.Tensor, sequence: int, head: int) -> float:
        shape, variant = self.shape, self.variant
        first, queries = int(self.queries[:sequence].sum()), int(self.queries[sequence])
        rows = torch.linspace(0, queries - 1, min(64, queries), device=self.q.device).long()
        kv_head = head // (shape.heads // shape.kv_heads)
        k, v = (
            self.history(cache[:, kv_head : kv_head + 1], sequence)[0].double()
            for cache in (self.k, self.v)
        )
        scores = self.q[first + rows, head].double() @ k.T / shape.dim**0.5
        if variant.softcap:
            scores = variant.softcap * (scores / variant.softcap).tanh()
        behind = rows[:, None] + len(k) - queries - torch.arange(len(k), device=k.device)
        if shape.causal:
            scores.masked_fill_(behind < 0, -torch.inf)
        if variant.window_left >= 0:
            scores.masked_fill_(behind > variant.window_left, -torch.inf)
        sink = -math.inf if math.isnan(variant.sink) else variant.sink
        weights = torch.nn.functional.pad(scores, (0, 1), value=sink).softmax(-1)[:, :-1]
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

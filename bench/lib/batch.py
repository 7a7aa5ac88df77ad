"""A batch of attention as PyTorch's tensors, and its check against float64."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch

from bench.lib.harness import Shape
from bench.lib.numerics import DTYPES, TOLERANCES, relative_error


@dataclass(frozen=True)
class Variant:
    """How a batch differs from a plain prefill of its shape. 0 and "" mean no difference."""

    queries: int = 0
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


class Batch:
    """Random normal inputs in attnd's layout, and room for results.

    q is [batch, queries, heads, dim]. K and V are [pages, heads, page size, dim] in shuffled pages,
    or with no page size [tokens, heads, 1, dim] in order.
    """

    def __init__(self, shape: Shape, device: str, variant: Variant = PLAIN) -> None:
        self.shape = shape
        self.variant = variant
        self.kv_dtype = variant.kv_dtype or shape.dtype
        self.keys = torch.tensor(variant.keys or [shape.seq] * shape.batch, dtype=torch.int32)
        tokens = max(variant.page_size, 1)
        counts = [-(-keys // tokens) for keys in self.keys.tolist()]
        self.pages = (torch.randperm if variant.page_size else torch.arange)(sum(counts)).int()
        self._tables = self.pages.split(counts)
        shared = variant.shared_keys // tokens
        for table in self._tables[1:]:
            table[:shared] = self._tables[0][:shared]

        def normal(*size: int) -> torch.Tensor:
            return torch.randn(*size, device=device, dtype=DTYPES[shape.dtype])

        def cache(dim: int) -> torch.Tensor:
            return normal(len(self.pages), shape.kv_heads, tokens, dim).to(DTYPES[self.kv_dtype])

        self.q = normal(shape.batch, variant.queries or shape.seq, shape.heads, shape.dim)
        self.k = cache(shape.dim)
        self.v = self.k if variant.v_in_k else cache(shape.v_dim)
        self.out = self.q.new_full((*self.q.shape[:-1], shape.v_dim), torch.nan)
        self.lse = torch.empty(self.q.shape[:-1], device=device)
        if device != "cpu":
            torch.cuda.synchronize(device)

    def kv_bytes(self) -> int:
        dims = self.shape.dim + (0 if self.variant.v_in_k else self.shape.v_dim)
        return int(self.keys.sum()) * self.shape.kv_heads * dims * int(self.k.element_size())

    def history(self, cache: torch.Tensor, sequence: int) -> torch.Tensor:
        """One sequence's K or V, as [heads, keys, dim]."""
        pages = self._tables[sequence].to(cache.device)
        stored = cache.view(torch.uint8)[pages].view(cache.dtype).to(self.q.dtype)
        return stored.transpose(0, 1).flatten(1, 2)[:, : int(self.keys[sequence])]

    def peer(self) -> Callable[[], torch.Tensor]:
        """PyTorch's attention on an even batch, copied to [batch, heads, tokens, dim]."""
        shape = self.shape
        q = self.q.transpose(1, 2).contiguous()
        k, v = (
            torch.stack([self.history(cache, sequence) for sequence in range(shape.batch)])
            for cache in (self.k, self.v)
        )
        return lambda: torch.nn.functional.scaled_dot_product_attention(
            q, k, v, is_causal=shape.causal, enable_gqa=shape.heads != shape.kv_heads
        )

    def _expected(self, sequence: int, head: int, rows: torch.Tensor) -> torch.Tensor:
        shape, variant = self.shape, self.variant
        kv_head = head // (shape.heads // shape.kv_heads)
        k, v = (self.history(cache, sequence)[kv_head].double() for cache in (self.k, self.v))
        scores = self.q[sequence, rows, head].double() @ k.T / shape.dim**0.5
        if variant.softcap:
            scores = variant.softcap * (scores / variant.softcap).tanh()
        behind = rows[:, None] + len(k) - self.q.shape[1] - torch.arange(len(k), device=k.device)
        if shape.causal:
            scores[behind < 0] = -torch.inf
        if variant.window_left >= 0:
            scores[behind > variant.window_left] = -torch.inf
        sink = -math.inf if math.isnan(variant.sink) else variant.sink
        weights = torch.nn.functional.pad(scores, (0, 1), value=sink).softmax(-1)[:, :-1]
        return weights @ v[:, : shape.v_dim]

    def check(self) -> float:
        """Checks 64 rows in each of three heads against float64, and returns the relative error."""
        shape = self.shape
        queries = self.q.shape[1]
        rows = torch.linspace(0, queries - 1, min(64, queries), device=self.q.device).long()
        heads = ((0, 0), (shape.batch // 2, shape.heads // 3), (shape.batch - 1, shape.heads - 1))
        error = relative_error(
            torch.cat([self.out[sequence, rows, head] for sequence, head in heads]),
            torch.cat([self._expected(sequence, head, rows) for sequence, head in heads]),
        )
        tolerance = TOLERANCES.get(self.variant.arithmetic, TOLERANCES[shape.dtype])
        if not error <= tolerance or self.out.isnan().any():
            raise SystemExit(f"{shape} is wrong: its relative error is {error:.1e}")
        return error

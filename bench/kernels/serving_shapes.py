"""The batches that serving stacks send, and the least time that each can take."""

import math
import random
from collections.abc import Callable
from dataclasses import dataclass, replace

from bench.lib.batch import Variant
from bench.lib.harness import K, Shape
from bench.lib.numerics import DTYPES

PEAK_FLOPS = 800e12  # Of a large bf16 matrix product on an H100.
# A sweep keeps the shapes whose roofline is in this range at an H100's copy bandwidth. That is a
# constant, so that a seed gives the same shapes on every device.
SWEEP_SECONDS = 20e-6, 2e-3
SWEEP_BANDWIDTH = 3e12
SWEEP_CACHE_BYTES = 6e9  # A window hides most of a long history, which must still be allocated.


def short(count: int) -> str:
    return f"{count // K}K" if count % K == 0 else str(count)


def span(lengths: tuple[int, ...]) -> str:
    return "..".join(map(short, sorted({min(lengths), max(lengths)})))


@dataclass(frozen=True)
class Case:
    """One batch. Each sequence's queries are its last tokens."""

    work: str
    heads: int
    kv_heads: int
    queries: tuple[int, ...]
    keys: tuple[int, ...]
    dim: int = 128
    value_dim: int = 0  # For MLA, where V is the first so many elements of K.
    dtype: str = "bf16"
    kv_dtype: str = ""
    page_size: int = 16
    causal: bool = True
    window: int = 0  # With `causal`, the most keys that a query sees.
    sinks: bool = False

    def shape(self) -> Shape:
        sizes = len(self.keys), self.heads, self.kv_heads, max(self.keys), self.dim
        return Shape(*sizes, self.causal, self.dtype, self.value_dim)

    def variant(self) -> Variant:
        return Variant(
            queries=self.queries,
            keys=self.keys,
            page_size=self.page_size,
            kv_dtype=self.kv_dtype,
            v_in_k=self.value_dim > 0,
            window_left=self.window - 1,
            sink=1 if self.sinks else math.nan,
        )

    def _pairs(self, queries: int, keys: int) -> int:
        """The visible (query, key) pairs of a sequence."""

        def among_first(tokens: int) -> int:
            rising = min(tokens, self.window or tokens)
            return rising * (rising + 1) // 2 + (tokens - rising) * rising

        return among_first(keys) - among_first(keys - queries) if self.causal else queries * keys

    def flops(self) -> int:
        pairs = sum(map(self._pairs, self.queries, self.keys))
        return 2 * (self.dim + self.shape().v_dim) * self.heads * pairs

    def least_bytes(self) -> int:
        """Of q, out, and the K and V that some query sees, each moved once."""
        seen = sum(
            min(keys, queries + self.window - 1) if self.window else keys
            for queries, keys in zip(self.queries, self.keys, strict=True)
        )
        cached = seen * self.kv_heads * self.dim * (1 if self.value_dim else 2)
        own = sum(self.queries) * self.heads * (self.dim + self.shape().v_dim)
        cache_type = DTYPES[self.kv_dtype or self.dtype]
        return int(cached * cache_type.itemsize + own * DTYPES[self.dtype].itemsize)

    def roofline(self, bandwidth: float) -> float:
        """In seconds, for a device that copies so many bytes a second."""
        return max(self.flops() / PEAK_FLOPS, self.least_bytes() / bandwidth)

    def cells(self) -> list[str]:
        """The work, the batch and its heads, the lengths, and what else is not the default."""
        options = [
            (self.dim != 128, f"D = {self.dim}"),
            (self.dtype != "bf16", self.dtype),
            (self.kv_dtype, f"{self.kv_dtype} cache"),
            (self.page_size != 16, f"pages of {self.page_size}" if self.page_size else "no pages"),
            (not self.causal, "not causal"),
            (self.window, f"window {short(self.window)}"),
            (self.sinks, "sinks"),
        ]
        return [
            self.work,
            f"{len(self.keys)}, {self.heads}/{self.kv_heads}",
            f"{span(self.queries)} on {span(self.keys)}",
            ", ".join(text for applies, text in options if applies),
        ]


def even(work: str, batch: int, heads: int, kv_heads: int, queries: int, keys: int) -> Case:
    return Case(work, heads, kv_heads, (queries,) * batch, (keys,) * batch)


SHAPES = [
    even("turn", 1, 32, 8, 128, 32 * K),
    even("turn", 1, 32, 8, 32, 64 * K),
    even("chunk on a rank", 1, 8, 1, 512, 32 * K),
    even("draft tree", 8, 32, 8, 16, 8 * K),
    even("draft tree", 32, 32, 8, 9, 4 * K),
    even("short prompts", 64, 32, 8, 128, 128),
    even("short prompts", 200, 32, 8, 40, 40),
    *(
        replace(even("gpt-oss", batch, 64, 8, queries, keys), dim=64, window=128, sinks=True)
        for batch, queries, keys in ((2, 8 * K, 8 * K), (128, 1, 4 * K))
    ),
    *(replace(even("prefill", 2, 32, 8, 4 * K, 4 * K), page_size=size) for size in (1, 16)),
    replace(even("encoder", 16, 16, 16, K, K), dim=80, causal=False, page_size=0),
    replace(even("wide decode", 16, 32, 4, 1, 8 * K), dim=512, kv_dtype="fp8"),
    *(
        replace(
            even("MLA", 64, heads, 1, 1, 4 * K), dim=576, value_dim=512, page_size=64, kv_dtype=kv
        )
        for heads in (128, 16)
        for kv in ("fp8", "")
    ),
    replace(even("decode", 16, 32, 8, 1, 4 * K), dtype="f32"),
]

Lengths = list[tuple[int, int]]  # Each sequence's queries and keys.


class Sweep:
    """Draws batches of each kind of work in turn. Sizes are uniform in their logarithm."""

    def __init__(self, seed: int) -> None:
        self._random = random.Random(seed)

    def _size(self, least: float, most: float) -> int:
        return round(least * math.pow(most / least, self._random.random()))

    def _ragged(self, count: int, least: int, most: int) -> list[int]:
        """Lengths that lie within a factor of up to 16 of each other."""
        longest = self._size(least, most)
        shortest = max(1, longest / self._size(1, 16))
        return [self._size(shortest, longest) for _ in range(count)]

    def _decode(self) -> Lengths:
        return [(1, keys) for keys in self._ragged(self._size(1, 256), 512, 128 * K)]

    def _draft_tree(self) -> Lengths:
        queries = self._size(2, 32)
        return [(queries, queries + past) for past in self._ragged(self._size(1, 64), K, 64 * K)]

    def _turn(self) -> Lengths:
        turns = [(self._size(16, K), self._size(4 * K, 128 * K)) for _ in range(self._size(1, 4))]
        return [(queries, queries + past) for queries, past in turns]

    def _chunk(self) -> Lengths:
        chunk = self._random.choice((512, K, 2 * K, 4 * K, 8 * K))
        done = self._size(1, 64 * K // chunk) - 1
        return [(chunk, (done + 1) * chunk)]

    def _short_prompts(self) -> Lengths:
        return [(length, length) for length in self._ragged(self._size(8, 256), 32, 512)]

    def _prompts(self) -> Lengths:
        return [(length, length) for length in self._ragged(self._size(1, 16), K, 8 * K)]

    def _mixed(self) -> Lengths:
        decodes = [(1, keys) for keys in self._ragged(self._size(4, 128), 512, 32 * K)]
        prefills = [
            (queries, queries + self._random.choice((0, self._size(256, 32 * K))))
            for queries in self._ragged(self._size(1, 4), 64, 4 * K)
        ]
        return decodes + prefills

    def _case(self, work: str, lengths: Lengths) -> Case:
        choose = self._random.choice
        kv_heads = choose((1, 1, 2, 2, 3, 4, 4, 5, 6, 8, 8, 8, 8))
        group = choose((1, 2, 3, 4, 4, 4, 5, 6, 7, 8, 8, 8, 12, 16))
        queries, keys = zip(*lengths, strict=True)
        return Case(
            *(work, kv_heads * group, kv_heads, queries, keys),
            dim=choose((64, 128, 128, 128, 256)),
            page_size=choose((16,) * 12 + (1, 32, 64, 256)),
            window=choose((0,) * 17 + (128, K, 4 * K)),
        )

    def draw(self, count: int) -> list[Case]:
        """A longer sweep begins with the cases of a shorter one."""
        kinds: list[tuple[str, Callable[[], Lengths]]] = [
            ("decode", self._decode),
            ("draft tree", self._draft_tree),
            ("turn", self._turn),
            ("chunk", self._chunk),
            ("short prompts", self._short_prompts),
            ("prompts", self._prompts),
            ("mixed", self._mixed),
        ]
        cases: list[Case] = []
        while len(cases) < count:
            work, lengths = kinds[len(cases) % len(kinds)]
            case = self._case(work, lengths())
            fits = replace(case, window=0).least_bytes() <= SWEEP_CACHE_BYTES
            if fits and SWEEP_SECONDS[0] <= case.roofline(SWEEP_BANDWIDTH) <= SWEEP_SECONDS[1]:
                cases.append(case)
        return cases

"""Calls attnd's kernels on PyTorch's tensors, through kernel_bridge.cc."""

import ctypes
import itertools
from collections.abc import Callable, Sequence

import torch
from harness import PREFIX, Shape

# In the order of the enumerations DType and Mapping.
DTYPES = {
    "f32": torch.float32,
    "f16": torch.float16,
    "bf16": torch.bfloat16,
    "fp8": torch.float8_e4m3fn,
    "int8": torch.int8,
}
MAPPINGS = ["auto", "block-first", "swizzled-block-first", "head-first", "swizzled-head-first"]
TOLERANCES = {"f32": 1e-5, "f16": 1e-3, "bf16": 6e-3}


class Request(ctypes.Structure):
    _fields_ = (
        *((name, ctypes.c_int32) for name in ("batch", "queries", "heads", "kv_heads", "dim")),
        *((name, ctypes.c_int32) for name in ("causal", "dtype", "kv_dtype", "page_size")),
        ("mapping", ctypes.c_int32),
        ("kernel", ctypes.c_char_p),
        *((name, ctypes.c_void_p) for name in ("keys", "pages", "q", "k", "v", "out", "lse")),
    )


class Batch:
    """Random normal inputs in attnd's layout, and room for results.

    q is [batch, queries, heads, dim]. K and V are [pages, heads, page size, dim] in shuffled pages,
    or with no page size [tokens, heads, 1, dim] in order.
    """

    def __init__(
        self,
        shape: Shape,
        device: str,
        *,
        queries: int = 0,
        keys: Sequence[int] = (),
        page_size: int = 0,
        kv_dtype: str = "",
    ) -> None:
        self.shape = shape
        self.page_size = page_size
        self.kv_dtype = kv_dtype or shape.dtype
        self.keys = torch.tensor(keys or [shape.seq] * shape.batch, dtype=torch.int32)
        tokens = max(page_size, 1)
        self._starts = [0, *itertools.accumulate(-(-n // tokens) for n in self.keys.tolist())]
        self.pages = (torch.randperm if page_size else torch.arange)(self._starts[-1]).int()

        def normal(*size: int) -> torch.Tensor:
            return torch.randn(*size, shape.dim, device=device, dtype=DTYPES[shape.dtype])

        self.q = normal(shape.batch, queries or shape.seq, shape.heads)
        self.k, self.v = (
            normal(len(self.pages), shape.kv_heads, tokens).to(DTYPES[self.kv_dtype]) for _ in "kv"
        )
        self.out = torch.full_like(self.q, torch.nan)
        self.lse = torch.empty(self.q.shape[:-1], device=device)
        if device != "cpu":
            torch.cuda.synchronize(device)

    def kv_bytes(self) -> int:
        vector = self.shape.dim * self.k.element_size()
        return int(self.keys.sum()) * self.shape.kv_heads * 2 * vector

    def history(self, cache: torch.Tensor, sequence: int) -> torch.Tensor:
        """One sequence's K or V, as [heads, keys, dim]."""
        pages = self.pages[self._starts[sequence] : self._starts[sequence + 1]].to(cache.device)
        stored = cache.view(torch.uint8)[pages].view(cache.dtype).to(self.q.dtype)
        return stored.transpose(0, 1).flatten(1, 2)[:, : int(self.keys[sequence])]

    def for_peer(self) -> list[torch.Tensor]:
        """q, k and v of an even batch, as contiguous [batch, heads, tokens, dim]."""
        return [self.q.transpose(1, 2).contiguous()] + [
            torch.stack([self.history(cache, sequence) for sequence in range(self.shape.batch)])
            for cache in (self.k, self.v)
        ]

    def check(self) -> float:
        """Holds 64 rows in each of three heads against float64, and returns the relative error."""
        shape = self.shape
        queries = self.q.shape[1]
        rows = torch.linspace(0, queries - 1, min(64, queries), device=self.q.device).long()
        actual, expected = [], []
        last = (shape.batch - 1, shape.heads - 1)
        for sequence, head in ((0, 0), (shape.batch // 2, shape.heads // 3), last):
            kv_head = head // (shape.heads // shape.kv_heads)
            k, v = (self.history(cache, sequence)[kv_head].double() for cache in (self.k, self.v))
            ahead = torch.arange(len(k), device=k.device) > rows[:, None] + len(k) - queries
            scores = self.q[sequence, rows, head].double() @ k.T / shape.dim**0.5
            expected.append(scores.masked_fill(ahead & shape.causal, -torch.inf).softmax(-1) @ v)
            actual.append(self.out[sequence, rows, head].double())
        error = relative_error(torch.cat(actual), torch.cat(expected))
        if not error <= TOLERANCES[shape.dtype] or self.out.isnan().any():
            raise SystemExit(f"{shape} is wrong: its relative error is {error:.1e}")
        return error


def relative_error(actual: torch.Tensor, expected: torch.Tensor) -> float:
    return float((actual.double() - expected).norm() / expected.norm())


class Device:
    def __init__(self, name: str, threads: int = 0) -> None:
        self._library = ctypes.CDLL(str(PREFIX / "lib/libattnd_bench.so"))
        self._library.attnd_bench_open.restype = ctypes.c_void_p
        self._library.attnd_bench_plan.restype = ctypes.c_void_p
        self._library.attnd_bench_run.restype = ctypes.c_char_p
        self._library.attnd_bench_error.restype = ctypes.c_char_p
        self._handle = self._checked(self._library.attnd_bench_open(name.encode(), threads))

    def _checked(self, address: int | None) -> ctypes.c_void_p:
        if address is None:
            raise SystemExit(self._library.attnd_bench_error().decode())
        return ctypes.c_void_p(address)

    def plan(self, batch: Batch, mapping: str = "auto", kernel: str = "") -> Callable[[], str]:
        """Returns a call that blocks until the result is complete, and gives the kernel's name."""
        shape = batch.shape
        tensors = (batch.keys, batch.pages, batch.q, batch.k, batch.v, batch.out, batch.lse)
        request = Request(
            *(shape.batch, batch.q.shape[1], shape.heads, shape.kv_heads, shape.dim, shape.causal),
            *(list(DTYPES).index(dtype) for dtype in (shape.dtype, batch.kv_dtype)),
            *(batch.page_size, MAPPINGS.index(mapping), kernel.encode()),
            *(tensor.data_ptr() for tensor in tensors),
        )
        job = self._checked(self._library.attnd_bench_plan(self._handle, ctypes.byref(request)))

        def run(_keep_alive: Batch = batch) -> str:
            name: bytes | None = self._library.attnd_bench_run(job)
            if name is None:
                raise SystemExit(self._library.attnd_bench_error().decode())
            return name.decode()

        return run

"""Calls attnd's kernels on PyTorch's tensors, through kernel_bridge.cc."""

import ctypes

import torch
from harness import PREFIX, Shape

# In the order of the enumerations DType and Mapping.
DTYPES = {"f32": torch.float32, "f16": torch.float16, "bf16": torch.bfloat16}
MAPPINGS = ["auto", "block-first", "swizzled-block-first", "head-first", "swizzled-head-first"]
TOLERANCES = {"f32": 1e-5, "f16": 1e-3, "bf16": 6e-3}


class Request(ctypes.Structure):
    _fields_ = (
        *((name, ctypes.c_int32) for name in ("batch", "seq", "heads", "kv_heads")),
        *((name, ctypes.c_int32) for name in ("dim", "causal", "dtype", "mapping")),
        ("kernel", ctypes.c_char_p),
        *((name, ctypes.c_void_p) for name in ("q", "k", "v", "out", "lse")),
    )


class Batch:
    """Random normal inputs in attnd's layout, [batch, tokens, heads, dim], and room for results."""

    def __init__(self, shape: Shape, device: str) -> None:
        self.shape = shape
        self.q, self.k, self.v = (
            torch.randn(shape.batch, shape.seq, heads, shape.dim, device=device).to(
                DTYPES[shape.dtype]
            )
            for heads in (shape.heads, shape.kv_heads, shape.kv_heads)
        )
        self.out = torch.full_like(self.q, torch.nan)
        self.lse = torch.empty(self.q.shape[:-1], device=device)
        if device != "cpu":
            torch.cuda.synchronize(device)

    def check(self) -> float:
        """Holds 64 rows in each of three heads against float64, and returns the relative error."""
        shape = self.shape
        rows = torch.linspace(0, shape.seq - 1, 64, device=self.q.device).long()
        hidden = (torch.arange(shape.seq, device=rows.device) > rows[:, None]) & shape.causal
        actual, expected = [], []
        for sequence, head in ((0, 0), (shape.batch // 2, shape.heads // 3), (-1, shape.heads - 1)):
            kv_head = head // (shape.heads // shape.kv_heads)
            scores = self.q[sequence, rows, head].double() @ self.k[sequence, :, kv_head].double().T
            weights = (scores / shape.dim**0.5).masked_fill(hidden, -torch.inf).softmax(-1)
            expected.append(weights @ self.v[sequence, :, kv_head].double())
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
        self._library.attnd_bench_attend.restype = ctypes.c_char_p
        self._library.attnd_bench_error.restype = ctypes.c_char_p
        self._handle = ctypes.c_void_p(self._library.attnd_bench_open(name.encode(), threads))
        if not self._handle:
            raise SystemExit(self._library.attnd_bench_error().decode())

    def attend(self, batch: Batch, mapping: str = "auto", kernel: str = "") -> str:
        """Blocks until the result is complete, and returns the kernel's name."""
        shape = batch.shape
        request = Request(
            *(shape.batch, shape.seq, shape.heads, shape.kv_heads, shape.dim, shape.causal),
            *(list(DTYPES).index(shape.dtype), MAPPINGS.index(mapping), kernel.encode()),
            *(tensor.data_ptr() for tensor in (batch.q, batch.k, batch.v, batch.out, batch.lse)),
        )
        name: bytes | None = self._library.attnd_bench_attend(self._handle, ctypes.byref(request))
        if name is None:
            raise SystemExit(self._library.attnd_bench_error().decode())
        return name.decode()

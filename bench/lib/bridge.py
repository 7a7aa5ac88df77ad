"""Calls attnd's kernels on PyTorch's tensors, through kernel_bridge.cc."""

import ctypes
import json
import math
from collections.abc import Callable
from dataclasses import dataclass

import torch

from bench.lib.batch import Batch
from bench.lib.harness import PREFIX, Failure
from bench.lib.numerics import DTYPES, PROJECTION_TOLERANCES, TOLERANCES, relative_error
from bench.lib.selection import Selection

# In the order of the enumerations Mapping, Precision, Scaling and Stationary.
MAPPINGS = ["auto", "block-first", "swizzled-block-first", "head-first", "swizzled-head-first"]
PRECISIONS = ["exact", "fp8", "int8"]
SCALINGS = ["fixed", "token", "record"]
ORDERS = ["input", "weight"]


class Request(ctypes.Structure):
    _fields_ = (
        *((name, ctypes.c_int32) for name in ("batch", "heads", "kv_heads")),
        *((name, ctypes.c_int32) for name in ("key_dim", "value_dim", "v_in_k", "causal")),
        *((name, ctypes.c_int32) for name in ("dtype", "kv_dtype", "scaling", "precision")),
        *((name, ctypes.c_int32) for name in ("page_size", "mapping")),
        *((name, ctypes.c_int32) for name in ("list_entries", "list_block", "list_heads")),
        *((name, ctypes.c_int32) for name in ("bias_queries", "bias_keys")),
        *((name, ctypes.c_int32) for name in ("window_left", "appends")),
        *((name, ctypes.c_float) for name in ("softcap", "sink")),
        ("kernel", ctypes.c_char_p),
        *((name, ctypes.c_void_p) for name in ("queries", "keys", "pages")),
        *((name, ctypes.c_void_p) for name in ("q", "k", "v", "out", "lse")),
        *((name, ctypes.c_void_p) for name in ("k_scales", "v_scales", "indices", "bias")),
    )


def address_of(tensor: torch.Tensor | None) -> ctypes.c_void_p:
    return ctypes.c_void_p(None if tensor is None else tensor.data_ptr())


def request_for(
    batch: Batch, mapping: str = "auto", kernel: str = "", appends: bool = False
) -> Request:
    shape, variant, lists = batch.shape, batch.variant, batch.variant.lists
    on_host = batch.queries, batch.keys, batch.pages
    tensors = (*on_host, batch.q, batch.k, batch.v, batch.out, batch.lse)
    optional = batch.key_cache.scales, batch.value_cache.scales, batch.indices, batch.bias
    return Request(
        *(shape.batch, shape.heads, shape.kv_heads),
        *(shape.dim, shape.v_dim, variant.v_in_k, shape.causal),
        *(list(DTYPES).index(dtype) for dtype in (shape.dtype, batch.kv_dtype)),
        *(SCALINGS.index(variant.scaling), PRECISIONS.index(variant.arithmetic)),
        *(variant.page_size, MAPPINGS.index(mapping)),
        *((lists.entries, lists.block, lists.heads) if lists else (1, 1, 1)),
        *((0, 0) if batch.bias is None else batch.bias.shape[1:]),
        *(variant.window_left, appends, variant.softcap, variant.sink, kernel.encode()),
        *map(address_of, (*tensors, *optional)),
    )


class ProductRequest(ctypes.Structure):
    _fields_ = (
        *((name, ctypes.c_int32) for name in ("dtype", "tokens", "inputs", "outputs")),
        *((name, ctypes.c_int32) for name in ("precision", "stationary", "shape")),
        ("kernel", ctypes.c_char_p),
        *((name, ctypes.c_void_p) for name in ("weight", "x", "y")),
    )


@dataclass(frozen=True)
class Linear:
    """A weight and its bias, as PyTorch's tensors and packed for attnd."""

    dtype: str
    weight: torch.Tensor
    bias: torch.Tensor | None
    packed: ctypes.c_void_p


@dataclass(frozen=True)
class BoundProjection:
    """A planned projection. `run` blocks until y is complete."""

    linear: Linear
    x: torch.Tensor
    y: torch.Tensor
    run: Callable[[], object]
    kernel: str
    precision: int  # The kernel's, in PRECISIONS.
    tile: str  # As tokens x outputs / workers.
    offer: list[str]  # The kernel's tiles.
    order: str
    block: int
    read_bytes: int  # These two are modelled.
    written_bytes: int

    def tolerance(self) -> float:
        if self.precision == 0:
            return PROJECTION_TOLERANCES[self.linear.dtype]
        return TOLERANCES[PRECISIONS[self.precision]]

    def error(self) -> float:
        """The relative error of y against float64, on a CPU in 64 rows. NaN if y has a NaN."""
        tokens = len(self.x)
        count = min(64, tokens) if self.x.is_cpu else tokens
        rows = torch.linspace(0, tokens - 1, count, device=self.x.device).round().long()
        expected = self.x[rows].double() @ self.linear.weight.double().T
        if self.linear.bias is not None:
            expected += self.linear.bias
        return math.nan if self.y.isnan().any() else relative_error(self.y[rows], expected)


class Device:
    def __init__(self, name: str, threads: int = 0) -> None:
        self._library = ctypes.CDLL(str(PREFIX / "lib/libattnd_bench.so"))
        for function in ("open", "plan", "pack", "plan_product", "project", "fma_open"):
            getattr(self._library, f"attnd_bench_{function}").restype = ctypes.c_void_p
        for function in ("plan_select", "select"):
            getattr(self._library, f"attnd_bench_{function}").restype = ctypes.c_void_p
        for function in ("run", "describe", "error"):
            getattr(self._library, f"attnd_bench_{function}").restype = ctypes.c_char_p
        self._name = name
        self._handle = self._checked(self._library.attnd_bench_open(name.encode(), threads))

    def _checked(self, address: int | None) -> ctypes.c_void_p:
        if address is None:
            raise Failure(self._library.attnd_bench_error().decode())
        return ctypes.c_void_p(address)

    def kernels(self) -> list[str]:
        self._library.attnd_bench_kernel.restype = ctypes.c_char_p
        names: list[str] = []
        while name := self._library.attnd_bench_kernel(self._handle, ctypes.c_size_t(len(names))):
            names.append(name.decode())
        return names

    def plan(
        self, batch: Batch, mapping: str = "auto", kernel: str = "", appends: bool = False
    ) -> Callable[[], str]:
        """Returns a call that blocks until the result is complete, and names its kernels.

        The server's router chooses them, unless `kernel` names one.
        With `appends`, it first stores rows of q as each sequence's last key and value.
        """
        request = request_for(batch, mapping, kernel, appends)
        job = self._checked(self._library.attnd_bench_plan(self._handle, ctypes.byref(request)))

        def run(_keep_alive: Batch = batch) -> str:
            name: bytes | None = self._library.attnd_bench_run(job)
            if name is None:
                raise Failure(self._library.attnd_bench_error().decode())
            return name.decode()

        return run

    def plan_select(self, selection: Selection) -> Callable[[], object]:
        """Returns a call that blocks until the lists are complete."""
        job = self._checked(
            self._library.attnd_bench_plan_select(
                *(self._handle, ctypes.byref(request_for(selection.batch))),
                *(selection.count, selection.block, selection.local_blocks),
                *map(address_of, (selection.weights, selection.indices)),
            )
        )

        def run(_keep_alive: Selection = selection) -> object:
            return self._checked(self._library.attnd_bench_select(job))

        return run

    def fma(self, threads: int, flops: float) -> Callable[[], object]:
        """Returns a call that does the given number of f32 FLOPs on the CPU, all in registers."""
        pool = self._library.attnd_bench_fma_open(threads)
        if pool is None:
            raise SystemExit("the FMA peak is measured only with AVX2 or AVX-512")
        arguments = ctypes.c_void_p(pool), ctypes.c_int64(int(flops))
        return lambda: self._library.attnd_bench_fma_run(*arguments)

    def linear(self, dtype: str, inputs: int, outputs: int, with_bias: bool = False) -> Linear:
        """A random normal weight, scaled so that inputs of variance 1 give outputs of 1."""
        values = torch.randn(outputs, inputs, device=self._name) / inputs**0.5
        weight = values.to(DTYPES[dtype])
        bias = torch.randn_like(weight[:, 0]) if with_bias else None
        on_host = [None if tensor is None else tensor.cpu() for tensor in (weight, bias)]
        packed = self._library.attnd_bench_pack(
            *(self._handle, list(DTYPES).index(dtype), outputs, inputs),
            *map(address_of, on_host),
        )
        return Linear(dtype, weight, bias, self._checked(packed))

    def plan_product(
        self,
        linear: Linear,
        x: torch.Tensor,
        kernel: str = "",
        order: str = "",
        tile: str = "",
        precision: str = "exact",
    ) -> BoundProjection:
        """Each projection has its own y, which is NaN until it runs. "" lets attnd choose."""
        outputs, inputs = linear.weight.shape
        shape = -1
        if tile:
            offer = self.plan_product(linear, x, kernel, precision=precision).offer
            fitting = [i for i, name in enumerate(offer) if tile in (name, name.split("/")[0])]
            if not fitting:
                raise SystemExit(f"the tiles for {len(x)} tokens are {', '.join(offer)}")
            shape = fitting[0]
        y = x.new_full((len(x), outputs), torch.nan)
        if not x.is_cpu:
            torch.cuda.synchronize(x.device)  # attnd has its own streams.
        request = ProductRequest(
            *(
                list(DTYPES).index(linear.dtype),
                len(x),
                inputs,
                outputs,
                PRECISIONS.index(precision),
            ),
            *(ORDERS.index(order) if order else -1, shape, kernel.encode()),
            *(linear.packed.value, x.data_ptr(), y.data_ptr()),
        )
        job = self._checked(
            self._library.attnd_bench_plan_product(self._handle, ctypes.byref(request))
        )
        plan = json.loads(self._library.attnd_bench_describe(job))
        return BoundProjection(
            linear, x, y, lambda: self._checked(self._library.attnd_bench_project(job)), **plan
        )

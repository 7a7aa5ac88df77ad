"""Times attnd's projection kernels with a cold cache, beside cuBLAS or PyTorch's CPU kernels."""

import argparse
import functools
import itertools
import json
import statistics
import sys
from dataclasses import dataclass

import torch

from bench.lib.bridge import ORDERS, PRECISIONS, BoundProjection, Device
from bench.lib.nsight import nsight
from bench.lib.numerics import DTYPES, PROJECTION_TOLERANCES
from bench.lib.report import print_header, print_row
from bench.lib.timing import MARK, ballast_for, mark, medians, start


@dataclass(frozen=True)
class Size:
    tokens: int
    inputs: int = 4096
    outputs: int = 6144
    dtype: str = "bf16"
    bias: bool = False

    def cells(self) -> list[object]:
        return [self.tokens, self.inputs, self.outputs, self.dtype + " + bias" * self.bias]


GPU_TABLES = {
    "main": [Size(tokens) for tokens in (1, 16, 64, 256, 1024, 8192)],
    "between": [
        *(Size(tokens) for tokens in (5, 40, 100, 160, 400, 640, 3000)),
        *(Size(tokens, 4096, 4096) for tokens in (8, 512)),
        *(Size(tokens, 14336, 4096) for tokens in (32, 2048)),
        *(Size(tokens, 3584, 18944, "f16", True) for tokens in (3, 1500)),
        Size(24, 2048, 3072),
        Size(512, 768, 3072, "f16", True),
    ],
}
CPU_TABLES = {
    **{dtype: [Size(n, dtype=dtype) for n in (1, 64, 2048)] for dtype in ("f32", "bf16")},
    "between": [
        *(Size(tokens, dtype="f32") for tokens in (5, 20, 300)),
        Size(3, 11008, 4096, "f32"),
        Size(512, 768, 3072, "f32", True),
    ],
}
# On both sides of tokens = outputs: BERT-Base's layers, and then operands that overflow the L2.
ORDER_SIZES = [
    *(
        Size(tokens, inputs, outputs)
        for inputs, outputs in ((768, 768), (768, 3072), (3072, 768))
        for tokens in (512, 4096, 32768)
    ),
    *(Size(tokens) for tokens in (512, 2048, 2560, 4096, 5120, 6144, 8192, 16384, 32768)),
]
SIZE_COLUMNS = ["Tokens", "Inputs", "Outputs", "Type"]
METRICS = ["dram__bytes_read.sum", "dram__bytes_write.sum", "gpu__time_duration.sum"]
WRONG = "WRONG"
REPEATS = 3  # Under Nsight Compute.


class Bench:
    def __init__(self, options: argparse.Namespace, device: Device) -> None:
        self._options = options
        self._device = device
        self._linear = functools.cache(device.linear)
        self._on_cpu = options.device == "cpu"
        self._ballast = ballast_for(options.device)
        self.all_right = True

    def _check(self, product: BoundProjection) -> str:
        """A wrong result is named, and fails the run once the other rows are printed."""
        error = product.error()
        right = error <= product.tolerance()
        self.all_right &= right
        return f"{error:.0e}" + ("" if right else f" {WRONG}")

    def _plan(self, size: Size, orders: list[str]) -> list[BoundProjection]:
        """Plans a projection for each order and tile size, all on the same x and weight."""
        linear = self._linear(size.dtype, size.inputs, size.outputs, size.bias)
        x = torch.randn(
            size.tokens, size.inputs, device=self._options.device, dtype=DTYPES[size.dtype]
        )
        plan = functools.partial(
            self._device.plan_product,
            linear,
            x,
            self._options.kernel,
            precision=self._options.precision,
        )
        tiles = plan().offer if self._options.tile == ["all"] else self._options.tile or [""]
        return [plan(order, tile) for tile, order in itertools.product(tiles, orders)]

    def compare(self, sizes: list[Size]) -> None:
        peer, unit = ("PyTorch", "GFLOP/s") if self._on_cpu else ("cuBLAS", "TFLOP/s")
        columns = [*SIZE_COLUMNS, "Kernel", "Tile", "Stationary", "µs", "GB/s", unit]
        print_header([*columns, f"{peer} µs", "Ratio", "Error"])
        ratios = [ratio for size in sizes for ratio in self._compare(size)]
        print(f"geometric mean: {statistics.geometric_mean(ratios):.3f} x {peer}")

    def _compare(self, size: Size) -> list[float]:
        products = self._plan(size, self._options.order or [""])
        x, linear = products[0].x, products[0].linear
        # The calls that torch.nn.functional.linear makes, but into memory that is already there.
        y = torch.zeros_like(products[0].y)

        def peer() -> torch.Tensor:
            if linear.bias is None:
                return torch.mm(x, linear.weight.T, out=y)
            return torch.addmm(linear.bias, x, linear.weight.T, out=y)

        calls = [*(product.run for product in products), peer]
        turns = self._options.turns or (12 if self._on_cpu else 45)
        *times, theirs = medians(self._options.device, calls, turns, self._ballast.sum)
        flops = 2 * size.tokens * size.inputs * size.outputs / (1e9 if self._on_cpu else 1e12)
        gigabytes = (x.nbytes + linear.weight.nbytes + y.nbytes) / 1e9
        for product, ours in zip(products, times, strict=True):
            cells = [*size.cells(), product.kernel, product.tile, product.order]
            cells += [f"{ours * 1e6:.1f}", f"{gigabytes / ours:.0f}", f"{flops / ours:.0f}"]
            cells += [f"{theirs * 1e6:.1f}", f"{theirs / ours:.2f}", self._check(product)]
            print_row(cells)
        return [theirs / ours for ours in times]

    def launch(self, sizes: list[Size]) -> None:
        """Runs both orders, each call from a cold cache, and prints what `profile` needs."""
        for size in sizes:
            rule = self._plan(size, [""])[0].order
            for product in self._plan(size, ORDERS):
                for _ in range(REPEATS):
                    self._ballast.sum().item()
                    product.run()
                    mark()
                run = {
                    "cells": [*size.cells(), product.tile, product.order, product.block],
                    "by_rule": product.order == rule,
                    "model": [product.read_bytes, product.written_bytes],
                    "error": self._check(product),
                }
                print(json.dumps(run), flush=True)


def profile() -> None:
    """Compares modelled with measured DRAM traffic. Writes still in L2 are not counted."""
    # A long projection is several launches, and the stationary block stays in L2 between them.
    flags = ["--cache-control", "none", "--kernel-name", f"regex:Project|{MARK}"]
    kernels, lines = nsight(METRICS, ["bench.kernels.project", *sys.argv[1:], "--launch"], *flags)
    runs = [json.loads(line) for line in lines if line.startswith("{")]
    calls = [
        [sum(values) for values in zip(*(metrics for _, metrics in launches), strict=True)]
        for is_mark, launches in itertools.groupby(kernels, lambda kernel: MARK in kernel[0])
        if not is_mark
    ]
    if len(calls) != REPEATS * len(runs):
        raise SystemExit(f"Nsight Compute saw {len(calls)} calls of {REPEATS * len(runs)}")
    measured = [
        [statistics.median(values) for values in zip(*calls[first : first + REPEATS], strict=True)]
        for first in range(0, len(calls), REPEATS)
    ]
    columns = [*SIZE_COLUMNS, "Tile", "Stationary", "Block", "DRAM read MB", "Model"]
    print_header([*columns, "DRAM written MB", "Model", "µs", "Error", "Rule's bytes / other's"])
    for index, run in enumerate(runs):
        read, written, ns = measured[index]
        # The two orders of each size are adjacent.
        other_read, other_written, _ = measured[index ^ 1]
        sizes = (read, run["model"][0], written, run["model"][1])
        cells = [*run["cells"], *(f"{size / 1e6:.1f}" for size in sizes), f"{ns / 1e3:.1f}"]
        share = f"{(read + written) / (other_read + other_written):.2f}" if run["by_rule"] else ""
        print_row([*cells, run["error"], share])
    if any(WRONG in run["error"] for run in runs):
        raise SystemExit("some results are wrong")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--table", action="append", choices=list({**GPU_TABLES, **CPU_TABLES}))
    parser.add_argument("--tokens", type=int, nargs="+", help="in place of the tables")
    parser.add_argument("--inputs", type=int, default=Size.inputs, help="with --tokens")
    parser.add_argument("--outputs", type=int, default=Size.outputs, help="with --tokens")
    parser.add_argument("--dtype", choices=PROJECTION_TOLERANCES, default="bf16", help="likewise")
    parser.add_argument("--bias", action="store_true", help="likewise")
    parser.add_argument("--precision", choices=PRECISIONS, default="exact", help="for attnd only")
    parser.add_argument("--order", nargs="+", choices=ORDERS, help="the stationary operand")
    parser.add_argument("--tile", nargs="+", help="as the Tile column names them, or `all`")
    parser.add_argument("--turns", type=int, help="of which the first third warms up")
    parser.add_argument("--nsight", action="store_true", help="count DRAM bytes for both orders")
    parser.add_argument("--launch", action="store_true", help=argparse.SUPPRESS)
    # Only the process that Nsight Compute starts opens the GPU.
    if "--nsight" in sys.argv and "--launch" not in sys.argv:
        if not torch.cuda.is_available():
            parser.error("--nsight needs a GPU")
        profile()
        return
    options, device = start(parser, attention=False)
    bench = Bench(options, device)
    tables = CPU_TABLES if options.device == "cpu" else GPU_TABLES
    if not set(options.table or ()) <= tables.keys():
        parser.error(f"the tables for {options.device} are {', '.join(tables)}")
    given = [
        Size(tokens, options.inputs, options.outputs, options.dtype, options.bias)
        for tokens in options.tokens or ()
    ]
    if options.launch:
        bench.launch(given or ORDER_SIZES)
        return
    if given:
        bench.compare(given)
    else:
        for table in options.table or tables:
            print(f"\n{table}")
            bench.compare(tables[table])
    if not bench.all_right:
        raise SystemExit("some results are wrong")


if __name__ == "__main__":
    main()

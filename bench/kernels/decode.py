"""Times attnd's decode kernels with a cold cache, beside PyTorch's and beside each other."""

import argparse
import statistics
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from bench.lib.batch import Batch, Variant
from bench.lib.bridge import Device
from bench.lib.harness import K, Shape
from bench.lib.report import print_header, print_row
from bench.lib.timing import Call, ballast_for, medians, start

DECODE = Variant(queries=1, page_size=16)
GPU_TABLES = {
    "main": [
        Shape(1, 32, 8, 4 * K, 128, False),
        Shape(1, 32, 8, 128 * K, 128, False),
        Shape(16, 32, 8, 4 * K, 128, False),
        Shape(64, 32, 8, 4 * K, 128, False),
        Shape(256, 64, 8, 2 * K, 128, False),
        Shape(32, 32, 32, 4 * K, 128, False),
    ],
    "between": [
        Shape(5, 28, 4, 10_000, 128, False),
        Shape(37, 32, 8, 3000, 128, False, "f16"),
        Shape(200, 32, 8, 300, 128, False),
        Shape(48, 64, 8, 6000, 64, False),
        Shape(24, 16, 8, 4 * K, 256, False),
    ],
}
MLA_TABLE = [(64, 16, 4 * K), (64, 128, 4 * K), (20, 32, 10_000), (1, 128, 64 * K)]
CPU_TABLES = {
    "main": [Shape(16, 32, 8, 4 * K, 128, False, dtype) for dtype in ("f32", "bf16")],
    "between": [Shape(1, 32, 8, 50_000, 128, False), Shape(7, 12, 12, 9000, 64, False, "f32")],
}


class Bench:
    def __init__(self, options: argparse.Namespace, device: Device) -> None:
        self._options = options
        self._device = device
        self._on_cpu = options.device == "cpu"
        self._ballast = ballast_for(options.device)

    def _time(self, calls: Sequence[Call]) -> list[float]:
        return medians(self._options.device, calls, 12 if self._on_cpu else 30, self._ballast.sum)

    def _plan(self, batch: Batch) -> Call:
        return self._device.plan(batch, self._options.mapping, self._options.kernel)

    def compare(self, shapes: Sequence[Shape]) -> None:
        peer = "PyTorch" if self._on_cpu else "cuDNN"
        columns = ["Batch", "Heads", "Length", "D", "Type", "Kernel", "µs", "GB/s", f"{peer} µs"]
        print_header([*columns, "Ratio", "Read GB/s", "Error"])
        ratio = statistics.geometric_mean(self._compare(shape) for shape in shapes)
        print(f"geometric mean: {ratio:.3f} x {peer}")

    def _compare(self, shape: Shape) -> float:
        batch = Batch(shape, self._options.device, DECODE)
        peer = batch.peer()
        call = self._plan(batch)
        with sdpa_kernel(
            SDPBackend.FLASH_ATTENTION if self._on_cpu else SDPBackend.CUDNN_ATTENTION
        ):
            ours, theirs, read = self._time([call, peer, self._ballast.sum])
        cells = [shape.batch, f"{shape.heads}/{shape.kv_heads}", shape.seq, shape.dim, shape.dtype]
        cells += [call(), f"{ours * 1e6:.1f}", f"{batch.kv_bytes() / ours / 1e9:.0f}"]
        cells += [f"{theirs * 1e6:.1f}", f"{theirs / ours:.2f}"]
        print_row([*cells, f"{self._ballast.nbytes / read / 1e9:.0f}", f"{batch.check():.0e}"])
        return theirs / ours

    def variants(self) -> None:
        """Changes one thing at a time. Each pair is timed in turn."""
        device = self._options.device
        shape = Shape(16 if self._on_cpu else 64, 32, 8, 4 * K, 128, True)

        def make(of: Shape = shape, **changes: Any) -> Batch:
            return Batch(of, device, replace(DECODE, **changes))

        def row(name: str, batch: Batch, base: Batch) -> None:
            changed, plain = self._time([self._plan(batch), self._plan(base)])
            cells = [name, f"{changed * 1e6:.1f}", f"{batch.kv_bytes() / changed / 1e9:.0f}"]
            print_row(
                [*cells, f"{plain * 1e6:.1f}", f"{plain / changed:.2f}", f"{batch.check():.0e}"]
            )

        print_header(["Change", "µs", "GB/s", "Plain µs", "Speed", "Error"])
        base = make()
        for kv in ("fp8", "int8"):
            row(f"{kv} cache", make(kv_dtype=kv), base)
        for queries in (2, 4, 8):
            row(f"{queries} queries", make(queries=queries), base)
        row("pages of 1", make(page_size=1), base)
        row("contiguous", make(page_size=0), base)
        skewed = [512] * (shape.batch - 1) + [128 * K]
        even = [sum(skewed) // shape.batch] * shape.batch
        row(f"128K beside {shape.batch - 1} of 512", make(keys=skewed), make(keys=even))
        if not self._on_cpu:
            forks = replace(shape, seq=32 * K + 256)
            row("64 forks of 32K", make(forks, shared_keys=32 * K), make(forks))

    def mla(self) -> None:
        """One latent head of 576, whose first 512 elements are V."""
        target = torch.empty_like(self._ballast)
        print_header(
            ["Batch", "Heads", "Length", "Kernel", "µs", "GB/s", "Of copy", "TFLOP/s", "Error"]
        )
        for size, heads, keys in MLA_TABLE:
            shape = Shape(size, heads, 1, keys, 576, False, value_dim=512)
            batch = Batch(shape, self._options.device, replace(DECODE, v_in_k=True))
            call = self._plan(batch)
            ours, copy = self._time([call, lambda: torch.neg(self._ballast, out=target)])
            rate = batch.kv_bytes() / ours
            cells = [size, heads, keys, call(), f"{ours * 1e6:.1f}", f"{rate / 1e9:.0f}"]
            cells += [
                f"{rate * copy / (2 * target.nbytes):.0%}",
                f"{shape.flops() / keys / ours / 1e12:.0f}",
            ]
            print_row([*cells, f"{batch.check():.0e}"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    names = [*GPU_TABLES, "variants", "mla"]
    parser.add_argument("--table", action="append", choices=names)
    options, device = start(parser)
    bench = Bench(options, device)
    for table in options.table or names:
        print(f"\n{table}")
        if table == "variants":
            bench.variants()
        elif table == "mla":
            bench.mla()
        else:
            bench.compare((CPU_TABLES if options.device == "cpu" else GPU_TABLES)[table])


if __name__ == "__main__":
    main()

"""Times attnd's decode kernels with a cold cache, beside its peers' and beside each other."""

import argparse
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from bench.lib.batch import Batch, Variant
from bench.lib.bridge import Device
from bench.lib.harness import K, Shape
from bench.lib.report import print_header, print_row
from bench.lib.timing import Call, ballast_for, copy_bandwidth, medians, start
from bench.peers.contest import Contest, print_summary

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
# One latent head of 576, whose first 512 elements are V. FlashMLA takes only pages of 64.
MLA = Variant(queries=1, page_size=64, v_in_k=True)
MLA_TABLE = [
    Shape(batch, heads, 1, keys, 576, False, value_dim=512)
    for batch, heads, keys in (
        *((64, heads, 4 * K) for heads in (16, 64, 128)),
        (20, 32, 10_000),
        (128, 32, 2 * K),
        (8, 64, 20_000),
        (24, 128, 7000),
        (1, 128, 64 * K),
    )
]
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
        self._turns = 12 if self._on_cpu else 30
        self._contest = Contest(options.device)
        self._bandwidth = copy_bandwidth(options.device)

    def _time(self, calls: Sequence[Call]) -> list[float]:
        return medians(self._options.device, calls, self._turns, self._ballast.sum)

    def _plan(self, batch: Batch) -> Call:
        return self._device.plan(batch, self._options.mapping, self._options.kernel)

    def compare(self, shapes: Sequence[Shape], variant: Variant) -> None:
        columns = ["Batch", "Heads", "Length", "D", "Type", "Kernel", "GB/s", "Of copy", "µs"]
        print_header([*columns, *self._contest.columns(), "Ratio to paged peers", "Error"])
        outcomes = []
        for shape in shapes:
            batch = Batch(shape, self._options.device, variant)
            call = self._plan(batch)
            outcome = self._contest.run(batch, call, self._turns, self._ballast.sum)
            rate = batch.kv_bytes() / outcome.ours
            cells = [shape.batch, f"{shape.heads}/{shape.kv_heads}", shape.seq, shape.dim]
            cells += [shape.dtype, call(), f"{rate / 1e9:.0f}", f"{rate / self._bandwidth:.0%}"]
            cells += [f"{outcome.ours * 1e6:.1f}", *self._contest.cells(outcome)]
            paged = outcome.among_paged()
            cells += [f"{paged.ratio:.2f}" if paged.fastest else ""]
            print_row([*cells, f"{batch.check():.0e}"])
            outcomes.append(outcome)
        print_summary(outcomes)
        print_summary([outcome.among_paged() for outcome in outcomes], "the fastest paged peer")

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
            bench.compare(MLA_TABLE, MLA)
        else:
            bench.compare((CPU_TABLES if options.device == "cpu" else GPU_TABLES)[table], DECODE)


if __name__ == "__main__":
    main()

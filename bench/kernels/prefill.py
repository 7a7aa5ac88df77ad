"""Times attnd's prefill kernels beside its peers', turn by turn, and prints the ratios."""

import argparse
from dataclasses import replace

import torch

from bench.lib.batch import Batch, Variant
from bench.lib.bridge import Device
from bench.lib.chart import Row, draw
from bench.lib.harness import K, Shape
from bench.lib.report import print_header, print_row
from bench.lib.timing import medians, start
from bench.peers.contest import Contest, Outcome, print_summary

CAUSAL = Shape(4, 32, 32, 8 * K, 128, True)
LONG = Shape(1, 64, 8, 32 * K, 128, True)
GPU_TABLES = {
    "main": [
        *(replace(CAUSAL, seq=seq * K) for seq in (1, 2, 4, 8, 16)),
        *(replace(CAUSAL, seq=seq * K, causal=False) for seq in (1, 8)),
        LONG,
        replace(LONG, heads=128, kv_heads=128),
        replace(CAUSAL, dim=64),
        Shape(4, 16, 16, 8 * K, 256, True),
        Shape(1, 128, 128, 8 * K, 192, True, value_dim=128),
    ],
    "between": [
        Shape(3, 40, 8, 3000, 128, True, "f16"),
        Shape(4, 32, 32, 4 * K, 96, True),
        Shape(6, 16, 8, 2500, 256, True),
        Shape(8, 32, 8, 1500, 128, True),
        Shape(8, 32, 32, K, 64, True),
        Shape(4, 16, 16, K, 256, True),
    ],
    "short": [
        Shape(200, 32, 8, 40, 128, True),
        Shape(128, 32, 8, 64, 128, True),
        Shape(100, 28, 4, 90, 128, True),
        Shape(64, 32, 8, 128, 128, True),
        Shape(48, 32, 32, 150, 128, True),
        Shape(40, 64, 8, 200, 64, True),
        Shape(32, 32, 8, 256, 128, True),
        Shape(24, 16, 8, 300, 256, True),
        Shape(16, 32, 8, 512, 128, True),
    ],
    "wide": [Shape(1, 8, 8, 8 * K, 512, False)],
}
CPU_TABLES = {
    "f32": [
        Shape(1, 32, 32, 2 * K, 128, True, "f32"),
        Shape(1, 32, 32, 2 * K, 128, False, "f32"),
        Shape(4, 12, 12, 512, 64, True, "f32"),
        Shape(1, 16, 4, 5000, 128, True, "f32"),
    ],
    "bf16": [
        Shape(1, 32, 32, 2 * K, 128, True),
        Shape(1, 32, 32, 2 * K, 128, False),
        Shape(4, 12, 12, 512, 64, True),
        Shape(1, 16, 4, 5000, 128, True),
        Shape(1, 8, 8, 4 * K, 512, False),
    ],
}
OPTIONS = [
    ("pages of 16", CAUSAL, Variant(page_size=16)),
    ("pages of 1", CAUSAL, Variant(page_size=1)),
    ("fp8 pages of 16", CAUSAL, Variant(page_size=16, kv_dtype="fp8")),
    ("softcap 50", CAUSAL, Variant(softcap=50)),
    ("sinks", CAUSAL, Variant(sink=1)),
    ("window of 4K", LONG, Variant(window_left=4 * K - 1)),
    ("fp8 arithmetic", CAUSAL, Variant(arithmetic="fp8")),
    ("fp8 arithmetic", replace(CAUSAL, seq=16 * K), Variant(arithmetic="fp8")),
    ("fp8 arithmetic", LONG, Variant(arithmetic="fp8")),
]
SHAPE_COLUMNS = ["Batch", "Heads", "Length", "D", "Type", "Causal"]


def cells_of(shape: Shape) -> list[object]:
    dim = f"{shape.dim}/{shape.value_dim}" if shape.value_dim else shape.dim
    heads = f"{shape.heads}/{shape.kv_heads}"
    return [shape.batch, heads, shape.seq, dim, shape.dtype, "yes" if shape.causal else "no"]


def turns_for(shape: Shape, device: str) -> int:
    return 15 if device == "cpu" else max(12, min(150, int(1e14 / shape.flops())))


def compare(device: Device, contest: Contest, shape: Shape, options: argparse.Namespace) -> Outcome:
    """Prints the shape's row."""
    batch = Batch(shape, options.device)
    ours = device.plan(batch, options.mapping, options.kernel)
    outcome = contest.run(batch, ours, turns_for(shape, options.device))
    rate = shape.flops() / outcome.ours / (1e9 if options.device == "cpu" else 1e12)
    cells = [*cells_of(shape), ours(), f"{rate:.0f}", f"{outcome.ours * 1e6:.1f}"]
    print_row([*cells, *contest.cells(outcome), f"{batch.check():.0e}"])
    return outcome


def chart_row(shape: Shape, outcome: Outcome) -> Row:
    size, heads, _, dim, *_ = cells_of(shape)
    label = f"{size} x {heads} heads, {shape.seq / K:g}K, D = {dim}{', causal' * shape.causal}"
    rate = shape.flops() / outcome.ours / 1e12
    return Row(label, rate, outcome.fastest, rate / outcome.ratio)


def compare_options(device: Device, options: argparse.Namespace) -> None:
    print_header(["Option", *SHAPE_COLUMNS, "Kernel", "ms", "Plain ms", "Speed", "Error"])
    for name, shape, variant in OPTIONS:
        batches = [Batch(shape, options.device, variant), Batch(shape, options.device)]
        calls = [device.plan(batch, options.mapping, options.kernel) for batch in batches]
        changed, plain = medians(options.device, calls, turns_for(shape, options.device))
        cells = [name, *cells_of(shape), calls[0](), f"{changed * 1e3:.2f}", f"{plain * 1e3:.2f}"]
        print_row([*cells, f"{plain / changed:.2f}", f"{batches[0].check():.0e}"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--table", action="append", choices=[*GPU_TABLES, "options", *CPU_TABLES])
    parser.add_argument("--chart", help="draws the main table to this image file")
    options, device = start(parser)
    on_cpu = options.device == "cpu"
    tables = CPU_TABLES if on_cpu else {**GPU_TABLES, "options": []}
    if not set(options.table or ()) <= tables.keys():
        parser.error(f"the tables for {options.device} are {', '.join(tables)}")
    contest = Contest(options.device)
    unit = "GFLOP/s" if on_cpu else "TFLOP/s"
    for table in options.table or tables:
        print(f"\n{table}")
        if table == "options":
            compare_options(device, options)
            continue
        print_header([*SHAPE_COLUMNS, "Kernel", unit, "µs", *contest.columns(), "Error"])
        outcomes = [compare(device, contest, shape, options) for shape in tables[table]]
        print_summary(outcomes)
        if options.chart and table == "main":
            rows = list(map(chart_row, tables[table], outcomes))
            draw(rows, f"bf16 prefill on {torch.cuda.get_device_name()}, {unit}", options.chart)


if __name__ == "__main__":
    main()

"""Times attnd's prefill kernels beside PyTorch's, turn by turn, and prints the ratios."""

import argparse
import statistics
import warnings
from dataclasses import replace

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from bench.lib.batch import Batch, Variant
from bench.lib.bridge import Device
from bench.lib.chart import Row, draw
from bench.lib.harness import K, Shape
from bench.lib.report import print_header, print_row
from bench.lib.timing import medians, start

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


def compare(device: Device, shape: Shape, options: argparse.Namespace) -> Row:
    """Prints the shape's row, and returns it."""
    batch = Batch(shape, options.device)
    theirs = batch.peer()
    ours = device.plan(batch, options.mapping, options.kernel)

    # The peer is the fastest of PyTorch's kernels that takes the shape.
    peers = {
        "cuDNN": SDPBackend.CUDNN_ATTENTION,
        "flash": SDPBackend.FLASH_ATTENTION,
        "memory-efficient": SDPBackend.EFFICIENT_ATTENTION,
    }
    for peer, backend in peers.items():
        with sdpa_kernel(backend), warnings.catch_warnings(action="ignore"):
            try:
                theirs()
            except RuntimeError:
                continue
            times = medians(options.device, [ours, theirs], turns_for(shape, options.device))
        unit = 1e9 if options.device == "cpu" else 1e12
        our_rate, their_rate = (shape.flops() / seconds / unit for seconds in times)
        cells = [*cells_of(shape), ours(), f"{our_rate:.0f}", peer, f"{their_rate:.0f}"]
        print_row([*cells, f"{our_rate / their_rate:.2f}", f"{batch.check():.0e}"])
        size, heads, _, dim, *_ = cells
        label = f"{size} x {heads} heads, {shape.seq / K:g}K, D = {dim}{', causal' * shape.causal}"
        return Row(label, our_rate, peer, their_rate)
    raise SystemExit(f"none of PyTorch's kernels takes {shape}")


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
    unit = "GFLOP/s" if on_cpu else "TFLOP/s"
    for table in options.table or tables:
        print(f"\n{table}")
        if table == "options":
            compare_options(device, options)
            continue
        print_header([*SHAPE_COLUMNS, "Kernel", unit, "Peer", f"Peer's {unit}", "Ratio", "Error"])
        rows = [compare(device, shape, options) for shape in tables[table]]
        print(f"geometric mean: {statistics.geometric_mean(r.ours / r.theirs for r in rows):.3f}")
        if options.chart and table == "main":
            draw(rows, f"bf16 prefill on {torch.cuda.get_device_name()}, {unit}", options.chart)


if __name__ == "__main__":
    main()

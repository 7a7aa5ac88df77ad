"""Compares CPU prefill with the FMA peak, int8 with bf16, and all cores with one."""

import argparse
from dataclasses import replace

from bench.kernels.prefill import CPU_TABLES, SHAPE_COLUMNS, cells_of
from bench.lib.batch import Batch, Variant
from bench.lib.bridge import Device
from bench.lib.harness import K, Shape
from bench.lib.report import print_header, print_row
from bench.lib.timing import medians, start

TURNS = 21
USUAL = CPU_TABLES["f32"][0]
WIDE = Shape(1, 8, 8, 4 * K, 512, False)
INT8 = Variant(arithmetic="int8")


def rate(shape: Shape, seconds: float) -> str:
    return f"{shape.flops() / seconds / 1e9:.0f}"


def against_peak(device: Device, options: argparse.Namespace) -> None:
    print_header([*SHAPE_COLUMNS, "Kernel", "GFLOP/s", "FMA peak", "Share", "Error"])
    for shape in CPU_TABLES["f32"]:
        batch = Batch(shape, "cpu")
        call = device.plan(batch, options.mapping, options.kernel)
        ours, peak = medians("cpu", [call, device.fma(options.threads, shape.flops())], TURNS)
        cells = [*cells_of(shape), call(), rate(shape, ours), rate(shape, peak)]
        print_row([*cells, f"{peak / ours:.0%}", f"{batch.check():.0e}"])


def int8_against_bf16(device: Device, options: argparse.Namespace) -> None:
    print_header([*SHAPE_COLUMNS, "Kernel", "GOP/s", "Exact kernel", "GFLOP/s", "Ratio", "Error"])
    for shape in (
        WIDE,
        replace(WIDE, seq=8 * K),
        replace(WIDE, causal=True),
        *CPU_TABLES["bf16"][:1],
    ):
        batch = Batch(shape, "cpu", INT8)
        int8 = device.plan(batch, options.mapping, options.kernel)
        exact = device.plan(Batch(shape, "cpu"), options.mapping)
        quick, slow = medians("cpu", [int8, exact], TURNS)
        cells = [*cells_of(shape), int8(), rate(shape, quick), exact(), rate(shape, slow)]
        print_row([*cells, f"{slow / quick:.2f}", f"{batch.check():.1e}"])


def against_one_core(device: Device, options: argparse.Namespace) -> None:
    print_header([*SHAPE_COLUMNS, "Kernel", "GFLOP/s", "On one core", "Of linear"])
    alone = Device("cpu", 1)
    for batch in (
        Batch(USUAL, "cpu"),
        Batch(replace(USUAL, dtype="bf16"), "cpu"),
        Batch(WIDE, "cpu", INT8),
    ):
        calls = [each.plan(batch, options.mapping) for each in (device, alone)]
        many, one = medians("cpu", calls, TURNS // 2)
        cells = [*cells_of(batch.shape), calls[0](), rate(batch.shape, many)]
        print_row([*cells, rate(batch.shape, one), f"{one / many / options.threads:.0%}"])


def main() -> None:
    tables = {"peak": against_peak, "int8": int8_against_bf16, "cores": against_one_core}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--table", action="append", choices=tables)
    options, device = start(parser, cpu_only=True)
    for table in options.table or tables:
        print(f"\n{table}")
        tables[table](device, options)


if __name__ == "__main__":
    main()

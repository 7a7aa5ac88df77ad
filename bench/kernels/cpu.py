"""Compares CPU prefill with the FMA peak, int8 with bf16, and all cores with one.

It also compares attention over index lists, and Select, with the same work in PyTorch.
"""

import argparse
from dataclasses import replace

import torch
from torch.nn.functional import scaled_dot_product_attention

from bench.kernels.prefill import CPU_TABLES, SHAPE_COLUMNS, cells_of
from bench.kernels.sparse import TOP_2K, gqa, index, mla
from bench.lib.batch import Batch, Lists, Variant, by_block
from bench.lib.bridge import Device
from bench.lib.harness import K, Shape
from bench.lib.numerics import relative_error
from bench.lib.report import print_header, print_row
from bench.lib.selection import Selection
from bench.lib.timing import Call, ballast_for, medians, start

TURNS = 21
USUAL = CPU_TABLES["f32"][0]
WIDE = Shape(1, 8, 8, 4 * K, 512, False)
INT8 = Variant(arithmetic="int8")
CASE_COLUMNS = ["Batch, heads", "Queries on keys", "Options"]
SPARSE = [
    (mla(4, 128, 1, 32 * K), TOP_2K),
    (mla(4, 128, 1, 32 * K, "fp8"), TOP_2K),
    (mla(4, 16, 1, 32 * K, "fp8"), TOP_2K),
    (mla(1, 64, 32, 8 * K), TOP_2K),
    (gqa(4, 64, 4, 1, 32 * K), Lists(16, block=128, heads=4)),
]
# With the count of keys to choose, or the count of blocks and their size.
SELECT = [
    (index(2, 64, 1, 128 * K), (2 * K, 0)),
    (index(2, 32, 1, 128 * K, kv=""), (2 * K, 0)),
    (index(1, 64, 64, 8 * K, kv=""), (2 * K, 0)),
    (index(2, 4, 1, 128 * K, kv=""), (16, 128)),
]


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


def histories(batch: Batch) -> list[list[torch.Tensor]]:
    """Each sequence's K and V as PyTorch would keep them: contiguous, and in q's type."""
    caches = [batch.key_cache] + [batch.value_cache] * (not batch.variant.v_in_k)
    return [
        [batch.history(cache, sequence, batch.q.dtype).contiguous() for cache in caches]
        for sequence in range(batch.shape.batch)
    ]


def torch_sparse(batch: Batch, lists: Lists, out: torch.Tensor) -> Call:
    """Gathers each query's keys and attends to them, by the quicker way for its head size.

    It has no mask, so every entry must name only keys that its query sees.
    """
    shape = batch.shape
    kept = histories(batch)
    assert batch.indices is not None
    keys = (batch.indices[..., None] * lists.block + torch.arange(lists.block)).flatten(-2)
    keys = keys + torch.arange(shape.kv_heads)[:, None] * shape.seq
    q = batch.q.unflatten(1, (shape.kv_heads, -1))

    def run() -> None:
        for row in range(len(q)):
            sides = kept[row * shape.batch // len(q)]
            gathered = [side.flatten(0, 1).index_select(0, keys[row].flatten()) for side in sides]
            k, v = (gathered[i].view(shape.kv_heads, -1, shape.dim) for i in (0, -1))
            if shape.v_dim == shape.dim:
                result = scaled_dot_product_attention(q[row, None], k[None], v[None])[0]
            else:
                result = (q[row] @ k.mT * shape.dim**-0.5).softmax(-1) @ v[..., : shape.v_dim]
            out[row] = result.flatten(0, 1)

    return run


def torch_select(selection: Selection) -> Call:
    """Its scores are bf16, which is coarser than attnd's f32."""
    batch = selection.batch
    kept = histories(batch)
    queries = int(batch.queries[0])
    hidden = ~batch.visible(0, torch.arange(queries))

    def run() -> None:
        for row, q in enumerate(batch.q):
            scores = q @ kept[row // queries][0][0].T
            if selection.weights is not None:
                scores = selection.weights[row, None].to(q.dtype) @ scores.relu_()
            scores.masked_fill_(hidden[row % queries], -torch.inf)
            if selection.block:
                scores = by_block(scores, selection.block, -torch.inf).amax(-1)
            scores.topk(selection.count, sorted=False)

    return run


def ms(seconds: float) -> str:
    return f"{seconds * 1e3:.2f}"


def sparse_against_torch(device: Device, options: argparse.Namespace) -> None:
    columns = ["Kernel", "ms", "Dense over as many keys", "PyTorch", "Ratio", "Error", "Difference"]
    print_header([*CASE_COLUMNS, *columns])
    ballast = ballast_for("cpu")
    for case, lists in SPARSE:
        variant = replace(case.variant(), scaling="record" if case.kv_dtype else "fixed")
        batch = Batch(case.shape(), "cpu", replace(variant, lists=lists))
        listed = replace(case, keys=(lists.entries * lists.block,) * len(case.keys))
        dense = Batch(listed.shape(), "cpu", replace(variant, keys=listed.keys))
        calls = [device.plan(each, options.mapping, options.kernel) for each in (batch, dense)]
        out = torch.empty_like(batch.out)
        times = medians("cpu", [*calls, torch_sparse(batch, lists, out)], TURNS, ballast.sum)
        cells = [*case.cells()[1:], calls[0](), *map(ms, times), f"{times[2] / times[0]:.2f}"]
        print_row(
            [*cells, f"{batch.check():.0e}", f"{relative_error(out, batch.out.double()):.0e}"]
        )


def select_against_torch(device: Device, _options: argparse.Namespace) -> None:
    print_header([*CASE_COLUMNS, "Choosing", "ms", "PyTorch", "Ratio"])
    ballast = ballast_for("cpu")
    for case, (count, block) in SELECT:
        variant = replace(case.variant(), scaling="token" if case.kv_dtype else "fixed")
        selection = Selection(Batch(case.shape(), "cpu", variant), count, block)
        calls = [device.plan_select(selection), torch_select(selection)]
        ours, theirs = medians("cpu", calls, TURNS, ballast.sum)
        selection.check()
        chosen = f"{count}" + f" of {block}" * (block > 0)
        print_row([*case.cells()[1:], chosen, ms(ours), ms(theirs), f"{theirs / ours:.2f}"])


def main() -> None:
    tables = {
        "peak": against_peak,
        "int8": int8_against_bf16,
        "cores": against_one_core,
        "sparse": sparse_against_torch,
        "select": select_against_torch,
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--table", action="append", choices=tables)
    options, device = start(parser, cpu_only=True)
    for table in options.table or tables:
        print(f"\n{table}")
        tables[table](device, options)


if __name__ == "__main__":
    main()

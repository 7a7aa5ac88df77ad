"""Times attnd's prefill kernels beside PyTorch's, turn by turn, and prints the ratios."""

import argparse
import statistics

import torch
from bridge import Batch, Device
from harness import Shape, print_header, print_row
from timing import medians, start
from torch.nn.attention import SDPBackend, sdpa_kernel

K = 1024
GPU_TABLES = {
    "causal": [Shape(4, 32, 32, seq * K, 128, True) for seq in (1, 2, 4, 8, 16)],
    "other": [
        Shape(4, 32, 32, K, 128, False),
        Shape(4, 32, 32, 8 * K, 128, False),
        Shape(3, 40, 8, 3000, 128, True, "f16"),
        Shape(1, 64, 8, 32 * K, 128, True),
        Shape(1, 128, 128, 32 * K, 128, True),
        Shape(4, 32, 32, 8 * K, 64, True),
    ],
    "general": [Shape(4, 16, 16, 8 * K, 256, True), Shape(4, 32, 32, 4 * K, 96, True)],
}
CPU_TABLES = {
    "f32": [
        Shape(1, 32, 32, 2 * K, 128, True, "f32"),
        Shape(1, 32, 32, 2 * K, 128, False, "f32"),
        Shape(4, 12, 12, 512, 64, True, "f32"),
        Shape(1, 16, 4, 5000, 128, True, "f32"),
    ],
    "bf16": [Shape(1, 32, 32, 2 * K, 128, True)],
}
GPU_PEERS = {"cuDNN": SDPBackend.CUDNN_ATTENTION, "FlashAttention-2": SDPBackend.FLASH_ATTENTION}
CPU_PEERS = {"PyTorch": SDPBackend.FLASH_ATTENTION}


def compare(device: Device, shape: Shape, options: argparse.Namespace) -> list[float]:
    """Prints the shape's row, and returns attnd's speed over each peer's."""
    on_cpu = options.device == "cpu"
    batch = Batch(shape, options.device)
    q, k, v = batch.for_peer()
    ours = device.plan(batch, options.mapping, options.kernel)

    def theirs() -> torch.Tensor:
        return torch.nn.functional.scaled_dot_product_attention(
            q, k, v, is_causal=shape.causal, enable_gqa=shape.heads != shape.kv_heads
        )

    kernel = ours()
    turns = 9 if on_cpu else max(12, min(300, int(1e14 / shape.flops())))
    rates = []
    for backend in (CPU_PEERS if on_cpu else GPU_PEERS).values():
        with sdpa_kernel(backend):
            times = medians(options.device, [ours, theirs], turns)
        rates.append([shape.flops() / seconds / (1e9 if on_cpu else 1e12) for seconds in times])
    cells = [shape.batch, f"{shape.heads}/{shape.kv_heads}", shape.seq, shape.dim, shape.dtype]
    cells += ["yes" if shape.causal else "no", kernel, f"{rates[0][0]:.0f}"]
    for our_rate, their_rate in rates:
        cells += [f"{their_rate:.0f}", f"{our_rate / their_rate:.2f}"]
    print_row([*cells, f"{batch.check():.0e}"])
    return [our_rate / their_rate for our_rate, their_rate in rates]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--table", action="append", choices=[*GPU_TABLES, *CPU_TABLES])
    options, device = start(parser)
    on_cpu = options.device == "cpu"
    tables, peers = (CPU_TABLES, CPU_PEERS) if on_cpu else (GPU_TABLES, GPU_PEERS)
    if not set(options.table or ()) <= tables.keys():
        parser.error(f"the tables for {options.device} are {', '.join(tables)}")

    for table in options.table or tables:
        print(f"\n{table}, in {'GFLOP/s' if on_cpu else 'TFLOP/s'}")
        columns = [column for peer in peers for column in (peer, "Ratio")]
        print_header(
            [
                "Batch",
                "Heads",
                "Length",
                "D",
                "Type",
                "Causal",
                "Kernel",
                "attnd",
                *columns,
                "Error",
            ]
        )
        rows = [compare(device, shape, options) for shape in tables[table]]
        for peer, ratios in zip(peers, zip(*rows, strict=True), strict=True):
            print(f"geometric mean: {statistics.geometric_mean(ratios):.3f} x {peer}")


if __name__ == "__main__":
    main()

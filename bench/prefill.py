"""Times attnd's prefill kernels beside PyTorch's, turn by turn, and prints the ratios."""

import argparse
import statistics
import time
from collections.abc import Callable

import torch
from bridge import MAPPINGS, Batch, Device
from harness import Shape, print_header, print_row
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

Call = Callable[[], object]
Times = tuple[list[float], list[float]]


def time_on_gpu(ours: Call, theirs: Call, turns: int) -> Times:
    """Seconds in kernels, as CUPTI reports them, so that neither side's launch path counts."""
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        for _ in range(turns):
            ours()
            theirs()
            torch.cuda.synchronize()
    times: Times = ([], [])
    for event in sorted(profile.events(), key=lambda event: event.time_range.start):
        if event.device_type != torch.autograd.DeviceType.CUDA or event.name.startswith("Memcpy"):
            continue
        seconds = event.time_range.elapsed_us() / 1e6
        if "attnd" in event.name:
            times[0].append(seconds)
            times[1].append(0)
        elif times[1]:
            times[1][-1] += seconds
    return times


def time_on_cpu(ours: Call, theirs: Call, turns: int) -> Times:
    times: Times = ([], [])
    for _ in range(turns):
        for call, record in zip((ours, theirs), times, strict=True):
            time.sleep(0.05)  # Lets OpenMP's threads stop spinning.
            start = time.perf_counter()
            call()
            record.append(time.perf_counter() - start)
    return times


def compare(device: Device, shape: Shape, options: argparse.Namespace) -> list[float]:
    """Prints the shape's row, and returns attnd's speed over each peer's."""
    on_cpu = options.device == "cpu"
    batch = Batch(shape, options.device)
    q, k, v = (tensor.transpose(1, 2).contiguous() for tensor in (batch.q, batch.k, batch.v))

    def ours() -> str:
        return device.attend(batch, options.mapping, options.kernel)

    def theirs() -> torch.Tensor:
        return torch.nn.functional.scaled_dot_product_attention(
            q, k, v, is_causal=shape.causal, enable_gqa=shape.heads != shape.kv_heads
        )

    kernel = ours()
    turns = 9 if on_cpu else max(12, min(300, int(1e14 / shape.flops())))
    rates = []
    for backend in (CPU_PEERS if on_cpu else GPU_PEERS).values():
        with sdpa_kernel(backend):
            theirs()
            times = (time_on_cpu if on_cpu else time_on_gpu)(ours, theirs, turns)
        unit = 1e9 if on_cpu else 1e12
        # The first third of the turns warms up.
        rates.append([shape.flops() / statistics.median(t[turns // 3 :]) / unit for t in times])
    cells = [shape.batch, f"{shape.heads}/{shape.kv_heads}", shape.seq, shape.dim, shape.dtype]
    cells += ["yes" if shape.causal else "no", kernel, f"{rates[0][0]:.0f}"]
    for our_rate, their_rate in rates:
        cells += [f"{their_rate:.0f}", f"{our_rate / their_rate:.2f}"]
    print_row([*cells, f"{batch.check():.0e}"])
    return [our_rate / their_rate for our_rate, their_rate in rates]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda:0" if torch.cuda.is_available() else "cpu")
    parser.add_argument(
        "--threads", type=int, default=torch.get_num_threads(), help="for both sides"
    )
    parser.add_argument("--kernel", default="", help="one of attnd's; its own choice by default")
    parser.add_argument("--mapping", default="auto", choices=MAPPINGS)
    parser.add_argument("--table", action="append", choices=[*GPU_TABLES, *CPU_TABLES])
    options = parser.parse_args()
    on_cpu = options.device == "cpu"
    tables, peers = (CPU_TABLES, CPU_PEERS) if on_cpu else (GPU_TABLES, GPU_PEERS)
    if not set(options.table or ()) <= tables.keys():
        parser.error(f"the tables for {options.device} are {', '.join(tables)}")

    torch.set_num_threads(options.threads)
    device = Device(options.device, options.threads)
    if on_cpu:
        print(f"{options.threads} threads, PyTorch {torch.__version__}, GFLOP/s")
    else:
        torch.cuda.set_device(options.device)
        versions = f"PyTorch {torch.__version__}, cuDNN {torch.backends.cudnn.version()}"
        print(f"{torch.cuda.get_device_name()}, {versions}, TFLOP/s")
    for table in options.table or tables:
        print(f"\n{table}")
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

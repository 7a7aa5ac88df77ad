"""Times a streamed decode step from Python, beside `attnctl bench decode` on the same server.

Both use bf16, 32/8 heads, D = 128 and shuffled pages of 16, and describe the batch every 32 steps.
A client's overhead is the median of the round trip less the kernel's time. Through a region,
attnctl leaves its tensors in place, and so does Python with `Pool.buffers`. The "copied" rows pass
ordinary tensors instead.
"""

import argparse
import contextlib
import statistics
import time
from collections.abc import Callable, Iterator
from typing import Any

import torch

import attnd
from bench.lib.harness import Server, Shape, serve
from bench.lib.numerics import TOLERANCES, relative_error
from bench.lib.report import print_header, print_row

PAGE_SIZE = 16
STEPS_IN_A_TOKEN = 32
TOLERANCE = TOLERANCES["bf16"]

Step = Callable[[int], attnd.Result[Any]]


@contextlib.contextmanager
def python_step(
    server: Server, shape: Shape, layers: int, transport: str, copied: bool
) -> Iterator[Step]:
    """Every sequence holds the same random history, each in pages of its own."""
    pages = shape.seq // PAGE_SIZE
    table = torch.randperm(shape.batch * pages, dtype=torch.int32).view(shape.batch, pages)
    slots = table[:, -1] * PAGE_SIZE + PAGE_SIZE - 1
    history = torch.randn(2, shape.seq, shape.kv_heads, shape.dim).bfloat16()
    place = "cuda" if transport == "gpu-region" else "cpu"
    q = torch.randn(shape.batch, shape.heads, shape.dim).to(place, torch.bfloat16)
    k, v = (t[-1:].repeat(shape.batch, 1, 1).to(place) for t in history)
    group = attnd.LayerGroup(
        layers=range(layers),
        kv_heads=shape.kv_heads,
        key_dim=shape.dim,
        value_dim=shape.dim,
        page_size=PAGE_SIZE,
        pages=table.numel(),
    )
    with attnd.Client(server.address, regions=transport != "inline") as client:
        pool = client.create_pool([group], "bf16", owner="caller")
        for layer in range(layers):
            pool.write_pages(layer, table[0].tolist(), history[0], history[1])
        if shape.batch > 1:
            pool.copy_pages(table[0].tolist() * (shape.batch - 1), table[1:].flatten().tolist())
        # Equal batches would be sent only once, so these two list the sequences differently.
        batches = [
            pool.batch(
                [attnd.StepSequence(1, keys=shape.seq, query_position=position)] * shape.batch,
                {0: attnd.Tables(table, slots)},
            )
            for position in (None, shape.seq - 1)
        ]
        out = None
        if transport != "inline" and not copied:
            own = pool.buffers(0, q, k, v)
            q, k, v, out = own.q, own.k, own.v, own.out

        def step(count: int) -> attnd.Result[Any]:
            batch = batches[count // STEPS_IN_A_TOKEN % 2]
            return pool.step(batch, count % layers, q, k, v, out=out)

        yield step
        keys, values = history.double().transpose(1, 2)
        expected = torch.nn.functional.scaled_dot_product_attention(
            q.cpu().double().transpose(0, 1), keys, values, enable_gqa=True
        ).transpose(0, 1)
        error = relative_error(step(0).out.cpu(), expected)
        if not error <= TOLERANCE:
            raise SystemExit(f"the step's error is {error:.1e}, above {TOLERANCE}")


def time_steps(step: Step, repeats: int) -> dict[str, float]:
    round_trips, overheads = [], []
    for count in range(STEPS_IN_A_TOKEN + repeats):
        start = time.perf_counter()
        result = step(count)
        took = (time.perf_counter() - start) * 1e6
        if count >= STEPS_IN_A_TOKEN:
            round_trips.append(took)
            overheads.append(took - result.execution.kernel_us)
    return {
        "round_trip_us": statistics.median(round_trips),
        "overhead_us": statistics.median(overheads),
    }


def compare(server: Server, shape: Shape, transport: str, copied: bool, options: Any) -> None:
    command = ["bench", "decode", *shape.flags(), "--page-size", str(PAGE_SIZE)]
    command += ["--transport", transport, "--repeats", str(options.repeats)]
    cpp, python = [server.json(*command)], []
    with python_step(server, shape, cpp[0]["layers"], transport, copied) as step:
        python.append(time_steps(step, options.repeats))
        for _ in range(options.rounds - 1):
            cpp.append(server.json(*command))
            python.append(time_steps(step, options.repeats))
    medians = [
        statistics.median(run[name] for run in runs)
        for name in ("round_trip_us", "overhead_us")
        for runs in (cpp, python)
    ]
    times = [f"{median:.0f}" for median in medians]
    name = transport + ", copied" * copied
    print_row([shape.batch, name, cpp[0]["kernel"], *times, f"{medians[3] - medians[2]:+.0f}"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda:0" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--seq", type=int, help="4096 on a GPU, and 64 on the CPU")
    parser.add_argument("--repeats", type=int, default=1000)
    parser.add_argument("--rounds", type=int, default=3)
    options, server_flags = parser.parse_known_args()
    gpu = options.device != "cpu"
    region = "gpu-region" if gpu else "host-region"
    rows = [(1, "inline", False), (64, region, False), (64, region, True), (64, "inline", False)]
    torch.set_num_threads(1)
    with serve(options.device, *server_flags) as server:
        times = [f"{who} {what}, µs" for what in ("step", "overhead") for who in ("C++", "Python")]
        print_header(["Batch", "Tensors", "Kernel", *times, "Added by Python, µs"])
        for batch, transport, copied in rows:
            shape = Shape(batch, 32, 8, options.seq or (4096 if gpu else 64), 128, causal=False)
            compare(server, shape, transport, copied, options)


if __name__ == "__main__":
    main()

"""Times streamed decode steps through `attnctl`: alone, and while another client prefills."""

import argparse
import contextlib
import threading
import time
from collections.abc import Callable, Iterator

import torch

import attnd
from bench.lib.harness import Server, Shape, serve
from bench.lib.report import print_header, print_row

PROMPT = Shape(1, 32, 8, 32 * 1024, 128, True)


@contextlib.contextmanager
def repeating(prefill: Callable[[], object]) -> Iterator[list[float]]:
    """Runs prefills back to back, and lists how long each took."""
    times: list[float] = []
    stop = threading.Event()

    def loop() -> None:
        while not stop.is_set():
            start = time.perf_counter()
            prefill()
            times.append(time.perf_counter() - start)

    prefill()
    thread = threading.Thread(target=loop)
    thread.start()
    try:
        yield times
    finally:
        stop.set()
        thread.join()


@contextlib.contextmanager
def region_prefill(server: Server, device: str) -> Iterator[Callable[[], object]]:
    """Its tensors stay on the GPU, so the prefill kernel runs nearly all the time."""
    q, k, v = (
        torch.randn(PROMPT.seq, heads, PROMPT.dim, device=device, dtype=torch.bfloat16)
        for heads in (PROMPT.heads, PROMPT.kv_heads, PROMPT.kv_heads)
    )
    slots = torch.arange(PROMPT.seq)
    table = torch.arange(PROMPT.seq // 16)[None]
    group = attnd.LayerGroup(
        layers=[0],
        kv_heads=PROMPT.kv_heads,
        key_dim=PROMPT.dim,
        value_dim=PROMPT.dim,
        page_size=16,
        pages=table.numel(),
    )
    causal = attnd.AttentionOptions(causal=True)
    with (
        attnd.Client(server.address) as client,
        client.create_pool([group], "bf16", owner="caller") as pool,
    ):
        batch = pool.batch(
            [attnd.StepSequence(PROMPT.seq, keys=PROMPT.seq)], {0: attnd.Tables(table, slots)}
        )
        with pool.buffers(0, q, k, v) as own:
            for target, source in ((own.q, q), (own.k, k), (own.v, v)):
                assert target is not None
                target.copy_(source)
            yield lambda: pool.step(batch, 0, own.q, own.k, own.v, causal, out=own.out)


def measure(server: Server, batch: int, transport: str, repeats: int, *flags: str) -> list[object]:
    shape = Shape(batch, 32, 8, 4096, 128, False).flags()
    result = server.json(
        "bench", "decode", *shape, "--transport", transport, "--repeats", str(repeats), *flags
    )
    names = ("kernel_us", "round_trip_us", "overhead_us", "round_trip_p99_us")
    return [batch, transport, *(f"{result[name]:.0f}" for name in names)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda:0")
    options, server_flags = parser.parse_known_args()
    print_header(
        ["Beside", "Batch", "Tensors", "Kernel µs", "Round trip µs", "Overhead µs", "p99 µs"]
    )
    with serve(options.device, *server_flags) as server:
        for batch, transport in (
            (1, "inline"),
            (16, "inline"),
            (64, "inline"),
            (64, "host-region"),
            (64, "gpu-region"),
        ):
            print_row(["nothing", *measure(server, batch, transport, 2000)])

        def beside(name: str, prefill: Callable[[], object], repeats: int) -> None:
            with repeating(prefill) as times:
                cells = measure(server, 16, "inline", repeats)
            print_row([f"{len(times)} {name}, {sum(times) / len(times) * 1e3:.0f} ms each", *cells])

        with region_prefill(server, options.device) as prefill:
            beside("paged 32K prefills in a GPU region", prefill, 2000)
        command = ["bench", "prefill", *PROMPT.flags(), "--repeats", "4"]
        beside("runs of `attnctl bench prefill` at 32K", lambda: server.run(*command), 15000)


if __name__ == "__main__":
    main()

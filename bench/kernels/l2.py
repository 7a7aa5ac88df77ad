"""Checks the L2 hit rate that a server on cuda:0 exports, and what counting it costs.

`rate` compares it with Nsight Compute's and the cache model's, at 128 heads and 8K. `cost` times
servers with and without --hardware-counters in turn. Either fails if it misses its limit.
"""

import argparse
import statistics
import time

from bench.lib.harness import MIB, Server, Shape, serve
from bench.lib.nsight import nsight
from bench.lib.report import print_header, print_row
from bench.lib.usage import cpu_seconds, host_bytes

DEVICE = "cuda:0"
SHAPES = [Shape(1, 128, 128, 8192, 128, causal) for causal in (False, True)]
RUNS = [(shape, mapping) for mapping in ("block-first", "head-first", "auto") for shape in SHAPES]
METRICS = ["lts__t_sector_hit_rate.pct", "dram__bytes_read.sum", "gpu__time_duration.sum"]
MOST_GAP = 0.05

# The prefill is long for the size of its tensors. The decode is short, so launch costs show.
PREFILL = Shape(1, 8, 1, 32768, 128, causal=True)
DECODE = Shape(16, 32, 8, 4096, 128, causal=True)
MOST_COST = 0.02


def launch_all() -> None:
    # These import PyTorch, which the rest does without.
    from bench.lib.batch import Batch
    from bench.lib.bridge import Device

    device = Device(DEVICE)
    for shape, mapping in RUNS:
        batch = Batch(shape, DEVICE)
        device.plan(batch, mapping)()
        batch.check()


def counted_bytes(server: Server) -> list[float]:
    """The hits and the misses so far."""
    if reason := server.json("status")["devices"][0]["l2_model_reason"]:
        raise SystemExit(f"the server is not reading the counters: {reason}")
    series = server.metrics()
    labels = f'{{device="{DEVICE}",domain="0",source="hardware"}}'
    return [series[f"attnd_l2_{kind}_bytes_total{labels}"] for kind in ("hit", "miss")]


def exported(server: Server, shape: Shape, mapping: str) -> tuple[float, float]:
    """The hit rate in /metrics over an Attend call, and the bytes that it missed."""
    before = counted_bytes(server)
    server.run("bench", "prefill", *shape.flags(), "--mapping", mapping, "--repeats", "1")
    hit, miss = (now - then for now, then in zip(counted_bytes(server), before, strict=True))
    return hit / (hit + miss), miss / 2  # A warm-up call came first.


def compare_rates() -> None:
    # The counters have one user at a time, so the server starts when Nsight Compute has ended.
    names = "regex:Prefill|GeneralAttention"
    kernels, _ = nsight(METRICS, ["bench.kernels.l2", "launch"], "--kernel-name", names)
    sources = ["Nsight Compute", "Exported", "Model"]
    print_header(["Causal", "Mapping", *sources, *(f"{each}, GB" for each in sources), "TFLOP/s"])
    gap = 0.0
    with serve(DEVICE) as server:
        for (shape, mapping), (_, (percent, dram, ns)) in zip(RUNS, kernels, strict=True):
            rate, missed = exported(server, shape, mapping)
            model = server.json("plan", *shape.flags(), "--mapping", mapping)
            cells = ["yes" if shape.causal else "no", mapping]
            cells += [f"{x:.1%}" for x in (percent / 100, rate, model["modelled_l2_hit_rate"])]
            cells += [f"{x / 1e9:.2f}" for x in (dram, missed, model["modelled_miss_bytes"])]
            print_row([*cells, f"{shape.flops() / ns / 1e3:.0f}"])
            gap = max(gap, abs(rate - percent / 100))
    print(f"The exported rate is within {100 * gap:.1f} points of Nsight Compute's.\n")
    if gap > MOST_GAP:
        raise SystemExit(f"the limit is {100 * MOST_GAP:.0f} points")


def time_calls(counters: str) -> dict[str, float]:
    with serve(DEVICE, "--hardware-counters", counters) as server:
        prefill = server.json("bench", "prefill", *PREFILL.flags(), "--repeats", "8")
        decode = server.json("bench", "decode", *DECODE.flags(), "--repeats", "3000")
        if counters == "auto":
            counted_bytes(server)
    return {
        "Prefill, kernel": prefill["kernel_us"],
        "Decode, kernel": decode["kernel_us"],
        "Decode, round trip": decode["round_trip_us"],
    }


def compare_calls(rounds: int) -> None:
    times: dict[str, list[dict[str, float]]] = {"off": [], "auto": []}
    for turn in range(rounds):
        for counters in sorted(times, reverse=turn % 2 == 0):
            times[counters].append(time_calls(counters))
    print_header(["Time", "Off, µs", "On, µs", "Cost", "Spread of the servers with it off"])
    worst = 0.0
    for name in times["off"][0]:
        off, on = ([each[name] for each in times[counters]] for counters in ("off", "auto"))
        without, with_counters = statistics.median(off), statistics.median(on)
        cost, spread = with_counters / without - 1, (max(off) - min(off)) / without
        print_row([name, f"{without:.1f}", f"{with_counters:.1f}", f"{cost:+.1%}", f"{spread:.1%}"])
        worst = max(worst, cost)
    if worst > MOST_COST:
        raise SystemExit(f"the limit is {MOST_COST:.0%}")


def compare_idling(seconds: float = 5) -> None:
    print_header(["Counters", "Start, s", "Host memory, MiB", "Share of a core when idle"])
    for counters in ("off", "auto"):
        start = time.monotonic()
        with serve(DEVICE, "--hardware-counters", counters) as server:
            ready = time.monotonic() - start
            before = cpu_seconds(server)
            time.sleep(seconds)
            share = (cpu_seconds(server) - before) / seconds
            memory = host_bytes(server, "VmRSS")
        print_row([counters, f"{ready:.2f}", memory // MIB, f"{share:.1%}"])
    print()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "part",
        nargs="?",
        choices=["rate", "cost", "launch"],
        help="rate and cost by default. launch is what rate has Nsight Compute run",
    )
    parser.add_argument("--rounds", type=int, default=3, help="servers on each side of cost")
    options = parser.parse_args()
    if options.part == "launch":
        launch_all()
    if options.part in ("rate", None):
        compare_rates()
    if options.part in ("cost", None):
        compare_idling()
        compare_calls(options.rounds)


if __name__ == "__main__":
    main()

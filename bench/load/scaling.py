"""Makes each size of a call ten times larger, and compares the server's costs with the arithmetic.

It measures the CPU back end, in CPU time, so it needs no quiet machine. All but the kernels is the
same code for a GPU.
"""

import argparse
import os
from dataclasses import dataclass

from bench.lib.harness import MIB, serve
from bench.lib.report import conclude, mib, print_header, print_row
from bench.lib.usage import cpu_seconds, host_bytes, reset_peak
from bench.load.vitals import metric

FACTOR = 10
# A larger call falls out of the caches. A term that is quadratic would cost up to FACTOR.
SLACK = 1.5
MEMORY_NOISE = 16 * MIB

WIDE = "--heads 8 --kv-heads 2 --head-dim 128"
NARROW = "--heads 1 --head-dim 64"
# The arguments of `attnctl bench`, the usual size, and the repeats at that and at the larger one.
CASES = {
    "Prefill, batch": (f"prefill {WIDE} --causal --seq 512 --batch", 4, 29, 2),
    "Prefill, length": (f"prefill {WIDE} --causal --batch 1 --seq", 1024, 29, 1),
    "Prefill, sequences": (f"prefill {NARROW} --causal --seq 4 --batch", 6000, 29, 2),
    "Decode, batch": (f"decode {WIDE} --seq 1K --batch", 32, 200, 20),
    "Decode, length": (f"decode {WIDE} --batch 4 --seq", 8192, 200, 20),
    "Decode, sequences": (f"decode {NARROW} --seq 16 --batch", 6000, 100, 10),
}


@dataclass(frozen=True)
class Cost:
    flops: float  # These two are for one call.
    seconds: float
    memory: int  # How far the peak rose.
    layers: int  # `bench decode` keeps more of a small cache, so that it is cold.


def measure(arguments: str, size: int, repeats: int) -> Cost:
    with serve("cpu", "--cpu-threads", "1", "--poll-us", "0") as server:
        reset_peak(server)
        memory, seconds = host_bytes(server, "VmRSS"), cpu_seconds(server)
        result = server.json("bench", *arguments.split(), str(size), "--repeats", str(repeats))
        calls = metric(server, "attnd_batch_calls_count")
        return Cost(
            flops=metric(server, "attnd_flops_total") / calls,
            seconds=(cpu_seconds(server) - seconds) / calls,
            memory=host_bytes(server, "VmHWM") - memory,
            layers=result.get("layers", 1),
        )


def main() -> None:
    argparse.ArgumentParser(description=__doc__).parse_args()
    # glibc otherwise keeps freed buffers of up to 32 MiB, so only the larger calls would pay for
    # fresh pages. That is a step in the cost of a byte, and says nothing of its growth.
    os.environ["MALLOC_MMAP_THRESHOLD_"] = str(128 << 10)
    print_header(["Size", "From", "Arithmetic", "CPU time", "CPU ms a call", "Data", "Memory"])
    verdicts = []
    for name, (arguments, size, repeats, fewer) in CASES.items():
        usual, large = measure(arguments, size, repeats), measure(arguments, FACTOR * size, fewer)
        work, time = large.flops / usual.flops, large.seconds / usual.seconds
        data = FACTOR * large.layers / usual.layers
        times = f"{usual.seconds * 1e3:.1f} to {large.seconds * 1e3:.1f}"
        memory = f"{mib(usual.memory)} to {mib(large.memory)}"
        print_row([name, size, f"x{work:.1f}", f"x{time:.1f}", times, f"x{data:.1f}", memory])
        lean = large.memory <= SLACK * data * usual.memory + MEMORY_NOISE
        verdicts.append((time <= SLACK * work and lean, name))
    conclude(verdicts)


if __name__ == "__main__":
    main()

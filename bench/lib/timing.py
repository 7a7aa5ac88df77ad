"""Times several calls in turn, so that they share clocks and cache state."""

import argparse
import statistics
import time
import warnings
from collections.abc import Callable, Sequence

import torch

from bench.lib.bridge import MAPPINGS, Device
from bench.lib.harness import Failure

Call = Callable[[], object]
MARK = "spin_kernel"


def mark() -> None:
    """Runs a kernel whose name holds MARK, and waits for the GPU."""
    torch.cuda._sleep(1)
    torch.cuda.synchronize()


def ballast_for(device: str) -> torch.Tensor:
    """A buffer to read between calls, which evicts the caches and leaves no dirty line."""
    return torch.ones(1 << 28 if device == "cpu" else 1 << 26, device=device)


def time_on_gpu(calls: Sequence[Call], turns: int, before: Call) -> list[float]:
    """Seconds in kernels, as CUPTI reports them, so that launch overhead is left out."""
    warnings.filterwarnings("ignore", ".*Profiler clears events")
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        for call in [*calls] * turns:
            before()
            mark()
            call()
            mark()
    # The marker kernels divide the trace into runs, and every second run is a timed call.
    stretches = [0.0]
    end = 0
    # These raw events are far quicker to read than profile.events().
    for event in sorted(profile.profiler.kineto_results.events(), key=lambda e: e.start_ns()):
        name = event.name()
        if event.device_type() != torch.autograd.DeviceType.CUDA or name.startswith("Memcpy"):
            continue
        if MARK in name:
            stretches.append(0)
        else:
            # Where kernels overlap, the time counts once.
            stretches[-1] += max(0, event.end_ns() - max(end, event.start_ns())) / 1e9
            end = max(end, event.end_ns())
    if len(stretches) != 2 * turns * len(calls) + 1:
        raise Failure("the profiler lost some kernels")
    return stretches[1::2]


def time_on_cpu(calls: Sequence[Call], turns: int, before: Call) -> list[float]:
    times = []
    for call in [*calls] * turns:
        before()
        time.sleep(0.05)  # Lets OpenMP's threads stop spinning.
        start = time.perf_counter()
        call()
        times.append(time.perf_counter() - start)
    return times


def medians(
    device: str, calls: Sequence[Call], turns: int, before: Call = lambda: None
) -> list[float]:
    """Each call's seconds, without those of `before`. The first third of the turns warms up."""
    for call in calls:
        call()
    times = (time_on_cpu if device == "cpu" else time_on_gpu)(calls, turns, before)
    return [statistics.median(times[i :: len(calls)][turns // 3 :]) for i in range(len(calls))]


def copy_bandwidth(device: str) -> float:
    """The bytes read and written in a second, by a kernel that copies 1 GiB."""
    source = torch.empty(1 << 28, device=device).uniform_()
    target = torch.empty_like(source)
    (seconds,) = medians(device, [lambda: torch.neg(source, out=target)], 6)
    return 2 * int(source.nbytes) / seconds


def start(
    parser: argparse.ArgumentParser, attention: bool = True, cpu_only: bool = False
) -> tuple[argparse.Namespace, Device]:
    """Adds the common options, reads the command line, and opens and names the device."""
    if cpu_only:
        parser.set_defaults(device="cpu")
    else:
        parser.add_argument("--device", default="cuda:0" if torch.cuda.is_available() else "cpu")
    parser.add_argument(
        "--threads", type=int, default=torch.get_num_threads(), help="for both sides"
    )
    parser.add_argument("--kernel", default="", help="one of attnd's; its own choice by default")
    if attention:
        parser.add_argument("--mapping", default="auto", choices=MAPPINGS)
    options = parser.parse_args()
    torch.set_num_threads(options.threads)
    if options.device == "cpu":
        print(f"{options.threads} threads, PyTorch {torch.__version__}")
    else:
        torch.cuda.set_device(options.device)
        versions = f"PyTorch {torch.__version__}, cuDNN {torch.backends.cudnn.version()}"
        print(f"{torch.cuda.get_device_name()}, {versions}")
    return options, Device(options.device, options.threads)

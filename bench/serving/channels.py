"""Times a layer on each transport through `attnctl`, beside its kernels alone.

On a GPU, the kernels' time is CUPTI's in this process, so every launch counts as overhead. On a CPU
it is the server's own.
"""

import argparse

from bench.lib.batch import Batch, Variant
from bench.lib.bridge import Device
from bench.lib.harness import Shape, serve
from bench.lib.report import print_header, print_row
from bench.lib.timing import ballast_for, medians


def microseconds_on_gpu(name: str, shapes: list[Shape]) -> list[float]:
    device, variant = Device(name), Variant(queries=1, page_size=16)
    calls = [device.plan(Batch(shape, name, variant), appends=True) for shape in shapes]
    return [each * 1e6 for each in medians(name, calls, 30, ballast_for(name).sum)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda:0")
    parser.add_argument("--seq", type=int, default=4096)
    parser.add_argument("--repeats", type=int, default=3200)
    parser.add_argument("--transport", nargs="+", default=["channel", "ucx", "inline"])
    options, flags = parser.parse_known_args()
    shapes = [Shape(batch, 32, 8, options.seq, 128, False) for batch in (1, 64)]
    alone = [] if options.device == "cpu" else microseconds_on_gpu(options.device, shapes)
    print_header(
        ["Transport", "Batch", "Kernels, µs", "Layer, µs", "Overhead, µs", "Server's kernel, µs"]
    )
    if "ucx" in options.transport:
        flags += ["--ucx-listen", "127.0.0.1:0"]
    with serve(options.device, *flags) as server:
        for transport in options.transport:
            for index, shape in enumerate(shapes):
                how = "--transport", transport, "--repeats", str(options.repeats)
                result = server.json("bench", "decode", *shape.flags(), *how)
                layer = result["round_trip_us"]
                overhead = layer - alone[index] if alone else result["overhead_us"]
                times = (f"{each:.1f}" for each in (layer - overhead, layer, overhead))
                print_row([transport, shape.batch, *times, f"{result['kernel_us']:.1f}"])


if __name__ == "__main__":
    main()

"""Shows how much memory a server takes for one causal call at 8K and at 80K tokens."""

import argparse

from bench.lib.harness import MIB, Shape, serve
from bench.lib.report import print_header, print_row
from bench.lib.usage import gpu_bytes, host_bytes, reset_peak


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--heads", type=int, default=8)
    options = parser.parse_args()
    print_header(["Length", "Kernel", "Inputs and outputs, MiB", "Host peak, MiB", "GPU peak, MiB"])
    for seq in (8 << 10, 80 << 10):
        shape = Shape(1, options.heads, options.heads, seq, 128, True)
        with serve(options.device) as server:
            reset_peak(server)
            host, gpu = host_bytes(server, "VmRSS"), gpu_bytes(options.device)
            result = server.json("bench", "prefill", *shape.flags(), "--repeats", "1")
            growth = [host_bytes(server, "VmHWM") - host, gpu_bytes(options.device) - gpu]
        sizes = [f"{size / MIB:.0f}" for size in (shape.tensor_bytes(), *growth)]
        print_row([seq, result["kernel"], *sizes])


if __name__ == "__main__":
    main()

"""Shows how much memory a server takes for one causal call at 8K and at 80K tokens."""

import argparse
import subprocess
from pathlib import Path

from harness import Server, Shape, print_header, print_row, serve

MIB = 1 << 20


def host_bytes(server: Server, field: str) -> int:
    lines = Path(f"/proc/{server.pid}/status").read_text().splitlines()
    return next(int(line.split()[1]) << 10 for line in lines if line.startswith(field))


def gpu_bytes(device: str) -> int:
    """The server keeps the buffers that it frees, so their peak can be read after the call."""
    if device == "cpu":
        return 0
    command = ["nvidia-smi", "--query-gpu=memory.used", "--format=csv,noheader,nounits"]
    return int(subprocess.check_output([*command, "--id", device.split(":")[1]])) * MIB


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--heads", type=int, default=8)
    options = parser.parse_args()
    print_header(["Length", "Kernel", "Inputs and outputs, MiB", "Host peak, MiB", "GPU peak, MiB"])
    for seq in (8 << 10, 80 << 10):
        shape = Shape(1, options.heads, options.heads, seq, 128, True)
        with serve(options.device) as server:
            Path(f"/proc/{server.pid}/clear_refs").write_text("5")  # Resets the peak.
            host, gpu = host_bytes(server, "VmRSS"), gpu_bytes(options.device)
            result = server.json("bench", "prefill", *shape.flags(), "--repeats", "1")
            growth = [host_bytes(server, "VmHWM") - host, gpu_bytes(options.device) - gpu]
        sizes = [f"{size / MIB:.0f}" for size in (shape.tensor_bytes(), *growth)]
        print_row([seq, result["kernel"], *sizes])


if __name__ == "__main__":
    main()

"""The memory and the CPU time that a server, or this process, has taken."""

import os
import subprocess
from pathlib import Path

from bench.lib.harness import MIB, Server


def host_bytes(server: Server | None, field: str) -> int:
    """Without a server, this process's."""
    lines = Path(f"/proc/{server.pid if server else 'self'}/status").read_text().splitlines()
    return next(int(line.split()[1]) << 10 for line in lines if line.startswith(field))


def reset_peak(server: Server | None) -> None:
    """Resets the peak of resident memory, VmHWM, to its present value."""
    Path(f"/proc/{server.pid if server else 'self'}/clear_refs").write_text("5")


def cpu_seconds(server: Server) -> float:
    """User and system time, which other programs on the machine hardly change."""
    fields = Path(f"/proc/{server.pid}/stat").read_text().rpartition(")")[2].split()
    return (int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK")


def gpu_bytes(device: str) -> int:
    """The server keeps the buffers that it frees, so their peak can be read after the call."""
    if device == "cpu":
        return 0
    command = ["nvidia-smi", "--query-gpu=memory.used", "--format=csv,noheader,nounits"]
    return int(subprocess.check_output([*command, "--id", device.split(":")[1]])) * MIB

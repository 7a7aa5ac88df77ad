"""Reads a GPU's counters for each kernel, with Nsight Compute."""

import csv
import subprocess
import sys
from collections.abc import Sequence


def nsight(
    metrics: Sequence[str], module: Sequence[str], *flags: str
) -> tuple[list[tuple[str, list[float]]], list[str]]:
    """Runs a Python module and its arguments under Nsight Compute, which gets `flags`.

    Returns each kernel's name and metrics in base units, and the other lines of output.
    """
    command = ["ncu", "--clock-control", "none", "--csv", "--page", "raw", "--print-units", "base"]
    command += [*flags, "--metrics", ",".join(metrics), sys.executable, "-m", *module]
    done = subprocess.run(command, check=False, stdout=subprocess.PIPE, text=True)
    lines = done.stdout.splitlines()
    table = [line for line in lines if line.startswith('"')]
    if done.returncode != 0 or not table:
        raise SystemExit(f"ncu failed:\n{done.stdout[-2000:]}")
    _units, *rows = csv.DictReader(table)
    kernels = [
        (row["Kernel Name"], [float(row[name].replace(",", "")) for name in metrics])
        for row in rows
    ]
    return kernels, [line for line in lines if not line.startswith('"')]

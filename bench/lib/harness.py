"""Finds the build, and runs attnd and attnctl for the benchmarks."""

import contextlib
import http.client
import json
import os
import re
import subprocess
import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parents[2]
# A bundle has bin/ and lib/ beside bench/, and a checkout has them under build/.
PREFIX = Path(os.environ.get("ATTND_PREFIX", ROOT if (ROOT / "bin").is_dir() else ROOT / "build"))
K = 1 << 10
MIB = 1 << 20


class Failure(SystemExit):
    """A shape was refused, failed or came out wrong. Unless it is caught, the program ends."""


@dataclass(frozen=True)
class Shape:
    batch: int
    heads: int
    kv_heads: int
    seq: int
    dim: int
    causal: bool
    dtype: str = "bf16"
    value_dim: int = 0  # Where it differs from dim.

    @property
    def v_dim(self) -> int:
        return self.value_dim or self.dim

    def flops(self) -> float:
        pairs = self.seq * (self.seq + 1) / 2 if self.causal else self.seq**2
        return 2 * (self.dim + self.v_dim) * self.batch * self.heads * pairs

    def tensor_bytes(self) -> int:
        """The bytes of q, k, v, out and lse together."""
        element = 4 if self.dtype == "f32" else 2
        vectors = 2 * (self.heads + self.kv_heads)
        return self.batch * self.seq * (vectors * self.dim * element + 4 * self.heads)

    def flags(self) -> list[str]:
        return (
            f"--batch {self.batch} --heads {self.heads} --kv-heads {self.kv_heads} "
            f"--seq {self.seq} --head-dim {self.dim} --dtype {self.dtype}"
        ).split() + ["--causal"] * self.causal


@dataclass(frozen=True)
class Server:
    pid: int
    address: str
    metrics_address: str

    def command(self, *arguments: str) -> list[str]:
        return [str(PREFIX / "bin/attnctl"), "--server", self.address, *arguments]

    def run(self, *arguments: str) -> str:
        command = self.command(*arguments)
        return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout

    def json(self, *arguments: str) -> Any:
        return json.loads(self.run(*arguments, "--json"))

    def metrics(self) -> dict[str, float]:
        """Each series, by its name and labels as /metrics writes them."""
        with contextlib.closing(http.client.HTTPConnection(self.metrics_address)) as connection:
            connection.request("GET", "/metrics")
            lines = connection.getresponse().read().decode().splitlines()
        pairs = (line.rsplit(" ", 1) for line in lines if not line.startswith("#"))
        return {series: float(value) for series, value in pairs}


@contextlib.contextmanager
def serve(device: str, *flags: str, launcher: Sequence[str] = ()) -> Iterator[Server]:
    """Starts attnd on free loopback ports. `launcher` is a command prefix that execs it."""
    command = [*launcher, str(PREFIX / "bin/attnd"), "--device", device, *flags]
    command += ["--listen", "127.0.0.1:0", "--metrics-listen", "127.0.0.1:0"]
    command += ["--shutdown-grace-seconds", "0"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        try:
            log = ""
            for line in process.stderr or ():
                log += line
                if serving := re.search(r"serves gRPC on (\S+) and metrics on (\S+)", line):
                    yield Server(process.pid, serving[1], serving[2])
                    return
            raise SystemExit(log)
        finally:
            died = process.poll() is not None
            process.terminate()
            final_log = process.communicate()[1]
            if died and final_log:
                print(final_log, end="", file=sys.stderr)

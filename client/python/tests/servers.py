"""Servers to test against."""

import contextlib
import os
import re
import signal
import subprocess
import tempfile
import time
import urllib.request
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import attnd

PACKAGE = Path(__file__).resolve().parent.parent
ROOT = PACKAGE.parent.parent
# The folder that has bin/attnd: a build or a bundle.
PREFIX = Path(os.environ.get("ATTND_PREFIX", ROOT / "build"))
SMALL_MESSAGES = ("--max-message-bytes", "1MiB")


class Server:
    """attnd on free loopback ports."""

    def __init__(
        self, folder: str, flags: tuple[str, ...], device: str, regions: bool | None, prefix: Path
    ) -> None:
        self._log = Path(folder, "log")
        self._command = [str(prefix / "bin/attnd"), "--device", device, *flags]
        self._command += ["--cpu-threads", "1", "--metrics-listen", "127.0.0.1:0"]
        if regions is not None:
            self._command += ["--no-same-user-regions"]
        if regions:
            self._command += [f"--region-socket={folder}/regions"]
        self.address = "127.0.0.1:0"
        self.start()

    def start(self) -> None:
        """After `kill`, it starts again at the same address."""
        with self._log.open("w") as log:
            self.process = subprocess.Popen([*self._command, "--listen", self.address], stderr=log)
        pattern = re.compile(r"serves gRPC on (\S+) and metrics on (\S+)\n")
        while not (serving := pattern.search(self._log.read_text())):
            assert self.process.poll() is None, self._log.read_text()
            time.sleep(0.02)
        self.address, self._metrics = serving.groups()

    def kill(self) -> None:
        self.process.kill()
        self.process.wait()

    @contextlib.contextmanager
    def frozen(self) -> Iterator[None]:
        """Meanwhile it accepts connections and answers nothing."""
        self.process.send_signal(signal.SIGSTOP)
        os.waitpid(self.process.pid, os.WUNTRACED)
        try:
            yield
        finally:
            self.process.send_signal(signal.SIGCONT)

    def _series(self, name: str) -> list[tuple[str, float]]:
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        with opener.open(f"http://{self._metrics}/metrics") as page:
            series = re.findall(rf"^{name}(\{{.*\}})? (\S+)$", page.read().decode(), re.MULTILINE)
        return [(labels, float(value)) for labels, value in series]

    def metric(self, name: str, label: str = "") -> float:
        """The sum of the series whose labels include the text `label`."""
        return sum(value for labels, value in self._series(name) if label in labels)

    def received(self, method: str) -> float:
        return self.metric("attnd_received_bytes_total", f'method="{method}')

    def pool_bytes(self) -> int:
        with attnd.Client(self.address) as client:
            return sum(device.pool_bytes for device in client.status().devices)

    def calls(self) -> float:
        """Each step of a stream counts. The renewals that threads send on a timer do not."""
        series = self._series("attnd_calls_total")
        return sum(value for labels, value in series if "RenewLease" not in labels)


@contextlib.contextmanager
def serve(
    *flags: str, device: str = "cpu", regions: bool | None = True, prefix: Path = PREFIX
) -> Iterator[Server]:
    """`regions` is whether it has a socket for them, or none at all. None leaves the default."""
    with tempfile.TemporaryDirectory() as folder:
        server = Server(folder, flags, device, regions, prefix)
        try:
            yield server
        finally:
            server.kill()


@dataclass(frozen=True)
class Cluster:
    servers: list[Server]

    @property
    def target(self) -> str:
        return "ipv4:" + ",".join(server.address for server in self.servers)

    def at(self, address: str) -> Server:
        return next(server for server in self.servers if server.address == address)

    def drain(self, address: str) -> None:
        self.at(address).process.send_signal(signal.SIGTERM)
        with attnd.Client(address) as client:
            eventually(lambda: client.status().draining)


@contextlib.contextmanager
def serve_three(*flags: str) -> Iterator[Cluster]:
    with contextlib.ExitStack() as stack:
        yield Cluster([stack.enter_context(serve(*flags)) for _ in range(3)])


def eventually(condition: Any) -> None:
    for _ in range(3000):
        if condition():
            return
        time.sleep(0.02)
    raise AssertionError("the condition never came true")

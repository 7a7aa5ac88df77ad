"""Watches a server under load: its probes, its memory and its metrics."""

import threading
import time
import urllib.request
from types import TracebackType

from bench.lib.harness import Server
from bench.lib.usage import host_bytes

PROBE_SECONDS = 1  # Kubernetes waits this long by default.


def ask(server: Server, path: str) -> None:
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    opener.open(f"http://{server.metrics_address}{path}", timeout=PROBE_SECONDS).close()


def metric(server: Server, name: str, label: str = "") -> float:
    """The sum of a metric's series, or of those whose labels include the text `label`."""
    series = server.metrics().items()
    values = [value for key, value in series if key.split("{")[0] == name and label in key]
    if not values:
        raise SystemExit(f"the server has no metric {name}")
    return sum(values)


class Vitals:
    """Within `with`, it asks /healthz, /readyz and gRPC's GetStatus twice a second."""

    def __init__(self, server: Server) -> None:
        self.probes = 0
        self.failures: list[str] = []
        self.slowest = 0.0
        self.resident: list[int] = []  # Bytes, at each round of probes.
        self._server = server
        self._done = threading.Event()
        self._thread = threading.Thread(target=self._watch)

    def __enter__(self) -> "Vitals":
        self._thread.start()
        return self

    def __exit__(
        self, kind: type | None, error: BaseException | None, trace: TracebackType | None
    ) -> None:
        self._done.set()
        self._thread.join()

    def _watch(self) -> None:
        while not self._done.wait(0.5):
            for probe in ("/healthz", "/readyz", "status"):
                self.probes += 1
                start = time.monotonic()
                try:
                    if probe == "status":
                        self._server.run("--timeout", str(PROBE_SECONDS), probe)
                        self.resident.append(host_bytes(self._server, "VmRSS"))
                    else:
                        ask(self._server, probe)
                except Exception as error:
                    self.failures.append(f"{probe}: {error}")
                self.slowest = max(self.slowest, time.monotonic() - start)

    def verdict(self) -> tuple[bool, str]:
        text = f"{len(self.failures)} of {self.probes} probes failed"
        text += f", and the slowest took {self.slowest:.2f} s"
        return self.probes > 0 and not self.failures, "; ".join([text, *self.failures[:3]])

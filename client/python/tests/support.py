"""A server to test against, and a plain model of what it computes."""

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

import numpy as np
from numpy.typing import NDArray

import attnd

PACKAGE = Path(__file__).resolve().parent.parent
ROOT = PACKAGE.parent.parent
# The folder that has bin/attnd: a build or a bundle.
PREFIX = Path(os.environ.get("ATTND_PREFIX", ROOT / "build"))
SMALL_MESSAGES = ("--max-message-bytes", "1MiB")

CAUSAL = attnd.AttentionOptions(causal=True)

Array = NDArray[Any]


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

    def metric(self, name: str, label: str = "") -> float:
        """The sum of the series whose labels include the text `label`."""
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        with opener.open(f"http://{self._metrics}/metrics") as page:
            series = re.findall(rf"^{name}(\{{.*\}})? (\S+)$", page.read().decode(), re.MULTILINE)
        return sum(float(value) for labels, value in series if label in labels)

    def received(self, method: str) -> float:
        return self.metric("attnd_received_bytes_total", f'method="{method}')

    def pool_bytes(self) -> int:
        with attnd.Client(self.address) as client:
            return sum(device.pool_bytes for device in client.status().devices)

    def calls(self) -> float:
        """Each step of a stream counts. The renewals that threads send on a timer do not."""
        return self.metric("attnd_calls_total") - self.metric("attnd_calls_total", "RenewLease")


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


def normal(seed: int, *shapes: tuple[int, ...]) -> list[Array]:
    generator = np.random.default_rng(seed)
    return [generator.standard_normal(shape, np.float32) for shape in shapes]


def f64(tensor: Any) -> Array:
    return np.asarray(tensor if isinstance(tensor, np.ndarray) else tensor.cpu().double(), float)


def reference(
    q: Any, k: Any, v: Any, options: attnd.AttentionOptions | None = None, mask: Any = None
) -> tuple[Array, Array]:
    """out and lse of one sequence, in f64."""
    options = options or attnd.AttentionOptions()
    q = f64(q).transpose(1, 0, 2)
    k, v = (f64(t).transpose(1, 0, 2).repeat(len(q) // t.shape[1], axis=0) for t in (k, v))
    queries, keys = q.shape[1], k.shape[1]
    behind = np.arange(keys - queries, keys)[:, None] - np.arange(keys)
    scores = q @ k.transpose(0, 2, 1) / np.sqrt(q.shape[2])
    if options.alibi_slopes:
        scores -= np.array(options.alibi_slopes)[:, None, None] * np.abs(behind)
    visible = behind >= 0 if options.causal else np.ones_like(behind, bool)
    if options.HasField("window_left"):
        visible &= behind <= options.window_left
    if mask is not None:
        visible[:, keys - mask.shape[1] :] &= np.asarray(mask)
    weights = np.exp(scores) * visible
    total = weights.sum(2) + (np.exp(options.sinks)[:, None] if options.sinks else 0)
    with np.errstate(divide="ignore"):
        out = weights @ v / np.maximum(total, 1e-300)[..., None]
        return out.transpose(1, 0, 2), np.log(total).T


def assert_close(out: Any, expected: Any, f16: float = 1e-3, bf16: float = 6e-3) -> None:
    """Within the documented error of out's type."""
    name = str(out.dtype).removeprefix("torch.")
    tolerance = {"float32": 1e-5, "float16": f16, "bfloat16": bf16}[name]
    assert tuple(out.shape) == tuple(expected.shape)
    error = np.linalg.norm(f64(out) - f64(expected))
    assert error <= tolerance * np.linalg.norm(f64(expected))


def assert_projects(y: Any, x: Any, weight: Any, bias: Any = None) -> None:
    """Within a projection's documented error, and of x's kind."""
    assert (type(y), y.dtype) == (type(x), x.dtype)
    expected = f64(x) @ f64(weight).T + (0 if bias is None else f64(bias))
    assert_close(y, expected, f16=5e-4, bf16=4e-3)


def assert_matches(result: attnd.Result[Any], expected: list[tuple[Array, Array]]) -> None:
    """Against the references of the batch's sequences."""
    assert_close(result.out, np.concatenate([out for out, _ in expected]))
    lse = np.concatenate([lse for _, lse in expected])
    np.testing.assert_allclose(f64(result.lse), lse, rtol=0, atol=1e-2)


def group(layers: int = 1, pages: int = 64, dim: int = 16, **more: Any) -> attnd.LayerGroup:
    shape = {"kv_heads": 2, "key_dim": dim, "value_dim": dim, "page_size": 4} | more
    return attnd.LayerGroup(layers=range(layers), pages=pages, **shape)


def tokens(seed: int, count: int, dim: int = 16) -> list[Any]:
    return normal(seed, (count, 4, dim), (count, 2, dim), (count, 2, dim))


def step(pool: attnd.Pool, sequence: int, tensors: list[Any], start: int, stop: int) -> None:
    """Steps tokens [start, stop) of layer 0, and checks the result."""
    q, k, v = tensors
    batch = pool.batch([attnd.StepSequence(stop - start, sequence=sequence, position=start)])
    result = pool.step(batch, 0, q[start:stop], k[start:stop], v[start:stop], CAUSAL, want_lse=True)
    assert_matches(result, [reference(q[start:stop], k[:stop], v[:stop], CAUSAL)])


def eventually(condition: Any) -> None:
    for _ in range(3000):
        if condition():
            return
        time.sleep(0.02)
    raise AssertionError("the condition never came true")

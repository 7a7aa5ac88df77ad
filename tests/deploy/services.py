"""Runs programs for the tests. Every server listens on loopback only."""

import contextlib
import os
import socket
import subprocess
import time
import urllib.request
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

ROOT = Path(__file__).resolve().parents[2]
DEPLOY = ROOT / "deploy"
CHART = DEPLOY / "helm/attnd"
BIN = Path(os.environ.get("ATTND_PREFIX", ROOT / "build")) / "bin"

EXIT_SECONDS = 5  # The longest that the server outlasts its grace period.

Command = Sequence[str | Path]
T = TypeVar("T")


class Failed(Exception):
    """Holds what the program printed."""


def environment(own: Mapping[str, str] | None = None) -> dict[str, str]:
    """Without the variables that would turn a program to a developer's own servers."""
    turning = ("ATTND_", "COMPOSE_", "DOCKER_", "ETCD_", "HELM_", "KUBE")
    kept = {name: value for name, value in os.environ.items() if not name.startswith(turning)}
    return kept | {"no_proxy": "*", "NO_PROXY": "*"} | dict(own or {})


def run(command: Command, text: str = "", env: Mapping[str, str] | None = None) -> str:
    done = subprocess.run(
        command, input=text, env=environment(env), capture_output=True, text=True, timeout=600
    )
    if done.returncode != 0:
        raise Failed(done.stdout + done.stderr)
    return done.stdout


# Linux gives no connection a port below 32768, so none can take one before its server starts.
_ports = iter(range(20000 + os.getpid() % 100 * 100, 32768))


def free_address() -> str:
    for port in _ports:
        with contextlib.suppress(OSError), socket.create_server(("127.0.0.1", port)):
            return f"127.0.0.1:{port}"
    raise RuntimeError("no port is free")


def get(url: str) -> str:
    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(url, timeout=60) as page:
        return str(page.read().decode())


def eventually(attempt: Callable[[], T], seconds: float = 120) -> T:
    """Repeats an attempt until it raises nothing, and at the deadline lets its error through."""
    deadline = time.monotonic() + seconds
    while time.monotonic() < deadline:
        with contextlib.suppress(AssertionError, OSError, Failed):
            return attempt()
        time.sleep(0.25)
    return attempt()


@contextlib.contextmanager
def service(
    command: Command, folder: Path, ready: Callable[[], object]
) -> Iterator[subprocess.Popen[bytes]]:
    """Runs a server, with its log in the folder, from when `ready` raises nothing."""
    log = folder / f"{Path(command[0]).name}.log"
    with log.open("w") as output:
        process = subprocess.Popen(
            ["setpriv", "--pdeathsig=KILL", *command],  # It ends even if the tests are killed.
            stdout=output,
            stderr=output,
            cwd=folder,
            env=environment(),
        )

    def started() -> None:
        if process.poll() is not None:
            raise RuntimeError(f"{command[0]} stopped: {log.read_text()[-2000:]}")
        ready()

    try:
        eventually(started)
        yield process
    finally:
        process.kill()
        process.wait()


@dataclass
class Server:
    address: str
    metrics: str
    process: subprocess.Popen[bytes]


@contextlib.contextmanager
def serve(folder: Path, flags: Sequence[str] = ()) -> Iterator[Server]:
    """Runs attnd on the CPU, whatever devices and addresses the flags name."""
    grpc, metrics = free_address(), free_address()
    own = {"--listen": grpc, "--metrics-listen": metrics, "--device": "cpu", "--cpu-threads": "1"}
    kept = [flag for flag in flags if flag.split("=")[0] not in own]
    command = [str(BIN / "attnd"), *kept, *(f"{name}={value}" for name, value in own.items())]
    with service(command, folder, lambda: get(f"http://{metrics}/readyz")) as process:
        yield Server(grpc, metrics, process)

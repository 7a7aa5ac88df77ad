"""SGLang's own server on the CPU, in processes of its own."""

import contextlib
import json
import os
import signal
import socket
import subprocess
import sys
import tempfile
import time
import urllib.request
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import psutil

STAND_INS = Path(__file__).with_name("stand_ins")
CHUNK = 48
_FLAGS = (
    *("--device=cpu", "--dtype=float32", "--host=127.0.0.1", "--context-length=256"),
    *("--skip-tokenizer-init", "--skip-server-warmup", "--grammar-backend=none"),
    *(f"--chunked-prefill-size={CHUNK}", "--enable-mixed-chunk", "--max-running-requests=8"),
)
_VARIABLES = {
    "GLOO_SOCKET_IFNAME": "lo",
    "SGLANG_CPU_OMP_THREADS_BIND": "0|0",  # Two ranks need it, but only AMX and Arm CPUs bind.
    "SGLANG_HOST_IP": "127.0.0.1",
    "SGLANG_NCCL_SO_PATH": os.devnull,  # Or it starts the NCCL that comes with PyTorch.
    "SGLANG_USE_CPU_ENGINE": "1",
}


class Engine:
    def __init__(self, folder: Path, model: Path, attnd: str, flags: tuple[str, ...]) -> None:
        self._log, self._port = folder / "log", _free_port()
        variables = _VARIABLES | {
            "ATTND_SGLANG_SERVER": attnd,
            "PYTHONPATH": os.pathsep.join(filter(None, [str(STAND_INS), os.getenv("PYTHONPATH")])),
            # PyTorch's TCP store would listen on every interface.
            "SGLANG_DISTRIBUTED_INIT_METHOD_OVERRIDE": f"file://{folder}/store",
        }
        command = [Path(sys.executable).with_name("sglang"), "serve", "--model-path", model]
        command += [f"--port={self._port}", f"--nccl-port={_free_port()}", *_FLAGS, *flags]
        with self._log.open("w") as log:
            self.process = subprocess.Popen(
                command, env=os.environ | variables, stdout=log, stderr=log, start_new_session=True
            )

    @property
    def log(self) -> str:
        return self._log.read_text()

    def wait_until_ready(self) -> None:
        deadline = time.monotonic() + 600
        while not ("ready to roll" in self.log and "Uvicorn running" in self.log):
            assert self.process.poll() is None, self.log
            assert time.monotonic() < deadline, self.log
            time.sleep(0.2)
        sockets = [each for process in self._processes() for each in process.net_connections()]
        assert {each.laddr.ip for each in sockets if each.status == "LISTEN"} == {"127.0.0.1"}

    def generate(self, prompts: list[list[int]], tokens: int) -> list[dict[str, Any]]:
        sampling = {"temperature": 0, "max_new_tokens": tokens, "ignore_eos": True}
        body = {"input_ids": prompts, "sampling_params": sampling, "return_logprob": True}
        request = urllib.request.Request(
            f"http://127.0.0.1:{self._port}/generate",
            json.dumps(body).encode(),
            {"Content-Type": "application/json"},
        )
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        with opener.open(request, timeout=300) as answer:
            return json.load(answer)

    def scheduler_bytes(self) -> int:
        """The resident memory of the largest of the processes that run the model."""
        return max(each.memory_info().rss for each in self._processes() if "sched" in each.name())

    def stop(self) -> None:
        self.process.terminate()
        self.process.wait(120)

    def _processes(self) -> list[psutil.Process]:
        main = psutil.Process(self.process.pid)
        return [main, *main.children(recursive=True)]


@contextlib.contextmanager
def launch(model: Path, attnd: str, *flags: str) -> Iterator[Engine]:
    """With no address of attnd, the plugin is off."""
    with tempfile.TemporaryDirectory() as folder:
        engine = Engine(Path(folder), model, attnd, flags)
        try:
            engine.wait_until_ready()
            yield engine
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(engine.process.pid, signal.SIGKILL)
            engine.process.wait()
            print(engine.log)


def _free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]

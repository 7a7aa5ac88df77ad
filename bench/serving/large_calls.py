"""Times large calls from Python, with default settings on both sides, and checks their results.

All tensors are bf16, and attention is causal with D = 128. The floor of a row over gRPC is an
exchange of as many raw bytes between two gRPC C++ ends. That of any other row is PyTorch doing the
work in the client's process, with copies from and to pinned memory if a GPU computes on the host's
tensors.

Each row runs in a process of its own. Its memory is the peak growth beyond its inputs and one
output. The GPU's is that of the whole device, so it includes what the server takes.
"""

import argparse
import concurrent.futures
import multiprocessing
import re
import statistics
import subprocess
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import torch
import torch.nn.functional as F

import attnd
import attnd.torch
from bench.lib.harness import PREFIX, K, serve
from bench.lib.numerics import PROJECTION_TOLERANCES, TOLERANCES, relative_error
from bench.lib.report import conclude, mib, print_header, print_row
from bench.lib.usage import host_bytes, reset_peak

DIM = 128
PAGE_SIZE = 16
WARM_UPS = 2
CAUSAL = attnd.AttentionOptions(causal=True)


@dataclass(frozen=True)
class Work:
    inputs: Sequence[torch.Tensor]
    remote: Callable[[], torch.Tensor]
    local: Callable[..., torch.Tensor]  # Of the inputs, on the server's device.
    error: Callable[[torch.Tensor], float]  # Of the output, as a share of the tolerance.


def noise(*shape: int, device: str) -> torch.Tensor:
    return torch.empty(shape, dtype=torch.bfloat16, device=device).normal_()


def local_attention(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor) -> torch.Tensor:
    grouped = q.shape[1] != k.shape[1]
    return F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=grouped)


def attention_error(out: torch.Tensor, inputs: Sequence[torch.Tensor], device: str) -> float:
    """All are [B, H, L, D]. Compares every head of every sequence, at up to 64 of its queries."""
    q, k, v = inputs
    length = q.shape[2]
    rows = torch.arange(length - 1, -1, -max(1, length // 64), device=device)
    visible = torch.arange(length, device=device) <= rows[:, None]
    errors = []
    for b in range(len(q)):
        keys, values = (t[b].to(device).double() for t in (k, v))
        queries = q[b].to(device)[:, rows].double()
        expected = F.scaled_dot_product_attention(queries, keys, values, visible, enable_gqa=True)
        errors.append(relative_error(out[b].to(device)[:, rows], expected))
    return float(torch.tensor(errors).max()) / TOLERANCES["bf16"]


@dataclass(frozen=True)
class Attention:
    call: str  # attend, step or sdpa.
    batch: int
    length: int
    heads: int = 32
    kv_heads: int = 32
    regions: bool = True
    transposed: bool = False  # For sdpa: stored as [B, L, H, D].

    def __str__(self) -> str:
        shape = f"{self.batch} x {self.length}, {self.heads}/{self.kv_heads} heads"
        notes = ", gRPC alone" * (not self.regions) + ", transposed" * self.transposed
        return f"{self.call}, {shape}{notes}"

    def tiny(self) -> "Attention":
        return replace(self, batch=1, length=1)

    def prepare(self, client: attnd.Client, device: str) -> Work:
        heads = (self.heads, self.kv_heads, self.kv_heads)
        place = device if self.call == "sdpa" else "cpu"
        if self.call == "sdpa" and not self.transposed:
            inputs = [noise(self.batch, h, self.length, DIM, device=place) for h in heads]
        else:
            stored = [noise(self.batch, self.length, h, DIM, device=place) for h in heads]
            inputs = [t.transpose(1, 2) for t in stored]
        remote = self.drop_in(client, inputs) if self.call == "sdpa" else self.rows(client, inputs)
        return Work(
            inputs, remote, local_attention, lambda out: attention_error(out, inputs, device)
        )

    def drop_in(
        self, client: attnd.Client, inputs: Sequence[torch.Tensor]
    ) -> Callable[[], torch.Tensor]:
        q, k, v = inputs
        return lambda: attnd.torch.scaled_dot_product_attention(
            q, k, v, is_causal=True, enable_gqa=self.heads != self.kv_heads, client=client
        )

    def rows(
        self, client: attnd.Client, inputs: Sequence[torch.Tensor]
    ) -> Callable[[], torch.Tensor]:
        """A call that takes [tokens, H, D]."""
        q, k, v = (t.transpose(1, 2).flatten(0, 1) for t in inputs)

        def by_head(out: torch.Tensor) -> torch.Tensor:
            return out.unflatten(0, (self.batch, self.length)).transpose(1, 2)

        if self.call == "attend":
            sequences = [attnd.Sequence(self.length, self.length)] * self.batch
            return lambda: by_head(client.attend(q, k, v, CAUSAL, sequences=sequences).out)
        group = attnd.LayerGroup(
            layers=[0],
            kv_heads=self.kv_heads,
            key_dim=DIM,
            value_dim=DIM,
            page_size=PAGE_SIZE,
            pages=self.batch * -(-self.length // PAGE_SIZE),
        )
        pool = client.create_pool([group], "bf16")

        def prefill() -> torch.Tensor:
            with pool.create_sequences(self.batch) as made:
                listed = [attnd.StepSequence(self.length, sequence=s, position=0) for s in made]
                return by_head(pool.step(pool.batch(listed), 0, q, k, v, CAUSAL).out)

        return prefill


@dataclass(frozen=True)
class Projection:
    tokens: int
    inputs: int
    outputs: int
    regions: bool = True

    def __str__(self) -> str:
        return f"Linear, {self.tokens} tokens, {self.inputs} to {self.outputs}"

    def tiny(self) -> "Projection":
        return replace(self, tokens=1)

    def prepare(self, client: attnd.Client, device: str) -> Work:
        local = torch.nn.Linear(self.inputs, self.outputs, False, device, torch.bfloat16)
        remote = attnd.torch.Linear(local, client=client)
        x = noise(self.tokens, self.inputs, device=device)
        remote(x[:1])  # Uploads the weight.

        def error(y: torch.Tensor) -> float:
            expected = x.double() @ local.weight.double().T
            return relative_error(y, expected) / PROJECTION_TOLERANCES["bf16"]

        return Work([x], lambda: remote(x), local, error)


Case = Attention | Projection


def cases(gpu: bool) -> list[Case]:
    # A CPU has shorter sequences, and for the first rows more of them, so it moves as many bytes.
    shrink = 1 if gpu else 16
    first = Attention("attend", 4 * shrink, K // shrink)
    host = [
        first,
        Attention("attend", 3, 700 // shrink, 24, 6),
        Attention("attend", 1, 9000 // shrink, 40, 8),
        Attention("attend", 37, 333 // shrink, 14, 14),
        Attention("step", 2, 4 * K // shrink, 32, 8),
    ]
    drop_ins = [
        Attention("sdpa", 4, length // shrink, transposed=transposed)
        for length in (K, 8 * K)
        for transposed in (False, True)
    ]
    features = 4 * K if gpu else K
    return [
        *(replace(case, regions=regions) for case in host for regions in (True, False)),
        *drop_ins,
        Attention("sdpa", 4, 8 * K // shrink, 32, 8),
        Attention("sdpa", 3, 2900 // shrink, 28, 4, transposed=True),
        *(Projection(tokens, features, features) for tokens in (16, 2048)),
    ]


def median_seconds(call: Callable[[], object], device: str, repeats: int) -> float:
    times = []
    for _ in range(WARM_UPS + repeats):
        start = time.perf_counter()
        call()
        if device != "cpu":
            torch.cuda.synchronize()
        times.append(time.perf_counter() - start)
    return statistics.median(times[WARM_UPS:])


def local_seconds(work: Work, out: torch.Tensor, device: str, repeats: int) -> float:
    if device == "cpu" or out.is_cuda:
        return median_seconds(lambda: work.local(*work.inputs), device, repeats)
    pinned = [t.pin_memory() for t in work.inputs]
    back = out.pin_memory()

    def call() -> None:
        result = work.local(*(t.to(device, non_blocking=True) for t in pinned))
        back.copy_(result, non_blocking=True)

    return median_seconds(call, device, repeats)


def exchange_seconds(sent: int, received: int, repeats: int) -> float:
    command = [PREFIX / "bin/attnd_grpc_exchange", sent, received, repeats]
    return float(subprocess.check_output([str(word) for word in command]))


def gpu_used(device: str) -> int:
    if device == "cpu":
        return 0
    free, total = torch.cuda.mem_get_info()
    return int(total - free)


def measure(case: Case, address: str, device: str, repeats: int) -> tuple[list[str], float]:
    """Returns the row's cells, and its error as a share of the tolerance."""
    torch.set_grad_enabled(False)
    if device != "cpu":
        torch.cuda.set_device(device)
    with attnd.Client(address, regions=case.regions) as client:
        case.tiny().prepare(client, device).remote()  # Loads code and connects.
        work = case.prepare(client, device)
        torch.cuda.empty_cache()
        reset_peak(None)
        gpu_before, host_before = gpu_used(device), host_bytes(None, "VmRSS")
        seconds = median_seconds(work.remote, device, repeats)
        out = work.remote()
        host = host_bytes(None, "VmHWM") - host_before - (0 if out.is_cuda else out.nbytes)
        gpu = gpu_used(device) - gpu_before - out.nbytes
    sent = sum(t.nbytes for t in work.inputs)
    if case.regions:
        floor = local_seconds(work, out, device, repeats)
    else:
        floor = exchange_seconds(sent, out.nbytes, repeats)
    times = [f"{seconds * 1e3:.2f}", f"{floor * 1e3:.2f}", f"{seconds / floor:.2f}"]
    memory = [mib(max(host, 0)), mib(max(gpu, 0)) if out.is_cuda else ""]
    return [str(case), mib(sent + out.nbytes), *times, *memory], work.error(out)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda:0" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--repeats", type=int, default=9)
    parser.add_argument("--only", default="", help="a regular expression for the names of rows")
    options = parser.parse_args()
    chosen = [case for case in cases(options.device != "cpu") if re.search(options.only, str(case))]
    if not chosen or options.repeats < 1:
        parser.error("--only must match a row, and --repeats must be at least 1")
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["torch"])
    wrong = []
    with serve(options.device) as server:
        memory = ["Extra host memory", "Extra GPU memory"]
        print_header(["Call", "Tensors", "Time, ms", "Floor, ms", "Time / floor", *memory])
        for case in chosen:
            with concurrent.futures.ProcessPoolExecutor(1, context) as process:
                row = process.submit(measure, case, server.address, options.device, options.repeats)
                cells, error = row.result()
            print_row(cells)
            if not error <= 1:
                wrong.append((False, f"{case}: the error is {error:.1f} times its tolerance"))
    conclude(wrong or [(True, "every result is within its tolerance")])


if __name__ == "__main__":
    main()

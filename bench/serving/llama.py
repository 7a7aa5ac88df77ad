"""Decodes with a random-weight transformers model of Llama-3-8B's shape, locally and through attnd.

Nothing is compiled or captured in a graph. The caches start with the same random history. Each
local cache takes turns with attnd, and the model and the server share one device.
"""

import argparse
import contextlib
import statistics
import time
import traceback
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
import transformers
from torch.nn.attention import SDPBackend, sdpa_kernel

from attnd.transformers import CACHE_ARGUMENT, attach
from bench.lib.harness import serve
from bench.lib.llama import TOLERANCE, history, make_model
from bench.lib.numerics import relative_error
from bench.lib.report import print_header, print_row

WARM_UP = 3


class PreallocatedLayer(transformers.DynamicLayer):  # type: ignore[misc]
    """Writes in place, as StaticCache does, but returns only the filled part, so needs no mask."""

    def __init__(self, capacity: int) -> None:
        super().__init__()
        self.capacity = capacity
        self.length = 0
        self.whole: list[torch.Tensor] = []

    def update(self, k: torch.Tensor, v: torch.Tensor, *_: Any, **__: Any) -> Any:
        if not self.whole:
            self.whole = [t.new_empty(*t.shape[:2], self.capacity, t.shape[3]) for t in (k, v)]
        for whole, new in zip(self.whole, (k, v), strict=True):
            whole.narrow(2, self.length, new.shape[2]).copy_(new)
        self.length += k.shape[2]
        return [whole.narrow(2, 0, self.length) for whole in self.whole]

    def get_seq_length(self) -> int:
        return self.length


@dataclass
class Run:
    milliseconds: list[float] = field(default_factory=list)
    logits: list[torch.Tensor] = field(default_factory=list)

    def median(self) -> float:
        return statistics.median(self.milliseconds[WARM_UP:])

    def error(self, other: "Run") -> float:
        return relative_error(torch.stack(self.logits), torch.stack(other.logits))


class Bench:
    def __init__(self, options: argparse.Namespace) -> None:
        self.options = options
        self.model = make_model(options.device, options.tiny)
        self.config = self.model.config
        self.layers = self.config.num_hidden_layers
        self.capacity = options.seq + WARM_UP + options.steps
        shape = WARM_UP + options.steps, options.batch, 1
        self.tokens = torch.randint(512, shape, device=options.device)

    def history(self) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
        return history(self.model, self.options.batch, self.options.seq)

    def wait(self) -> float:
        if self.options.device != "cpu":
            torch.cuda.synchronize()
        return time.perf_counter()

    def decode(self, run: Run, implementation: str, cache: Any, tokens: torch.Tensor) -> None:
        self.model.set_attn_implementation(implementation)
        for token in tokens:
            start = self.wait()
            logits = self.model(token, use_cache=True, **{CACHE_ARGUMENT: cache}).logits
            run.milliseconds.append((self.wait() - start) * 1e3)
            run.logits.append(logits[:, :, :4096].float())

    def take_turns(self, local: Any, backend: SDPBackend | None, remote: Any) -> tuple[Run, Run]:
        for layer, (k, v) in enumerate(self.history()):
            local.update(k, v, layer)
        remote.crop(self.options.seq - remote.get_seq_length())
        runs = Run(), Run()
        for tokens in self.tokens.split(5):
            with contextlib.nullcontext() if backend is None else sdpa_kernel(backend):
                self.decode(runs[0], "sdpa", local, tokens)
            self.decode(runs[1], "attnd", remote, tokens)
        return runs

    def local_caches(self) -> dict[str, tuple[Callable[[], Any], SDPBackend | None]]:
        def preallocated() -> Any:
            layers = [PreallocatedLayer(self.capacity) for _ in range(self.layers)]
            return transformers.Cache(layers=layers)

        return {
            "Preallocated, flash kernel": (preallocated, SDPBackend.FLASH_ATTENTION),
            "Preallocated": (preallocated, None),
            "Default": (lambda: transformers.DynamicCache(config=self.config), None),
            "StaticCache": (lambda: transformers.StaticCache(self.config, self.capacity), None),
        }


def compare(bench: Bench, address: str) -> None:
    tokens = bench.options.batch * (bench.capacity + 16)
    with attach(bench.model, address, max_tokens=tokens) as attachment:
        remote = attachment.new_cache()
        remote.extend(bench.history())
        titles = ["Local, ms a step", "attnd, ms a step", "attnd's speed", "Added µs a layer"]
        print_header(["Local cache", *titles, "Error of attnd's logits", "Of the first row's"])
        pairs: list[tuple[Run, Run]] = []
        for name, (make, backend) in bench.local_caches().items():
            try:
                local, ours = bench.take_turns(make(), backend, remote)
            except RuntimeError:  # No memory, or no such kernel.
                traceback.print_exc()
                continue
            finally:
                torch.cuda.empty_cache()
            pairs.append((local, ours))
            added = (ours.median() - local.median()) * 1e3 / bench.layers
            times = f"{local.median():.2f}", f"{ours.median():.2f}"
            errors = (f"{run.error(local):.1e}" for run in (ours, pairs[0][0]))
            print_row(
                [name, *times, f"{local.median() / ours.median():.2f}x", f"{added:.0f}", *errors]
            )
    if not pairs:
        raise SystemExit("no local cache ran")
    local, ours = min(pairs, key=lambda pair: pair[0].median())
    print(f"attnd runs at {local.median() / ours.median():.2f}x the fastest local cache.")
    if not ours.error(local) <= TOLERANCE:
        raise SystemExit(f"the logits differ by {ours.error(local):.1e}, above {TOLERANCE}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda:0")
    parser.add_argument("--tiny", action="store_true", help="a model small enough for the CPU")
    parser.add_argument("--batch", type=int, default=32)
    parser.add_argument("--seq", type=int, default=4096)
    parser.add_argument("--steps", type=int, default=22)
    options, flags = parser.parse_known_args()
    with serve(options.device, *flags) as server, torch.inference_mode():
        compare(Bench(options), server.address)


if __name__ == "__main__":
    main()

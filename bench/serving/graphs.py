"""Decodes greedily with a model of Llama-3-8B's shape, each forward pass being one CUDA graph.

`local` sets attnd on the model's GPU beside local attention. `overlap` has attention on the CPU,
and runs two micro-batches one after the other and then interleaved.
"""

import argparse
import contextlib
import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

import attnd
from bench.lib.harness import serve
from bench.lib.llama import TOLERANCE, decode_pass, history, make_model
from bench.lib.numerics import relative_error
from bench.lib.report import print_header, print_row

STEPS = 10  # Of one turn.
TURNS = 6
CAUSAL = attnd.AttentionOptions(causal=True)


class Rows:
    """One micro-batch. Its attention does nothing, unless a subclass gives it one."""

    def __init__(self, model: Any, batch: int, seq: int) -> None:
        self.model, self.seq = model, seq
        self.tokens = torch.zeros(batch, 1, dtype=torch.long, device=model.device)
        self.positions = torch.zeros_like(self.tokens)
        self.logits = torch.zeros(batch, 1, 4096, device=model.device)
        self._out = self.logits

    def rewind(self) -> None:
        self.tokens.copy_(torch.arange(len(self.tokens))[:, None])
        self.positions.fill_(self.seq)

    def post(self, layer: int, q: Tensor, k: Tensor, v: Tensor) -> None:
        self._out = q

    def wait(self) -> Tensor:
        return self._out

    def step(self, recorded: bool) -> contextlib.AbstractContextManager[object]:
        return contextlib.nullcontext()

    def record(self) -> contextlib.AbstractContextManager[object]:
        return contextlib.nullcontext()

    def advance(self) -> Iterator[None]:
        """One token, with a pause after each layer's post."""
        layers = decode_pass(self.model, self.tokens, self.positions)
        tensors = next(layers)
        try:
            for layer in range(self.model.config.num_hidden_layers):
                self.post(layer, *tensors)
                yield
                tensors = layers.send(self.wait())
        except StopIteration as ended:
            self.logits.copy_(ended.value[:, :, :4096])
            self.tokens.copy_(ended.value.argmax(-1))
            self.positions += 1


class LocalRows(Rows):
    """A graph fixes the length, so each step writes over one token. That needs no mask."""

    def __init__(self, model: Any, batch: int, seq: int) -> None:
        super().__init__(model, batch, seq)
        self.backend = SDPBackend.MATH
        self._cache = [
            [torch.nn.functional.pad(each, (0, 0, 0, 1)) for each in layer]
            for layer in history(model, batch, seq)
        ]

    def post(self, layer: int, q: Tensor, k: Tensor, v: Tensor) -> None:
        keys, values = self._cache[layer]
        keys[:, :, -1], values[:, :, -1] = k, v
        with sdpa_kernel(self.backend):
            self._out = torch.nn.functional.scaled_dot_product_attention(
                q[:, :, None], keys, values, enable_gqa=True
            ).reshape(q.shape)


class RemoteRows(Rows):
    """Its sequences grow at each step."""

    def __init__(self, model: Any, batch: int, seq: int, client: attnd.Client) -> None:
        super().__init__(model, batch, seq)
        config = model.config
        group = attnd.LayerGroup(
            layers=range(config.num_hidden_layers),
            kv_heads=config.num_key_value_heads,
            key_dim=config.head_dim,
            value_dim=config.head_dim,
            page_size=16,
            pages=batch * ((seq + STEPS) // 16 + 1),
        )
        self.pool = client.create_pool([group], "bf16")
        self._handles = self.pool.create_sequences(batch)
        prompts = self.pool.batch(
            attnd.StepSequence(0, sequence=each, appended=seq) for each in self._handles
        )
        for layer, tensors in enumerate(history(model, batch, seq)):
            self.pool.append(prompts, layer, *(t.transpose(1, 2).flatten(0, 1) for t in tensors))
        self._channel = self.pool.channel(model.device)
        self._recording: attnd.Recording | None = None
        self._length = seq
        self.kernel_us = 0.0  # Of a layer in the last step.

    def rewind(self) -> None:
        super().rewind()
        self._length = self.seq
        self.pool.truncate(self._handles, [self.seq] * len(self._handles))

    def post(self, layer: int, q: Tensor, k: Tensor, v: Tensor) -> None:
        self._channel.post(layer, q, k, v, CAUSAL)

    def wait(self) -> Tensor:
        out: Tensor = self._channel.wait().out
        return out

    @contextlib.contextmanager
    def step(self, recorded: bool) -> Iterator[None]:
        batch = self.pool.batch(
            attnd.StepSequence(1, sequence=each, position=self._length) for each in self._handles
        )
        self._channel.begin(batch, self._recording if recorded else None)
        yield
        self.kernel_us = self._channel.end().kernel_us / self.model.config.num_hidden_layers
        self._length += 1

    def record(self) -> attnd.Recording:
        self._recording = self._channel.record()
        return self._recording


def capture(parts: Sequence[Rows], interleaved: bool = False) -> Callable[[], None]:
    """Gives a call that enqueues one token of every part."""

    def forward() -> None:
        passes = [part.advance() for part in parts]
        for _ in zip(*passes, strict=True) if interleaved else (_ for p in passes for _ in p):
            pass

    def in_steps(run: Callable[[], None], recorded: bool) -> None:
        with contextlib.ExitStack() as steps:
            for part in parts:
                steps.enter_context(part.step(recorded))
            run()

    for part in parts:
        part.rewind()
    in_steps(forward, recorded=False)
    graph = torch.cuda.CUDAGraph()
    with contextlib.ExitStack() as recordings:
        for part in parts:
            recordings.enter_context(part.record())
        with torch.cuda.graph(graph):
            forward()
    return lambda: in_steps(graph.replay, recorded=True)


def milliseconds(parts: Sequence[Rows], step: Callable[[], None], steps: int = STEPS) -> float:
    for part in parts:
        part.rewind()
    torch.cuda.synchronize()
    start = time.perf_counter()
    for _ in range(steps):
        step()
    torch.cuda.synchronize()
    return (time.perf_counter() - start) * 1e3 / steps


def beside_local(model: Any, client: attnd.Client, batch: int, seq: int) -> None:
    local, remote = LocalRows(model, batch, seq), RemoteRows(model, batch, seq, client)
    ours = capture([remote])
    titles = ["Local, ms a step", "attnd, ms a step", "attnd's speed", "Added µs a layer", "Error"]
    print_header(["Local kernel", *titles])
    for local.backend in (SDPBackend.CUDNN_ATTENTION, SDPBackend.FLASH_ATTENTION):
        sides = ([local], capture([local])), ([remote], ours)
        turns = [[milliseconds(*side) for side in sides] for _ in range(TURNS)]
        theirs, own = map(statistics.median, zip(*turns, strict=True))
        for side in sides:
            milliseconds(side[0], side[1], steps=1)
        error = relative_error(remote.logits, local.logits)
        added = (own - theirs) * 1e3 / model.config.num_hidden_layers
        cells = f"{theirs:.2f}", f"{own:.2f}", f"{theirs / own:.3f}x", f"{added:.0f}"
        print_row([local.backend.name, *cells, f"{error:.1e}"])
        if not error <= TOLERANCE:
            raise SystemExit(f"the logits differ by {error:.1e}, above {TOLERANCE}")


def overlap(model: Any, client: attnd.Client, batch: int) -> None:
    alone = [Rows(model, batch, 0)]
    layer_us = milliseconds(alone, capture(alone)) * 1e3 / model.config.num_hidden_layers
    seq = 256
    for _ in range(3):  # Finds the length at which attention takes as long as the rest.
        trial = RemoteRows(model, batch, seq, client)
        milliseconds([trial], capture([trial]))
        seq = max(round(seq * layer_us / trial.kernel_us), 1)
        trial.pool.close()
    parts = [RemoteRows(model, batch, seq, client) for _ in range(2)]
    times, logits = [], []
    for interleaved in (False, True):
        step = capture(parts, interleaved)
        times.append(statistics.median(milliseconds(parts, step) for _ in range(TURNS)))
        milliseconds(parts, step, steps=1)
        logits.append(torch.cat([part.logits for part in parts]))
        if not interleaved:
            attention_us = parts[0].kernel_us
    titles = ["Model, µs a layer", "Attention", "In turn, ms a step", "Interleaved", "Gain"]
    print_header(["Micro-batches", *titles])
    cells = f"{layer_us:.0f}", f"{attention_us:.0f}", *(f"{each:.2f}" for each in times)
    print_row([f"2 x {batch} at {seq}", *cells, f"{times[0] / times[1]:.2f}x"])
    if not (error := relative_error(*logits)) <= TOLERANCE:
        raise SystemExit(f"the logits differ by {error:.1e}, above {TOLERANCE}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("table", choices=["local", "overlap"])
    parser.add_argument("--device", default="cuda:0")
    parser.add_argument("--batch", type=int, default=32)
    parser.add_argument("--seq", type=int, default=4096, help="for `local`")
    options, flags = parser.parse_known_args()
    with (
        serve(options.device if options.table == "local" else "cpu", *flags) as server,
        attnd.Client(server.address) as client,
        torch.inference_mode(),
    ):
        model = make_model(options.device)
        if options.table == "local":
            beside_local(model, client, options.batch, options.seq)
        else:
            overlap(model, client, options.batch)


if __name__ == "__main__":
    main()

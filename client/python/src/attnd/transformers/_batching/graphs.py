"""Forward passes of few tokens as CUDA graphs, one for each padded size."""

import contextlib
import functools
import gc
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.nn.modules import module as all_modules

import attnd
from attnd.torch import Stepper

#: With more tokens, a pass keeps the GPU busy for longer than the host takes to launch it.
MOST_ROWS = 512


def padded(rows: int) -> int:
    """There are four sizes between two powers of two, at least 16 apart."""
    step = max(16, (1 << rows.bit_length()) // 8)
    return -(-rows // step) * step


@contextlib.contextmanager
def watching_for_waits(waits: list[str]) -> Iterator[None]:
    """Adds each place in its block where PyTorch waits for a GPU, which no graph can capture."""
    before = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings(record=True, action="always") as caught:
        torch.cuda.set_sync_debug_mode("warn")
        try:
            yield
        finally:
            torch.cuda.set_sync_debug_mode(before)
    waits += (
        f"{each.filename}:{each.lineno}"
        for each in caught
        if "called a synchronizing" in str(each.message)
    )


def has_foreign_hooks(model: torch.nn.Module) -> bool:
    """Hooks other than attnd's own, which a replay would not call."""
    tables = [all_modules._global_forward_pre_hooks, all_modules._global_forward_hooks]
    for module in model.modules():
        tables += module._forward_pre_hooks, module._forward_hooks
    return any(
        not getattr(getattr(hook, "func", hook), "__module__", "").startswith("attnd.")
        for table in tables
        for hook in table.values()
    )


class CaptureFailed(attnd.Unsupported):
    """No pass has begun, and PyTorch is as it was."""


class Graphs:
    """A size runs eagerly at first, which warms up its kernels, and is captured when it recurs."""

    def __init__(
        self,
        stepper: Stepper,
        forward: Callable[..., Tensor],
        logits: Tensor,
        row_bytes: int,
    ) -> None:
        """`forward` takes [tokens, positions] and `is_padding`, and gives rows like `logits`."""
        self._stepper, self._forward, self._row_bytes = stepper, forward, row_bytes
        with torch.inference_mode(False):
            self._inputs = logits.new_zeros(2, MOST_ROWS, dtype=torch.long)
            self._is_padding = logits.new_zeros(MOST_ROWS, 1, 1, dtype=torch.bool)
            self._logits = logits.new_empty(MOST_ROWS, logits.shape[1])
        self._seen: set[int] = set()
        self._graphs: dict[int, torch.cuda.CUDAGraph] = {}

    def run(self, batch: attnd.Batch, inputs: Tensor) -> Tensor:
        """Begins a pass of at most `MOST_ROWS`, and gives logits that last until the next."""
        rows = inputs.shape[1]
        size = padded(rows)
        self._inputs[:, :rows] = inputs
        self._is_padding[:rows], self._is_padding[rows:] = False, True
        if size in self._seen:
            if size not in self._graphs:
                self._graphs[size] = self._capture(size)
            try:
                self._stepper.begin(batch, rows, graph=size)
            except attnd.FailedPrecondition:  # The channel's connection has broken.
                self._graphs.clear()
            else:
                self._graphs[size].replay()
                return self._logits[:rows]
        self._seen.add(size)
        self._stepper.begin(batch, rows)
        return self._padded_pass(size)[:rows]

    def _padded_pass(self, size: int) -> Tensor:
        return self._forward(self._inputs[:, :size], is_padding=self._is_padding[:size])

    @functools.cached_property
    def _stream(self) -> torch.cuda.Stream:
        return torch.cuda.Stream(self._logits.device)

    def _capture(self, size: int) -> torch.cuda.CUDAGraph:
        shared = next((other.pool() for other in self._graphs.values()), None)
        try:
            with (
                self._stepper.recording(size, size * self._row_bytes),
                _capturing(self._stream, shared) as graph,
            ):
                self._logits[:size] = self._padded_pass(size)
        except (RuntimeError, attnd.FailedPrecondition) as error:
            with _capturing(self._stream, None):  # Or PyTorch's random generator stays capturing.
                self._logits[:1].zero_()
            raise CaptureFailed(f"the model cannot be captured in a CUDA graph: {error}") from error
        return graph


@contextlib.contextmanager
def _capturing(stream: torch.cuda.Stream, pool: Any) -> Iterator[torch.cuda.CUDAGraph]:
    """Unlike `torch.cuda.graph`, it leaves its stream after a failure, and waits for nothing."""
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.stream(stream), contextlib.ExitStack() as undo:
        if gc.isenabled():  # To destroy another graph would end the capture.
            gc.disable()
            undo.callback(gc.enable)
        graph.capture_begin(pool, capture_error_mode="thread_local")
        undo.callback(graph.capture_end)
        yield graph

"""Forward passes of few tokens as CUDA graphs, one for each padded size."""

from collections.abc import Callable

import torch
from torch import Tensor

import attnd
from attnd.torch import Stepper

#: With more tokens, a pass keeps the GPU busy for longer than the host takes to launch it.
MOST_ROWS = 512


def padded(rows: int) -> int:
    """There are four sizes between two powers of two, at least 16 apart."""
    step = max(16, (1 << rows.bit_length()) // 8)
    return -(-rows // step) * step


class Graphs:
    """A size runs eagerly at first, which warms up its kernels, and is captured when it recurs."""

    def __init__(
        self, stepper: Stepper, forward: Callable[[Tensor], Tensor], logits: Tensor, row_bytes: int
    ) -> None:
        """`forward` takes [tokens, positions] and gives each token's logits, like `logits`."""
        self._stepper, self._forward, self._row_bytes = stepper, forward, row_bytes
        with torch.inference_mode(False):
            self._inputs = torch.zeros(2, MOST_ROWS, dtype=torch.long, device=logits.device)
            self._logits = logits.new_empty(MOST_ROWS, logits.shape[1])
        self._seen: set[int] = set()
        self._graphs: dict[int, torch.cuda.CUDAGraph] = {}

    def replay(self, batch: attnd.Batch, inputs: Tensor) -> Tensor | None:
        """Begins the pass, and gives logits that last until the next. None if it must be eager."""
        rows = inputs.shape[1]
        if (size := padded(rows)) > MOST_ROWS:
            return None
        if size not in self._seen:
            self._seen.add(size)
            return None
        if size not in self._graphs:
            self._graphs[size] = self._capture(size)
        try:
            self._stepper.begin(batch, rows, graph=size)
        except attnd.FailedPrecondition:  # The channel's connection has broken since the capture.
            self._graphs.clear()
            return None
        self._inputs[:, :rows] = inputs
        self._graphs[size].replay()
        return self._logits[:rows]

    def _capture(self, size: int) -> torch.cuda.CUDAGraph:
        graph = torch.cuda.CUDAGraph()
        shared = next((other.pool() for other in self._graphs.values()), None)
        try:
            with (
                self._stepper.recording(size, size * self._row_bytes),
                torch.cuda.graph(graph, shared, capture_error_mode="thread_local"),
            ):
                self._logits[:size] = self._forward(self._inputs[:, :size])
        except RuntimeError as error:
            raise attnd.Unsupported(
                f"use_cuda_graph is set, but the model cannot be captured: {error}"
            ) from error
        return graph

"""Forward passes of few tokens as CUDA graphs, one for each padded size."""

import contextlib
import warnings
from collections.abc import Callable, Iterator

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

    def run(self, batch: attnd.Batch, inputs: Tensor) -> Tensor:
        """Begins a pass of at most `MOST_ROWS`, and gives logits that last until the next."""
        rows = inputs.shape[1]
        size = padded(rows)
        self._inputs[:, :rows] = inputs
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
        return self._forward(self._inputs[:, :size])[:rows]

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
                f"the model cannot be captured, so set use_cuda_graph to False: {error}"
            ) from error
        return graph

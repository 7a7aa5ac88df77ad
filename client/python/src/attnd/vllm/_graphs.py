"""Makes the CUDA graphs that vLLM captures record their layers, and replay inside a step.

vLLM tells a back end neither of a capture nor of a replay, and its runners keep their graphs in
different ways. All of them make a `torch.cuda.CUDAGraph`, so that is what is replaced.
"""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch

from attnd.vllm._passes import Capture, Passes


@contextlib.contextmanager
def recorded_graphs(passes: Passes) -> Iterator[None]:
    """It applies to the graphs that are made in its block, for as long as they last."""
    cuda: Any = torch.cuda
    plain = cuda.CUDAGraph

    class Graph(plain):  # type: ignore[misc, valid-type]
        _capture: Capture | None = None

        def capture_begin(self, *arguments: Any, **keywords: Any) -> None:
            self._capture = Capture(passes)
            try:
                super().capture_begin(*arguments, **keywords)
            except BaseException:
                self._capture.finish()
                raise

        def capture_end(self) -> None:
            try:
                super().capture_end()
            finally:
                if self._capture is not None:
                    self._capture.finish()

        def replay(self) -> None:
            # The pieces between layers run while a step is open, and must not end it.
            with self._capture.replaying() if self._capture else contextlib.nullcontext():
                super().replay()

    cuda.CUDAGraph = Graph
    try:
        yield
    finally:
        cuda.CUDAGraph = plain

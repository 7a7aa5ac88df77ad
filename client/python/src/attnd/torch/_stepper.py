"""The forward passes of a serving engine, as steps of a channel."""

import contextlib
from collections.abc import Hashable, Iterator
from typing import Any

import torch
from torch import Tensor

import attnd
from attnd._handles import new_handle, owner_of
from attnd.torch import _ops


class Stepper:
    """Runs an engine's forward passes on a pool, eagerly, compiled or as CUDA graphs.

    Each pass lies between `begin` and `end`, and its layers call `attend`. Take no token from a
    pass until it has ended.
    """

    def __init__(self, pool: attnd.Pool | attnd.ShardedPool, device: torch.device) -> None:
        self.pool = pool
        #: Each layer's. A graph keeps those with which it was captured.
        self.options: dict[int, attnd.AttentionOptions] = {}
        self._channel = pool.channel(device)
        self._handle = new_handle(self)
        self._recordings: dict[Hashable, attnd.Recording] = {}
        self._is_open = False
        self._rows: int | None = None  # Of the batch. A recording takes all that it is given.

    @property
    def is_open(self) -> bool:
        """Whether a pass or a recording has begun and not ended."""
        return self._is_open

    def begin(
        self, batch: attnd.Batch, rows: int, *, graph: Hashable = None, layer_bytes: int = 0
    ) -> None:
        """Starts a pass whose first `rows` are the batch's queries, and the rest padding.

        Args:
            graph: The name given to `recording`, if the pass replays that graph.
            layer_bytes: As for `Channel.begin`.
        """
        if graph is not None and graph not in self._recordings:
            raise attnd.FailedPrecondition(f"no graph has been recorded as {graph!r}")
        self._channel.begin(batch, self._recordings.get(graph), layer_bytes=layer_bytes)
        self._is_open, self._rows = True, rows

    def end(self) -> None:
        """Waits for the server, and raises any error of the pass."""
        if self._is_open:
            self._is_open = False
            self._channel.end()

    def abandon(self) -> None:
        self._is_open = False
        self._channel.abandon()

    def close(self) -> None:
        self._is_open = False
        self._channel.close()

    @contextlib.contextmanager
    def ending(self) -> Iterator[None]:
        """Ends any pass that is open after the block, or after an exception abandons it."""
        try:
            yield
        except BaseException:
            self.abandon()
            raise
        self.end()

    @contextlib.contextmanager
    def recording(self, graph: Hashable, layer_bytes: int = 0) -> Iterator[None]:
        """Capture a CUDA graph in its block, with no pass open."""
        with self._channel.record(layer_bytes) as recording:
            self._is_open, self._rows = True, None
            try:
                yield
            finally:
                self._is_open = False
        self._recordings[graph] = recording

    def attend(
        self, layer: int, q: Tensor, k: Tensor | None, v: Tensor | None, out: Tensor
    ) -> None:
        """Appends k and v, and attends q. All are [rows, heads, D]. Padding is not written."""
        if torch.compiler.is_compiling():
            torch.ops.attnd.step(self._handle, layer, q, k, v, out)
        else:
            self._attend(layer, q, k, v, out)

    def _attend(self, layer: int, *tensors: Any) -> None:
        if not self._is_open:
            raise attnd.FailedPrecondition(f"layer {layer} attends outside a forward pass")
        q, k, v, out = (
            t if t is None or self._rows in (None, len(t)) else t[: self._rows] for t in tensors
        )
        self._channel.step(layer, q, k, v, self.options.get(layer), out=out)


_ops.define(
    "step",
    "(int stepper, int layer, Tensor q, Tensor? k, Tensor? v, Tensor(a!) out) -> ()",
    lambda stepper, *layer: owner_of(stepper)._attend(*layer),
    lambda *_: None,
)

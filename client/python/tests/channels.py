"""A model of several layers whose steps run on a channel, and are checked against float64."""

from typing import Any

import numpy as np
import torch
from support import CAUSAL, assert_close, reference, tokens

import attnd

LAYERS = 3
TRANSPORTS = ["memory", "ucx", "stream"]
UCX = ("--ucx-listen", "127.0.0.1:0")


class Conversation:
    """One sequence, with its own random q, k and v in every layer."""

    def __init__(self, pool: Any, seed: int, dim: int = 16, device: Any = None) -> None:
        (self.handle,) = pool.create_sequences(1)
        self.length = 0
        self._layers = [tokens(seed * LAYERS + layer, 64, dim) for layer in range(LAYERS)]
        if device is not None:
            self._layers = [[torch.as_tensor(t).to(device) for t in each] for each in self._layers]

    def rows(self, layer: int, count: int) -> list[Any]:
        return [t[self.length : self.length + count] for t in self._layers[layer]]

    def expected(self, layer: int, count: int) -> Any:
        _, k, v = (t[: self.length + count] for t in self._layers[layer])
        return reference(self.rows(layer, count)[0], k, v, CAUSAL)[0]


class Turn:
    """One step, in which each conversation gets so many new tokens."""

    def __init__(self, pool: Any, counts: dict[Conversation, int]) -> None:
        self._counts = counts
        self.batch = pool.batch(
            attnd.StepSequence(count, sequence=each.handle, position=each.length)
            for each, count in counts.items()
        )

    def inputs(self, layer: int) -> list[Any]:
        parts = [each.rows(layer, count) for each, count in self._counts.items()]
        join = np.concatenate if isinstance(parts[0][0], np.ndarray) else torch.cat
        return [join(tensors) for tensors in zip(*parts, strict=True)]

    def check(self, outputs: list[Any]) -> None:
        """For a step that has committed."""
        assert len(outputs) == LAYERS
        for layer, out in enumerate(outputs):
            parts = [each.expected(layer, count) for each, count in self._counts.items()]
            expected = np.concatenate(parts)
            assert_close(out[: len(expected)], expected)
        for each, count in self._counts.items():
            each.length += count

    def run(self, channel: attnd.Channel) -> None:
        with channel.begin(self.batch):
            outputs = [channel.step(n, *self.inputs(n), CAUSAL).out for n in range(LAYERS)]
        self.check(outputs)


def lengths(pool: Any, conversation: Conversation) -> list[int]:
    return list(pool.inspect_sequences([conversation.handle])[0].lengths)

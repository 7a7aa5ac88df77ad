"""A random attention layer, and a plain model of what a fused step computes with it."""

from typing import Any

import numpy as np
from support import CAUSAL, Array, f64, normal, reference

import attnd

POSITIONS = 1024
_EPSILON = 0.25


class Layer:
    """It has 4/2 heads, as `support.group` expects, and rotates half of each."""

    def __init__(
        self, seed: int, inputs: int = 40, outputs: int = 24, dim: int = 16, pairs: bool = False
    ) -> None:
        shapes = (8 * dim, inputs), (8 * dim,), (outputs, 4 * dim), (2, dim)
        self.qkv, self.bias, self.out, self.norms = normal(seed, *shapes)
        angles = np.arange(POSITIONS)[:, None] * 0.7 ** np.arange(dim // 4)
        self.rotary = np.hstack([np.cos(angles), np.sin(angles)]).astype(np.float32)
        self._seed, self._dim, self._pairs = seed, dim, pairs

    def hidden(self, tokens: int) -> Array:
        return normal(self._seed + tokens, (tokens, self.qkv.shape[1]))[0] / 4

    def upload(self, client: attnd.Client) -> attnd.FusedLayer:
        return attnd.FusedLayer(
            client.upload_weight(self.qkv, self.bias),
            client.upload_weight(self.out),
            q_norm=client.upload_table(self.norms[0]),
            k_norm=client.upload_table(self.norms[1]),
            norm_epsilon=_EPSILON,
            rotary=client.upload_table(self.rotary),
            interleaved=self._pairs,
        )

    def reference(
        self,
        hidden: Array,
        options: attnd.AttentionOptions | None = CAUSAL,
        positions: Any = None,
        mask: Any = None,
        bias: Any = None,
    ) -> Array:
        """For one whole sequence, in f64."""
        tokens, dim = len(hidden), self._dim
        heads = (f64(hidden) @ f64(self.qkv).T + self.bias).reshape(tokens, 8, dim)
        q, k, v = np.split(heads, [4, 6], axis=1)
        rows = self.rotary[np.arange(tokens) if positions is None else positions, None]
        cos, sin = np.split(rows, 2, axis=2)
        first = np.arange(dim // 4) * (2 if self._pairs else 1)
        second = first + (1 if self._pairs else dim // 4)
        for x, norm in zip((q, k), self.norms, strict=True):
            x *= norm / np.sqrt((x**2).mean(2, keepdims=True) + _EPSILON)
            a, b = x[..., first], x[..., second]
            x[..., first], x[..., second] = a * cos - b * sin, b * cos + a * sin
        out = reference(q, k, v, options, mask, bias)[0]
        return out.reshape(tokens, 4 * dim) @ f64(self.out).T

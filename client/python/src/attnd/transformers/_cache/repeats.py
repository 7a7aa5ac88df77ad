"""Checking a layer costs the host more than running it, and most layers of a pass are alike."""

import functools
from collections.abc import Callable
from typing import Self

import torch
from torch import Tensor

import attnd
from attnd._tensors import gpu_of
from attnd.torch._checks import guard_of


class Repeat:
    """Runs layers that are like one which has passed every check, in the same step of a channel."""

    def __init__(
        self, run: Callable[..., None], is_alike: Callable[..., bool], out: Tensor
    ) -> None:
        self._run, self._is_alike = run, is_alike
        self._empty = functools.partial(torch.empty, out.shape, dtype=out.dtype, device=out.device)
        gpu = gpu_of(out.device)
        self._stream = (
            int if gpu < 0 else functools.partial(torch._C._cuda_getCurrentRawStream, gpu)
        )

    @classmethod
    def of(
        cls,
        channel: attnd.Channel,
        batch: attnd.Batch,
        layer: int,
        given: list[Tensor],
        rows: list[Tensor],
        options: attnd.AttentionOptions,
        out: Tensor,
    ) -> Self | None:
        """`rows` has what that layer was stepped with: it needs views of the q, k and v `given`."""
        if any(own.data_ptr() != view.data_ptr() for own, view in zip(given, rows, strict=True)):
            return None
        is_alike = guard_of(*given)
        q, k, v = rows
        run = is_alike and channel._inner._repeater(batch, layer, q, k, v, options)
        return cls(run, is_alike, out) if is_alike and run else None

    def __call__(self, layer: int, q: Tensor, k: Tensor, v: Tensor) -> Tensor | None:
        """Gives None, having done nothing, if the tensors are not alike."""
        if not self._is_alike(q, k, v):
            return None
        out = self._empty()
        self._run(layer, q.data_ptr(), k.data_ptr(), v.data_ptr(), out.data_ptr(), self._stream())
        return out

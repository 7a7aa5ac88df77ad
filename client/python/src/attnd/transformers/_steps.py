"""The two ways in which the layers of a forward pass reach a pool."""

import contextlib
from collections.abc import Callable, Hashable
from typing import Any

import torch
from torch import Tensor

import attnd
from attnd.transformers._cache.repeats import Repeat
from attnd.transformers._extras import with_sinks
from attnd.transformers._sparse.lists import IndexQuery
from attnd.transformers._stand_ins import StandInReuse

AnyPool = attnd.Pool | attnd.ShardedPool


class LayerCalls:
    """Each layer is a call that blocks, so an error reaches the model at once."""

    def __init__(self, pool: AnyPool) -> None:
        self._pool = pool

    def attend(
        self,
        batch: attnd.Batch,
        layer: int,
        rows: list[Tensor],
        options: attnd.AttentionOptions,
        indices: Any,
        bias: Tensor | None,
        sinks: Tensor | None,
    ) -> Tensor:
        """`rows` has q, and k and v as far as they are stored now."""
        q, k, v, *_ = *rows, None, None
        result = self._pool.step(
            batch, layer, q, k, v, options, indices=indices, bias=bias, want_lse=sinks is not None
        )
        return with_sinks(result, sinks)

    def append(self, batch: attnd.Batch, layer: int, k: Tensor) -> None:
        self._pool.append(batch, layer, k)

    def select(
        self,
        batch: attnd.Batch,
        layer: int,
        rows: list[Tensor],
        query: IndexQuery,
        options: attnd.AttentionOptions,
        keep: bool,
    ) -> Any:
        """`rows` has q, k and any weights. Gives the indices, or what stands for them."""
        q, k, weights, *_ = *rows, None
        return self._pool.select(
            batch,
            layer,
            q,
            k,
            query.count,
            options,
            weights=weights,
            block=query.block,
            local_blocks=query.local_blocks,
        ).out

    def fused(
        self,
        batch: attnd.Batch,
        layer: int,
        hidden: Tensor,
        weights: attnd.FusedLayer,
        options: attnd.AttentionOptions,
    ) -> Tensor:
        assert isinstance(self._pool, attnd.Pool)
        return self._pool.fused_step(batch, layer, hidden, weights, options).out


class ChannelStep:
    """The layers are one step of a channel, and an error may reach the model only at `end`.

    Args:
        give_back: It gets the channel once the step is over.
    """

    def __init__(
        self, channel: attnd.Channel, device: torch.device, give_back: Callable[[], None]
    ) -> None:
        self.channel, self.device, self._give_back = channel, device, give_back
        #: By all else that a layer's attention depends on.
        self.repeats: dict[Hashable, Repeat | None] = {}
        self.stand_ins = StandInReuse()

    def attend(
        self,
        batch: attnd.Batch,
        layer: int,
        rows: list[Tensor],
        options: attnd.AttentionOptions,
        indices: Any,
        bias: Tensor | None,
        sinks: Tensor | None,
    ) -> Tensor:
        indices, bias, q, k, v, *_ = map(self._here, (indices, bias, *rows, None, None))
        result = self.channel.step(
            layer,
            q,
            k,
            v,
            options,
            batch=batch,
            indices=indices,
            bias=bias,
            want_lse=sinks is not None,
        )
        return with_sinks(result, sinks).to(rows[0].device)

    def append(self, batch: attnd.Batch, layer: int, k: Tensor) -> None:
        self.channel.post(layer, None, self._here(k), batch=batch)
        self.channel.wait()

    def select(
        self,
        batch: attnd.Batch,
        layer: int,
        rows: list[Tensor],
        query: IndexQuery,
        options: attnd.AttentionOptions,
        keep: bool,
    ) -> Any:
        q, k, weights, *_ = map(self._here, (*rows, None))
        indices = self.channel.select(
            layer,
            q,
            k,
            query.count,
            options,
            weights=weights,
            block=query.block,
            local_blocks=query.local_blocks,
            keep=keep,
            batch=batch,
        )
        return attnd.SELECTION if keep else indices.out

    def fused(
        self,
        batch: attnd.Batch,
        layer: int,
        hidden: Tensor,
        weights: attnd.FusedLayer,
        options: attnd.AttentionOptions,
    ) -> Tensor:
        here = hidden.to(self.device)
        out = self.channel.fused_step(layer, here, weights, options, batch=batch).out
        return out.to(hidden.device)

    def end(self) -> None:
        try:
            self.channel.end()
        except BaseException:
            self.abandon()
            raise
        self._give_back()

    def abandon(self) -> None:
        with contextlib.suppress(attnd.Error):  # The cache truncates before its next use.
            self.channel.abandon()
        self._give_back()

    def _here(self, given: Any) -> Any:
        """The model may be spread over devices."""
        return given.to(self.device) if isinstance(given, Tensor) else given


Steps = LayerCalls | ChannelStep

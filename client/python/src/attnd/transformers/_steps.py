"""The two ways in which the layers of a forward pass reach a pool."""

import contextlib
from collections.abc import Callable, Hashable

import torch
from torch import Tensor

import attnd
from attnd.transformers._repeats import Repeat
from attnd.transformers._stand_ins import StandInReuse

AnyPool = attnd.Pool | attnd.ShardedPool


class LayerCalls:
    """Each layer is a call that blocks, so an error reaches the model at once."""

    def __init__(self, pool: AnyPool) -> None:
        self._pool = pool

    def attend(
        self, batch: attnd.Batch, layer: int, rows: list[Tensor], options: attnd.AttentionOptions
    ) -> Tensor:
        """`rows` has q, and k and v if they are new."""
        k, v = rows[1:] or (None, None)
        return self._pool.step(batch, layer, rows[0], k, v, options).out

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
        self, batch: attnd.Batch, layer: int, rows: list[Tensor], options: attnd.AttentionOptions
    ) -> Tensor:
        if (device := rows[0].device) != self.device:  # The model is spread over devices.
            return self.attend(batch, layer, [t.to(self.device) for t in rows], options).to(device)
        k, v = rows[1:] or (None, None)
        return self.channel.step(layer, rows[0], k, v, options, batch=batch).out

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


Steps = LayerCalls | ChannelStep

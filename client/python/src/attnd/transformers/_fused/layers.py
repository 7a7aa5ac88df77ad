"""Whole attention layers of a Llama-family or MLA model, run as fused steps.

Each attention module's `forward` is replaced. So is the rotary module's, which then hands the
layers the pass's positions in place of their cosines and sines.
"""

import functools
import weakref
from dataclasses import dataclass
from typing import Any, NoReturn

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

import attnd
from attnd.torch._checks import check_tensor
from attnd.torch._modes import autocast_type, for_weights, without_gradient
from attnd.transformers._arguments import given_cache
from attnd.transformers._attention import mask_of, options_of, refuse_dropout
from attnd.transformers._cache.remote import RemoteCache
from attnd.transformers._fused.families import check_code, is_latent
from attnd.transformers._fused.latent import ResidentLatent
from attnd.transformers._fused.resident import ResidentLayer
from attnd.transformers._fused.rotary import Tables
from attnd.transformers._registration import NAME
from attnd.transformers._steps import AnyPool, Steps
from attnd.transformers._store import Store


@dataclass(eq=False)
class _Pass:
    """What the layers of one forward pass share."""

    positions: NDArray[np.int64]
    table: attnd.Weight | None = None
    #: Holds K and V until the pass ends, if it was given no cache.
    scratch: RemoteCache | None = None

    def __iter__(self) -> NoReturn:
        raise attnd.Unsupported(
            "something other than a fused layer reads position_embeddings, such as a hook or an "
            "attention module that was added later: attach again, or without fused=True"
        )

    def __getitem__(self, _: object) -> NoReturn:
        self.__iter__()


class FusedLayers:
    """Uploads the layers and takes them over. If that fails, the model is left as it was."""

    def __init__(self, attentions: dict[str, Any], rotary: Any, store: Store) -> None:
        self._store = store
        self._tried: weakref.WeakSet[AnyPool] = weakref.WeakSet()  # Every layer has run on these.
        self._tables = Tables(rotary, store)
        self._layers = {
            module: ResidentLatent(name, module, store, rotary)
            if is_latent(module)
            else ResidentLayer(name, module, store)
            for name, module in attentions.items()
        }
        try:
            for layer in self._layers.values():
                layer.refresh()
        except BaseException:
            self._free()
            raise
        # What each module had in place of its class's `forward`, if anything.
        self._before = {module: vars(module).get("forward") for module in (rotary, *self._layers)}
        rotary.forward = self._begin_pass
        for module in self._layers:
            module.forward = functools.partial(self._forward, module)

    def __reduce_ex__(self, protocol: object) -> NoReturn:
        self._store.__reduce_ex__(protocol)

    def drop_weights(self) -> None:
        for layer in self._layers.values():
            layer.drop_weights()

    def close(self) -> None:
        for module, forward in self._before.items():
            vars(module).pop("forward", None)
            if forward is not None:
                module.forward = forward
        if self._store.owner.is_current:
            self._free()

    def _free(self) -> None:
        for layer in self._layers.values():
            layer.close()
        self._tables.close()

    @torch.compiler.disable  # type: ignore[misc]
    def _begin_pass(self, x: Tensor, position_ids: Tensor) -> _Pass:
        self._store.owner.check()
        if not is_latent(first := next(iter(self._layers))):
            check_code(type(first))
        check_tensor("position_ids", position_ids)
        if position_ids.is_floating_point():
            raise attnd.Unsupported(
                f"position_ids has type {position_ids.dtype}, but fused layers need integers"
            )
        return _Pass(position_ids.to("cpu", torch.int64).numpy())

    @torch.compiler.disable  # type: ignore[misc]
    def _forward(
        self,
        module: Any,
        hidden_states: Tensor,
        position_embeddings: Any = None,
        attention_mask: Tensor | None = None,
        **rest: Any,
    ) -> tuple[Tensor, None]:
        _check_call(module, hidden_states, position_embeddings)
        shared, layer = position_embeddings, self._layers[module]
        cache = self._cache_of(shared, given_cache(rest))
        rows, tokens, _ = hidden_states.shape
        position = cache.get_seq_length()
        mask = mask_of(module, attention_mask, rest, rows, tokens, position + tokens)
        options = options_of(mask.rules, module.scaling, None, ())
        layer.refresh()
        hidden = for_weights("hidden_states", hidden_states.detach(), layer.heads.dtype).flatten(
            0, 1
        )
        pool, number = cache.enter(module.layer_idx, rows, layer.heads)
        # A new pool may be on a server that has restarted, which only an error tells.
        untried = position == 0 and pool not in self._tried
        if untried:
            cache.block_this_pass()

        def send(steps: Steps, batch: attnd.Batch, rows: list[Tensor]) -> Tensor:
            if shared.table is None:
                shared.table = self._tables.covering(shared.positions)
            weights = layer.rotated_by(shared.table)
            return steps.fused(batch, number, rows[0], weights, options)

        def send_anew(steps: Steps, batch: attnd.Batch, rows: list[Tensor]) -> Tensor:
            """A new cache holds nothing yet, so it can start again on a server that restarted."""
            try:
                return send(steps, batch, rows)
            except attnd.CacheLost as error:
                if layer.dropped:
                    error.add_note("attach(drop_weights=True) kept no copy: load the model again.")
                    raise
            self._free()
            layer.refresh()
            shared.table = None
            return send(steps, batch, rows)

        sender = send_anew if untried else send
        out = cache.step(
            number, position, tokens, mask, [hidden], sender, shared.positions, layer.out_bias
        )
        if untried and cache.get_seq_length():
            self._tried.add(pool)
        parameters = module.parameters() if torch.is_grad_enabled() else ()
        out = out.to(autocast_type(hidden_states))
        return without_gradient(out, hidden_states, *parameters), None

    def _cache_of(self, shared: _Pass, given: Any) -> RemoteCache:
        if given is None:
            if shared.scratch is None:
                shared.scratch = RemoteCache(self._store)
            given = shared.scratch
        if not isinstance(given, RemoteCache):
            raise attnd.Unsupported(
                f"the cache is a {type(given).__name__}, but the K and V of fused layers "
                "never leave the server: pass the attachment's new_cache(), or nothing"
            )
        return given


def _check_call(module: Any, hidden_states: Tensor, position_embeddings: object) -> None:
    refuse_dropout(module.attention_dropout if module.training else 0)
    check_tensor("hidden_states", hidden_states)
    if not isinstance(position_embeddings, _Pass):
        raise attnd.Unsupported(
            "a fused layer was given position_embeddings not from its model's rotary_emb"
        )
    if (implementation := module.config._attn_implementation) != NAME:
        raise attnd.FailedPrecondition(
            f"attn_implementation has become {implementation!r}, but the layers are fused on "
            "attnd: close the attachment first"
        )

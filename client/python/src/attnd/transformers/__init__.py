"""Runs a Hugging Face model's attention and KV cache on attnd.

    attnd.transformers.attach(model)
    attnd.transformers.attach(model, fused=True)  # Whole attention layers, of Llama's kind or MLA.

Importing this module also registers `attn_implementation="attnd"`.
"""

import contextlib
import functools
from typing import Literal

import torch

import attnd
from attnd.transformers import _attention, _registration
from attnd.transformers._arguments import CACHE_ARGUMENT
from attnd.transformers._attachment import Attachment
from attnd.transformers._cache.remote import RemoteCache
from attnd.transformers._fused.families import find_layers, is_latent
from attnd.transformers._fused.layers import FusedLayers
from attnd.transformers._latent import Latent, take_over_latents
from attnd.transformers._layout import Findings, Layout
from attnd.transformers._probe import decoder_of, examine
from attnd.transformers._sparse.indexers import take_over_indexers
from attnd.transformers._store import PoolOptions, Store
from attnd.transformers._wrappers import unwrap

__all__ = ["CACHE_ARGUMENT", "Attachment", "RemoteCache", "attach"]

_registration.register()


def attach(
    model: torch.nn.Module,
    server: str | attnd.Client | None = None,
    *,
    max_tokens: int = 8192,
    window_tokens: int | None = None,
    cache_dtype: Literal["fp8", "int8"] | None = None,
    device: str = "",
    fused: bool = False,
    drop_weights: bool = False,
    shard: Literal["heads", "keys"] | None = None,
    range_tokens: int | None = None,
) -> Attachment:
    """Moves a model's attention and KV cache to attnd.

    A model that attnd cannot serve raises `attnd.Unsupported`, and is left as it was.

    Args:
        model: One of transformers' models, or a wrapper of one, such as PEFT's.
        server: An address or a client. The default is $ATTND_SERVER, or 127.0.0.1:50051.
        max_tokens: The pool's size: the tokens of all rows and beams of all live caches.
            Cross-attention has a second pool of this size, or as large as a batch needs.
        window_tokens: The same for sliding-window layers, which then free what has left their
            window. They must still hold the whole of one forward pass.
        cache_dtype: Stores K and V in 8 bits, with a scale for each token and head.
        device: The server's name for the device to use.
        fused: Moves a Llama-family or MLA model's whole attention layers, with their projections,
            norms and rotary embedding. Only hidden states then cross the wire.
        drop_weights: With `fused`, removes those projections and norms from the model. It then
            cannot be saved, nor run once the attachment is closed or the server has restarted.
        shard: Spreads the cache over the address's servers, by KV head or by key range. The
            pool's sizes are then each server's.
        range_tokens: With shard="keys", the tokens of a row that each server takes in turn. The
            default is 4096.
    """
    inner = unwrap(model)
    if _attention.is_routed(inner):
        raise attnd.FailedPrecondition("the model is attached already: close that attachment first")
    if drop_weights and not fused:
        raise attnd.InvalidArgument("drop_weights is set, but needs fused=True")
    options = PoolOptions(
        max_tokens, window_tokens, cache_dtype, device, shard, range_tokens, fused
    )
    with contextlib.ExitStack() as undo:
        if fused:
            attentions, rotary = find_layers(inner)
            used = {attention.layer_idx for attention in attentions.values()}
            found = Findings(
                unused=set(range(Layout.of(inner.config).depth)) - used,
                latent={m.layer_idx: Latent(n, m) for n, m in attentions.items() if is_latent(m)},
            )
        else:
            latent, indexers = take_over_latents(inner, undo), take_over_indexers(inner, undo)
            found = examine(inner, latent, [] if shard else indexers)
        layout = functools.partial(Layout.of, decoder_of(inner).config, found)
        layout()

        client = server if isinstance(server, attnd.Client) else attnd.Client(server)
        store = Store(client, options, layout, owns_client=client is not server)
        undo.callback(store.close)
        store.check_server()
        if fused:
            layers = FusedLayers(attentions, rotary, store)
            undo.callback(layers.close)
        attachment = Attachment(inner, store, undo)
    if drop_weights:
        layers.drop_weights()
    return attachment

"""The layers of a cache whose K and V are on the server, and the state that they keep locally."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from transformers.cache_utils import CacheLayerMixin, LinearAttentionCacheLayerMixin

import attnd
from attnd.transformers._layout import Layout

ON_THE_SERVER = "this cache's K and V are on the server, so they cannot be listed or assigned"


class _Absent:
    """A layer's `keys` or `values`. They stay None, since attention would ignore others."""

    def __get__(self, layer: Any, _: object) -> Tensor | None:
        return None if layer is None else layer.placeholder

    def __set__(self, layer: Any, value: object) -> None:
        if value is not None and layer.placeholder is None:
            raise attnd.Unsupported(ON_THE_SERVER)


class Counting:
    """Makes a layer count tokens, in place of keeping their K and V."""

    _layer_type: str | None = (
        None  # Or transformers would register each subclass in its base's place.
    )
    supports_early_init = False
    keys: Any = _Absent()
    values: Any = _Absent()
    length = 0
    #: K and V with no elements, while transformers' own code reorders or crops the layer.
    placeholder: Tensor | None = None

    def update(self, key_states: Tensor, value_states: Tensor, *_: Any, **__: Any) -> Any:
        raise attnd.Unsupported("the model writes to a layer of its cache directly")

    def get_mask_sizes(self, query_length: int) -> tuple[int, int]:
        return self.length + query_length, 0

    def get_seq_length(self) -> int:
        return self.length

    def get_max_length(self) -> int:
        return -1


class CountingLayer(Counting, CacheLayerMixin):
    """It has no other state."""

    is_croppable = True

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]

    def lazy_initialization(self, key_states: Tensor, value_states: Tensor) -> None:
        """There is nothing to allocate."""


@functools.cache
def _without_k_and_v(kind: type) -> type:
    if not issubclass(kind, CacheLayerMixin):
        return kind
    return type(f"Counting{kind.__name__}", (Counting, kind), {})


def make_layers(layout: Layout) -> list[Any]:
    local = map(layout.local.get, range(layout.depth))
    return [
        _without_k_and_v(its.kind)(**its.arguments) if its else CountingLayer() for its in local
    ]


def with_state(layers: Sequence[Any]) -> list[Any]:
    """Those that keep something locally. Recurrent ones come first, as they may refuse a crop."""
    recurrent = [layer for layer in layers if isinstance(layer, LinearAttentionCacheLayerMixin)]
    plain = CountingLayer, LinearAttentionCacheLayerMixin
    return recurrent + [
        layer for layer in layers if isinstance(layer, Counting) and not isinstance(layer, plain)
    ]


def change_state(layers: Sequence[Any], rows: int, method: str, argument: object) -> None:
    """Calls transformers' own method on each layer, which has `rows` rows so far."""
    for layer in layers:
        if isinstance(layer, Counting):
            layer.placeholder = torch.empty(rows, 0, layer.length, 0)
        try:
            getattr(layer, method)(argument)
        finally:
            vars(layer).pop("placeholder", None)

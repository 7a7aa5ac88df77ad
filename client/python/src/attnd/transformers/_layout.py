"""Which of a model's layers have a cache, and what that cache keeps."""

from collections.abc import Container
from dataclasses import dataclass

import torch
from transformers import PreTrainedConfig
from transformers.cache_utils import get_layer_types_and_kwargs

import attnd

_WINDOWED = ("sliding_attention", "chunked_attention")
_WITHOUT_CACHE = "dummy"
_LAYER_TYPES = ("full_attention", *_WINDOWED, _WITHOUT_CACHE)


@dataclass(frozen=True)
class CachedLayer:
    #: The model's `layer_idx`. The pool numbers only the layers that have a cache.
    index: int
    #: How many tokens transformers' own cache keeps from one pass to the next, if not all.
    window: int | None
    slides: bool


@dataclass(frozen=True)
class Layout:
    #: Of all layers, with a cache or not.
    depth: int
    cached: tuple[CachedLayer, ...]

    @staticmethod
    def of(config: PreTrainedConfig, unused: Container[int] = ()) -> "Layout":
        """`unused` has the layers that are known never to write to a cache."""
        if config.is_encoder_decoder or getattr(config, "add_cross_attention", False):
            raise attnd.Unsupported("attnd's cache is for decoder-only models")
        text = config.get_text_config(decoder=True)
        if not hasattr(text, "num_hidden_layers"):
            raise attnd.Unsupported(f"{type(text).__name__} describes no single stack of layers")
        kinds, arguments = get_layer_types_and_kwargs(text)
        if unknown := set(kinds) - set(_LAYER_TYPES):
            raise attnd.Unsupported(
                f"the model has {sorted(unknown)} layers, which attnd cannot cache"
            )
        cached = []
        for index, kind in enumerate(kinds):
            if kind != _WITHOUT_CACHE and index not in unused:
                own = arguments[index] if isinstance(arguments, list) else arguments
                size = own["sliding_window"] if kind in _WINDOWED else None
                window = None if size is None else size - 1
                cached.append(CachedLayer(index, window, kind == "sliding_attention"))
        if not cached:
            raise attnd.Unsupported("no layer of the model keeps K and V in its cache")
        return Layout(len(kinds), tuple(cached))


@dataclass(frozen=True)
class Heads:
    """The K and V of every layer."""

    dtype: torch.dtype
    count: int
    key_dim: int
    value_dim: int

    @staticmethod
    def of(k: torch.Tensor, v: torch.Tensor) -> "Heads":
        return Heads(k.dtype, k.shape[1], k.shape[3], v.shape[3])

    def __str__(self) -> str:
        return f"{self.count} KV heads of sizes {self.key_dim} and {self.value_dim} in {self.dtype}"

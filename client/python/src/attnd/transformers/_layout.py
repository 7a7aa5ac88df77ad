"""Which of a model's layers have a cache, and what that cache keeps."""

import dataclasses
from collections.abc import Mapping, Set
from dataclasses import dataclass, field
from typing import Any

import torch
from transformers import PreTrainedConfig
from transformers.cache_utils import (
    DYNAMIC_LAYER_TYPE_MAPPING,
    CacheLayerMixin,
    DynamicLayer,
    DynamicSlidingWindowLayer,
    get_layer_types_and_kwargs,
)

import attnd

_ONLY_K_AND_V = (DynamicLayer, DynamicSlidingWindowLayer)


@dataclass(frozen=True)
class Heads:
    """The K and V of a layer."""

    dtype: torch.dtype
    count: int
    key_dim: int
    value_dim: int
    v_in_k: bool = False

    @staticmethod
    def of(k: torch.Tensor, v: torch.Tensor, latent: bool = False) -> "Heads":
        """With `latent`, `k` is MLA's latent and `v` its rotary part, which make one key."""
        if latent:
            return Heads(k.dtype, k.shape[1], k.shape[3] + v.shape[3], k.shape[3], True)
        return Heads(k.dtype, k.shape[1], k.shape[3], v.shape[3])

    def __str__(self) -> str:
        return f"{self.count} KV heads of sizes {self.key_dim} and {self.value_dim} in {self.dtype}"


@dataclass(frozen=True)
class Findings:
    """What a model's configuration does not say. Layers go by the model's `layer_idx`."""

    #: The attention layers that never write to a cache.
    unused: Set[int] = frozenset()
    #: The `Latent` of those that have MLA.
    latent: Mapping[int, Any] = field(default_factory=dict)
    #: Those whose shape is not the first layer's.
    heads: Mapping[int, Heads] = field(default_factory=dict)
    #: The size of the index keys, for those whose indexer runs on the server.
    index_dims: Mapping[int, int] = field(default_factory=dict)
    #: Whether every layer that uses a selection uses the latest.
    uses_latest_selection: bool = True
    #: Whether a bias, or blocks of keys, count positions from the start of the left padding.
    counts_padding: bool = False
    #: The most elements of q, k, v and the output that one layer has for a token.
    token_elements: int = 0


@dataclass(frozen=True)
class CachedLayer:
    #: The model's `layer_idx`. The pool numbers only the layers that have a cache.
    index: int
    #: How many tokens transformers' own cache keeps from one pass to the next, if not all.
    window: int | None = None
    slides: bool = False


@dataclass(frozen=True)
class LocalLayer:
    """A layer of transformers' own cache, for what stays with the model."""

    kind: type
    arguments: Mapping[str, Any]


@dataclass(frozen=True)
class Layout:
    #: Of all layers, with a cache or not.
    depth: int
    cached: tuple[CachedLayer, ...]
    #: The layers that have no K and V, or a state beside them, such as a recurrent one.
    local: Mapping[int, LocalLayer] = field(default_factory=dict)
    found: Findings = field(default_factory=Findings)

    @staticmethod
    def of(config: PreTrainedConfig, found: Findings | None = None) -> "Layout":
        found = found or Findings()
        text = config.get_text_config(decoder=True)
        if not hasattr(text, "num_hidden_layers"):
            raise attnd.Unsupported(f"{type(text).__name__} describes no single stack of layers")
        names, arguments = get_layer_types_and_kwargs(text)
        if unknown := {name for name in names if not _is_known(name)}:
            raise attnd.Unsupported(
                f"the model has {sorted(unknown)} layers, which attnd cannot cache"
            )
        cached, local = [], {}
        for index, name in enumerate(names):
            kind: Any = DYNAMIC_LAYER_TYPE_MAPPING[name]
            own = arguments[index] if isinstance(arguments, list) else arguments
            if kind not in _ONLY_K_AND_V and index not in found.index_dims:
                local[index] = LocalLayer(kind, own)
            if issubclass(kind, CacheLayerMixin) and index not in found.unused:
                size = own["sliding_window"] if getattr(kind, "is_sliding", False) else None
                window = None if size is None else size - 1
                slides = window is not None and name != "chunked_attention"
                cached.append(CachedLayer(index, window, slides))
        if not cached:
            raise attnd.Unsupported("no layer of the model keeps K and V in its cache")
        return Layout(len(names), tuple(cached), local, found)

    def index_layers(self) -> dict[int, int]:
        """The pool's number for each layer's index keys. They come after all K and V."""
        indexed = (index for index in sorted(self.found.index_dims) if index < self.depth)
        return {index: number for number, index in enumerate(indexed, len(self.cached))}

    def all_heads(self, first: Heads) -> list[Heads]:
        """Those of each layer of the pool, given the first's, whose type they all have."""
        own = [self.found.heads.get(layer.index) for layer in self.cached]
        dims = [self.found.index_dims[index] for index in self.index_layers()]
        return [
            *(dataclasses.replace(its, dtype=first.dtype) if its else first for its in own),
            *(Heads(first.dtype, 1, dim, dim, True) for dim in dims),
        ]


def _is_known(name: str) -> bool:
    """Whether such a layer returns K and V as it was given them, if it has any."""
    kind = DYNAMIC_LAYER_TYPE_MAPPING.get(name)
    if kind is None or not issubclass(kind, CacheLayerMixin):
        return kind is not None
    return any(kind.update is plain.update for plain in _ONLY_K_AND_V)

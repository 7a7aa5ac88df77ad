"""Lays vLLM's groups of layers out in a pool.

vLLM gives a block to one of its groups at a time. So the n-th layers of all groups share one layer
of the pool, and a block that leaves a window can serve full attention next.
"""

from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import attnd

# Their subclasses keep more than each token's K and V, or follow other rules. From vLLM 0.35, the
# rules are a manager's.
_PLAIN_KINDS = frozenset(
    {
        "AttentionSpec",
        "ChunkedLocalAttentionManager",
        "ChunkedLocalAttentionSpec",
        "DFlashSlidingWindowManager",
        "FullAttentionManager",
        "FullAttentionSpec",
        "SlidingWindowManager",
        "SlidingWindowSpec",
    }
)
_FP8 = ("fp8", "fp8_e4m3")


@dataclass(frozen=True)
class Place:
    """Where a layer's K and V are in the pool."""

    group: int
    layer: int
    #: In an fp8 pool: the layer's own scales of K and V.
    scales: tuple[float, float] | None = None
    #: Those over the pool's, which are of the first layer in this place.
    key_ratio: float = 1
    value_ratio: float = 1


@dataclass(frozen=True)
class Layout:
    groups: list[attnd.LayerGroup]
    dtype: Any
    places: dict[str, Place]


def scales_of(layer: Any) -> tuple[float, float]:
    return layer._k_scale_float, layer._v_scale_float


def lay_out(config: Any, layers: Mapping[str, Any], model_dtype: Any) -> Layout:
    """Takes vLLM's `KVCacheConfig`, and the layers that have attnd's back end."""
    fp8 = _is_fp8(layers, model_dtype)
    groups: dict[tuple[int, ...], attnd.LayerGroup] = {}
    firsts: dict[tuple[tuple[int, ...], int], Place] = {}
    places: dict[str, Place] = {}
    for theirs in config.kv_cache_groups:
        taken: Counter[tuple[int, ...]] = Counter()
        for name, spec in _specs(theirs, layers):
            shape = spec.num_kv_heads, spec.head_size, spec.head_size_v, spec.block_size
            group = groups.setdefault(shape, _group(spec, config.num_blocks))
            scales = scales_of(layers[name]) if fp8 else None
            if (key := (shape, taken[shape])) not in firsts:
                group.layers.append(len(firsts))
                firsts[key] = Place(list(groups).index(shape), len(firsts), scales)
                if scales:
                    group.key_scales.extend([scales[0]] * spec.num_kv_heads)
                    group.value_scales.extend([scales[1]] * spec.num_kv_heads)
            taken[shape] += 1
            first = firsts[key]
            ratios = [a / b for a, b in zip(scales or (), first.scales or (), strict=True)]
            places[name] = Place(first.group, first.layer, scales, *ratios)
    return Layout(list(groups.values()), "fp8" if fp8 else model_dtype, places)


def overhead(layers: Mapping[str, Any]) -> int:
    """With the hybrid manager, a pool is at most this many times the size that vLLM counts.

    vLLM lays groups of different shapes over one another, which a pool cannot.
    """
    kinds = {(x.sliding_window, getattr(x, "attention_chunk_size", None)) for x in layers.values()}
    shapes = {(x.num_kv_heads, x.head_size, x.head_size_v) for x in layers.values()}
    return len(shapes) if len(kinds) > 1 else 1


def _specs(group: Any, layers: Mapping[str, Any]) -> Iterator[tuple[str, Any]]:
    holder = getattr(group, "kv_cache_spec", group)  # Before vLLM 0.35, a group has one spec.
    managers = [group.manager_cls] if hasattr(group, "manager_cls") else []
    for name in group.layer_names:
        spec = holder.kv_cache_specs[name] if hasattr(holder, "kv_cache_specs") else holder
        for kind in (type(spec), *managers):
            if name not in layers or kind.__name__ not in _PLAIN_KINDS:
                raise attnd.Unsupported(
                    f"{name} keeps a cache that attnd cannot hold: {kind.__name__}"
                )
        yield name, spec


def _is_fp8(layers: Mapping[str, Any], model_dtype: Any) -> bool:
    """Each layer has its own cache type, which may not be the engine's."""
    plain = str(model_dtype).removeprefix("torch.")
    kinds = {layer.impl.kv_cache_dtype for layer in layers.values()}
    if others := kinds - {"auto", plain, *_FP8}:
        raise attnd.Unsupported(
            f"kv_cache_dtype is {min(others)}, but attnd has fp8 (e4m3) and the model's {plain}"
        )
    if len({kind in _FP8 for kind in kinds}) > 1:
        raise attnd.Unsupported(
            f"the layers have the cache types {' and '.join(sorted(kinds))}, as with "
            "kv_cache_dtype_skip_layers or sliding_window_cache_dtype, but a pool has one type"
        )
    return not kinds.isdisjoint(_FP8)


def _group(spec: Any, pages: int) -> attnd.LayerGroup:
    return attnd.LayerGroup(
        kv_heads=spec.num_kv_heads,
        key_dim=spec.head_size,
        value_dim=spec.head_size_v,
        page_size=spec.block_size,
        pages=pages,
    )

"""Lays vLLM's groups of layers out in a pool. It needs no vLLM.

vLLM gives a block to one of its groups at a time. So the n-th layers of all groups share one layer
of the pool, and a block that leaves a window can serve full attention next.
"""

from collections import Counter
from collections.abc import Container, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import attnd
from attnd.torch._engines import calibrated, token_bytes
from attnd.v1 import attnd_pb2 as pb

#: For each of vLLM's groups, the spec of each of its layers.
Specs = list[dict[str, Any]]

_LATENT_KINDS = frozenset({"MLAAttentionSpec", "SlidingWindowMLASpec"})
# Their subclasses keep more than each token's K and V, or follow other rules. From vLLM 0.35, the
# rules are a manager's.
_PLAIN_KINDS = _LATENT_KINDS | {
    "AttentionSpec",
    "ChunkedLocalAttentionManager",
    "ChunkedLocalAttentionSpec",
    "DFlashSlidingWindowManager",
    "FullAttentionManager",
    "FullAttentionSpec",
    "SlidingWindowManager",
    "SlidingWindowSpec",
}
_SCALED_BY_CHECKPOINT = ("fp8", "fp8_e4m3")
MLA_RECORD = "fp8_ds_mla"
QUANTIZED_TYPES = {
    **dict.fromkeys((*_SCALED_BY_CHECKPOINT, "fp8_per_token_head", MLA_RECORD), pb.DATA_TYPE_FP8),
    "int8_per_token_head": pb.DATA_TYPE_INT8,
}


@dataclass(frozen=True)
class Place:
    """Where a layer's K and V are in the pool."""

    group: int
    layer: int
    #: In a group with fixed scales: the layer's own scales of K and V.
    scales: tuple[float, float] | None = None
    #: Those over the pool's, which are of the first layer in this place.
    key_ratio: float = 1
    value_ratio: float = 1


@dataclass(frozen=True)
class Layout:
    groups: list[attnd.LayerGroup]
    places: dict[str, Place]
    #: What the pool has for each of vLLM's blocks.
    block_bytes: int


def is_state(spec: Any) -> bool:
    """Whether it is a recurrent layer's, which stays in vLLM's memory."""
    return any(kind.__name__ == "MambaSpec" for kind in type(spec).__mro__)


def specs_in(groups: Iterable[Any], names: Container[str]) -> Specs:
    """Of the layers with these names. It refuses a cache that is neither a state nor plain."""
    specs: Specs = []
    for group in groups:
        holder = getattr(group, "kv_cache_spec", group)  # Before vLLM 0.35, a group has one spec.
        managers = [group.manager_cls] if hasattr(group, "manager_cls") else []
        specs.append({})
        for name in filter(names.__contains__, group.layer_names):
            spec = holder.kv_cache_specs[name] if hasattr(holder, "kv_cache_specs") else holder
            for kind in () if is_state(spec) else (type(spec), *managers):
                if kind.__name__ not in _PLAIN_KINDS:
                    raise attnd.Unsupported(
                        f"{name} keeps a cache that attnd cannot hold: {kind.__name__}"
                    )
            specs[-1][name] = spec
    return specs


def scales_of(layer: Any) -> tuple[float, float]:
    """MLA's values are a part of its keys."""
    is_latent = hasattr(layer, "kv_lora_rank")
    return layer._k_scale_float, layer._k_scale_float if is_latent else layer._v_scale_float


def lay_out(specs: Specs, layers: Mapping[str, Any], model_dtype: Any, pages: int = 1) -> Layout:
    """`layers` are those that have attnd's back end."""
    groups: dict[object, attnd.LayerGroup] = {}
    firsts: dict[object, Place] = {}
    places: dict[str, Place] = {}
    for theirs in specs:
        taken: Counter[object] = Counter()
        for name, spec in theirs.items():
            if is_state(spec):
                continue
            if name not in layers:
                raise attnd.Unsupported(f"{name} has an attention back end of its own")
            cache_type = layers[name].impl.kv_cache_dtype
            scales = scales_of(layers[name]) if cache_type in _SCALED_BY_CHECKPOINT else None
            scales = scales if scales and calibrated(scales) else None
            empty = _group(spec, layers[name], model_dtype, pages)
            kind = empty.SerializeToString(), scales is None
            group = groups.setdefault(kind, empty)
            if (key := (kind, taken[kind])) not in firsts:
                group.layers.append(len(firsts))
                firsts[key] = Place(list(groups).index(kind), len(firsts), scales)
                if scales:
                    group.key_scales.extend([scales[0]] * group.kv_heads)
                    group.value_scales.extend([] if group.v_in_k else [scales[1]] * group.kv_heads)
            taken[kind] += 1
            first = firsts[key]
            ratios = [a / b for a, b in zip(scales or (), first.scales or (), strict=True)]
            places[name] = Place(first.group, first.layer, scales, *ratios)
    if not groups:
        raise attnd.Unsupported("this rank has no attention layer whose cache attnd could hold")
    size = sum(token_bytes(group, model_dtype) * group.page_size for group in groups.values())
    return Layout(list(groups.values()), places, size)


def _group(spec: Any, layer: Any, model_dtype: Any, pages: int) -> attnd.LayerGroup:
    """Each layer has its own cache type, which may not be the engine's."""
    cache_type, plain = layer.impl.kv_cache_dtype, str(model_dtype).removeprefix("torch.")
    if cache_type not in ("auto", plain, *QUANTIZED_TYPES):
        raise attnd.Unsupported(
            f"kv_cache_dtype is {cache_type}, but attnd has {', '.join(QUANTIZED_TYPES)} and the "
            f"model's {plain}"
        )
    is_latent = type(spec).__name__ in _LATENT_KINDS
    group = attnd.LayerGroup(
        kv_heads=spec.num_kv_heads,
        key_dim=spec.head_size,
        value_dim=layer.kv_lora_rank if is_latent else spec.head_size_v,
        v_in_k=is_latent,
        page_size=spec.block_size,
        pages=pages,
        dtype=QUANTIZED_TYPES.get(cache_type),
        mla_record=cache_type == MLA_RECORD,
    )
    if group.mla_record and (is_latent, group.key_dim, group.value_dim) != (True, 576, 512):
        raise attnd.Unsupported(
            f"kv_cache_dtype is {MLA_RECORD}, which needs MLA with a latent of 512 elements and 64 "
            "rotary ones"
        )
    return group

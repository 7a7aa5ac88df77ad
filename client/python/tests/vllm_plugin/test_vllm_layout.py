"""Where vLLM's layers lie in a pool. These need no vLLM."""

from types import SimpleNamespace
from typing import Any

import pytest
import torch

import attnd
from attnd.v1 import attnd_pb2 as pb
from attnd.vllm._layout import Layout, lay_out, specs_in


def layer(
    size: int = 32, dtype: str = "auto", scale: float = 1, spec: str = "AttentionSpec"
) -> Any:
    shape = {"num_kv_heads": 2, "head_size": size, "head_size_v": size, "block_size": 16}
    return SimpleNamespace(
        impl=SimpleNamespace(kv_cache_dtype=dtype),
        spec=type(spec, (SimpleNamespace,), {})(**shape),
        _k_scale_float=scale,
        _v_scale_float=scale,
    )


def laid_out(layers: Any, *groups: str, manager: str = "FullAttentionManager") -> Layout:
    """Each letter of a group names a layer. One that `layers` lacks is in another stage."""
    theirs = [
        SimpleNamespace(
            layer_names=list(names),
            kv_cache_specs={name: each.spec for name, each in layers.items()},
            manager_cls=type(manager, (), {}),
        )
        for names in groups
    ]
    return lay_out(specs_in(theirs, layers), layers, torch.bfloat16, pages=10)


def test_groups_share_the_pools_layers() -> None:
    layout = laid_out({name: layer() for name in "abcde"}, "ab", "cz", "de")
    assert [layout.places[name].layer for name in "abcde"] == [0, 1, 0, 0, 1]
    assert [(list(group.layers), group.pages) for group in layout.groups] == [([0, 1], 10)]
    assert layout.block_bytes == 2 * 16 * 2 * 64 * 2


def test_groups_of_different_shapes_share_nothing() -> None:
    layout = laid_out({"a": layer(), "b": layer(), "c": layer(64), "d": layer(64)}, "ab", "cd")
    assert [(list(g.layers), g.key_dim) for g in layout.groups] == [([0, 1], 32), ([2, 3], 64)]
    assert [layout.places[name].group for name in "abcd"] == [0, 0, 1, 1]
    assert layout.block_bytes == 2 * 16 * 2 * (64 + 128) * 2


def test_each_cache_type_has_a_group() -> None:
    types = ["auto", "bfloat16", "fp8", "fp8_e4m3", "fp8_per_token_head", "int8_per_token_head"]
    layers = {name: layer(dtype=dtype) for name, dtype in zip("abcdef", types, strict=True)}
    layout = laid_out(layers | {"g": layer(dtype="fp8", scale=0.5)}, "abcdefg")
    assert [(len(g.layers), g.dtype, list(g.key_scales)) for g in layout.groups] == [
        (2, 0, []),
        (3, pb.DATA_TYPE_FP8, []),
        (1, pb.DATA_TYPE_INT8, []),
        (1, pb.DATA_TYPE_FP8, [0.5, 0.5]),
    ]
    assert layout.block_bytes == 16 * 2 * (2 * 128 + 4 * (64 + 8) + 64)


def test_recurrent_layers_have_no_place() -> None:
    assert list(laid_out({"a": layer(spec="MambaSpec"), "b": layer()}, "a", "b").places) == ["b"]


@pytest.mark.parametrize(
    ("only", "manager", "words"),
    [
        (layer(dtype="float16"), "FullAttentionManager", "kv_cache_dtype is float16"),
        (layer(dtype="fp8_e5m2"), "FullAttentionManager", "kv_cache_dtype is fp8_e5m2"),
        (layer(dtype="fp8_ds_mla"), "FullAttentionManager", "needs MLA with a latent of 512"),
        (layer(spec="MambaSpec"), "MambaManager", "no attention layer"),
        (layer(spec="CircularBufferSpec"), "FullAttentionManager", "hold: CircularBufferSpec"),
        (layer(), "RSWAManager", "cannot hold: RSWAManager"),
    ],
)
def test_refusals(only: Any, manager: str, words: str) -> None:
    with pytest.raises(attnd.Unsupported, match=words):
        laid_out({"a": only}, "a", manager=manager)

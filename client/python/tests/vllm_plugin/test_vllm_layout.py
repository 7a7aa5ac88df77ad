"""Where vLLM's layers lie in a pool. These need no vLLM."""

from types import SimpleNamespace
from typing import Any

import pytest
import torch

import attnd
from attnd.vllm._layout import lay_out, overhead


def layer(window: int | None = None, size: int = 32, dtype: str = "auto") -> Any:
    shape = {"num_kv_heads": 2, "head_size": size, "head_size_v": size, "block_size": 16}
    impl = SimpleNamespace(kv_cache_dtype=dtype)
    scales = {"_k_scale_float": 1.0, "_v_scale_float": 1.0}
    return SimpleNamespace(impl=impl, sliding_window=window, **shape, **scales)


def config(
    layers: Any, *groups: str, spec: str = "AttentionSpec", manager: str = "FullAttentionManager"
) -> Any:
    """Each letter of a group names a layer."""
    kind = type(spec, (SimpleNamespace,), {})
    theirs = [
        SimpleNamespace(
            layer_names=list(names),
            kv_cache_specs={name: kind(**vars(layers[name])) for name in names},
            manager_cls=type(manager, (), {}),
        )
        for names in groups
    ]
    return SimpleNamespace(kv_cache_groups=theirs, num_blocks=10)


def test_groups_share_the_pools_layers() -> None:
    layers = {name: layer(8) for name in "abc"} | {name: layer() for name in "de"}
    layout = lay_out(config(layers, "ab", "c", "de"), layers, torch.float32)
    assert [layout.places[name].layer for name in "abcde"] == [0, 1, 0, 0, 1]
    assert [(list(group.layers), group.pages) for group in layout.groups] == [([0, 1], 10)]
    assert overhead(layers) == 1


def test_groups_of_different_shapes_share_nothing() -> None:
    layers = {"a": layer(8), "b": layer(8), "c": layer(size=64), "d": layer(size=64)}
    layout = lay_out(config(layers, "ab", "cd"), layers, torch.float32)
    assert [(list(g.layers), g.key_dim) for g in layout.groups] == [([0, 1], 32), ([2, 3], 64)]
    assert [layout.places[name].group for name in "abcd"] == [0, 0, 1, 1]
    assert overhead(layers) == 2
    assert overhead({"a": layer(), "b": layer(size=64)}) == 1  # vLLM makes these one group.


@pytest.mark.parametrize(
    ("types", "expected"), [(("auto", "bfloat16"), torch.bfloat16), (("fp8", "fp8_e4m3"), "fp8")]
)
def test_layers_may_name_one_type_differently(types: tuple[str, str], expected: Any) -> None:
    layers = {name: layer(dtype=dtype) for name, dtype in zip("ab", types, strict=True)}
    assert lay_out(config(layers, "ab"), layers, torch.bfloat16).dtype == expected


@pytest.mark.parametrize(
    ("dtype", "kinds", "words"),
    [
        ("fp8", {}, "types auto and fp8"),
        ("float16", {}, "kv_cache_dtype is float16"),
        ("int8_per_token_head", {}, "kv_cache_dtype is int8_per_token_head"),
        ("auto", {"spec": "MambaSpec"}, "cannot hold: MambaSpec"),
        ("auto", {"manager": "RSWAManager"}, "cannot hold: RSWAManager"),
    ],
)
def test_refusals(dtype: str, kinds: dict[str, str], words: str) -> None:
    layers = {"a": layer(), "b": layer(dtype=dtype)}
    with pytest.raises(attnd.Unsupported, match=words):
        lay_out(config(layers, "ab", **kinds), layers, torch.bfloat16)

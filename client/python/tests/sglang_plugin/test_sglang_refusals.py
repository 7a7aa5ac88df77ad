"""What the plugin chooses and refuses when SGLang starts."""

import importlib.util
from types import SimpleNamespace
from typing import Any

import pytest

if not importlib.util.find_spec("sglang"):
    pytest.skip("there is no SGLang", allow_module_level=True)

from sglang_parts import attention, local_pool  # isort: skip

import sglang
import torch
from models import tiny
from sglang.srt.arg_groups.model_override_base import resolving_view
from sglang.srt.layers.radix_attention import AttentionType
from sglang.srt.mem_cache.kv_cache_configurator import KVCacheConfigurator
from sglang.srt.server_args import ServerArgs

import attnd
from attnd.sglang import _models, _settings


@pytest.fixture(scope="module")
def resolve(tmp_path_factory: pytest.TempPathFactory) -> Any:
    tiny("llama").config.save_pretrained(folder := tmp_path_factory.mktemp("model"))
    architecture = '{"architectures": ["LlamaForCausalLM"]}'

    def resolve(**given: Any) -> Any:
        arguments = ServerArgs(
            model_path=str(folder), device="cpu", json_model_override_args=architecture, **given
        )
        arguments.resolve_once()
        return arguments

    return resolve


def test_the_defaults(resolve: Any) -> None:
    view = resolving_view(resolve())
    assert (view.attention_backend, view.page_size) == ("attnd", 16)
    assert view.cuda_graph_config.decode.backend == "full"
    assert view.cuda_graph_config.prefill.backend == "disabled"
    assert not view.disable_radix_cache
    assert resolving_view(resolve(page_size=64)).page_size == 64


def test_every_checked_setting_exists() -> None:
    defaults = ServerArgs(model_path="none")
    assert [name for name in _settings._ALLOWED if not hasattr(defaults, name)] == []


@pytest.mark.parametrize(
    ("given", "named"),
    [
        ({"attention_backend": "triton"}, "--attention-backend triton"),
        ({"disaggregation_mode": "decode"}, "--disaggregation-mode decode"),
        ({"speculative_algorithm": "NGRAM"}, "--speculative-algorithm NGRAM"),
        ({"kv_cache_dtype": "fp8_e5m2"}, "--kv-cache-dtype fp8_e5m2"),
        ({"enable_hierarchical_cache": True, "dcp_size": 2}, "hierarchical-cache, --dcp-size 2"),
        ({"cuda_graph_config": {"prefill": {"backend": "full"}}}, "backend-prefill full"),
    ],
)
def test_settings(resolve: Any, given: Any, named: str) -> None:
    with pytest.raises(attnd.Unsupported, match=f"cannot honour .*{named}$"):
        resolve(**given)


@pytest.mark.parametrize("name", _settings._REFUSED_VARIABLES)
def test_variables(resolve: Any, name: str, monkeypatch: pytest.MonkeyPatch) -> None:
    monkeypatch.setenv(name, "1")
    with pytest.raises(attnd.Unsupported, match=name):
        resolve()


def test_another_release(
    resolve: Any, monkeypatch: pytest.MonkeyPatch, caplog: pytest.LogCaptureFixture
) -> None:
    resolve()
    assert "was checked with" not in caplog.text
    monkeypatch.setattr(sglang, "__version__", "1.0.2")
    resolve()
    assert "was checked with SGLang 1.0.1, not 1.0.2" in caplog.text


@pytest.mark.parametrize(
    ("changes", "layers", "named"),
    [
        ({"use_mla_backend": True}, [{}], "MLA"),
        ({"mambaish_config": object()}, [{}], "Mamba"),
        ({}, [], "no RadixAttention"),
        ({}, [{"attn_type": AttentionType.ENCODER_ONLY}], "ENCODER_ONLY"),
        ({}, [{}, {"layer_id": 1, "is_cross_attention": True}], "is_cross_attention.*layer 1"),
        ({}, [{"use_irope": True}], "use_irope"),
        ({}, [{}, {}], "share K and V"),
        ({}, [{}, {"layer_id": 1, "kv_heads": 1}], "differ in their KV heads"),
    ],
)
def test_models(resolve: Any, changes: Any, layers: Any, named: str) -> None:
    plain = {"use_mla_backend": False, "mambaish_config": None, "is_hybrid_swa": False}
    configurator = SimpleNamespace(
        server_args=resolve(),
        model=torch.nn.ModuleList(attention(**layer) for layer in layers),
        model_config=SimpleNamespace(is_encoder_decoder=False, is_multimodal=False),
        **plain | changes,
    )
    with pytest.raises(attnd.Unsupported, match=named):
        KVCacheConfigurator.configure(configurator, pre_model_load_memory=0)


def test_pools() -> None:
    with pytest.raises(attnd.Unsupported, match="model's SimpleNamespace"):
        _models.check_pool(SimpleNamespace(), torch.float16)
    with pytest.raises(attnd.Unsupported, match=r"torch\.bfloat16 in a model of torch\.float16"):
        _models.check_pool(local_pool(torch.bfloat16), torch.float16)

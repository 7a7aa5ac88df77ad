"""Tiny random-weight MLA models with their up-projections on attnd, against their local runs."""

import sys
from collections.abc import Iterator
from typing import Any

import pytest
import torch
import transformers
from architectures import build, shrunk_config
from models import WINDOW, assert_logits_close, assert_same, generate, left_padded
from servers import Server, serve

import attnd
from attnd.transformers import CACHE_ARGUMENT, attach

PROMPTS = left_padded(3 * WINDOW + 1, WINDOW + 3, 2)
PROMPT = left_padded(2 * WINDOW + 3)
IDS = PROMPT["input_ids"]
YARN = {
    "rope_type": "yarn",
    "rope_theta": 100.0,
    "factor": 4.0,
    "original_max_position_embeddings": 30,
    "mscale": 2.0,
    "mscale_all_dim": 1.0,
}
FORMS: dict[str, tuple[str, dict[str, Any]]] = {
    "interleaved": ("deepseek_v3", {"rope_interleave": True, "attention_bias": True}),
    "halves": ("deepseek_v3", {"rope_interleave": False}),
    "no query latent": ("deepseek_v3", {"q_lora_rank": None, "attention_bias": True}),
    "yarn": ("deepseek_v3", {"rope_parameters": YARN, "max_position_embeddings": 120}),
    **{name: (name, {}) for name in ("deepseek_v2", "glm4_moe_lite", "minicpm3", "youtu")},
}


@pytest.fixture(autouse=True)
def default_server(server: Server, monkeypatch: pytest.MonkeyPatch) -> Iterator[None]:
    monkeypatch.setenv("ATTND_SERVER", server.address)
    with torch.no_grad():
        yield


def latent_model(kind: str = "deepseek_v3", **changes: Any) -> Any:
    config = shrunk_config(kind)
    for name, value in changes.items():
        setattr(config, name, value)
    model = build(kind, config, "eager")
    for name, parameter in model.named_parameters():
        if "self_attn" in name and parameter.dim() == 1:
            torch.nn.init.normal_(parameter)  # At their zeros and ones, losing them would not show.
    return model


@pytest.mark.parametrize("form", FORMS)
def test_matches_with_only_hidden_states_sent(server: Server, form: str) -> None:
    kind, changes = FORMS[form]
    model = latent_model(kind, **changes)
    expected = generate(model, PROMPTS, 6, pad_token_id=0, num_beams=2)
    with attach(model, fused=True) as remote:
        uploads = server.metric("attnd_calls_total", "BeginUpload")
        assert_same(generate(model, PROMPTS, 6, pad_token_id=0, num_beams=2), expected)
        assert server.metric("attnd_calls_total", "BeginUpload") == uploads + 1  # The rotary table.
        assert remote.pool is not None
        assert [(g.key_dim, g.value_dim, g.v_in_k) for g in remote.pool.spec.groups] == [
            (40, 32, True)
        ]


@pytest.mark.parametrize("kind", ["deepseek_v2", "deepseek_v3"])
def test_goes_on_from_local_latents_with_no_local_weights(kind: str) -> None:
    model = latent_model(kind)
    expected = generate(model, PROMPT, 3, pad_token_id=0)
    local = model(IDS[:, :-1])[CACHE_ARGUMENT]
    with attach(model, fused=True, drop_weights=True) as remote:
        assert not any("self_attn" in name for name, _ in model.named_parameters())
        (cache := remote.new_cache()).extend((layer.keys, layer.values) for layer in local.layers)
        assert_same(generate(model, PROMPT, 3, pad_token_id=0, **{CACHE_ARGUMENT: cache}), expected)


def test_bf16_is_as_near_to_f32_as_the_local_run() -> None:
    model = latent_model(first_k_dense_replace=4).bfloat16()
    local = model(IDS).logits
    with attach(model, fused=True):
        fused = model(IDS).logits
    exact = model.float()(IDS).logits
    assert (fused - exact).norm() < 2 * (local - exact).norm()


def test_follows_its_weights_and_configuration(monkeypatch: pytest.MonkeyPatch) -> None:
    def change(model: Any) -> None:
        model.model.layers[1].self_attn.kv_b_proj.weight.data *= 2
        model.model.layers[2].self_attn.scaling *= 2
        model.config.rope_interleave = False

    model, twin = latent_model(), latent_model()
    change(twin)
    with attach(model, fused=True):
        model(IDS)
        change(model)
        assert_logits_close(model(IDS).logits, twin(IDS).logits)
        source = sys.modules[type(model).__module__]
        monkeypatch.setattr(source, "apply_rotary_pos_emb", lambda q, k, *_: (q, k))
        with pytest.raises(attnd.Unsupported, match="its rotary embedding differs"):
            model(IDS)


def test_refuses_layers_that_compute_something_else(server: Server) -> None:
    def changed(name: str, change: Any) -> Any:
        model = latent_model()
        attention = model.model.layers[0].self_attn
        setattr(attention, name, change(getattr(attention, name)))
        return model

    def biased(linear: Any) -> Any:
        return torch.nn.Linear(linear.in_features, linear.out_features)

    mistral = transformers.Mistral4ForCausalLM._from_config(
        shrunk_config("mistral4"), attn_implementation="eager"
    )
    cases = [
        (latent_model("deepseek_v32"), "has indexer, which a fused layer lacks"),
        (mistral, "its queries differ"),  # It scales those of far positions.
        (changed("kv_b_proj", biased), "kv_b_proj has a bias"),
        (changed("kv_a_layernorm", lambda _: torch.nn.LayerNorm(32, 1e-6)), "its keys differ"),
        (changed("q_a_layernorm", lambda norm: type(norm)(32, 0.1)), "norms of two epsilons"),
        (changed("o_proj", torch.nn.Sequential), "o_proj has type Sequential"),
        (changed("is_causal", lambda _: False), "not plain and causal"),
    ]
    uploads = server.metric("attnd_calls_total", "BeginUpload")
    for model, words in cases:
        with pytest.raises(attnd.Unsupported, match=words):
            attach(model, fused=True)
        assert model.config._attn_implementation == "eager"
        assert "forward" not in vars(model.model.layers[0].self_attn)
    assert server.metric("attnd_calls_total", "BeginUpload") == uploads


@pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no GPU")
@pytest.mark.parametrize("form", ["interleaved", "no query latent", "deepseek_v2"])
def test_on_cuda(form: str) -> None:
    kind, changes = FORMS[form]
    model = latent_model(kind, **changes).cuda()
    inputs = {key: tensor.cuda() for key, tensor in PROMPTS.items()}
    expected = generate(model, inputs, 6, pad_token_id=0)
    with serve(device="cuda:0", regions=None) as server, attach(model, server.address, fused=True):
        assert_same(generate(model, inputs, 6, pad_token_id=0), expected)
        assert server.metric("attnd_channel_steps_total", '"committed",transport="memory"') >= 5

"""Tiny random-weight models whose whole attention layers are on attnd, against their local runs."""

from typing import Any

import pytest
import torch
import transformers
from models import WINDOW, assert_logits_close, assert_same, generate, left_padded, tiny
from servers import Server, eventually, serve

import attnd
from attnd.transformers import attach

PROMPTS = left_padded(3 * WINDOW + 1, WINDOW + 3, 2)
IDS = left_padded(2 * WINDOW + 3)["input_ids"]
SCALED = {"factor": 4.0, "rope_theta": 100.0, "original_max_position_embeddings": 30}
ROPES: dict[str, dict[str, Any]] = {
    "linear": {"factor": 4.0, "rope_theta": 100.0},
    "llama3": SCALED | {"low_freq_factor": 1.0, "high_freq_factor": 4.0},
    "yarn": SCALED,
    "longrope": SCALED | {"short_factor": [1.0] * 8, "long_factor": [3.0] * 8},
}


def assert_generates_the_same(model: Any, server: Any, **options: Any) -> None:
    expected = generate(model, PROMPTS, 12, **options)
    with attach(model, server, fused=True):
        assert_same(generate(model, PROMPTS, 12, **options), expected)


@pytest.mark.parametrize("kind", ["llama", "mistral", "mixtral", "qwen2", "qwen3", "qwen3_moe"])
def test_beam_search_on_a_padded_batch(client: attnd.Client, kind: str) -> None:
    assert_generates_the_same(tiny(kind), client, num_beams=2)


@pytest.mark.parametrize(
    "options", [{"use_cache": False}, {"prefill_chunk_size": 6}], ids=lambda o: next(iter(o))
)
def test_other_ways_to_generate(server: Server, options: dict[str, Any]) -> None:
    assert_generates_the_same(tiny("llama", attention_bias=True), server.address, **options)


@pytest.mark.parametrize("kind", ROPES)
def test_scaled_rope(server: Server, kind: str) -> None:
    rope = ROPES[kind] | {"rope_type": kind}
    model = tiny("llama", rope_parameters=rope, max_position_embeddings=120)
    assert_generates_the_same(model, server.address)


def test_forward_with_right_padding_packing_and_far_positions(server: Server) -> None:
    ids = PROMPTS["input_ids"].flip(1)

    def outputs() -> list[torch.Tensor]:
        return [
            model(ids, PROMPTS["attention_mask"].flip(1)).logits,
            model(ids, position_ids=torch.arange(25)[None] % 10, use_cache=False).logits,
            model(ids, position_ids=torch.arange(25)[None] + 5000).logits,
            model.model(ids).last_hidden_state,
        ]

    model = tiny("qwen3")
    expected = outputs()
    with attach(model, server.address, fused=True):
        for ours, theirs in zip(outputs(), expected, strict=True):
            assert_logits_close(ours, theirs)
    assert torch.equal(outputs()[0], expected[0])


def test_a_layer_is_one_round_trip_of_hidden_states(server: Server) -> None:
    model = tiny("llama")
    with attnd.Client(server.address, regions=False) as client, attach(model, client, fused=True):
        cache = model(IDS[:, :1]).past_key_values
        for tokens in (18, 1):
            calls, received = server.calls(), server.received("Step")
            model(IDS[:, :tokens], past_key_values=cache)
            assert server.calls() - calls == 1 + 4  # The step's beginning, and its layers.
            hidden = 4 * tokens * 64 * 4  # Layers, tokens, the model's width, and f32.
            assert hidden < server.received("Step") - received < hidden + 700


@torch.no_grad()
def test_a_prompt_larger_than_a_message(small_client: attnd.Client) -> None:
    model = tiny("llama", hidden_size=512, num_hidden_layers=2, initializer_range=0.05)
    inputs = left_padded(600, 20)
    real = inputs["attention_mask"].bool()
    expected = model(**inputs).logits[real]
    with attach(model, small_client, fused=True):
        assert_logits_close(model(**inputs).logits[real], expected)


def test_a_restarted_server_gets_the_weights_unless_they_were_dropped(own_server: Server) -> None:
    kept, dropped = tiny("qwen3"), tiny("qwen3")
    expected = kept(IDS).logits
    with (
        attach(kept, own_server.address, fused=True),
        attach(dropped, own_server.address, fused=True, drop_weights=True),
    ):
        assert not any("self_attn" in name for name, _ in dropped.named_parameters())
        for model in (kept, dropped):
            assert_logits_close(model(IDS).logits, expected)
        own_server.kill()
        own_server.start()
        assert_logits_close(kept(IDS).logits, expected)
        with pytest.raises(attnd.CacheLost, match="load the model again"):
            dropped(IDS)
    eventually(lambda: own_server.metric("attnd_weights") == 0)
    with pytest.raises(attnd.FailedPrecondition, match="load the model again"):
        dropped(IDS)


def test_a_model_that_does_not_fit_is_left_as_it_was() -> None:
    model = tiny("llama", hidden_size=512)
    expected = model(IDS).logits
    with serve("--max-weight-bytes", "1MiB") as server, attnd.Client(server.address) as client:
        with pytest.raises(attnd.ResourceExhausted, match="max-weight-bytes"):
            attach(model, client, fused=True, drop_weights=True)
        assert server.metric("attnd_weights") == 0
    assert torch.equal(model(IDS).logits, expected)


def test_refuses_models_that_it_would_not_reproduce(server: Server) -> None:
    gpt2 = transformers.GPT2LMHeadModel(transformers.GPT2Config(n_layer=1, n_embd=12, n_head=1))
    adapted, hooked = tiny("llama"), tiny("llama")
    attention = adapted.model.layers[2].self_attn
    attention.v_proj = torch.nn.Sequential(attention.v_proj)
    hooked.model.layers[1].self_attn.q_proj.register_forward_hook(lambda *_: None)
    cases = [
        (gpt2, "GPT2Model modules, but fused layers need the attention of Llama, .*without fused"),
        (tiny("gemma2"), "Gemma2Attention"),
        (tiny("olmo2"), "Olmo2Attention"),  # Its q_norm is over all heads.
        (adapted, "layers.2.self_attn.v_proj has type Sequential"),
        (hooked, "layers.1.self_attn.q_proj has hooks"),
    ]
    uploads = server.metric("attnd_calls_total", "BeginUpload")
    for model, words in cases:
        with pytest.raises(attnd.Unsupported, match=words):
            attach(model, server.address, fused=True)
        assert model.config._attn_implementation != "attnd"
    assert server.metric("attnd_calls_total", "BeginUpload") == uploads


def test_refuses_what_would_go_wrong_silently(server: Server) -> None:
    rope = {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 100.0}
    model = tiny("llama", attention_dropout=0.1, rope_parameters=rope, max_position_embeddings=20)
    expected = model(IDS).logits
    with attach(model, server.address, fused=True):
        assert_logits_close(model(IDS).logits, expected)
        with pytest.raises(attnd.Unsupported, match="dynamic rope"):
            model(**PROMPTS)
        with pytest.raises(attnd.Unsupported, match="DynamicCache"):
            model(IDS, past_key_values=transformers.DynamicCache(config=model.config))
        with pytest.raises(attnd.Unsupported, match="gradients"):
            model(IDS).logits.sum().backward()
        with pytest.raises(attnd.Unsupported, match="dropout"):
            model.train()(IDS)

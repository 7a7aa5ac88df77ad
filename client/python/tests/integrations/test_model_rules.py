"""Each rule that a model states, and each setting of `attach`, is honoured or refused."""

from collections.abc import Iterator
from typing import Any

import pytest
import torch
import transformers
from architectures import NAMES, build, shrunk_config
from models import WINDOW, assert_logits_close, assert_same, generate, left_padded, tiny
from servers import Server
from sweep import check
from tensors import Doubled

import attnd
from attnd.transformers import attach

PROMPTS = left_padded(3 * WINDOW + 1, WINDOW + 3, 2)
IDS = left_padded(2 * WINDOW + 3)["input_ids"]
BOTH = pytest.mark.parametrize("fused", [False, True])

# A sample of the sweep: what `attach` and attn_implementation="attnd" must refuse, if anything.
SAMPLE = {
    "bloom": ("AttentionInterface", "AttentionInterface"),
    "deepseek_v3": (None, None),
    "doge": ("changes K or V", None),  # Its mask is a bias that depends on V.
    "gemma3n_text": (None, None),  # Layers share K and V.
    "gemma4_text": (None, None),
    "git": ("AttentionInterface", "AttentionInterface"),
    "got_ocr2": (None, None),  # Only its decoder can be switched.
    "gpt2": (None, None),
    "inkling_text": (None, None),  # It has a bias, and convolutions beside K and V.
    "jetmoe": (None, None),  # It repeats the cached heads.
    "mamba": ("keeps K and V", "AttentionInterface"),
    "mllama": (None, None),  # Its last layer is skipped.
    "moshi": (None, None),  # Only its cache knows its window.
    "recurrent_gemma": (None, None),  # Its states are in its modules.
}
# Only in newer versions: a latent that is too wide, and sinks for each token.
SAMPLE |= {name: (None, None) for name in ("dots3_note_text", "inkling2_text") if name in NAMES}


@pytest.fixture(autouse=True)
def default_server(server: Server, monkeypatch: pytest.MonkeyPatch) -> Iterator[None]:
    monkeypatch.setenv("ATTND_SERVER", server.address)
    with torch.no_grad():
        yield


@pytest.mark.parametrize("name", SAMPLE)
def test_a_sample_of_architectures(server: Server, name: str) -> None:
    for outcome, refusal in zip(check(name, server).values(), SAMPLE[name], strict=True):
        assert outcome.verdict == ("refused" if refusal else "matches"), outcome.detail
        assert (refusal or "") in outcome.detail


def test_paligemma_with_an_image() -> None:
    """Its mask passes through two models, and shows the image and the prompt both ways."""
    vision = {"model_type": "siglip_vision_model", "image_size": 8, "patch_size": 4}
    vision |= {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1}
    config = transformers.AutoConfig.for_model(
        "paligemma",
        text_config=shrunk_config("gemma"),
        vision_config=vision | {"num_attention_heads": 2, "projection_dim": 64},
        image_token_index=150,
        projection_dim=64,
        attn_implementation="eager",
    )
    torch.manual_seed(0)
    model: Any = transformers.AutoModelForImageTextToText.from_config(config).eval()
    ids = torch.cat([torch.full((1, 4), 150), IDS], dim=1)
    inputs = {"input_ids": ids, "token_type_ids": 0 * ids, "pixel_values": torch.randn(1, 3, 8, 8)}
    expected = generate(model, inputs, 4)
    with attach(model) as remote:
        assert_same(generate(model, inputs, 4), expected)
        assert remote.pool is not None


def test_a_model_that_ignores_the_implementation_cannot_be_switched() -> None:
    model = build("bloom", shrunk_config("bloom"), "eager")
    with pytest.raises(attnd.Unsupported, match="AttentionInterface"):
        model.set_attn_implementation("attnd")


@BOTH
@pytest.mark.parametrize(
    "argument",
    [
        {"invented_rule": torch.ones(1)},
        {"output_attentions": True},
        {"cu_seq_lens_q": torch.tensor([0, 9, 19])},
    ],
    ids=lambda argument: next(iter(argument)),
)
def test_refuses_arguments_that_it_does_not_know(argument: dict[str, Any], fused: bool) -> None:
    model = tiny("llama")
    expected = model(IDS).logits
    with attach(model, fused=fused):
        harmless = {"token_type_ids": 0 * IDS, "output_hidden_states": True, "labels": IDS}
        assert_logits_close(model(IDS, **harmless).logits, expected)
        with pytest.raises(attnd.Unsupported, match=next(iter(argument))):
            model(IDS, **argument)


@BOTH
def test_a_window_that_only_the_cache_has(fused: bool) -> None:
    model = tiny("llama", sliding_window=WINDOW)
    expected = generate(model, PROMPTS, 4, prefill_chunk_size=10)
    with attach(model, fused=fused):
        assert_same(generate(model, PROMPTS, 4, prefill_chunk_size=10), expected)
    refusal = pytest.raises(attnd.Unsupported, match="without window_tokens")
    with attach(model, fused=fused, window_tokens=256), refusal:
        model(IDS)


@BOTH
def test_a_mask_that_the_model_changes(fused: bool) -> None:
    def hide_a_key(_: object, args: Any, kwargs: dict[str, Any]) -> None:
        kwargs["attention_mask"][..., 3] = -torch.inf

    model = tiny("llama")
    model.model.layers[1].register_forward_pre_hook(hide_a_key, with_kwargs=True)
    inputs = {"input_ids": IDS}
    expected = generate(model, inputs, 4)
    with attach(model, fused=fused):
        assert_same(generate(model, inputs, 4), expected)


@pytest.mark.parametrize("heads", [1, 4])
def test_a_mask_that_adds_a_bias(heads: int) -> None:
    model, tokens = tiny("llama"), IDS.shape[1]
    mask = torch.randn(1, heads, tokens, tokens) + torch.full((tokens, tokens), -torch.inf).triu(1)
    expected = model(IDS, mask).logits
    with attach(model):
        assert_logits_close(model(IDS, mask, use_cache=False).logits, expected)
        assert_logits_close(model(IDS, mask).logits, expected)
    with attach(model, fused=True), pytest.raises(attnd.Unsupported, match="adds a bias"):
        model(IDS, mask)


def test_a_row_of_the_lowest_value_hides_nothing() -> None:
    model, tokens = tiny("llama"), IDS.shape[1]
    mask = torch.full((1, 1, tokens, tokens), torch.finfo(torch.float32).min).triu(1)
    mask[:, :, 5] = mask.min()
    expected = model(IDS, mask).logits
    with attach(model):
        assert_logits_close(model(IDS, mask, use_cache=False).logits, expected)
        with pytest.raises(attnd.Unsupported, match="finite value"):
            model(IDS, mask)


@BOTH
def test_left_padding_gets_the_logits_of_sdpa(fused: bool) -> None:
    model = tiny("llama", attention_bias=True)
    model.set_attn_implementation("sdpa")
    expected = model(**PROMPTS).logits
    with attach(model, fused=fused):
        assert_logits_close(model(**PROMPTS).logits, expected)


@BOTH
def test_refuses_tensor_subclasses(fused: bool) -> None:
    model = tiny("llama")
    mask = torch.ones(1, 1, 19, 19).bool().tril()
    with attach(model, fused=fused):
        with pytest.raises(attnd.Unsupported, match="mask is a Doubled"):
            model(IDS, mask.as_subclass(Doubled))
        with pytest.raises(attnd.Unsupported, match="is a Doubled"):
            model(inputs_embeds=torch.ones(1, 3, 64).as_subclass(Doubled))


@pytest.mark.parametrize("way", ["attached", "fused", "no cache"])
def test_autocast(way: str) -> None:
    def logits() -> torch.Tensor:
        output = model(IDS[:, :-1], use_cache=way != "no cache")
        if way == "no cache":
            return torch.as_tensor(output.logits)
        last = model(IDS[:, -1:], past_key_values=output.past_key_values)
        return torch.cat([output.logits, last.logits], dim=1)

    model = tiny("llama", initializer_range=0.05)
    model.set_attn_implementation("sdpa")
    exact = logits()
    with torch.autocast("cpu", torch.bfloat16):
        local = logits()
    with attach(model, fused=way == "fused"):
        with torch.autocast("cpu", torch.bfloat16):
            remote = logits()
        assert_logits_close(logits(), exact)
    assert remote.dtype == local.dtype == torch.bfloat16
    assert (remote - exact).norm() <= 2 * (local - exact).norm()


@pytest.mark.parametrize(
    ("setting", "words"),
    [
        ({"cache_dtype": "int4"}, "cache_dtype is 'int4'"),
        ({"cache_dtype": torch.int8}, "cache_dtype is torch.int8"),
        ({"device": "cuda:7"}, "device is 'cuda:7'"),
        ({"range_tokens": 64}, "needs shard='keys'"),
        ({"window_tokens": 0}, "at least 1"),
    ],
)
def test_refuses_settings_that_it_would_not_apply(setting: dict[str, Any], words: str) -> None:
    model = tiny("llama")
    with pytest.raises(attnd.Error, match=words):
        attach(model, **setting)
    assert model.config._attn_implementation == "eager"


def test_the_cache_of_a_closed_attachment_makes_no_pool() -> None:
    model = tiny("llama")
    with attnd.Client() as client:
        with attach(model, client) as remote:
            cache = remote.new_cache()
        with attach(model, client), pytest.raises(attnd.FailedPrecondition, match="is closed"):
            model(IDS, past_key_values=cache)


def test_calls_without_a_cache_go_to_the_attached_server(
    server: Server, own_server: Server
) -> None:
    """Here they come from an encoder that runs inside the model, and from a layer added later."""

    def encode(_: object, args: Any) -> None:
        model.encoder(IDS, use_cache=False)

    model = tiny("llama")
    model.encoder = tiny("llama").model
    model.encoder.set_attn_implementation("attnd")
    model.lm_head.register_forward_pre_hook(encode)
    calls = server.metric("attnd_calls_total", "Attend")
    with attach(model, own_server.address):
        model.model.layers[1] = type(model.model.layers[1])(model.config, 1).eval()
        model(IDS, use_cache=False)
    assert own_server.metric("attnd_calls_total", "Attend") == 8
    assert server.metric("attnd_calls_total", "Attend") == calls

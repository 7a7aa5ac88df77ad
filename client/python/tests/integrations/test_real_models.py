"""Real weights, which are downloaded from Hugging Face."""

import itertools
from typing import Any

import pytest
import torch
from channels import TRANSPORTS, UCX
from models import assert_logits_close, assert_same, generate
from servers import ROOT, Server, serve
from transformers import (
    AutoModelForCausalLM,
    AutoModelForSeq2SeqLM,
    AutoModelForSpeechSeq2Seq,
    AutoProcessor,
    AutoTokenizer,
)

from attnd.transformers import CACHE_ARGUMENT, attach

TEXTS = ["Paris, the capital of France, is", "In 1969,"]
GPT2 = "openai-community/gpt2"
SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
SEARCHES = pytest.mark.parametrize(("rows", "beams"), [(1, 1), (2, 1), (2, 2)])


def load(name: str, dtype: torch.dtype = torch.float32) -> tuple[Any, Any]:
    tokenizer: Any = AutoTokenizer.from_pretrained(name, padding_side="left")
    tokenizer.pad_token = tokenizer.eos_token
    return AutoModelForCausalLM.from_pretrained(name, dtype=dtype), tokenizer


@pytest.fixture(scope="module")
def smol() -> tuple[Any, Any]:
    return load(SMOL)


@SEARCHES
def test_same_tokens_and_logits(server: Server, smol: Any, rows: int, beams: int) -> None:
    model, tokenizer = smol
    inputs = tokenizer(TEXTS[:rows], padding=True, return_tensors="pt")
    expected = generate(model, inputs, 64, num_beams=beams)
    with attach(model, server.address, max_tokens=512):
        assert_same(generate(model, inputs, 64, num_beams=beams), expected)


@pytest.mark.parametrize("transport", TRANSPORTS)
def test_same_tokens_through_each_transport(smol: Any, transport: str) -> None:
    model, tokenizer = smol
    inputs = tokenizer(TEXTS, padding=True, return_tensors="pt")
    expected = generate(model, inputs, 16)
    with serve(*UCX * (transport == "ucx"), regions=transport == "memory") as server:
        with attach(model, server.address, max_tokens=512):
            assert_same(generate(model, inputs, 16), expected)
        steps = server.metric("attnd_channel_steps_total", f'"committed",transport="{transport}"')
        assert steps == (0 if transport == "stream" else 16)
        assert bool(server.received("StepStream")) == (transport == "stream")


@torch.no_grad()
def test_same_logits_of_the_prompt(server: Server, smol: Any) -> None:
    model, tokenizer = smol
    inputs = tokenizer(TEXTS, padding=True, return_tensors="pt")
    real = inputs["attention_mask"].bool()
    expected = model(**inputs).logits
    with attach(model, server.address, max_tokens=512):
        assert_logits_close(model(**inputs).logits[real], expected[real])


@torch.no_grad()
def test_gpt2_is_as_near_to_float64_as_with_local_attention(server: Server) -> None:
    """GPT-2 amplifies rounding by a factor that depends on the text, so no fixed bound holds."""
    model, tokenizer = load(GPT2)
    assert model.config._attn_implementation == "sdpa"
    # The prompts are consecutive pieces of the licence, and then as many of random tokens.
    words = " ".join((ROOT / "LICENSE").read_text().split())
    text = tokenizer(words, truncation=True, max_length=384, return_tensors="pt").input_ids
    noise = torch.randint(len(tokenizer), text.shape, generator=torch.Generator().manual_seed(0))
    prompts = torch.cat([text, noise]).view(32, 24)

    def logits() -> torch.Tensor:
        """Those at the end of a prefill, and of each decode step after it."""
        cache, steps = None, []
        for ids in prompts.split([16, *[1] * 8], dim=1):
            output = model(ids, logits_to_keep=1, **{CACHE_ARGUMENT: cache})
            cache = output[CACHE_ARGUMENT]
            steps.append(output.logits)
        return torch.cat(steps, dim=1).double()

    local = logits()
    with attach(model, server.address, max_tokens=1024):
        remote = logits()
    exact = model.double()(prompts, logits_to_keep=9).logits
    ours, theirs = ((run - exact).square().mean((1, 2)).sqrt() for run in (remote, local))
    ratios = [float(summary(ours) / summary(theirs)) for summary in (torch.median, torch.max)]
    print("attnd's error over sdpa's: {:.2f} at the median, {:.2f} at the worst".format(*ratios))
    # Both are f32 rounding. The worst of 32 draws from a long tail varies more than their median.
    assert ratios[0] <= 2
    assert ratios[1] <= 4


@torch.no_grad()
def test_smollm2_through_fused_layers(server: Server) -> None:
    model, tokenizer = load(SMOL)
    inputs = tokenizer(TEXTS, padding=True, return_tensors="pt")
    real = inputs["attention_mask"].bool()
    prompt, expected = model(**inputs).logits[real], generate(model, inputs, 16)
    calls: list[float] = []

    def count(_: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
        calls.append(server.calls())
        return scores

    with attach(model, server.address, max_tokens=512, fused=True, drop_weights=True):
        logits = model(**inputs).logits[real]
        output = generate(model, inputs, 16, logits_processor=[count])
    assert_logits_close(logits, prompt)
    assert_same(output, expected)
    each_token = {after - before for before, after in itertools.pairwise(calls)}
    assert each_token == {0}
    worst = max((a - b).abs().max() for a, b in zip(output.logits, expected.logits, strict=True))
    print(f"prompt {(logits - prompt).abs().max():.1e}, decode {worst:.1e}, calls {each_token}")


@torch.no_grad()
def test_perplexity_with_8_bit_caches(server: Server, smol: Any) -> None:
    model, tokenizer = smol
    words = " ".join((ROOT / "LICENSE").read_text().split())
    ids = tokenizer(words, truncation=True, max_length=2048, return_tensors="pt").input_ids
    exact = model(ids, labels=ids).loss.exp()
    rises = {}
    for cache_dtype in ("fp8", "int8"):
        with attach(model, server.address, max_tokens=2048, cache_dtype=cache_dtype):
            rises[cache_dtype] = float(model(ids, labels=ids).loss.exp() / exact - 1)
    print(f"{ids.numel()} tokens: {exact:.3f},", *(f"{k} {v:+.2%}" for k, v in rises.items()))
    assert max(rises.values()) < 0.01


def assert_encoder_is_on_the_server(remote: Any, rows: int, tokens: int) -> None:
    state = remote.cross_pool.inspect()
    assert state.sequences == rows
    assert state.spec.groups[0].pages - state.free_pages[0] == rows * -(-tokens // 16)


@torch.no_grad()
def test_flan_t5(server: Server) -> None:
    model = AutoModelForSeq2SeqLM.from_pretrained("google/flan-t5-small")
    texts = ["Translate to German: The house by the lake is small.", "What is the capital of Peru?"]
    tokenizer = AutoTokenizer.from_pretrained("google/flan-t5-small")
    inputs = tokenizer(texts, padding=True, return_tensors="pt")
    expected, beams = generate(model, inputs, 12), generate(model, inputs, 6, num_beams=2)
    prompt = model(**inputs, decoder_input_ids=expected.sequences).logits
    with attach(model, server.address, max_tokens=512) as remote:
        assert_logits_close(model(**inputs, decoder_input_ids=expected.sequences).logits, prompt)
        assert_same(generate(model, inputs, 6, num_beams=2), beams)
        assert_same(output := generate(model, inputs, 12), expected)
        assert_encoder_is_on_the_server(remote, len(output.sequences), inputs.input_ids.shape[1])


@torch.no_grad()
def test_whisper(server: Server) -> None:
    model = AutoModelForSpeechSeq2Seq.from_pretrained("openai/whisper-tiny")
    seconds = torch.arange(48_000) / 16_000
    chirps = [torch.sin(2_000 * seconds**power).numpy() for power in (1.5, 2)]
    processor: Any = AutoProcessor.from_pretrained("openai/whisper-tiny")
    features = processor(chirps, sampling_rate=16_000, return_tensors="pt").input_features
    expected = generate(model, {"input_features": features}, 8, language="en")
    encoded = {"encoder_outputs": model.get_encoder()(features)}
    prompt = model(**encoded, decoder_input_ids=expected.sequences).logits
    with attach(model, server.address, max_tokens=3072) as remote:
        assert_same(generate(model, {"input_features": features}, 8, language="en"), expected)
        output = model(**encoded, decoder_input_ids=expected.sequences)
        assert_logits_close(output.logits, prompt)
        assert_encoder_is_on_the_server(remote, 2, 1500)

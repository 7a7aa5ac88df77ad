"""Real weights, which are downloaded from Hugging Face."""

from typing import Any

import pytest
import torch
from models import assert_logits_close, assert_same, generate
from support import Server
from transformers import AutoModelForCausalLM, AutoTokenizer

from attnd.transformers import attach

# On many texts, f32 rounding alone moves GPT-2's logits by more than 1e-3, so that even
# transformers' "eager" and "sdpa" differ by that much. These two are less sensitive.
TEXTS = ["Paris, the capital of France, is", "In 1969,"]


@pytest.fixture(
    scope="module", params=["openai-community/gpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"]
)
def loaded(request: pytest.FixtureRequest) -> tuple[Any, Any]:
    tokenizer: Any = AutoTokenizer.from_pretrained(request.param, padding_side="left")
    tokenizer.pad_token = tokenizer.eos_token
    return AutoModelForCausalLM.from_pretrained(request.param, dtype=torch.float32), tokenizer


@pytest.mark.parametrize(("rows", "beams"), [(1, 1), (2, 1), (2, 2)])
def test_same_tokens_and_logits(server: Server, loaded: Any, rows: int, beams: int) -> None:
    model, tokenizer = loaded
    inputs = tokenizer(TEXTS[:rows], padding=True, return_tensors="pt")
    expected = generate(model, inputs, 64, num_beams=beams)
    with attach(model, server.address, max_tokens=512):
        assert_same(generate(model, inputs, 64, num_beams=beams), expected)


@torch.no_grad()
def test_same_logits_of_the_prompt(server: Server, loaded: Any) -> None:
    model, tokenizer = loaded
    inputs = tokenizer(TEXTS, padding=True, return_tensors="pt")
    real = inputs["attention_mask"].bool()
    expected = model(**inputs).logits
    with attach(model, server.address, max_tokens=512):
        assert_logits_close(model(**inputs).logits[real], expected[real])

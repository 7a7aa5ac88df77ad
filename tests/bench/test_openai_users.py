"""The command that serves an OpenAI-compatible endpoint, as the benchmark drives it."""

import pytest
from bench.lib.harness import serve
from bench.serving.openai_users import MODEL, ON_ATTND, answers, endpoint, prompts
from transformers import AutoModelForCausalLM, AutoTokenizer

TOKENS = 8


def test_concurrent_users_get_the_local_answers(monkeypatch: pytest.MonkeyPatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    texts = prompts(8, 3, 0)
    tokenizer = AutoTokenizer.from_pretrained(MODEL, padding_side="left")
    chats = [[{"role": "user", "content": text}] for text in texts]
    inputs = tokenizer.apply_chat_template(
        chats, add_generation_prompt=True, padding=True, return_tensors="pt", return_dict=True
    )
    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype="float32")
    generated = model.generate(**inputs, max_new_tokens=TOKENS)[:, -TOKENS:]
    command = [*ON_ATTND, MODEL, "--device", "cpu", "--dtype", "float32", "--max-tokens", "1024"]
    with serve("cpu", "--cpu-threads", "1") as server, endpoint(command, server.address) as url:
        assert answers(url, MODEL, texts, TOKENS) == [
            (text, TOKENS) for text in tokenizer.batch_decode(generated)
        ]
        posts = [n for name, n in server.metrics().items() if "attnd_channel_posts_total" in name]
    assert sum(posts) >= TOKENS * model.config.num_hidden_layers

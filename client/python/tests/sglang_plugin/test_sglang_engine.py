"""SGLang's server with and without the plugin. scripts/test-sglang installs it and runs these."""

import importlib.util
from pathlib import Path
from typing import Any

import pytest

if not importlib.util.find_spec("sglang"):
    pytest.skip("there is no SGLang", allow_module_level=True)

import torch
from models import tiny
from servers import Server, serve
from sglang_server import Engine, launch

TOKENS = 32
STORY = [(7 * i) % 127 + 1 for i in range(90)]
# Two share a prefix, and are longer than a chunk.
PROMPTS = [[5, 6, 7], [*STORY, 1, 2, 3], [*STORY[:70], *range(1, 42)]]
# The tiny model's K and V take 2 KiB for each token.
POOL_BYTES = 1 << 29
POOL_SIZE = f"--max-total-tokens={POOL_BYTES // 2048}"


def saved(folder: Path, kind: str, **changes: Any) -> Any:
    model = tiny(kind, head_dim=32, hidden_size=128, **changes)
    model.save_pretrained(folder)
    return model


def two_rounds(engine: Engine) -> list[dict[str, Any]]:
    """The second finds its prefixes in the radix cache."""
    return [answer for _ in range(2) for answer in engine.generate(PROMPTS, TOKENS)]


def logprobs(answer: dict[str, Any]) -> list[float]:
    return [entry[0] for entry in answer["meta_info"]["output_token_logprobs"]]


def cached(answers: list[dict[str, Any]]) -> list[int]:
    return [answer["meta_info"]["cached_tokens"] for answer in answers[len(PROMPTS) :]]


def assert_as_transformers(model: Any, answers: list[dict[str, Any]]) -> None:
    for prompt, answer in zip(PROMPTS * 2, answers, strict=True):
        with torch.no_grad():
            logits = model(torch.tensor([prompt + answer["output_ids"]])).logits
        best = logits[0, len(prompt) - 1 : -1].log_softmax(-1).max(-1)
        assert answer["output_ids"] == best.indices.tolist()
        assert len(answer["output_ids"]) == TOKENS
        assert logprobs(answer) == pytest.approx(best.values.tolist(), abs=1e-3)


def test_the_same_tokens_with_no_local_cache(tmp_path: Path, own_server: Server) -> None:
    saved(tmp_path, "llama")
    with launch(tmp_path, "", POOL_SIZE, "--attention-backend=torch_native") as engine:
        local, local_bytes = two_rounds(engine), engine.scheduler_bytes()
    assert own_server.pool_bytes() == 0
    with launch(tmp_path, own_server.address, POOL_SIZE) as engine:
        remote = two_rounds(engine)
        assert engine.scheduler_bytes() < local_bytes - 0.9 * POOL_BYTES
        assert own_server.pool_bytes() >= POOL_BYTES
        engine.stop()
    assert own_server.pool_bytes() == 0
    assert cached(remote) == [0, 80, 96]  # Whole pages of 16.
    for ours, theirs in zip(remote, local, strict=True):
        assert ours["output_ids"] == theirs["output_ids"]
        assert logprobs(ours) == pytest.approx(logprobs(theirs), abs=1e-3)


def test_windows_softcap_and_a_server_that_dies(tmp_path: Path) -> None:
    """SGLang's CPU attention has no softcap, so transformers is the reference."""
    model = saved(tmp_path, "gemma2", tie_word_embeddings=True, hidden_act="gelu_pytorch_tanh")
    with (
        serve("--max-pool-bytes", "64MiB") as server,
        launch(tmp_path, server.address, "--page-size=1") as engine,
    ):
        assert server.pool_bytes() == pytest.approx(0.9 * (64 << 20), rel=0.01)
        answers = two_rounds(engine)
        assert_as_transformers(model, answers)
        assert cached(answers) == [len(prompt) - 1 for prompt in PROMPTS]
        server.kill()
        with pytest.raises(OSError, match=r"closed connection|reset|HTTP Error 5"):
            engine.generate(PROMPTS, 1)
        assert "attnd.errors.ServerLost" in engine.log


@pytest.mark.parametrize("ranks", ["--tp-size=2", "--pp-size=2"])
def test_a_server_for_each_rank(tmp_path: Path, ranks: str) -> None:
    model = saved(tmp_path, "llama")
    with (
        serve("--max-pool-bytes", "64MiB") as large,
        serve("--max-pool-bytes", "32MiB") as small,
        launch(tmp_path, f"{large.address},{small.address}", ranks) as engine,
    ):
        assert_as_transformers(model, two_rounds(engine))
        assert large.pool_bytes() == small.pool_bytes()
        assert small.pool_bytes() == pytest.approx(0.9 * (32 << 20), rel=0.01)

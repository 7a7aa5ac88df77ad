"""MLA, hybrids and image spans in vLLM's engine. scripts/test-vllm installs vLLM and runs these.

vLLM's own CPU back ends lack most of this, so transformers is the reference.
"""

import importlib.util
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import pytest

if not importlib.util.find_spec("vllm"):
    pytest.skip("there is no vLLM", allow_module_level=True)

import numpy as np
import torch
from PIL import Image
from servers import Server
from vllm_engines import GPUS, INTERPRETED, NGRAM, TOKEN_PROMPTS, TOKENS, engines_server, run
from vllm_models import IMAGE, gemma4, text_model

POOL_BYTES = 1 << 25
GRAPHS = {
    "enforce_eager": False,
    "compilation_config": {"mode": 0, "cudagraph_mode": "FULL_DECODE_ONLY", "custom_ops": ["none"]},
}
# The mean error of a log-probability in 16 bits or 8. It is far below that of a forgetful cache.
ROUNDED = 0.05
own_kernels = pytest.mark.skipif(INTERPRETED, reason="it needs kernels that 0.32 lacks")


@pytest.fixture(scope="module")
def server() -> Iterator[Server]:
    with engines_server() as server:
        yield server


def served(folder: Path, server: Server, prompts: Any = TOKEN_PROMPTS, **changes: Any) -> Any:
    """On a GPU, decode runs as full CUDA graphs."""
    engine = {"model": str(folder), "skip_tokenizer_init": True, "enable_prefix_caching": True}
    engine |= {"kv_cache_memory_bytes": POOL_BYTES} | (GRAPHS if GPUS else {})
    result = run(folder, prompts, engine | changes, server.address)
    (worker,) = result["workers"]
    print(worker)
    assert 0.99 * POOL_BYTES < worker["pool_bytes"] <= POOL_BYTES
    assert bool(worker["replays"]) == bool(GPUS)
    assert result["cached_tokens"] > 0
    return result | worker


def errors(model: Any, result: Any, inputs_of: Any = lambda index, ids: {}) -> torch.Tensor:
    """[requests, tokens]: how far vLLM's log-probabilities are from the best of the model's."""
    rows = []
    for index, prompt in enumerate(result["prompts"]):
        ids = torch.tensor([prompt + result["tokens"][index]])
        with torch.no_grad():
            logits = model(ids, **inputs_of(index, ids)).logits[0, len(prompt) - 1 : -1]
        ours, theirs = torch.tensor(result["each_logprob"][index]), logits.log_softmax(-1)
        chosen = theirs[range(TOKENS), result["tokens"][index]]
        rows.append(torch.maximum((ours - chosen).abs(), (ours - theirs.amax(-1)).abs()))
    print("Errors:", torch.stack(rows).mean(), torch.stack(rows).max())
    return torch.stack(rows)


def forgetful(model: Any, result: Any) -> torch.Tensor:
    """The errors against a model that has lost the first half of each prompt."""

    def hidden(index: int, ids: torch.Tensor) -> Any:
        seen = torch.arange(ids.shape[1]) >= len(result["prompts"][index]) // 2
        return {"attention_mask": seen[None].long()}

    return errors(model, result, hidden)


def test_mla_with_speculation(tmp_path: Path, server: Server) -> None:
    model = text_model(tmp_path, "deepseek_v3")
    result = served(tmp_path, server, speculative_config=NGRAM)
    assert errors(model, result).max() < 1e-3
    assert 0 < result["accepted"] < result["draft"]
    assert result["local_bytes"] == 0
    (group,) = result["groups"]
    assert (group["kvHeads"], group["keyDim"], group["vInK"]) == ("1", "576", True)


def test_mla_with_a_draft_model(tmp_path: Path, server: Server) -> None:
    """It is the model itself, so a wrong latent in its layers would show as rejected tokens."""
    model = text_model(tmp_path, "deepseek_v3")
    # Of a DeepSeek V3, vLLM would draft with the extra layer that this model lacks.
    config = shutil.copytree(tmp_path, tmp_path / "draft") / "config.json"
    config.write_text(config.read_text().replace("deepseek_v3", "deepseek_v2"))
    drafts = {"method": "draft_model", "model": str(config.parent), "num_speculative_tokens": 2}
    engine = {
        "model": str(tmp_path),
        "skip_tokenizer_init": True,
        "kv_cache_memory_bytes": POOL_BYTES,
    }
    result = run(tmp_path, TOKEN_PROMPTS, engine | {"speculative_config": drafts}, server.address)
    assert errors(model, result).max() < 1e-3
    assert result["accepted"] > 0.9 * result["draft"] > 0


@pytest.mark.parametrize("cache", ["auto", "fp8", "fp8_ds_mla"])
def test_mla_in_fewer_bits(tmp_path: Path, server: Server, cache: str) -> None:
    model = text_model(tmp_path, "deepseek_v3")
    result = served(tmp_path, server, dtype="bfloat16", kv_cache_dtype=cache)
    assert errors(model, result).mean() < ROUNDED < forgetful(model, result).mean() / 4
    (group,) = result["groups"]
    token_bytes = {"auto": 2 * 576, "fp8": 576 + 4, "fp8_ds_mla": 656}[cache]
    assert int(group["pages"]) == POOL_BYTES // (2 * 32 * token_bytes)


@own_kernels
def test_mamba_states_stay_local(tmp_path: Path, server: Server) -> None:
    model = text_model(tmp_path, "nemotron_h")
    result = served(tmp_path, server, block_size=128, max_num_batched_tokens=128)
    assert errors(model, result).max() < 1e-3
    # A state is 4 heads of 32 x 16, and 3 x 160 inputs of the convolution. A page has 128 tokens.
    state, page = 4 * (4 * 32 * 16 + 3 * 160), 4 * 128 * 2 * 2 * 32
    assert result["local_bytes"] / result["pool_bytes"] == pytest.approx(state / page, rel=0.02)


@own_kernels
def test_linear_attention_states_stay_local(tmp_path: Path, server: Server) -> None:
    model = text_model(tmp_path, "qwen3_5_text")
    result = served(tmp_path, server, dtype="bfloat16", max_num_batched_tokens=128)
    assert errors(model, result).mean() < ROUNDED < forgetful(model, result).mean() / 4
    assert 0 < result["local_bytes"] <= result["pool_bytes"]


def test_gemma4_with_images(tmp_path: Path, server: Server) -> None:
    model, processor = gemma4(tmp_path)
    paths = [str(tmp_path / f"{n}.png") for n in range(2)]
    for seed, path in enumerate(paths):
        pixels = np.random.default_rng(seed).integers(0, 256, (8, 8, 3), np.uint8)
        Image.fromarray(pixels).resize((384, 384), Image.Resampling.NEAREST).save(path)
    text = list(range(1, 100))
    prompts: list[dict[str, Any]] = [
        {"prompt_token_ids": [*text[:40], IMAGE, 5, IMAGE, 6, 7], "images": paths},
        {"prompt_token_ids": text, "images": []},
        {"prompt_token_ids": [3, IMAGE], "images": paths[1:]},
    ]
    result = served(
        tmp_path,
        server,
        prompts,
        skip_tokenizer_init=False,
        max_num_batched_tokens=80,  # A step would end within the first image.
        limit_mm_per_prompt={"image": 2, "video": 0},
    )

    def inputs(index: int, ids: torch.Tensor, spans: bool = True) -> Any:
        if not (images := prompts[index % 3]["images"]):
            return {}
        given = processor.image_processor([Image.open(x) for x in images], return_tensors="pt")
        kinds = {"mm_token_type_ids": (ids == IMAGE).long() * spans}
        return {name: given[name] for name in ("pixel_values", "image_position_ids")} | kinds

    assert errors(model, result, inputs).max() < 1e-3
    assert errors(model, result, lambda index, ids: inputs(index, ids, False)).max() > 0.05
    assert result["local_bytes"] == 0
    shapes = [
        (group["kvHeads"], group["keyDim"], len(group["layers"])) for group in result["groups"]
    ]
    assert sorted(shapes) == [("1", "64", 2), ("2", "32", 2)]

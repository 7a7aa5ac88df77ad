"""vLLM with and without the plugin. scripts/test-vllm installs vLLM's CPU build and runs these."""

import importlib.util
import json
import os
import subprocess
import sys
from pathlib import Path
from typing import Any

import pytest
from models import tiny
from servers import PACKAGE, Server, eventually

pytestmark = pytest.mark.skipif(not importlib.util.find_spec("vllm"), reason="there is no vLLM")

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
STORY = "A long time ago, in a small town by the sea, there lived a clockmaker. " * 5
TEXTS = ["The capital of France is", STORY + "One day", STORY + "His daughter"]
TOKEN_PROMPTS = [{"prompt_token_ids": [(7 * i) % 127 + 1 for i in range(n)]} for n in (90, 3, 41)]
CACHE_BYTES = 1 << 29
# Prompts are longer than a step, so prefill is chunked and mixed with decode.
ENGINE = {
    "dtype": "float32",
    "enforce_eager": True,
    "max_model_len": 256,
    "max_num_seqs": 4,
    "max_num_batched_tokens": 48,
    "block_size": 32,
    "kv_cache_memory_bytes": CACHE_BYTES,
}
VARIABLES = {
    "VLLM_ALLOW_INSECURE_SERIALIZATION": "1",  # For the function that inspects the workers.
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
}


def start(folder: Path, server: Server | None, prompts: Any, **engine: Any) -> Any:
    result = folder / "result.json"
    job = {"engine": ENGINE | engine, "prompts": prompts, "tokens": 64, "result": str(result)}
    variables = VARIABLES | {"ATTND_VLLM_SERVER": server.address if server else ""}
    if "skip_tokenizer_init" in engine:  # Tiny models spend their time starting processes.
        variables["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"
    command = [sys.executable, str(PACKAGE / "tests/vllm_run.py"), json.dumps(job)]
    options: dict[str, Any] = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    return subprocess.run(command, env=os.environ | variables, check=False, **options)


def run(folder: Path, server: Server | None, prompts: Any, **engine: Any) -> Any:
    done = start(folder, server, prompts, **engine)
    assert done.returncode == 0, done.stdout
    return json.loads((folder / "result.json").read_text())


def compare(folder: Path, server: Server, prompts: Any, ranks: int = 1, **engine: Any) -> None:
    local = run(folder, None, prompts, **engine)
    remote = run(folder, server, prompts, tensor_parallel_size=ranks, **engine)
    print("Without the plugin:", local["workers"], "\nWith it:", remote["workers"])
    assert remote["tokens"] == local["tokens"]
    assert remote["logprobs"] == pytest.approx(local["logprobs"], abs=1e-2)
    assert local["workers"][0]["local_bytes"] > 0.9 * CACHE_BYTES
    assert [worker["local_bytes"] for worker in remote["workers"]] == [0] * ranks
    assert len({worker["pool"] for worker in remote["workers"]}) == ranks
    assert all(worker["pool_bytes"] > 0.9 * CACHE_BYTES for worker in remote["workers"])
    eventually(lambda: server.pool_bytes() == 0)


def saved(folder: Path, kind: str) -> dict[str, Any]:
    model = tiny(kind, head_dim=32, hidden_size=128, tie_word_embeddings=kind == "gemma2")
    model.save_pretrained(folder / kind)
    return {"model": str(folder / kind), "skip_tokenizer_init": True}


def test_real_weights(tmp_path: Path, server: Server) -> None:
    compare(tmp_path, server, TEXTS, model=SMOL)


def test_windows_and_softcap(tmp_path: Path, server: Server) -> None:
    compare(tmp_path, server, TOKEN_PROMPTS, **saved(tmp_path, "gemma2"))


def test_a_pool_for_each_rank(tmp_path: Path, server: Server) -> None:
    compare(tmp_path, server, TOKEN_PROMPTS, ranks=2, **saved(tmp_path, "mistral"))


def test_a_compiled_model(tmp_path: Path, server: Server) -> None:
    compare(tmp_path, server, TOKEN_PROMPTS, enforce_eager=False, **saved(tmp_path, "llama"))


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"kv_cache_dtype": "fp8", "kv_cache_dtype_skip_layers": ["0"]}, "types auto and fp8"),
        ({"kv_cache_dtype": "int8_per_token_head"}, "int8_per_token_head"),
        ({"attention_backend": "FLEX_ATTENTION"}, "back end is FLEX_ATTENTION"),
        ({"disable_hybrid_kv_cache_manager": False}, "hybrid KV cache manager is turned on"),
    ],
    ids=["types by layer", "int8", "back end", "hybrid manager"],
)
def test_refuses_settings_that_it_would_not_apply(
    tmp_path: Path, server: Server, settings: dict[str, Any], words: str
) -> None:
    done = start(tmp_path, server, TOKEN_PROMPTS, **saved(tmp_path, "llama") | settings)
    assert done.returncode != 0
    assert words in "".join(done.stdout.splitlines()[-12:])

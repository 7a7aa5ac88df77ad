"""Runs vLLM's engine in a process of its own, on the GPU if there is one."""

import json
import os
import subprocess
import sys
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

import pytest
import torch
from servers import PACKAGE, Server, serve

TOKEN_PROMPTS = [{"prompt_token_ids": [(7 * i) % 127 + 1 for i in range(n)]} for n in (180, 3, 41)]
# A release with no CPU build runs its runner's kernels in Triton's interpreter, which is slow.
INTERPRETED = bool(os.environ.get("TRITON_INTERPRET"))
GPUS = torch.cuda.device_count()
TOKENS = 24 if INTERPRETED else 64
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
} | ({"gpu_memory_utilization": 0.1} if GPUS else {})
NGRAM = {
    "method": "ngram",
    "num_speculative_tokens": 3,
    "prompt_lookup_min": 1,
    "prompt_lookup_max": 3,
}
VARIABLES = {
    "VLLM_ALLOW_INSECURE_SERIALIZATION": "1",  # For the function that inspects the workers.
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    "VLLM_CPU_SIM_MULTI_NUMA": "0",  # Once it is set at all, engines may share a NUMA node.
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "TRITON_F32_DEFAULT": "ieee",  # The local attention would otherwise round to TF32.
}
a_gpu = pytest.mark.skipif(not GPUS, reason="there is no GPU")


def engines_server() -> AbstractContextManager[Server]:
    return serve(device="cuda:0", regions=None) if GPUS else serve()


def run(folder: Path, prompts: Any, changes: Any, servers: str, lose_pool: bool = False) -> Any:
    """It answers the prompts twice. With no `servers`, the plugin is off."""
    result, engine = folder / "result.json", ENGINE | changes
    job = {"engine": engine, "prompts": prompts, "tokens": TOKENS, "result": str(result)}
    variables = VARIABLES | {"ATTND_VLLM_SERVER": servers}
    if Path(engine["model"]).is_dir():  # Tiny models spend their time starting processes.
        variables["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"
    program = str(PACKAGE / "tests/vllm_run.py")
    done = subprocess.run(
        [sys.executable, program, json.dumps(job | {"lose_pool": lose_pool})],
        env=os.environ | variables,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        check=False,
    )
    assert done.returncode == 0, done.stdout
    return json.loads(result.read_text())

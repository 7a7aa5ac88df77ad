"""vLLM with and without the plugin. scripts/test-vllm installs vLLM and runs these."""

import importlib.util
import json
import os
import subprocess
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pytest
import torch
from models import WINDOW, tiny
from servers import PACKAGE, Server, eventually, serve

pytestmark = pytest.mark.skipif(not importlib.util.find_spec("vllm"), reason="there is no vLLM")

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
STORY = "A long time ago, in a small town by the sea, there lived a clockmaker. " * 5
TEXTS = ["The capital of France is", STORY + "One day", STORY + "His daughter"]
TOKEN_PROMPTS = [{"prompt_token_ids": [(7 * i) % 127 + 1 for i in range(n)]} for n in (180, 3, 41)]
# A release with no CPU build runs its runner's kernels in Triton's interpreter, which is slow.
INTERPRETED = bool(os.environ.get("TRITON_INTERPRET"))
GPUS = torch.cuda.device_count()
TOKENS = 24 if INTERPRETED else 64
CACHE_BYTES = 1 << 29
TOKEN_BYTES = 4 * 2 * 2 * 32 * 4  # In a tiny model: layers, K and V, heads, D and f32.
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
two_devices = pytest.mark.skipif(GPUS == 1, reason="vLLM wants a GPU for each rank")
a_gpu = pytest.mark.skipif(not GPUS, reason="there is no GPU")


@pytest.fixture(scope="module")
def server() -> Iterator[Server]:
    with serve(device="cuda:0", regions=None) if GPUS else serve() as server:
        yield server


@dataclass
class Model:
    """It runs once without the plugin, and then with it in any number of ways."""

    folder: Path
    prompts: Any
    engine: dict[str, Any]

    def __post_init__(self) -> None:
        self.local = self.run("")
        assert self.local["workers"][0]["local_bytes"] > 0.9 * CACHE_BYTES

    def run(self, servers: str, lose_pool: bool = False, **changes: Any) -> Any:
        result, engine = self.folder / "result.json", ENGINE | self.engine | changes
        job = {"engine": engine, "prompts": self.prompts, "tokens": TOKENS, "result": str(result)}
        variables = VARIABLES | {"ATTND_VLLM_SERVER": servers}
        if "skip_tokenizer_init" in engine:  # Tiny models spend their time starting processes.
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

    def compare(self, *servers: Server, **changes: Any) -> Any:
        remote = self.run(",".join(server.address for server in servers), **changes)
        print("Without the plugin:", self.local["workers"], "\nWith it:", remote["workers"])
        assert remote["tokens"] == self.local["tokens"]
        assert remote["logprobs"] == pytest.approx(self.local["logprobs"], abs=1e-2)
        size = changes.get("kv_cache_memory_bytes", CACHE_BYTES)
        for worker in remote["workers"]:
            assert worker["local_bytes"] == 0
            assert 0.9 * size < worker["pool_bytes"] <= size
        eventually(lambda: not any(server.pool_bytes() for server in servers))
        return remote


def saved(folder: Path, kind: str, **changes: Any) -> Model:
    model = tiny(kind, head_dim=32, hidden_size=128, **changes)
    if not model.config.tie_word_embeddings:
        model.lm_head.weight.data[8:] /= 4  # It then repeats itself, so that some drafts are right.
    model.save_pretrained(folder / kind)
    return Model(folder, TOKEN_PROMPTS, {"model": str(folder / kind), "skip_tokenizer_init": True})


@pytest.fixture(scope="module")
def hybrid(tmp_path_factory: pytest.TempPathFactory) -> Model:
    """Three of its four layers have a window."""
    kinds = ["sliding_attention", "full_attention", "sliding_attention", "sliding_attention"]
    return saved(tmp_path_factory.mktemp("vllm"), "llama", sliding_window=WINDOW, layer_types=kinds)


def test_cached_prefixes_speculation_and_a_lost_pool(hybrid: Model, server: Server) -> None:
    remote = hybrid.compare(server, speculative_config=NGRAM, lose_pool=True)
    assert remote["cached_tokens"] >= 160
    assert 0 < remote["accepted"] < remote["draft"]
    assert "cache lost" in remote["error"]


def test_windowed_layers_free_their_pages(hybrid: Model, server: Server) -> None:
    room = 192  # Tokens, if every layer kept them all. The first request has more.
    assert len(TOKEN_PROMPTS[0]["prompt_token_ids"]) + TOKENS > room
    hybrid.compare(server, kv_cache_memory_bytes=room * TOKEN_BYTES)


def test_without_the_hybrid_manager(hybrid: Model, server: Server) -> None:
    hybrid.compare(server, disable_hybrid_kv_cache_manager=True)


@two_devices
def test_a_server_for_each_engine(hybrid: Model, server: Server, own_server: Server) -> None:
    before = [each.metric("attnd_calls_total", "CreatePool") for each in (server, own_server)]
    remote = hybrid.compare(server, own_server, data_parallel_size=2)
    after = [each.metric("attnd_calls_total", "CreatePool") for each in (server, own_server)]
    assert after == [count + 1 for count in before]
    assert remote["workers"][0]["ranks"] == 2


@two_devices
def test_a_pool_for_each_rank(hybrid: Model, server: Server) -> None:
    remote = hybrid.compare(server, tensor_parallel_size=2)
    assert len({worker["pool"] for worker in remote["workers"]}) == 2


def test_a_draft_model(hybrid: Model, server: Server) -> None:
    """It is the model itself, so wrong K and V in its layers would show as rejected tokens."""
    drafts = {"method": "draft_model", "model": hybrid.engine["model"], "num_speculative_tokens": 2}
    remote = hybrid.compare(server, speculative_config=drafts, disable_hybrid_kv_cache_manager=True)
    assert remote["accepted"] > 0.9 * remote["draft"] > 0


@pytest.mark.skipif(INTERPRETED, reason="its sampler warms up with kernels that 0.32 lacks")
def test_a_compiled_model(hybrid: Model, server: Server) -> None:
    remote = hybrid.compare(server, enforce_eager=False)
    assert bool(remote["workers"][0]["replays"]) == bool(GPUS)


@a_gpu
@pytest.mark.parametrize("drafts", [None, NGRAM], ids=["plain", "drafts"])
def test_decode_replays_full_graphs(hybrid: Model, server: Server, drafts: Any) -> None:
    remote = hybrid.compare(
        server,
        enforce_eager=False,
        compilation_config={"mode": 0, "cudagraph_mode": "FULL_DECODE_ONLY"},
        speculative_config=drafts,
    )
    assert remote["workers"][0]["replays"] > (0 if drafts else TOKENS)


@a_gpu
def test_graphs_that_break_at_attention(
    hybrid: Model, server: Server, monkeypatch: pytest.MonkeyPatch
) -> None:
    monkeypatch.setenv("VLLM_USE_BREAKABLE_CUDAGRAPH", "1")
    graphs = {"cudagraph_mode": "FULL_AND_PIECEWISE"}
    remote = hybrid.compare(server, enforce_eager=False, compilation_config=graphs)
    assert remote["workers"][0]["replays"] > TOKENS


@a_gpu
def test_the_default_pool_keeps_to_the_utilization(hybrid: Model, server: Server) -> None:
    remote = hybrid.run(server.address, kv_cache_memory_bytes=None)
    assert remote["tokens"] == hybrid.local["tokens"]
    share = remote["workers"][0]["pool_bytes"] / torch.cuda.get_device_properties(0).total_memory
    assert 0 < share < ENGINE["gpu_memory_utilization"]


def test_softcap(tmp_path: Path, server: Server) -> None:
    saved(tmp_path, "gemma2", tie_word_embeddings=True).compare(server)


def test_real_weights(tmp_path: Path, server: Server) -> None:
    Model(tmp_path, TEXTS, {"model": SMOL}).compare(server)

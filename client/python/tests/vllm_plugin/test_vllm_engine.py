"""vLLM with and without the plugin. scripts/test-vllm installs vLLM and runs these."""

import importlib.util
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pytest
import torch
from models import WINDOW, tiny
from servers import Server, eventually
from vllm_engines import (
    CACHE_BYTES,
    ENGINE,
    GPUS,
    INTERPRETED,
    NGRAM,
    TOKEN_PROMPTS,
    TOKENS,
    a_gpu,
    engines_server,
    run,
)

pytestmark = pytest.mark.skipif(not importlib.util.find_spec("vllm"), reason="there is no vLLM")

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
STORY = "A long time ago, in a small town by the sea, there lived a clockmaker. " * 5
TEXTS = ["The capital of France is", STORY + "One day", STORY + "His daughter"]
TOKEN_BYTES = 4 * 2 * 2 * 32 * 4  # In a tiny model: layers, K and V, heads, D and f32.
two_devices = pytest.mark.skipif(GPUS == 1, reason="vLLM wants a GPU for each rank")


@pytest.fixture(scope="module")
def server() -> Iterator[Server]:
    with engines_server() as server:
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
        return run(self.folder, self.prompts, self.engine | changes, servers, lose_pool)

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

"""Tiny random-weight models on attnd, against their local runs."""

import copy
from typing import Any

import pytest
import torch
import transformers
from models import WINDOW, assert_logits_close, assert_same, generate, left_padded, tiny
from servers import Cluster, Server

import attnd
from attnd.transformers import CACHE_ARGUMENT, RemoteCache, attach

KINDS = ["llama", "mistral", "gemma2", "gpt_oss", "llama4_text"]
PROMPTS = left_padded(3 * WINDOW + 1, WINDOW + 3, 2)
PROMPT = left_padded(2 * WINDOW + 3)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("beams", [1, 3])
def test_padded_batch(client: attnd.Client, kind: str, beams: int) -> None:
    model = tiny(kind)
    expected = generate(model, PROMPTS, 64, num_beams=beams)
    with attach(model, client):
        output = generate(model, PROMPTS, 64, num_beams=beams)
    assert isinstance(output.past_key_values, RemoteCache)
    assert_same(output, expected)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("cache", ["none", "local"])
def test_without_a_remote_cache(server: Server, kind: str, cache: str) -> None:
    model = tiny(kind)
    expected = generate(model, PROMPTS, 12)
    options: dict[str, Any] = {"use_cache": False}
    if cache == "local":
        options = {"past_key_values": transformers.DynamicCache(config=model.config)}
    with attach(model, server.address) as remote:
        assert_same(generate(model, PROMPTS, 12, **options), expected)
        assert remote.pool is None


@pytest.mark.parametrize("kind", ["llama", "gemma2"])
@pytest.mark.parametrize("window_tokens", [None, 256])
def test_assisted_generation(server: Server, kind: str, window_tokens: int | None) -> None:
    model, assistant = tiny(kind), tiny(kind)
    # An assistant that is nearly right, so that some drafts stand and others are cropped.
    assistant.lm_head.weight.data += 0.05 * torch.randn_like(assistant.lm_head.weight)
    assistant.generation_config.assistant_confidence_threshold = 0
    assistant.generation_config.num_assistant_tokens = 4
    expected = generate(model, PROMPT, 64)
    truncates = server.metric("attnd_calls_total", "TruncateSequences")
    with (
        attach(model, server.address, window_tokens=window_tokens),
        attach(assistant, server.address, window_tokens=window_tokens),
    ):
        assert_same(generate(model, PROMPT, 64, assistant_model=assistant), expected)
    assert server.metric("attnd_calls_total", "TruncateSequences") > truncates


@pytest.mark.filterwarnings("error::FutureWarning")
@pytest.mark.parametrize("fused", [False, True])
def test_a_cache_goes_by_the_name_of_the_installed_version(server: Server, fused: bool) -> None:
    model = tiny("llama")
    expected = generate(model, PROMPT, 4)
    with attach(model, server.address, fused=fused) as remote:
        assert_same(generate(model, PROMPT, 4), expected)
        cache = model(PROMPT["input_ids"][:, :5], **{CACHE_ARGUMENT: None})[CACHE_ARGUMENT]
        assert_same(generate(model, PROMPT, 4, **{CACHE_ARGUMENT: cache}), expected)
        assert cache.get_seq_length() == expected.sequences.shape[1] - 1
        assert remote.pool is not None


def test_windowed_layers_free_their_pages(server: Server) -> None:
    model = tiny("mistral", num_hidden_layers=2)
    expected = generate(model, PROMPT, 260)
    with attach(model, server.address, window_tokens=192):
        assert_same(generate(model, PROMPT, 260), expected)


@pytest.mark.parametrize("kind", ["llama", "gemma2"])
def test_padding_between_turns_and_chunked_prefill(server: Server, kind: str) -> None:
    def converse(cache: Any) -> Any:
        first = generate(model, PROMPTS, 4, past_key_values=cache, prefill_chunk_size=6)
        turn = left_padded(1, 5, 3)
        masks = PROMPTS["attention_mask"], torch.ones(3, 4).long(), turn["attention_mask"]
        inputs = {
            "input_ids": torch.cat([first.sequences, turn["input_ids"]], dim=1),
            "attention_mask": torch.cat(masks, dim=1),
        }
        return generate(model, inputs, 12, past_key_values=cache)

    model = tiny(kind)
    expected = converse(transformers.DynamicCache(config=model.config))
    with attach(model, server.address) as remote:
        assert_same(converse(remote.new_cache()), expected)


def test_forward_with_right_padding_a_tree_mask_and_packing(server: Server) -> None:
    ids = PROMPTS["input_ids"].flip(1)
    tree = torch.eye(6, dtype=torch.bool) | (torch.arange(6) == 0)
    tree_mask = torch.where(torch.cat([torch.ones(6, 19).bool(), tree], 1), 0, -torch.inf)

    def logits() -> list[torch.Tensor]:
        cache = model(ids[:, :19]).past_key_values
        outputs = [
            model(ids, PROMPTS["attention_mask"].flip(1)),
            model(ids[:, 19:], tree_mask.expand(3, 1, 6, 25), past_key_values=cache),
            model(ids, position_ids=torch.arange(25)[None] % 10, use_cache=False),
        ]
        return [output.logits for output in outputs]

    model = tiny("llama")
    expected = logits()
    with attach(model, server.address):
        for ours, theirs in zip(logits(), expected, strict=True):
            assert_logits_close(ours, theirs)


def test_a_local_prefill_is_handed_over(server: Server) -> None:
    model = tiny("llama")
    expected = generate(model, PROMPTS, 8)
    positions = (PROMPTS["attention_mask"].cumsum(1) - 1).clamp(min=0)
    start = {name: t[:, :-1] for name, t in (PROMPTS | {"position_ids": positions}).items()}
    local = model(**start).past_key_values
    with attach(model, server.address) as remote, remote.new_cache() as cache:
        cache.extend((layer.keys, layer.values) for layer in local.layers)
        assert_same(generate(model, PROMPTS, 8, past_key_values=cache), expected)


def test_copies_of_a_cache_share_its_pages(server: Server) -> None:
    model = tiny("llama")
    inputs = left_padded(40)
    expected = generate(model, inputs, 8)
    with attach(model, server.address, max_tokens=5 * 16) as remote:
        prefix = model(inputs["input_ids"][:, :32]).past_key_values
        caches = [copy.deepcopy(prefix) for _ in range(3)]
        for cache in caches:
            assert_same(generate(model, inputs, 8, past_key_values=cache), expected)
        for cache in (prefix, *caches):
            cache.close()
        assert isinstance(remote.pool, attnd.Pool)
        assert remote.pool.inspect().free_pages == [5]


def test_dropped_caches_make_room_and_a_full_pool_is_explained(server: Server) -> None:
    model = tiny("llama")
    expected = generate(model, PROMPT, 8)
    with attach(model, server.address, max_tokens=32):
        for _ in range(3):
            assert generate(model, PROMPT, 8).sequences.tolist() == expected.sequences.tolist()
        with pytest.raises(attnd.ResourceExhausted, match="max_tokens=32"):
            generate(model, PROMPT, 20)


def test_a_pass_that_fails_midway_is_undone(server: Server) -> None:
    def interrupt(*_: Any) -> None:
        raise KeyboardInterrupt

    model = tiny("llama")
    ids = PROMPT["input_ids"]
    expected = model(ids).logits[:, 10:]
    with attach(model, server.address):
        cache = model(ids[:, :10]).past_key_values
        with (
            model.model.layers[1].register_forward_hook(interrupt),
            pytest.raises(KeyboardInterrupt),
        ):
            model(ids[:, :3], past_key_values=cache)
        assert_logits_close(model(ids[:, 10:], past_key_values=cache).logits, expected)


def test_a_decode_step_sends_no_history(server: Server) -> None:
    def bytes_of_a_step(context: int) -> float:
        inputs = left_padded(context, context - 5)
        output = model(**inputs)
        cache = output.past_key_values
        assert all(layer.keys is None and layer.values is None for layer in cache.layers)
        mask = torch.nn.functional.pad(inputs["attention_mask"], (0, 1), value=1)
        before = server.received("Step")
        model(inputs["input_ids"][:, -1:], mask, past_key_values=cache)
        # Handles are random, and protobuf spends a byte on each seven of their bits. The batch
        # is sent to be checked, and again with the first layer.
        handles: int = sum(-(-handle.bit_length() // 7) for handle in cache._sequences.handles)
        return server.received("Step") - before - 2 * handles

    model = tiny("llama")
    with attnd.Client(server.address, regions=False) as client, attach(model, client):
        short, long = bytes_of_a_step(200), bytes_of_a_step(2000)
    tensors = 4 * 2 * (4 + 2 + 2) * 16 * 4  # Layers, rows, heads of q, k and v, D, and f32.
    assert tensors < short == long < tensors + 500


def test_a_server_killed_during_generation(own_server: Server, regions: bool) -> None:
    def kill(ids: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
        if ids.shape[1] == PROMPT["input_ids"].shape[1] + 5:
            own_server.kill()
        return scores

    model = tiny("llama")
    expected = generate(model, PROMPT, 16)
    with attnd.Client(own_server.address, regions=regions) as client, attach(model, client):
        with pytest.raises(attnd.Unavailable, match=f"attnd at {own_server.address}"):
            generate(model, PROMPT, 16, logits_processor=[kill])
        own_server.start()
        assert_same(generate(model, PROMPT, 16), expected)


@pytest.mark.parametrize("cache_dtype", ["fp8", "int8"])
def test_an_8_bit_cache_needs_no_scales(server: Server, cache_dtype: str) -> None:
    model = tiny("llama", initializer_range=0.02)
    for layer in model.model.layers:  # V then lies far outside the range of either type.
        layer.self_attn.v_proj.weight.data *= 1e5
        layer.self_attn.o_proj.weight.data /= 1e5
    sizes, logits = [], []
    for dtype in (None, cache_dtype):
        options: dict[str, Any] = {"cache_dtype": dtype}
        with attach(model, server.address, **options) as remote:
            logits.append(model(**PROMPT).logits)
            assert isinstance(remote.pool, attnd.Pool)
            sizes.append(remote.pool.inspect().bytes)
    assert sizes[0] // sizes[1] in (3, 4)
    assert 0 < (logits[1] - logits[0]).norm() < 7e-2 * logits[0].norm()


def test_refuses_what_would_go_wrong_silently(server: Server) -> None:
    model = tiny("llama", attention_dropout=0.1)
    with attach(model, server.address) as remote:
        with pytest.raises(attnd.FailedPrecondition, match="attached already"):
            attach(model, server.address)
        with pytest.raises(attnd.Unsupported, match="cache_implementation"):
            generate(model, PROMPT, 2, cache_implementation="static")
        with pytest.raises(attnd.Unsupported, match="static cache"):
            generate(model, PROMPT, 2, past_key_values=transformers.StaticCache(model.config, 64))
        with pytest.raises(attnd.Unsupported, match="another attn_implementation"):
            tiny("llama")(**PROMPT, past_key_values=remote.new_cache())
        with pytest.raises(attnd.Unsupported, match="left padding before"):
            model(PROMPTS["input_ids"], past_key_values=model(**PROMPTS).past_key_values)
        with pytest.raises(attnd.Unsupported, match="gradients"):
            model(**PROMPT).logits.sum().backward()
        with pytest.raises(attnd.Unsupported, match="dropout"):
            model.train()(**PROMPT)
    assert model.config._attn_implementation == "eager"


@pytest.mark.parametrize(
    ("kind", "shard"), [("llama", "heads"), ("gpt_oss", "keys"), ("llama4_text", "keys")]
)
@pytest.mark.usefixtures("good_variables")
def test_a_sharded_cache_over_tls(secured_cluster: Cluster, kind: str, shard: Any) -> None:
    model = tiny(kind)
    expected = generate(model, PROMPTS, 16, num_beams=2)
    with attach(model, secured_cluster.target, shard=shard, range_tokens=WINDOW + 3) as remote:
        assert_same(generate(model, PROMPTS, 16, num_beams=2), expected)
        assert isinstance(remote.pool, attnd.ShardedPool)
        assert len(remote.pool.shards) > 1


@pytest.mark.parametrize("fused", [False, True])
def test_new_caches_leave_a_draining_server(own_cluster: Cluster, fused: bool) -> None:
    model = tiny("llama")
    expected = generate(model, PROMPT, 4)
    with attach(model, own_cluster.target, fused=fused) as remote:
        old = remote.new_cache()
        model(PROMPT["input_ids"][:, :5], past_key_values=old)
        assert isinstance(remote.pool, attnd.Pool)
        address = remote.pool.address
        own_cluster.drain(address)
        if fused:
            with pytest.raises(attnd.Draining):
                generate(model, PROMPT, 4)
        else:
            assert_same(generate(model, PROMPT, 4), expected)
        assert_same(generate(model, PROMPT, 4, past_key_values=old), expected)
        copy.deepcopy(old).close()
        assert own_cluster.at(address).metric("attnd_sequences") == 1
        old.close()
        assert_same(generate(model, PROMPT, 4), expected)
        assert own_cluster.at(address).process.wait(timeout=120) == 0

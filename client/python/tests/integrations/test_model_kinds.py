"""Latent, sparse and hybrid models, layers of different shapes, images and cross-attention."""

import copy
import functools
import itertools
import sys
from collections.abc import Iterator
from typing import Any

import peft
import pytest
import torch
import transformers
from architectures import build, encoder_decoder, gemma4_with_images, shrunk, shrunk_config
from models import WINDOW, assert_logits_close, assert_same, generate, left_padded
from servers import Server, eventually, serve

import attnd
from attnd.transformers import CACHE_ARGUMENT, attach

PROMPTS = left_padded(3 * WINDOW + 1, WINDOW + 3, 5)
PROMPT = left_padded(2 * WINDOW + 3)
IDS = PROMPT["input_ids"]
IS_OLD = CACHE_ARGUMENT != "cache"

# Each group of the pool: its layers, KV heads, sizes of K and V, and whether V is part of K.
LATENTS = (4, 1, 40, 32, True)
GROUPS = {
    "deepseek_v3": [LATENTS],
    "deepseek_v32": [LATENTS, (4, 1, 16, 16, True)],
    "glm_moe_dsa": [LATENTS, (2, 1, 16, 16, True)],  # Two layers reuse a selection.
    # The old indexer takes position_ids for places in the cache, which Select does not.
    "minimax_m3_vl_text": [(4, 2, 16, 16, False), *[(2, 1, 16, 16, True)] * (not IS_OLD)],
    "qwen3_5_text": [(1, 2, 16, 16, False)],
    "nemotron_h": [(1, 2, 16, 16, False)],
    "gemma4_text": [(2, 2, 16, 16, False), (2, 1, 32, 32, False)],
    "qwen4_exp_text": [(1, 2, 16, 16, False)],  # Its indexer pools keys, and so stays local.
}
_SPARSE_MLA = {"kv_lora_rank": 512, "qk_rope_head_dim": 64, "head_dim": 64, "index_topk": 64}
_SPARSE_MLA |= {"num_attention_heads": 16, "num_key_value_heads": 16}
_SPARSE_MLA |= {"index_head_dim": 128, "index_n_heads": 32, "mlp_layer_types": ["dense"] * 4}
# The tuned kernels take these.
REAL_SIZES: dict[str, dict[str, Any]] = {
    "deepseek_v32": _SPARSE_MLA,
    "glm_moe_dsa": _SPARSE_MLA,
    "minimax_m3_vl_text": {"head_dim": 128, "index_head_dim": 128, "index_block_size": 16},
    "qwen3_5_text": {"head_dim": 256},
}
a_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no GPU")


@pytest.fixture(scope="module")
def gpu_server() -> Iterator[Server]:
    with serve(device="cuda:0", regions=None) as server:
        yield server


@pytest.fixture(autouse=True)
def default_server(server: Server, monkeypatch: pytest.MonkeyPatch) -> Iterator[None]:
    monkeypatch.setenv("ATTND_SERVER", server.address)
    with torch.no_grad():
        yield


def groups_of(pool: Any) -> list[tuple[int, int, int, int, bool]]:
    return [(len(g.layers), g.kv_heads, g.key_dim, g.value_dim, g.v_in_k) for g in pool.spec.groups]


def lengths_of(pool: Any, cache: Any) -> list[set[int]]:
    """For each row, those of all layers."""
    return [set(state.lengths) for state in pool.inspect_sequences(cache._sequences.handles)]


def go_on(model: Any, ids: torch.Tensor, cache: Any) -> torch.Tensor:
    return torch.as_tensor(model(ids, **{CACHE_ARGUMENT: cache}).logits)


@pytest.mark.parametrize("name", GROUPS)
def test_matches_with_its_cache_on_the_server(name: str) -> None:
    def run() -> list[Any]:
        return [
            generate(model, PROMPTS, 6, pad_token_id=0),
            generate(model, PROMPTS, 4, pad_token_id=0, num_beams=2),
            generate(model, PROMPT, 3, pad_token_id=0, prefill_chunk_size=7),
        ]

    model, real = shrunk(name), PROMPTS["attention_mask"].bool()
    if IS_OLD and name == "minimax_m3_vl_text":
        model.set_attn_implementation("sdpa")  # Its indexer scores padding, where eager differs.
    expected, prompt = run(), model(**PROMPTS).logits[real]
    with attach(model) as remote:
        assert_logits_close(model(**PROMPTS, use_cache=True).logits[real], prompt)
        outputs = run()
        for output, local in zip(outputs, expected, strict=True):
            assert_same(output, local)
        assert groups_of(remote.pool) == GROUPS[name]
        assert lengths_of(remote.pool, outputs[2][CACHE_ARGUMENT]) == [{IDS.shape[1] + 2}]


@pytest.mark.parametrize("name", ["glm_moe_dsa", "minimax_m3_vl_text"])
@pytest.mark.parametrize("way", ["stream", "no hooks"])
def test_a_selection_without_shared_memory(server: Server, name: str, way: str) -> None:
    def hidden(cache: Any) -> torch.Tensor:
        run = model.model.forward if way == "no hooks" else model.model
        parts = (run(ids, **{CACHE_ARGUMENT: cache}) for ids in IDS.split([15, 3, 1], dim=1))
        return torch.cat([part.last_hidden_state for part in parts], dim=1)

    model = shrunk(name)
    expected = model.model(IDS).last_hidden_state
    with attnd.Client(server.address, regions=False) as client, attach(model, client) as remote:
        assert_logits_close(hidden(remote.new_cache()), expected)


@pytest.mark.parametrize("name", ["deepseek_v32", "minimax_m3_vl_text", "t5"])
def test_closing_restores_the_model_and_its_code(name: str) -> None:
    def state() -> list[object]:
        configs = (getattr(module, "config", None) for module in model.modules())
        return [
            [set(vars(module)) for module in model.modules()],
            [config._attn_implementation for config in configs if config],
            dict(vars(sys.modules[type(model).__module__])),
        ]

    model = encoder_decoder(name) if name == "t5" else shrunk(name)
    twin = copy.deepcopy(model)
    attach(model).close()  # transformers notes some things on a first pass.
    before = state()
    first, second = attach(model), attach(twin)
    assert state() != before
    first.close()
    if name != "t5":
        assert_logits_close(twin(IDS).logits, model(IDS).logits)
    second.close()
    assert state() == before


@pytest.mark.filterwarnings("ignore")
def test_a_compiled_model_with_an_indexer() -> None:
    model = shrunk("glm_moe_dsa")
    expected = model(IDS).logits
    with attach(model):
        assert_logits_close(torch.compile(model, backend="eager")(IDS).logits, expected)


def test_an_fp8_latent_of_the_usual_size_is_an_mla_record() -> None:
    config = shrunk_config("deepseek_v3")
    sizes = {"kv_lora_rank": 512, "qk_rope_head_dim": 64, "head_dim": 64, "num_hidden_layers": 1}
    model = build("deepseek_v3", type(config)(**config.to_dict() | sizes), "eager")
    expected = model(IDS).logits
    with attach(model, cache_dtype="fp8") as remote:
        assert 0 < (model(IDS).logits - expected).norm() < 6e-2 * expected.norm()
        assert isinstance(remote.pool, attnd.Pool)
        assert remote.pool.spec.groups[0].mla_record


@pytest.mark.parametrize("name", ["deepseek_v3", "deepseek_v32"])
def test_a_long_first_prompt_attends_to_expanded_keys(server: Server, name: str) -> None:
    config = shrunk_config(name)
    config.index_topk = 301
    model, inputs = build(name, config, "eager"), left_padded(300, 270)
    expected = generate(model, inputs, 4, pad_token_id=0)
    calls = server.metric("attnd_calls_total", "Attend")
    with attach(model) as remote:
        assert_same(output := generate(model, inputs, 4, pad_token_id=0), expected)
        assert lengths_of(remote.pool, output[CACHE_ARGUMENT]) == [{303}, {273}]
    assert server.metric("attnd_calls_total", "Attend") - calls == 4


def test_the_up_projections_are_those_that_the_model_has_now() -> None:
    def change(model: Any) -> None:
        torch.manual_seed(1)
        model.model.layers[0].self_attn.kv_b_proj.weight.data.neg_()
        adapter = peft.LoraConfig(target_modules=r".*[12]\..*kv_b_proj", init_lora_weights=False)
        peft.inject_adapter_in_model(adapter, model).eval()

    model, twin = shrunk("deepseek_v3"), shrunk("deepseek_v3")
    change(twin)
    with attach(model):
        change(model)
        assert_same(generate(model, PROMPT, 3), generate(twin, PROMPT, 3))
        model.model.layers[3].self_attn.kv_b_proj.register_forward_hook(lambda *io: io[2].tanh())
        with pytest.raises(attnd.Unsupported, match=r"layers\.3.* not a linear map"):
            model(IDS)


def test_an_up_projection_may_round_each_tokens_input_but_not_clamp_it() -> None:
    def to_int8(_: Any, inputs: Any) -> Any:
        scale = inputs[0].abs().amax(-1, keepdim=True).clamp(min=1e-9) / 127
        return (inputs[0] / scale).round() * scale

    model = shrunk("deepseek_v3")
    expected, linear = model(IDS).logits, model.model.layers[1].self_attn.kv_b_proj
    with linear.register_forward_pre_hook(to_int8), attach(model):
        assert_logits_close(model(IDS).logits, expected)
    linear.register_forward_pre_hook(lambda _, inputs: inputs[0].clamp(-1, 1))
    with pytest.raises(attnd.Unsupported, match="not a linear map"):
        attach(model)


def test_an_expansion_with_a_bias_is_refused() -> None:
    model = shrunk("deepseek_v3")
    linear = model.model.layers[1].self_attn.kv_b_proj
    linear.bias = torch.nn.Parameter(torch.full((linear.out_features,), 1e-4))
    with pytest.raises(attnd.Unsupported, match="not a linear map"):
        attach(model)
    assert "expand_kv" not in vars(model.model.layers[0].self_attn)


def test_latents_are_handed_over_and_batched_continuously() -> None:
    model = shrunk("deepseek_v3")
    expected = generate(model, PROMPT, 4)
    local = model(IDS[:, :-1])[CACHE_ARGUMENT]
    config = transformers.GenerationConfig(max_new_tokens=4, do_sample=False, eos_token_id=-1)
    with attach(model) as remote:
        (cache := remote.new_cache()).extend((layer.keys, layer.values) for layer in local.layers)
        assert_same(generate(model, PROMPT, 4, **{CACHE_ARGUMENT: cache}), expected)
        (result,) = model.generate_batch(IDS.tolist(), config, progress_bar=False).values()
        assert result.generated_tokens == expected.sequences[0, -4:].tolist()
        assert groups_of(remote.pool) == [LATENTS]


@pytest.mark.parametrize("name", ["qwen3_5_text", "deepseek_v32"])
def test_continuous_batching_refuses_what_it_would_lose(name: str) -> None:
    with attach(model := shrunk(name)), pytest.raises(attnd.Unsupported):
        model.init_continuous_batching()


@pytest.mark.parametrize("variant", ["another score", "fewer keys", "few heads"])
def test_an_indexer_that_select_cannot_replace_stays_local(
    monkeypatch: pytest.MonkeyPatch, caplog: pytest.LogCaptureFixture, variant: str
) -> None:
    caplog.set_level("INFO", "attnd")
    config = shrunk_config("glm_moe_dsa")
    config.index_n_heads = 2 if variant == "few heads" else 16
    model = build("glm_moe_dsa", config, "eager")
    kind = type(model.model.layers[0].self_attn.indexer)
    if variant == "another score":
        monkeypatch.setattr(torch.nn.functional, "relu", torch.square)
    if variant == "fewer keys":
        forward = kind.forward
        fewer = functools.wraps(forward)(lambda *a, **k: forward(*a, **k)[..., :-1])
        monkeypatch.setattr(kind, "forward", fewer)
    expected = generate(model, PROMPTS, 4, pad_token_id=0, num_beams=2)
    with attach(model) as remote:
        assert_same(generate(model, PROMPTS, 4, pad_token_id=0, num_beams=2), expected)
        assert groups_of(remote.pool) == [LATENTS]
    assert ("2 index heads" if variant == "few heads" else "does not choose as") in caplog.text


@pytest.mark.parametrize("name", ["falcon_h1", "qwen3_5_text", "glm_moe_dsa"])
def test_rows_are_copied_repeated_selected_and_reset(name: str) -> None:
    model, ids = shrunk(name), left_padded(20, 20)["input_ids"]
    expected = model(ids).logits
    with attach(model) as remote:
        go_on(model, ids[:, :19], cache := remote.new_cache())
        twin = copy.deepcopy(cache)
        cache.batch_repeat_interleave(2)
        cache.batch_select_indices(torch.tensor([3, 0, 2]))
        assert_logits_close(go_on(model, ids[[1, 0, 1], 19:], cache), expected[[1, 0, 1], 19:])
        assert_logits_close(go_on(model, ids[:, 19:], twin), expected[:, 19:])
        cache.reset()
        assert_logits_close(go_on(model, ids, cache), expected)


@pytest.mark.parametrize("name", ["lfm2_moe", "deepseek_v32", *["qwen3_5_text"] * (not IS_OLD)])
def test_assisted_generation_crops_every_state(server: Server, name: str) -> None:
    model, assistant = shrunk(name), shrunk(name)
    assistant.lm_head.weight.data += 0.03 * torch.randn_like(assistant.lm_head.weight)
    assistant.generation_config.assistant_confidence_threshold = 0
    assistant.generation_config.num_assistant_tokens = 3
    expected = generate(model, PROMPT, 12)
    truncates = server.metric("attnd_calls_total", "TruncateSequences")
    with attach(model), attach(assistant):
        assert_same(generate(model, PROMPT, 12, assistant_model=assistant), expected)
    assert server.metric("attnd_calls_total", "TruncateSequences") > truncates


def test_a_crop_that_a_recurrent_state_cannot_follow_changes_nothing() -> None:
    model = shrunk("qwen3_5_text")
    expected = model(IDS).logits[:, -1:]
    with attach(model) as remote:
        go_on(model, IDS[:, :-1], cache := remote.new_cache())
        with pytest.raises((RuntimeError, attnd.Unsupported), match="crop"):
            cache.crop(-2)
        assert_logits_close(go_on(model, IDS[:, -1:], cache), expected)


@pytest.mark.parametrize("error", [ValueError, KeyboardInterrupt])
def test_a_failed_pass_spoils_a_recurrent_state_only_if_it_had_one(error: Any) -> None:
    def fail(*_: Any) -> None:
        raise error

    def failing_pass() -> None:
        with model.model.layers[1].register_forward_hook(fail), pytest.raises(error):
            go_on(model, IDS, cache)

    model = shrunk("qwen3_5_text")
    expected = model(IDS).logits
    with attach(model) as remote:
        cache = remote.new_cache()
        failing_pass()
        assert_logits_close(go_on(model, IDS, cache), expected)
        failing_pass()
        with pytest.raises(attnd.FailedPrecondition, match="cannot be taken back"):
            go_on(model, IDS, cache)
        cache.reset()
        assert_logits_close(go_on(model, IDS, cache), expected)


@pytest.mark.parametrize("window_tokens", [None, 256])
def test_gemma4_sees_an_image_both_ways(window_tokens: int | None) -> None:
    model, inputs = gemma4_with_images()
    real = inputs["attention_mask"].bool()
    expected, prompt = generate(model, inputs, 6), model(**inputs).logits[real]
    one_way = model(**inputs | {"mm_token_type_ids": 0 * inputs["input_ids"]}).logits[real]
    assert (one_way - prompt).abs().max() > 0.1
    with attach(model, window_tokens=window_tokens) as remote:
        assert_logits_close(model(**inputs).logits[real], prompt)
        assert_same(output := generate(model, inputs, 6), expected)
        assert groups_of(remote.pool) == GROUPS["gemma4_text"]
        assert lengths_of(remote.pool, output[CACHE_ARGUMENT]) == [{30}, {21}]


@pytest.mark.parametrize("name", ["t5", "bart"])
def test_cross_attention(client: attnd.Client, name: str) -> None:
    model = encoder_decoder(name)
    expected = generate(model, PROMPTS, 6, num_beams=2)
    with attach(model, client) as remote:
        assert_same(output := generate(model, PROMPTS, 6, num_beams=2), expected)
        cache = output[CACHE_ARGUMENT]
        assert lengths_of(remote.pool, cache.self_attention_cache) == [{6}] * 6
        assert lengths_of(remote.cross_pool, cache.cross_attention_cache) == [{25}] * 6
        cache.close()
        assert isinstance(remote.cross_pool, attnd.Pool)
        assert remote.cross_pool.inspect().sequences == 0


@pytest.mark.parametrize("shard", [None, "keys"])
def test_cross_attention_takes_any_batch(own_server: Server, shard: Any) -> None:
    model, inputs = encoder_decoder("bart"), left_padded(100, 90, 100, 7)
    first = {name: tensor[:1] for name, tensor in inputs.items()}
    expected, beams = generate(model, first, 3), generate(model, inputs, 3, num_beams=2)
    with attach(model, own_server.address, max_tokens=512, shard=shard) as remote:
        start = generate(model, first, 1)
        assert_same(held := generate(model, inputs, 3, num_beams=2), beams)
        pool_bytes = own_server.pool_bytes()
        assert_same(generate(model, inputs, 3, num_beams=2), beams)
        del held
        eventually(lambda: own_server.pool_bytes() == pool_bytes)
        pool = remote.cross_pool
        assert_same(generate(model, first, 3), expected)
        assert remote.cross_pool is pool
        so_far = {
            "decoder_input_ids": expected.sequences[:, 1:2],
            CACHE_ARGUMENT: start[CACHE_ARGUMENT],
        }
        assert_logits_close(model(**first, **so_far).logits[:, -1], expected.logits[1])
    assert own_server.pool_bytes() == 0


@pytest.mark.parametrize("error", [ValueError, KeyboardInterrupt])
def test_an_encoder_decoder_cache_is_undone_copied_and_cropped(error: Any) -> None:
    def fail(*_: Any) -> None:
        raise error

    def decode(rows: list[int], tokens: slice, cache: Any) -> Any:
        inputs = {name: tensor[rows] for name, tensor in PROMPTS.items()}
        return model(
            **inputs, decoder_input_ids=ids[rows, tokens], **{CACHE_ARGUMENT: cache}
        ).logits

    model, ids, rows = encoder_decoder("t5"), left_padded(6, 6, 6)["input_ids"], [0, 1, 2]
    expected = decode(rows, slice(6), None)
    with attach(model) as remote, remote.new_cache() as cache:
        for tokens in (slice(3), slice(3, 6)):
            with model.decoder.block[2].register_forward_hook(fail), pytest.raises(error):
                decode(rows, tokens, cache)
            assert_logits_close(decode(rows, tokens, cache), expected[:, tokens])
        twin = copy.deepcopy(cache)
        twin.crop(-2)
        twin.batch_select_indices(torch.tensor([2, 0]))
        assert_logits_close(decode([2, 0], slice(4, 6), twin), expected[[2, 0], 4:])


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=a_gpu)])
@pytest.mark.parametrize("name", REAL_SIZES)
def test_real_head_sizes_in_bf16(request: pytest.FixtureRequest, name: str, device: str) -> None:
    """In prefill, a second turn and decode, its error against f32 is under twice a local cache's.

    Rounding changes a few tokens' lists or experts altogether, so it takes the median.
    """

    def logits(model: Any) -> torch.Tensor:
        cache, parts = None, []
        for start, stop in itertools.pairwise([0, 150, *range(170, 183)]):
            tokens = {"input_ids": ids[:, start:stop], "attention_mask": mask[:, :stop]}
            output = model(**tokens, **{CACHE_ARGUMENT: cache}, use_cache=True)
            cache = output[CACHE_ARGUMENT]
            parts.append(output.logits)
        return torch.cat(parts, dim=1).float()

    def errors(logits: torch.Tensor) -> torch.Tensor:
        parts = (logits - exact).abs()[:, 32:].split([118, 20, 12], dim=1)
        return torch.stack([part.median() for part in parts])

    config = shrunk_config(name)
    config = type(config)(**config.to_dict() | REAL_SIZES[name])
    model = build(name, config, "sdpa").to(device, torch.bfloat16)
    ids, mask = (tensor.to(device) for tensor in left_padded(182, 150).values())
    exact = logits(copy.deepcopy(model).float())
    local = errors(logits(model))
    assert (local < 0.2 * exact.abs().median()).all()
    server = request.getfixturevalue("server" if device == "cpu" else "gpu_server")
    with attach(model, server.address) as remote:
        assert (errors(logits(model)) / local).max() < 2
        assert len(groups_of(remote.pool)) == len(GROUPS[name])


@a_gpu
@pytest.mark.parametrize("name", [*GROUPS, "long prompt", "images", "t5"])
def test_on_cuda(gpu_server: Server, name: str) -> None:
    def steps() -> float:
        return gpu_server.metric("attnd_channel_steps_total", '"committed",transport="memory"')

    if name == "images":
        model, inputs = gemma4_with_images()
    elif name == "long prompt":
        model, inputs = shrunk("deepseek_v3"), left_padded(300, 270)
    else:
        model, inputs = encoder_decoder(name) if name == "t5" else shrunk(name), PROMPTS
    model, inputs = model.cuda(), {key: tensor.cuda() for key, tensor in inputs.items()}
    oracle, given = model, inputs
    if IS_OLD and name == "minimax_m3_vl_text":
        # Its indexer can choose only padding. attnd treats such a row as PyTorch does on a CPU.
        model.set_attn_implementation("sdpa")
        oracle, given = copy.deepcopy(model).cpu(), PROMPTS
    expected = {n: generate(oracle, given, 6, pad_token_id=0, num_beams=n) for n in (1, 2)}
    before = steps()
    with attach(model, gpu_server.address) as remote:
        for beams, local in expected.items():
            assert_same(generate(model, inputs, 6, pad_token_id=0, num_beams=beams), local)
        assert name not in GROUPS or groups_of(remote.pool) == GROUPS[name]
        assert steps() - before >= 12

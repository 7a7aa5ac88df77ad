"""Models that change, or are wrapped, copied or inherited, while they are attached."""

import copy
import functools
import multiprocessing
import pickle
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import peft
import pytest
import torch
import transformers
from models import WINDOW, assert_logits_close, assert_same, generate, left_padded, tiny
from servers import Server, eventually
from transformers.models.qwen3 import modeling_qwen3

import attnd
from attnd.torch import Linear
from attnd.transformers import RemoteCache, attach

PROMPTS = left_padded(3 * WINDOW + 1, WINDOW + 3, 2)
IDS = left_padded(2 * WINDOW + 3)["input_ids"]
BOTH = pytest.mark.parametrize("fused", [False, True])


@pytest.fixture(autouse=True)
def no_gradients() -> Iterator[None]:
    with torch.no_grad():
        yield


def attention_of(model: Any) -> Any:
    return model.model.layers[1].self_attn


def with_lora(model: Any) -> Any:
    torch.manual_seed(1)
    config = peft.LoraConfig(
        task_type="CAUSAL_LM", target_modules=["q_proj", "v_proj"], init_lora_weights=False
    )
    return peft.get_peft_model(model, config).eval()


def set_window(model: Any, tokens: int) -> None:
    model.config.sliding_window = tokens


def keep_two_layers(model: Any) -> None:
    model.config.num_hidden_layers = 2


CHANGES: dict[str, Callable[[Any], object]] = {
    "data": lambda m: attention_of(m).v_proj.weight.data.mul_(2),
    "one element": lambda m: attention_of(m).o_proj.weight.data[3, 5:6].add_(9),
    "numpy": lambda m: attention_of(m).k_proj.weight.detach().numpy().fill(0.1),
    "new data": lambda m: setattr(attention_of(m).q_proj.weight, "data", torch.ones(64, 64)),
    "new bias": lambda m: setattr(
        attention_of(m).o_proj, "bias", torch.nn.Parameter(torch.ones(64))
    ),
    "loaded": lambda m: m.load_state_dict(tiny("mistral", seed=1).state_dict()),
    "merged adapter": lambda m: with_lora(m).merge_and_unload(),
    "rotary frequencies": lambda m: m.model.rotary_emb.inv_freq.mul_(0.5),
    "rotary scale": lambda m: setattr(m.model.rotary_emb, "attention_scaling", 1.5),
    "wider window": lambda m: set_window(m, 2 * WINDOW),
    "fewer layers": keep_two_layers,
}


@BOTH
@pytest.mark.parametrize("change", CHANGES)
def test_serves_the_model_as_it_is_now(server: Server, change: str, fused: bool) -> None:
    model, twin = tiny("mistral"), tiny("mistral")
    before = generate(twin, PROMPTS, 4)
    CHANGES[change](twin)
    after = generate(twin, PROMPTS, 4)
    assert not torch.allclose(after.logits[0], before.logits[0], atol=1e-2)
    with attach(model, server.address, fused=fused, window_tokens=256):
        assert_same(generate(model, PROMPTS, 4), before)
        CHANGES[change](model)
        assert_same(generate(model, PROMPTS, 4), after)


@pytest.mark.parametrize("memory", ["own", "file", "shared", "numpy", "inference"])
def test_a_write_between_two_tokens(server: Server, tmp_path: Path, memory: str) -> None:
    def decode(model: Any, write: Callable[[], object]) -> Any:
        cache = model(IDS[:, :-1]).past_key_values
        write()
        return model(IDS[:, -1:], past_key_values=cache).logits

    twin = tiny("qwen3")
    expected = decode(twin, lambda: attention_of(twin).q_norm.weight.data.neg_())
    with torch.inference_mode(memory == "inference"), torch.no_grad():
        model = tiny("qwen3")
        if memory == "file":
            model.save_pretrained(tmp_path)
            model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
        if memory == "shared":
            model.share_memory()
        weight = attention_of(model).q_norm.weight
        view = weight.detach().numpy() if memory == "numpy" else None

        def write() -> None:
            elements = weight.data if view is None else view
            elements *= -1

        with attach(model, server.address, fused=True):
            assert_logits_close(decode(model, write), expected)
            uploads = server.metric("attnd_calls_total", "BeginUpload")
            generate(model, PROMPTS, 3)
            assert server.metric("attnd_calls_total", "BeginUpload") == uploads


def test_changed_sinks(server: Server) -> None:
    model, twin = tiny("gpt_oss"), tiny("gpt_oss")
    attention_of(twin).sinks.data.add_(3)
    with attach(model, server.address):
        model(IDS)
        attention_of(model).sinks.data.add_(3)
        assert_logits_close(model(IDS).logits, twin(IDS).logits)


@BOTH
def test_a_cast_model_gets_a_new_pool(server: Server, fused: bool) -> None:
    model = tiny("llama").bfloat16()
    expected = copy.deepcopy(model).float()(IDS).logits
    with attach(model, server.address, fused=fused):
        old = model(IDS).past_key_values
        assert_logits_close(model.float()(IDS).logits, expected)
        with pytest.raises(attnd.Unsupported, match=r"this cache holds .*bfloat16"):
            model(IDS, past_key_values=old)


def replace_attention(model: Any) -> None:
    model.model.layers[1].self_attn = attention_of(tiny("llama"))


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (with_lora, "q_proj has type Linear from peft"),
        (lambda m: attention_of(m).o_proj.register_forward_hook(lambda *_: None), "has hooks"),
        (lambda m: setattr(attention_of(m).o_proj, "forward", torch.neg), "forward of its own"),
        (replace_attention, "added later"),
        (lambda m: m.set_attn_implementation("sdpa"), "has become 'sdpa'"),
    ],
)
def test_fused_layers_refuse_what_they_cannot_follow(
    server: Server, change: Any, words: str
) -> None:
    model = tiny("llama")
    with attach(model, server.address, fused=True):
        cache = model(IDS).past_key_values
        change(model)
        with pytest.raises(attnd.Error, match=words):
            model(IDS[:, :1], past_key_values=cache)


@pytest.mark.parametrize(
    ("owner", "name"),
    [
        (modeling_qwen3, "apply_rotary_pos_emb"),
        (modeling_qwen3, "rotate_half"),
        (modeling_qwen3.Qwen3Attention, "forward"),
        (modeling_qwen3.Qwen3RMSNorm, "forward"),
        (torch.nn.Linear, "forward"),
    ],
)
def test_fused_layers_refuse_patched_code(
    server: Server, monkeypatch: pytest.MonkeyPatch, owner: Any, name: str
) -> None:
    model, original = tiny("qwen3"), getattr(owner, name)
    patch = functools.wraps(original)(lambda *args, **kwargs: original(*args, **kwargs))
    words = f"{owner.__name__}.{name} has been replaced"
    with attach(model, server.address, fused=True):
        cache = model(IDS).past_key_values
        monkeypatch.setattr(owner, name, patch)
        with pytest.raises(attnd.Unsupported, match=words):
            model(IDS[:, :1], past_key_values=cache)
    with pytest.raises(attnd.Unsupported, match=words):
        attach(model, server.address, fused=True)


def test_linear_refuses_a_patched_class(server: Server, monkeypatch: pytest.MonkeyPatch) -> None:
    monkeypatch.setattr(torch.nn.Linear, "forward", lambda _, x: x)
    with attnd.Client(server.address) as client, pytest.raises(attnd.Unsupported, match="replaced"):
        Linear(torch.nn.Linear(4, 4), client=client)


@BOTH
def test_layers_removed_before_and_after_attaching(server: Server, fused: bool) -> None:
    model = tiny("llama")
    del model.model.layers[3]
    expected = generate(model, PROMPTS, 4)
    with attach(model, server.address, fused=fused):
        assert_same(generate(model, PROMPTS, 4), expected)
        del model.model.layers[2]
        with pytest.raises(attnd.Unsupported, match="layer 2 did not write"):
            model(IDS)


def test_dropped_weights_are_not_left_out_silently(server: Server, tmp_path: Path) -> None:
    model = tiny("llama")
    with attach(model, server.address, fused=True, drop_weights=True):
        with pytest.raises(attnd.FailedPrecondition, match="state_dict would lack"):
            model.save_pretrained(tmp_path)
        with pytest.raises(attnd.FailedPrecondition, match="cannot be loaded"):
            model.load_state_dict(tiny("llama", seed=1).state_dict(), strict=False)
        attention_of(model).q_proj = torch.nn.Linear(64, 64)
        with pytest.raises(attnd.FailedPrecondition, match="kept no weights"):
            model(IDS)


@pytest.mark.parametrize("order", ["wrapped first", "attached first", "compiled"])
def test_a_wrapped_model_keeps_its_cache_on_the_server(server: Server, order: str) -> None:
    compiled = order == "compiled"
    wrap: Any = (lambda m: torch.compile(m, backend="eager")) if compiled else with_lora
    twin = tiny("llama", num_hidden_layers=2)
    twin = twin if compiled else with_lora(twin)
    model = tiny("llama", num_hidden_layers=2)
    model = model if order == "attached first" else wrap(model)
    with attach(model, server.address):
        model = wrap(model) if order == "attached first" else model
        output, generated = model(IDS), generate(model, PROMPTS, 4)
    assert isinstance(output.past_key_values, RemoteCache)
    assert isinstance(generated.past_key_values, RemoteCache)
    assert_logits_close(output.logits, twin(IDS).logits)
    assert_same(generated, generate(twin, PROMPTS, 4))


def test_refuses_wrappers_that_would_keep_the_cache_local(server: Server) -> None:
    prefix = peft.PrefixTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2)
    with pytest.raises(attnd.Unsupported, match="PREFIX_TUNING"):
        attach(peft.get_peft_model(tiny("llama"), prefix), server.address)
    with pytest.raises(attnd.Unsupported, match="holds 2"):
        attach(torch.nn.ModuleList([tiny("llama"), tiny("llama")]), server.address)


@BOTH
@pytest.mark.parametrize("duplicate", [copy.deepcopy, pickle.dumps])
def test_an_attached_model_refuses_to_be_copied(
    server: Server, duplicate: Any, fused: bool
) -> None:
    model = tiny("llama")
    expected = model(IDS).logits
    with attach(model, server.address, fused=fused):
        for part in (model, model.model):
            with pytest.raises(attnd.Unsupported, match="close the attachment first"):
                duplicate(part)
        with pytest.raises(attnd.Unsupported, match="cannot be pickled"):
            pickle.dumps(model(IDS).past_key_values)
    assert torch.equal(copy.deepcopy(model)(IDS).logits, expected)


def test_a_cache_refuses_to_be_listed_or_assigned(server: Server) -> None:
    model = tiny("llama")
    with attach(model, server.address):
        cache = model(IDS).past_key_values
        uses: tuple[Callable[[], object], ...] = (
            lambda: setattr(cache.layers[0], "values", torch.zeros(1, 2, 3, 16)),
            lambda: list(cache),
        )
        for use in uses:
            with pytest.raises(attnd.Unsupported, match="cannot be listed or assigned"):
                use()


@BOTH
def test_a_dropped_cache_frees_its_pages_at_once(server: Server, fused: bool) -> None:
    model = tiny("llama")
    with attach(model, server.address, max_tokens=256, fused=fused) as remote:
        output = generate(model, PROMPTS, 4, num_beams=2)
        pool = remote.pool
        assert isinstance(pool, attnd.Pool)
        assert pool.inspect().free_pages != [16]
        del output
        eventually(lambda: pool.inspect().free_pages == [16])


@BOTH
@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_child_is_refused_and_frees_nothing(
    server: Server, fused: bool, monkeypatch: pytest.MonkeyPatch
) -> None:
    def child() -> None:
        uses: tuple[Callable[[], object], ...] = (
            lambda: model(IDS),
            lambda: model(IDS, use_cache=False),
            lambda: model(IDS[:, -1:], past_key_values=cache),
            lambda: cache.crop(-1),
            lambda: linear(q),
        )
        for use in uses:
            with pytest.raises(attnd.FailedPrecondition, match="forked"):
                use()
        for resource in (cache, remote, linear):
            resource.close()
        assert torch.equal(model(IDS).logits, expected)

    monkeypatch.setenv("ATTND_SERVER", server.address)
    model, q = tiny("llama"), torch.ones(1, 2, 4)
    expected, linear = model(IDS).logits, Linear(torch.nn.Linear(4, 4))
    before = linear(q)
    with attach(model, server.address, fused=fused) as remote:
        cache = model(IDS[:, :-1]).past_key_values
        process = multiprocessing.get_context("fork").Process(target=child, daemon=True)
        process.start()
        process.join(60)
        assert process.exitcode == 0
        assert_logits_close(model(IDS[:, -1:], past_key_values=cache).logits, expected[:, -1:])
    assert torch.equal(linear(q), before)

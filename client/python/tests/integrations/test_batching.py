"""transformers' continuous batching on an attached model."""

import contextlib
import random
from types import SimpleNamespace
from typing import Any

import pytest
import torch
from models import tiny
from servers import Cluster, Server, serve
from torch.nn.modules.module import register_module_forward_hook
from transformers import (
    CompileConfig,
    ContinuousBatchingConfig,
    GenerationConfig,
    GPT2Config,
    GPT2LMHeadModel,
)

import attnd
from attnd.torch import Stepper
from attnd.transformers import attach
from attnd.transformers._batching import packed
from attnd.transformers._batching.graphs import MOST_ROWS, Graphs, padded

NEW = 12
_random = random.Random(0)
PROMPTS = [[_random.randrange(1, 128) for _ in range(n)] for n in (5, 40, 1, 17, 33, 16, 70)]


def greedy(**changes: Any) -> GenerationConfig:
    return GenerationConfig(**{"max_new_tokens": NEW, "do_sample": False} | changes)


def alone(model: Any, prompts: list[list[int]] = PROMPTS, new: int = NEW) -> list[list[int]]:
    """Each prompt's tokens from `generate`, with the model's own attention and cache."""
    runs = (model.generate(torch.tensor([prompt]), max_new_tokens=new) for prompt in prompts)
    return [run[0, len(prompt) :].tolist() for run, prompt in zip(runs, prompts, strict=True)]


def batched(model: Any, prompts: Any = PROMPTS, generation: Any = None, **config: Any) -> list[Any]:
    results = model.generate_batch(
        prompts, generation or greedy(), ContinuousBatchingConfig(**config), progress_bar=False
    )
    return list(results.values())


def tokens_of(results: list[Any]) -> list[list[int]]:
    assert [result.error for result in results] == [None] * len(results)
    return [result.generated_tokens for result in results]


def results_of(manager: Any, count: int) -> dict[str, Any]:
    ended: dict[str, Any] = {}
    while len(ended) < count:
        if (result := manager.get_result(timeout=60)).is_finished():
            ended[result.request_id] = result
    return ended


@pytest.mark.parametrize("kind", ["llama", "mistral", "gemma2", "gpt_oss"])
def test_gives_the_local_tokens(server: Server, kind: str) -> None:
    model = tiny(kind)
    expected = alone(model)
    with attach(model, server.address) as attachment:
        assert tokens_of(batched(model, max_batch_tokens=24)) == expected
        assert attachment.pool.inspect().sequences == 0
    assert "init_continuous_batching" not in vars(model)


@pytest.mark.parametrize(
    ("arguments", "config"),
    [
        ({"max_tokens": 96}, {"safety_margin": 0}),
        ({"max_tokens": 112}, {"scheduler_type": "prefill_first", "max_batch_tokens": 8}),
        ({"window_tokens": 176}, {}),
        ({}, {"max_requests_per_batch": 2}),
    ],
)
def test_requests_take_turns_in_a_small_pool(server: Server, arguments: Any, config: Any) -> None:
    model = tiny("qwen2")
    expected = alone(model)
    with attach(model, server.address, **arguments):
        assert tokens_of(batched(model, **config)) == expected


@pytest.mark.parametrize("shard", ["heads", "keys"])
def test_a_sharded_cache(cluster: Cluster, shard: Any) -> None:
    model = tiny("llama")
    expected = alone(model)
    with attach(model, cluster.target, shard=shard, range_tokens=16):
        assert tokens_of(batched(model)) == expected


def test_a_bad_request_fails_alone(server: Server) -> None:
    model = tiny("llama")
    prompts = [PROMPTS[0], [1] * 65, [], [128], [1] * 60]
    expected = alone(model, prompts[:1])
    with attach(model, server.address, max_tokens=64):
        good, too_long, empty, unknown, outgrows = batched(model, prompts)
    assert tokens_of([good]) == expected
    assert "the pool holds 64" in too_long.error
    assert "each from 0 to 127" in empty.error
    assert "each from 0 to 127" in unknown.error
    assert "pages" in outgrows.error
    assert len(outgrows.generated_tokens) == 5


@pytest.mark.parametrize("kind", ["longrope", "learned"])
def test_a_request_ends_with_the_models_positions(server: Server, kind: str) -> None:
    if kind == "learned":
        torch.manual_seed(0)
        sizes = {"vocab_size": 128, "n_embd": 32, "n_layer": 2, "n_head": 2, "n_positions": 32}
        config = GPT2Config(**sizes, bos_token_id=None, eos_token_id=None, initializer_range=0.2)
        model = GPT2LMHeadModel(config).eval()
    else:
        factors = {"short_factor": [1.0] * 8, "long_factor": [9.0] * 8, "factor": 4.0}
        rope = {"rope_type": kind, "rope_theta": 1e4, "original_max_position_embeddings": 32}
        model = tiny("llama", rope_parameters=rope | factors, max_position_embeddings=128)
    prompts = [PROMPTS[0], PROMPTS[1], PROMPTS[1][:30]]
    expected = alone(model, prompts[:1])
    with attach(model, server.address):
        good, too_long, outgrows = batched(model, prompts)
    assert tokens_of([good]) == expected
    assert too_long.error == outgrows.error == "in a batch, this model's positions end at 32 tokens"
    assert len(outgrows.generated_tokens) == 3


def test_bad_arguments_fail_alone(server: Server) -> None:
    model, config = tiny("llama"), ContinuousBatchingConfig(per_request_processors=True)
    with (
        attach(model, server.address),
        model.continuous_batching_context_manager(
            greedy(do_sample=True, temperature=0.5), continuous_batching_config=config
        ) as manager,
    ):
        manager.add_request(PROMPTS[0], "good")
        manager.add_request(PROMPTS[0], "frozen", temperature=0.0)
        manager.add_request([1.5], "fraction")
        ended = results_of(manager, 3)
    assert len(tokens_of([ended["good"]])[0]) == NEW
    assert "not finite" in ended["frozen"].error
    assert "integer" in ended["fraction"].error


def test_waits_for_the_servers_limit_on_sequences() -> None:
    model = tiny("llama")
    expected = alone(model)
    with serve("--max-live-sequences", "4") as server, attach(model, server.address):
        assert tokens_of(batched(model)) == expected


def test_windows_let_a_request_outgrow_the_pool(server: Server) -> None:
    model, prompts = tiny("mistral"), [PROMPTS[0], PROMPTS[-1] * 6]
    expected = alone(model, prompts)
    with attach(model, server.address, max_tokens=64, window_tokens=256):
        assert tokens_of(batched(model, prompts)) == expected


def test_follows_changed_sinks(server: Server) -> None:
    model = tiny("gpt_oss")
    with (
        attach(model, server.address),
        model.continuous_batching_context_manager(greedy()) as manager,
    ):
        before = alone(model, PROMPTS[:1])
        for layer in model.model.layers:
            layer.self_attn.sinks.data += 5
        manager.add_request(PROMPTS[0], "after")
        after = tokens_of([results_of(manager, 1)["after"]])
        assert after == alone(model, PROMPTS[:1]) != before


def test_sampling_and_its_log_probabilities(server: Server) -> None:
    model, prompt = tiny("llama"), PROMPTS[1]
    drawn = greedy(do_sample=True, temperature=0.7, top_k=5, num_return_sequences=3)
    config = ContinuousBatchingConfig(return_logprobs=True, seed=1)

    def draw() -> list[Any]:
        with model.continuous_batching_context_manager(
            drawn, continuous_batching_config=config
        ) as manager:
            manager.add_request(prompt)
            return list(results_of(manager, 3).values())

    with attach(model, server.address):
        results = draw()
        assert tokens_of(draw()) == tokens_of(results)
    assert len({tuple(tokens) for tokens in tokens_of(results)}) == 3
    for result in results:
        with torch.no_grad():
            ids = torch.tensor([prompt + result.generated_tokens])
            logits = model(ids).logits[0, len(prompt) - 1 : -1] / 0.7
        logits[logits < logits.topk(5).values[:, -1:]] = -torch.inf
        expected = logits.log_softmax(-1).gather(1, ids[0, len(prompt) :, None]).flatten()
        torch.testing.assert_close(torch.tensor(result.logprobs), expected, atol=1e-4, rtol=0)


def test_streams_stops_at_the_end_token_and_cancels(server: Server) -> None:
    model = tiny("llama")
    (expected,) = alone(model, PROMPTS[:1])
    expected = expected[: expected.index(expected[6]) + 1]
    with (
        attach(model, server.address) as attachment,
        model.continuous_batching_context_manager(greedy()) as manager,
    ):
        manager.add_request(PROMPTS[1], "endless", max_new_tokens=8000)
        manager.add_request(PROMPTS[0], "short", streaming=True, eos_token_id=expected[-1])
        streamed = [manager.get_result(timeout=60).generated_tokens for _ in expected]
        manager.cancel_request("endless")
        manager.stop()
        assert manager.get_result() is None
        assert attachment.pool.inspect().sequences == 0
    assert streamed == [expected[: i + 1] for i in range(len(expected))]


def test_outlives_a_restart_of_the_server(own_server: Server) -> None:
    model, passes = tiny("llama"), []
    expected = alone(model)

    def restart_once(*_: object) -> None:
        passes.append(None)
        if len(passes) == 5:
            own_server.kill()
            own_server.start()

    with (
        attach(model, own_server.address),
        model.continuous_batching_context_manager(greedy()) as manager,
    ):
        with model.model.layers[2].register_forward_pre_hook(restart_once):
            names = manager.add_requests(PROMPTS)
            ended = results_of(manager, len(PROMPTS))
        assert tokens_of([ended[name] for name in names]) == expected

        own_server.kill()
        manager.add_request(PROMPTS[0], "lost")
        assert own_server.address in results_of(manager, 1)["lost"].error
        own_server.start()
        manager.add_request(PROMPTS[0], "later")
        assert results_of(manager, 1)["later"].generated_tokens == expected[0]


def test_a_persistent_manager_goes_with_the_attachment(server: Server) -> None:
    model = tiny("llama")
    expected = alone(model)
    with attach(model, server.address):
        for _ in range(2):
            results = model.generate_batch(PROMPTS, greedy(), persistent_manager=True)
            assert tokens_of(list(results.values())) == expected
    assert not hasattr(model, "_cached_continuous_batching_manager")


def test_a_graph_pads_by_at_most_a_quarter() -> None:
    sizes = {rows: padded(rows) for rows in range(1, MOST_ROWS + 1)}
    assert all(rows <= size <= max(rows + 15, 1.25 * rows) for rows, size in sizes.items())
    assert len(set(sizes.values())) == 16


@pytest.fixture(params=["cpu", "cuda:0"])
def replays(request: pytest.FixtureRequest, monkeypatch: pytest.MonkeyPatch) -> Any:
    """The sizes of the graphs that are replayed. On a CPU, an eager padded pass stands in."""
    sizes: list[int] = []
    plain_begin = Stepper.begin

    def begin(stepper: Stepper, batch: attnd.Batch, rows: int, graph: Any = None) -> None:
        sizes.extend([graph] if graph else [])
        plain_begin(stepper, batch, rows, graph=None if request.param == "cpu" else graph)

    def capture(graphs: Graphs, size: int) -> Any:
        logits = graphs._logits[:size]
        return SimpleNamespace(replay=lambda: logits.copy_(graphs._padded_pass(size)))

    monkeypatch.setattr(Stepper, "begin", begin)
    if request.param == "cpu":
        monkeypatch.setattr("attnd.transformers._batching.manager._can_record", lambda _: True)
        monkeypatch.setattr(Graphs, "_capture", capture)
        monkeypatch.setattr(packed, "watching_for_waits", contextlib.nullcontext)
    elif not torch.cuda.is_available():
        pytest.skip("there is no GPU")
    return SimpleNamespace(device=request.param, sizes=sizes)


def test_graphs_give_the_same_tokens_between_eager_passes_and_restarts(replays: Any) -> None:
    model, prompts = tiny("llama"), [*PROMPTS * 3, PROMPTS[-1] * 9]
    expected = alone(model, prompts)
    config = ContinuousBatchingConfig(max_batch_tokens=600)
    with (
        serve(device=replays.device, regions=None) as server,
        attach(model.to(replays.device), server.address),
        model.continuous_batching_context_manager(
            greedy(), continuous_batching_config=config
        ) as manager,
    ):
        for count in (len(prompts), 3):
            replays.sizes.clear()
            names = manager.add_requests(prompts[:count])
            ended = results_of(manager, count)
            assert tokens_of([ended[name] for name in names]) == expected[:count]
            assert padded(count) in replays.sizes
            server.kill()
            server.start()


def before(module: Any, work: Any) -> None:
    """Without a hook."""
    forward = module.forward
    module.forward = lambda x: forward(work(x))


@pytest.mark.parametrize("obstacle", ["sinks", "waits for the GPU", "cannot be captured"])
def test_a_model_that_cannot_be_captured_runs_eagerly(replays: Any, obstacle: str) -> None:
    if obstacle != "sinks" and replays.device == "cpu":
        pytest.skip("nothing waits on a CPU")
    model = tiny("gpt_oss" if obstacle == "sinks" else "llama")
    expected = alone(model)
    if obstacle == "waits for the GPU":
        before(model.model.norm, lambda x: x if x.sum().item() else x + 0)
    elif obstacle == "cannot be captured":
        before(model.model.norm, lambda x: torch.cuda.synchronize() or x)
    with (
        serve(device=replays.device, regions=None) as server,
        attach(model.to(replays.device), server.address),
    ):
        assert tokens_of(batched(model)) == expected
        assert tokens_of(batched(model, generation=greedy(do_sample=True, top_k=1))) == expected
        with pytest.raises(attnd.Unsupported, match=obstacle):
            batched(model, use_cuda_graph=True)
    assert not replays.sizes


@pytest.mark.parametrize("of_all_modules", [False, True])
def test_hooks_see_every_pass(replays: Any, of_all_modules: bool) -> None:
    model, passes = tiny("llama").to(replays.device), []
    norm = model.model.norm
    register = register_module_forward_hook if of_all_modules else norm.register_forward_hook
    with (
        serve(device=replays.device, regions=None) as server,
        attach(model, server.address),
        register(lambda module, *_: passes.append(0) if module is norm else None),
    ):
        batched(model)
    assert len(passes) >= NEW
    assert not replays.sizes


def test_padding_holds_no_garbage(replays: Any, monkeypatch: pytest.MonkeyPatch) -> None:
    """As with dynamic quantisation, each row depends on the whole tensor."""
    model = tiny("llama")
    before(model.model.layers[0].self_attn.o_proj, lambda x: x + 0 * x.abs().amax())
    expected, attend = alone(model), Stepper.attend

    def poisoned(stepper: Stepper, *layer: Any) -> None:
        layer[-1].fill_(torch.nan)
        attend(stepper, *layer)

    monkeypatch.setattr(Stepper, "attend", poisoned)
    with (
        serve(device=replays.device, regions=None) as server,
        attach(model.to(replays.device), server.address),
    ):
        assert tokens_of(batched(model)) == expected
    assert replays.sizes


def test_a_compiled_model_gives_the_same_tokens(replays: Any) -> None:
    model, prompts = tiny("llama"), [*PROMPTS, PROMPTS[-1] * 9]
    expected = alone(model, prompts)
    compilations = torch._dynamo.utils.counters["stats"]
    at_start = compilations["unique_graphs"]
    with (
        serve(device=replays.device, regions=None) as server,
        attach(model.to(replays.device), server.address),
    ):
        assert tokens_of(batched(model, prompts, default_compile_level=1)) == expected
    assert replays.sizes
    assert compilations["unique_graphs"] > at_start


@pytest.mark.parametrize(
    "config",
    [
        {"num_blocks": 8},
        {"cpu_offload_space": 1.0},
        {"use_cuda_graph": True},
        {"use_async_batching": True},
        {"decode_compile_config": CompileConfig()},
        {"scheduler_type": "shortest"},
    ],
)
def test_refuses_settings_by_name(server: Server, config: dict[str, Any]) -> None:
    model = tiny("llama")
    with attach(model, server.address), pytest.raises(attnd.Unsupported, match=next(iter(config))):
        batched(model, **config)


def test_refuses_models_that_it_cannot_pack(server: Server) -> None:
    model = tiny("llama")
    with attach(model, server.address, fused=True), pytest.raises(attnd.Unsupported, match="fused"):
        batched(model)

    chunked = tiny("llama4_text")
    with attach(chunked, server.address), pytest.raises(attnd.Unsupported, match="chunked"):
        batched(chunked)

    def copy_the_mask(_: object, args: Any, kwargs: Any) -> Any:
        mask = kwargs["attention_mask"]
        return args, kwargs | {"attention_mask": mask.clone() if mask.numel() == 1 else mask}

    model.model.layers[1].register_forward_pre_hook(copy_the_mask, with_kwargs=True)
    with attach(model, server.address), pytest.raises(attnd.Unsupported, match="mask"):
        batched(model)

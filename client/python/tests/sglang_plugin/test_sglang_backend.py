"""The back end and the pool under SGLang's own classes, against f64."""

import contextlib
import importlib.util
from collections.abc import Iterator
from types import SimpleNamespace
from typing import Any

import pytest

if not importlib.util.find_spec("sglang"):
    pytest.skip("there is no SGLang", allow_module_level=True)

from sglang_parts import DIM, Runner  # isort: skip

import torch
from servers import Cluster, Server, serve
from sglang.srt.model_executor.runner.shape_key import ShapeKey
from sglang.srt.model_executor.runner_backend import full_cuda_graph_backend

import attnd
from attnd.sglang import _hooks, _placement


@pytest.fixture
def runner(server: Server) -> Iterator[Runner]:
    with attnd.Client(server.address) as client:
        yield Runner(client)


@pytest.fixture
def graphs_of(monkeypatch: pytest.MonkeyPatch) -> Any:
    alone = SimpleNamespace(tp_group=SimpleNamespace(barrier=lambda: None))
    monkeypatch.setattr(full_cuda_graph_backend, "get_parallel", lambda: alone)
    return lambda runner: full_cuda_graph_backend.FullCudaGraphBackend(runner.graph_runner())


@pytest.mark.parametrize("fp8_scale", [None, 0.375, 1], ids=["f32", "calibrated", "by token"])
def test_prefill_and_decode(client: attnd.Client, fp8_scale: float | None) -> None:
    runner = Runner(client, fp8_scale=fp8_scale)
    runner.step("EXTEND", {3: 10, 1: 3})
    runner.share(3, 2, pages=2)
    runner.step("MIXED", {3: 7, 2: 5, 1: 1})
    for _ in range(5):
        runner.step("DECODE", {1: 1, 2: 1, 3: 1})


@pytest.mark.parametrize("fp8_scale", [0.375, 1], ids=["calibrated", "by token"])
def test_the_pools_size_leaves_room_for_its_scales(
    server: Server, monkeypatch: pytest.MonkeyPatch, fp8_scale: float
) -> None:
    with attnd.Client(server.address) as client:
        pool = Runner(client, fp8_scale=fp8_scale).token_to_kv_pool
        room = pool.remote.inspect().bytes
    monkeypatch.setattr(_hooks._models, "checked_layers", lambda _: pool.layers)
    monkeypatch.setattr(_placement, "pool_bytes", lambda _, __, share: share * room)
    counted = _hooks._pool_bytes(None, SimpleNamespace(kv_cache_dtype=pool.dtype), 0)
    # SGLang's own count is a byte for each element of 2 layers' K and V, which have 2 heads.
    assert counted / (2 * 2 * 2 * DIM) == pytest.approx(pool.size + pool.page_size, rel=0.04)


def test_a_pass_makes_no_call(runner: Runner, server: Server) -> None:
    runner.step("EXTEND", {1: 9})
    before = server.calls()
    runner.step("DECODE", {1: 1})
    assert server.calls() == before


@pytest.mark.parametrize("mode", ["DECODE", "EXTEND"])
def test_padding_is_not_stored(runner: Runner, mode: str) -> None:
    runner.step("EXTEND", {1: 9})
    batch, inputs = runner.batch(mode, {1: 1}), runner.inputs(3)
    batch.positions = torch.tensor([9])
    batch._pad_inputs_to_size(runner, 3, 3)
    batch.batch_size = 3
    runner.check({1: 1}, inputs, runner.eager(batch, inputs))
    keys, _ = runner.token_to_kv_pool.remote.read_pages(2, [0])
    assert not keys.any()


def test_there_is_no_local_cache(runner: Runner) -> None:
    assert not any(layer.allow_fused_kv_store for layer in runner.layers)
    with pytest.raises(attnd.Unsupported, match="which is on attnd"):
        runner.attn_backend.kv_layers.read(2).key()


def test_only_a_warm_up_runs_outside_a_pass(runner: Runner) -> None:
    batch, inputs = runner.batch("EXTEND", {1: 2}), runner.inputs(2)
    with runner.attn_backend.warming_up():
        runner.attn_backend.init_forward_metadata(batch)
        assert not torch.stack(runner.model(batch, inputs)).any()
    with pytest.raises(attnd.FailedPrecondition, match="outside its ModelRunner"):
        runner.attn_backend.init_forward_metadata(batch)
    with pytest.raises(attnd.FailedPrecondition, match="outside a forward pass"):
        runner.model(batch, inputs)


@pytest.mark.parametrize(
    ("mode", "more", "message"),
    [
        ("EXTEND", {"sinks": torch.zeros(4)}, "honour sinks"),
        ("EXTEND", {"save_kv_cache": False}, "layer 2 does not let attnd store"),
        ("TARGET_VERIFY", {}, "TARGET_VERIFY"),
    ],
)
def test_a_refused_pass_is_undone(runner: Runner, mode: str, more: Any, message: str) -> None:
    with pytest.raises(attnd.Unsupported, match=message):
        runner.eager(runner.batch(mode, {1: 2}), runner.inputs(2), **more)
    runner.step("EXTEND", {2: 3})


def test_a_failure_after_the_last_layer_is_raised(own_server: Server) -> None:
    with attnd.Client(own_server.address, reconnect_seconds=0) as client:
        runner = Runner(client)
        batch = runner.batch("EXTEND", {1: 2})
        forward_pass = runner.attn_backend.forward_pass()
        forward_pass.__enter__()
        runner.attn_backend.init_forward_metadata(batch)
        runner.model(batch, runner.inputs(2))
        own_server.kill()
        with pytest.raises(attnd.Unavailable):
            forward_pass.__exit__(None, None, None)


def test_replicas_take_the_servers_in_turn(
    cluster: Cluster, monkeypatch: pytest.MonkeyPatch
) -> None:
    addresses = [server.address for server in cluster.servers]
    monkeypatch.setenv("ATTND_SGLANG_SERVER", ",".join(addresses))
    parallel = SimpleNamespace(dp_size=2, launch_world_size=2)
    monkeypatch.setattr(_placement, "get_parallel", lambda: parallel)
    for number in range(4):
        parallel.dp_rank, parallel.launch_world_rank = divmod(number, 2)
        with contextlib.closing(_placement.rank.__wrapped__("cpu", 0)) as rank:
            assert Runner(rank.client).token_to_kv_pool.remote.address == addresses[number % 3]


def test_graphs_go_through_the_channel(runner: Runner, graphs_of: Any) -> None:
    graphs = graphs_of(runner)
    with pytest.raises(attnd.FailedPrecondition, match="only a channel for a GPU"):
        graphs.capture_one(ShapeKey(2), lambda: None, capture_inputs=None)
    with (
        pytest.raises(attnd.FailedPrecondition, match="no graph has been recorded"),
        runner.attn_backend.forward_pass(),
    ):
        graphs.replay(ShapeKey(2), runner.batch("DECODE", {1: 1}))


@pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no GPU")
def test_graphs_replay_while_the_batch_changes(graphs_of: Any) -> None:
    with serve(device="cuda:0", regions=None) as server, attnd.Client(server.address) as client:
        runner = Runner(client, "cuda")
        graphs, static = graphs_of(runner), runner.inputs(4)
        dummy = runner.batch("DECODE", {4: 1})
        with graphs.capture_session(stream := torch.cuda.Stream()), torch.cuda.stream(stream):
            for size in (4, 2):
                graphs.capture_one(
                    ShapeKey(size), lambda n=size: runner.model(dummy, static[:, :n])
                )
        runner.step("EXTEND", {1: 9, 2: 3, 3: 6})
        for size, requests in [(4, (1, 2, 3)), (2, (3, 1)), (2, (2,)), (4, (2, 3, 1))] * 2:
            queries = dict.fromkeys(requests, 1)
            static.normal_()
            with runner.attn_backend.forward_pass():
                outputs = graphs.replay(ShapeKey(size), runner.batch("DECODE", queries))
            runner.check(queries, static, outputs)
            runner.step("EXTEND", {1: 2})

"""Resident weights, projections, and the replacement for torch.nn.Linear."""

import asyncio
import signal
import threading
from typing import Any
from unittest import mock

import ml_dtypes
import numpy as np
import pytest
import torch
from relay import relay
from servers import Server, eventually, serve
from support import assert_projects, normal

import attnd
from attnd.torch import Linear
from attnd.v1 import attnd_pb2 as pb

TYPES = [np.float32, np.float16, ml_dtypes.bfloat16, torch.float32, torch.float16, torch.bfloat16]


def cast(array: Any, dtype: Any) -> Any:
    return (
        torch.tensor(array, dtype=dtype) if isinstance(dtype, torch.dtype) else array.astype(dtype)
    )


def holds_no_weights(server: Server) -> None:
    eventually(lambda: server.metric("attnd_weights") == 0)


@pytest.mark.parametrize("dtype", TYPES, ids=str)
def test_resident_and_inline(client: attnd.Client, dtype: Any) -> None:
    x, transposed, bias = (cast(array, dtype) for array in normal(0, (2, 7, 33), (33, 19), (19,)))
    weight = transposed.T
    for its_bias in (None, bias):
        with client.upload_weight(weight, its_bias) as resident:
            for rows in (x, x[0, 0], x[:, ::2], x[:0]):
                assert_projects(client.project(rows, resident).out, rows, weight, its_bias)
                assert_projects(client.project(rows, weight, its_bias).out, rows, weight, its_bias)


@pytest.mark.parametrize("order", [pb.STATIONARY_INPUT, pb.STATIONARY_WEIGHT])
def test_a_forced_order_runs_as_explained(client: attnd.Client, order: pb.Stationary) -> None:
    x, weight = normal(1, (70, 20), (50, 20))
    options = attnd.ProjectionOptions(stationary=order)
    result = client.project(x, weight, options=options)
    assert_projects(result.out, x, weight)
    request = pb.ExplainProjectionRequest(
        dtype=pb.DATA_TYPE_F32, tokens=70, inputs=20, outputs=50, options=options
    )
    assert result.execution.projections[0] == client.explain_projection(request).schedule
    assert result.execution.projections[0].stationary == order


@pytest.mark.parametrize(
    ("tokens", "inputs", "outputs"), [(900, 600, 5), (900, 5, 600), (3, 700, 900), (600, 500, 700)]
)
def test_large_calls_are_split(
    small_client: attnd.Client, small_server: Server, tokens: int, inputs: int, outputs: int
) -> None:
    x, weight, bias = normal(2, (tokens, inputs), (outputs, inputs), (outputs,))
    before = small_server.metric("attnd_calls_total", '"Project"')
    assert_projects(small_client.project(x, weight, bias).out, x, weight, bias)
    assert small_server.metric("attnd_calls_total", '"Project"') > before + 1
    with small_client.upload_weight(weight, bias) as resident:
        assert_projects(small_client.project(x, resident).out, x, weight, bias)


def test_parts_leave_room_for_the_cpus_scratch(regions: bool) -> None:
    x, weight = normal(7, (120_000, 1), (1, 1))
    with (
        serve("--max-queue-bytes", "2MiB") as server,
        attnd.Client(server.address, regions=regions) as client,
    ):
        assert_projects(client.project(x, weight).out, x, weight)


def test_weights_are_freed_when_closed_or_dropped(own_server: Server, regions: bool) -> None:
    x, weight = normal(3, (1, 8), (4, 8))
    with attnd.Client(own_server.address, regions=regions) as client:
        closed, dropped, kept = (client.upload_weight(weight) for _ in range(3))
        closed.close()
        assert own_server.metric("attnd_weights") == 2
        with pytest.raises(attnd.CacheLost):
            client.project(x, closed)
        del dropped
        eventually(lambda: own_server.metric("attnd_weights") == 1)
        with attnd.Client(own_server.address) as other:
            borrowed = attnd.WeightHandle(kept.handle, kept.spec)
            assert_projects(other.project(x, borrowed).out, x, weight)
    holds_no_weights(own_server)


@pytest.mark.parametrize("fault", ["interrupt", "checksum"])
def test_a_failed_upload_leaves_nothing(small_server: Server, fault: str) -> None:
    def interrupt() -> None:
        if link.holding.wait(60):
            signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)

    with relay(small_server.address) as link, attnd.Client(link.address) as client:
        if fault == "interrupt":
            link.hold = np.ones(4, np.float32).tobytes()
            threading.Thread(target=interrupt).start()
        else:
            link.corrupt = np.ones(4, np.float32).tobytes()
        with pytest.raises(KeyboardInterrupt if fault == "interrupt" else attnd.Error) as caught:
            client.upload_weight(np.ones((800, 1000), np.float32))
        link.deliver.set()
        assert fault == "interrupt" or "crc32" in str(caught.value)
        holds_no_weights(small_server)


def test_lost_replies_and_a_restart(own_server: Server, regions: bool) -> None:
    x, weight = normal(4, (3, 8), (4, 8))
    with (
        relay(own_server.address) as lossy,
        attnd.Client(lossy.address, regions=regions, reconnect_seconds=60) as client,
    ):
        first = client.upload_weight(weight)
        lossy.lose = b"cpu"  # BeginUpload's reply names the device.
        with client.upload_weight(weight) as second:
            assert lossy.lose is None
            assert own_server.metric("attnd_weights") == 2
            assert_projects(client.project(x, second).out, x, weight)
    with attnd.Client(own_server.address, regions=regions) as client:
        first = client.upload_weight(weight)
        client.project(x, first)
        own_server.kill()
        own_server.start()
        with pytest.raises(attnd.CacheLost):
            client.project(x, first)
        assert_projects(client.project(x, client.upload_weight(weight)).out, x, weight)


def test_asyncio(small_server: Server, regions: bool) -> None:
    x, weight, bias = normal(5, (8, 3, 600), (500, 600), (500,))

    async def main() -> None:
        async with (
            attnd.aio.Client(small_server.address, regions=regions) as client,
            await client.upload_weight(weight, bias) as resident,
        ):
            results = await asyncio.gather(*(client.project(rows, resident) for rows in x))
            assert_projects(np.stack([result.out for result in results]), x, weight, bias)
            assert_projects((await client.project(x, weight)).out, x, weight)

    asyncio.run(main())
    holds_no_weights(small_server)


def test_names_what_is_wrong(client: attnd.Client) -> None:
    x, weight, bias = normal(6, (3, 8), (4, 8), (4,))
    resident, table = client.upload_weight(weight), client.upload_table(weight)
    cases: list[tuple[str, Any, tuple[Any, ...]]] = [
        ("must end with the weight's 8 inputs", client.project, (x.T, resident)),
        ("a resident weight has its own", client.project, (x, resident, bias)),
        ("is a table", client.project, (x, table)),
        ("x.* the weight's", client.project, (x.astype(np.float16), resident)),
        ("but x is a PyTorch tensor", client.project, (torch.ones(3, 8), weight)),
        ("but got a list", client.project, ([1.0], weight)),
        ("bias has 3 elements", client.upload_weight, (weight, bias[:3])),
        ("bias has type float16", client.upload_weight, (weight, bias.astype(np.float16))),
        ("must have rank 2", client.upload_weight, (bias,)),
        ("at least one output", client.upload_weight, (weight[:0],)),
        ("table has type float64", client.upload_table, (np.ones(3),)),
    ]
    for words, call, arguments in cases:
        with pytest.raises(attnd.InvalidArgument, match=words):
            call(*arguments)
    with pytest.raises(attnd.Error, match="tpu"):
        client.upload_weight(weight, device="tpu")


@pytest.mark.parametrize("bias", [False, True])
def test_linear(client: attnd.Client, bias: bool) -> None:
    torch.manual_seed(0)
    local, x = torch.nn.Linear(20, 9, bias), torch.randn(2, 5, 20)
    remote = Linear(local, client=client)
    assert not list(remote.parameters())
    assert "in_features=20, out_features=9" in repr(remote)
    with torch.no_grad():
        assert_projects(remote(x), x, local.weight, local.bias)
        with torch.autocast("cpu"):
            assert remote(x.bfloat16()).dtype == remote(x).dtype == local(x).dtype
    with pytest.raises(attnd.Unsupported, match="gradients"):
        remote(x.requires_grad_()).sum().backward()
    remote.close()
    with pytest.raises(attnd.CacheLost):
        remote(x)


def test_linear_passes_its_precision_on(
    client: attnd.Client, monkeypatch: pytest.MonkeyPatch
) -> None:
    local, x = torch.nn.Linear(20, 9), torch.randn(5, 20)
    monkeypatch.setattr(client, "project", spy := mock.Mock(wraps=client.project))
    with torch.no_grad():
        error = Linear(local, client=client, precision="int8")(x) - local(x)
        assert error.norm() <= 4e-2 * local(x).norm()
    assert spy.call_args.args[3].precision == pb.PRECISION_INT8
    with pytest.raises(attnd.InvalidArgument, match="precision is 'int4'"):
        Linear(local, client=client, precision="int4")  # type: ignore[arg-type]


def test_linear_refuses_what_it_would_not_reproduce(client: attnd.Client) -> None:
    hooked = torch.nn.Linear(2, 2)
    hooked.register_forward_hook(lambda *_: None)
    cases: list[tuple[str, Any]] = [
        ("has type Embedding", torch.nn.Embedding(2, 2)),
        ("has hooks", hooked),
        ("absent parameters", torch.nn.Linear(2, 2, device="meta")),
    ]
    for words, module in cases:
        with pytest.raises(attnd.Unsupported, match=words):
            Linear(module, client=client)

"""The drop-in for torch.nn.Linear, as its model changes."""

import copy
import pickle
import weakref
from collections.abc import Iterator
from typing import Any

import pytest
import torch
from safetensors.torch import safe_open, save_file
from servers import Server
from support import assert_projects
from tensors import UNUSUAL

import attnd
from attnd.torch import Linear

X = torch.randn(5, 20, generator=torch.Generator().manual_seed(0))


@pytest.fixture
def client(server: Server) -> Iterator[attnd.Client]:
    with attnd.Client(server.address) as client, torch.no_grad():
        yield client


def test_follows_a_tied_weight(server: Server, client: attnd.Client) -> None:
    embedding, local = torch.nn.Embedding(9, 20), torch.nn.Linear(20, 9)
    local.weight = embedding.weight
    first, second = Linear(local, client=client), Linear(local, client=client)
    model = torch.nn.ModuleList([first, embedding, second])
    for dtype in (torch.float32, torch.bfloat16):
        model.to(dtype)
        embedding.weight.data.mul_(2)
        for remote in (first, second):
            assert_projects(remote(X.to(dtype)), X.to(dtype), embedding.weight, local.bias)
    uploads = server.metric("attnd_calls_total", "BeginUpload")
    first(X.bfloat16())
    assert server.metric("attnd_calls_total", "BeginUpload") == uploads


def test_follows_a_write_through_an_earlier_state_dict(client, tmp_path):
    layer = torch.nn.Linear(8, 4, bias=False)
    save_file(layer.state_dict(), tmp_path / "weights")
    with safe_open(tmp_path / "weights", "pt") as file:
        layer.load_state_dict({"weight": file.get_tensor("weight")}, assign=True)
    state, x = layer.state_dict(), torch.ones(1, 8)
    with torch.no_grad(), pytest.warns(UserWarning, match="shares its memory"):
        remote = Linear(layer, client=client)
        before = remote(x)
        state["weight"].mul_(2)
        torch.testing.assert_close(remote(x), 2 * before)


def test_is_saved_and_loaded(client: attnd.Client) -> None:
    remote, other = Linear(torch.nn.Linear(20, 9), client=client), torch.nn.Linear(20, 9)
    remote.load_state_dict(other.state_dict())
    assert_projects(remote(X), X, other.weight, other.bias)
    torch.testing.assert_close(remote.state_dict(), other.state_dict(), rtol=0, atol=0)


def test_outlives_a_restart(own_server: Server) -> None:
    local = torch.nn.Linear(20, 9).requires_grad_(False)
    with attnd.Client(own_server.address) as client:
        remote = Linear(local, client=client)
        own_server.kill()
        own_server.start()
        assert_projects(remote(X), X, local.weight, local.bias)


def test_dropped_weights_are_freed_and_cannot_be_saved(client: attnd.Client) -> None:
    local = torch.nn.Linear(20, 9)
    state, weight = copy.deepcopy(local.state_dict()), weakref.ref(local.weight)
    remote = Linear(local, client=client, drop_weights=True)
    del local
    assert weight() is None
    assert_projects(remote(X), X, state["weight"], state["bias"])
    with pytest.raises(attnd.FailedPrecondition, match="state_dict would lack"):
        remote.state_dict()
    with pytest.raises(attnd.FailedPrecondition, match="cannot be loaded"):
        remote.load_state_dict(state, strict=False)
    with pytest.raises(attnd.InvalidArgument, match=r"weights have torch\.float32"):
        remote.bfloat16()(X.bfloat16())


@pytest.mark.parametrize("duplicate", [copy.deepcopy, pickle.dumps])
def test_refuses_to_be_copied(client: attnd.Client, duplicate: Any) -> None:
    with pytest.raises(attnd.Unsupported, match="copied or pickled"):
        duplicate(Linear(torch.nn.Linear(2, 2), client=client))


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("kind", UNUSUAL)
def test_refuses_inputs_that_are_not_plain(client: attnd.Client, kind: str) -> None:
    remote = Linear(torch.nn.Linear(20, 9), client=client)
    with pytest.raises(attnd.Unsupported, match=f"input .*{kind}"):
        remote(UNUSUAL[kind](X))

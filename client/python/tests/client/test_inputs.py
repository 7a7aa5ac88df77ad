"""Settings and tensors are honoured or refused, and never misread."""

import copy
import pickle
import warnings
from typing import Any

import numpy as np
import pytest
import torch
from servers import Server
from support import assert_close, group, reference, tokens
from torch.nn.attention.bias import causal_lower_right

import attnd
from attnd import StepSequence


@pytest.mark.parametrize(
    "arguments",
    [
        {"regions": "false"},
        {"timeout": float("nan")},
        {"timeout": None},
        {"reconnect_seconds": -1},
        {"poll_seconds": "0"},
        {"balanced": True},
    ],
    ids=str,
)
def test_refuses_an_argument_that_it_cannot_apply(arguments: dict[str, Any]) -> None:
    for kind in (attnd.Client, attnd.aio.Client):
        with pytest.raises((attnd.InvalidArgument, TypeError), match=next(iter(arguments))):
            kind(**arguments)


def test_refuses_a_setting_that_would_have_no_effect(monkeypatch: pytest.MonkeyPatch) -> None:
    with pytest.raises(attnd.InvalidArgument, match="poll_seconds"):
        attnd.aio.Client(poll_seconds=0.01)
    monkeypatch.setenv("ATTND_CLIENT_PORT_80_TCP", "Kubernetes sets such variables")
    attnd.Client()
    monkeypatch.setenv("ATTND_CLIENT_CAFILE", "ca.crt")
    with pytest.raises(attnd.InvalidArgument, match="ATTND_CLIENT_CAFILE"):
        attnd.Client()


def test_seconds_may_be_numpy_numbers(server: Server) -> None:
    seconds: Any = np.float32(30)
    q, k, v = tokens(0, 4)
    with attnd.Client(server.address, timeout=seconds, poll_seconds=seconds / 1000) as client:
        assert_close(client.attend(q, k, v).out, reference(q, k, v)[0])
    with attnd.Client(server.address) as client:
        assert_close(client.attend(q, k, v, timeout=seconds).out, reference(q, k, v)[0])


@pytest.mark.parametrize("duplicate", [copy.deepcopy, pickle.dumps])
def test_refuses_to_copy_what_has_a_connection(client: attnd.Client, duplicate: Any) -> None:
    for owner in (client, client.create_pool([group()], "f32")):
        with pytest.raises(attnd.Unsupported, match="cannot be copied"):
            duplicate(owner)


def test_an_int8_pool_needs_both_scales_or_neither(server: Server) -> None:
    with attnd.Client(server.address) as client:
        for given, missing in [("value_scales", "key_scales"), ("key_scales", "value_scales")]:
            with pytest.raises(attnd.InvalidArgument, match=f"{missing} is empty, but an int8"):
                client.create_pool([group(**{given: [1, 1]})], "int8")
        client.create_pool([group(key_scales=[1, 1], v_in_k=True)], "int8")


def test_refuses_a_tensor_whose_memory_is_not_its_value(client: attnd.Client) -> None:
    q, k, v = tokens(0, 3)
    tq, tk, tv = map(torch.from_numpy, (q, k, v))
    with warnings.catch_warnings(action="ignore"):
        nested = torch.nested.nested_tensor([tv[0], tv[1]])
    for odd in (np.ma.masked_greater(v, 0), v.astype(">f4")):
        with pytest.raises(attnd.InvalidArgument):
            client.attend(q, k, odd)
        with pytest.raises(attnd.InvalidArgument):
            client.upload_weight(odd[0])
    for odd in (tv.to_sparse(), tv.to("meta"), nested, tv.to_mkldnn()):
        with pytest.raises(attnd.InvalidArgument):
            client.attend(tq, tk, odd)
    with pytest.raises(attnd.InvalidArgument):
        torch.vmap(lambda each: client.attend(each, tk, tv).out)(tq[None])
    for mask in (np.ma.array(np.ones((3, 3), bool), mask=True), causal_lower_right(3, 3)):
        with pytest.raises(attnd.InvalidArgument, match=type(mask).__name__):
            client.attend(q, k, v, sequences=[attnd.Sequence(3, 3, mask=mask)])


def test_honours_a_tensor_whose_memory_is(client: attnd.Client) -> None:
    class Tagged(torch.Tensor):
        pass

    q, k, v = map(torch.from_numpy, tokens(1, 3))
    negated = torch.complex(v, -v).conj().imag
    assert negated.is_neg()
    result = client.attend(q.as_subclass(Tagged), torch.nn.Parameter(k), negated)
    assert_close(result.out, reference(q, k, v)[0])


def test_an_out_that_cannot_be_written_is_refused_before_the_step(client: attnd.Client) -> None:
    q, k, v = tokens(2, 2)
    pool = client.create_pool([group()], "f32")
    (one,) = pool.create_sequences(1)
    batch = pool.batch([StepSequence(2, sequence=one)])
    with pytest.raises(attnd.InvalidArgument, match="read-only"):
        pool.step(batch, 0, q, k, v, out=np.broadcast_to(q[0], q.shape))
    assert pool.inspect_sequences([one])[0].lengths == [0]


def test_buffers_whose_memory_was_swapped_are_read_anew(client: attnd.Client) -> None:
    q, k, v = tokens(0, 5)
    pool = client.create_pool([group()], "f32")
    own = pool.buffers(0, *map(torch.from_numpy, (q, k, v)))
    own.v.data = own.v * 2
    batch = pool.batch([StepSequence(5, sequence=pool.create_sequences(1)[0])])
    result = pool.step(copy.deepcopy(batch), 0, own.q, own.k, own.v, out=own.out)
    assert_close(result.out, reference(q, k, v * 2)[0])
    with pytest.raises(TypeError, match="Placement"):
        pool.step(batch, 0, q, k, v, attnd.Placement())
    with pytest.raises(attnd.InvalidArgument, match="handle"):
        pool.release([-1])

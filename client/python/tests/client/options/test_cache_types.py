"""Caches that keep their own scales, and groups of several types in one pool."""

from typing import Any

import numpy as np
import pytest
import torch
from support import CAUSAL, assert_close, f64, group, normal, reference, tokens

import attnd
from attnd import StepSequence, Tables
from attnd.torch import Stepper
from attnd.v1 import attnd_pb2 as pb

RECORD = {"kv_heads": 1, "key_dim": 576, "value_dim": 512, "v_in_k": True, "mla_record": True}


def error_of(out: Any, expected: Any) -> float:
    return float(np.linalg.norm(f64(out) - expected) / np.linalg.norm(expected))


@pytest.mark.parametrize("dtype", ["fp8", "int8"])
@pytest.mark.parametrize("k_size", [1e-3, 1, 1e3])
@pytest.mark.parametrize("v_size", [1e-3, 1, 1e3])
def test_no_calibration_is_needed(server: Any, dtype: str, k_size: float, v_size: float) -> None:
    """q is as much smaller as K is larger, so that the scores stay those of a trained model."""
    q, k, v = tokens(0, 257, 64)
    q, k, v = q / np.float32(k_size), k * np.float32(k_size), v * np.float32(v_size)
    expected = reference(q, k, v, CAUSAL)[0]
    with attnd.Client(server.address) as client:
        pool = client.create_pool([group(pages=65, dim=64)], dtype)
        (sequence,) = pool.create_sequences(1)
        for rows in slice(0, 256), slice(256, 257):
            own = StepSequence(len(q[rows]), sequence=sequence, position=rows.start)
            out = pool.step(pool.batch([own]), 0, q[rows], k[rows], v[rows], CAUSAL).out
            assert error_of(out, expected[rows]) < 0.06


@pytest.mark.parametrize(
    ("dtype", "shape"), [("fp8", {}), ("int8", {}), ("int8", {"v_in_k": True}), ("fp8", RECORD)]
)
def test_pages_travel_with_their_scales(small_client: attnd.Client, dtype: str, shape: Any) -> None:
    """They take several messages."""
    spec = group(pages=(count := 500 if shape is RECORD else 2000), dim=64, **shape)
    rows = 4 * count, spec.kv_heads
    q, k, v, sizes = normal(1, (1, 4, spec.key_dim), *[(*rows, spec.key_dim)] * 2, (*rows, 1))
    k, v = k * np.exp(sizes / 4), None if spec.v_in_k else v * np.exp(sizes)
    source, target = (small_client.create_pool([spec], dtype, owner="caller") for _ in range(2))
    sequences, pages = [StepSequence(1, keys=rows[0])], np.arange(count)
    batch = source.batch(sequences, {0: Tables(pages[None], np.arange(rows[0]))})
    expected = source.step(batch, 0, q, k, v).out

    read = source.read_pages(0, pages.tolist(), scales=True)
    if shape is RECORD:
        assert (read[0].shape, *read[1:]) == ((*rows, 656), None, None, None)
    else:
        assert (read[2].shape, read[3] is None) == (rows, spec.v_in_k)
        with pytest.raises(attnd.InvalidArgument, match="scales=True"):
            source.read_pages(0, [0])
        with pytest.raises(attnd.InvalidArgument, match="k_scales"):
            target.write_pages(0, pages.tolist(), *read[:2])
    target.write_pages(0, pages[::-1].tolist(), *read)
    moved = target.step(target.batch(sequences, {0: Tables(pages[None, ::-1])}), 0, q)
    np.testing.assert_array_equal(moved.out, expected)


def test_each_group_has_pages_of_its_own_type(client: attnd.Client) -> None:
    half, fixed = group(dtype=pb.DATA_TYPE_F16), group(key_scales=[1, 2], value_scales=[3, 4])
    fixed.layers[:] = [1]
    with client.create_pool([half, fixed], "int8", owner="caller") as pool:
        for layer, dtype in enumerate([np.float16, np.int8]):
            k, v = np.arange(256).astype(np.int8).astype(dtype).reshape(2, 4, 2, 16)
            pool.write_pages(layer, [3], k, v)
            read = pool.read_pages(layer, [3])
            assert read[0].dtype == dtype
            np.testing.assert_array_equal(read, (k, v))
            with pytest.raises(attnd.InvalidArgument, match="k_scales is given"):
                pool.write_pages(layer, [3], k, v, *np.ones((2, 4, 2), np.float32))


def test_a_stepper_on_groups_of_several_kinds(client: attnd.Client) -> None:
    """Without regions, the channel checks each group at its begin with a call in that type."""
    groups = [group(), group(value_dim=8, v_in_k=True, dtype=pb.DATA_TYPE_BF16)]
    groups.append(group(dtype=pb.DATA_TYPE_INT8))
    for layer, each in enumerate(groups):
        each.layers[:] = [layer]
    with client.create_pool(groups, "f32") as pool, pool.create_sequences(1) as (sequence,):
        stepper, results = Stepper(pool, torch.device("cpu")), []
        with stepper.ending():
            stepper.begin(pool.batch([StepSequence(5, sequence=sequence)]), 5)
            for layer, dtype in enumerate([torch.float32, torch.bfloat16, torch.float32]):
                q, k, v = (torch.from_numpy(t).to(dtype) for t in tokens(layer, 7))
                out = q.new_zeros(7, 4, width := groups[layer].value_dim)
                stepper.attend(layer, q, k, None if layer == 1 else v, out)
                values = k[:5, :, :width] if layer == 1 else v[:5]
                results.append((out[:5], reference(q[:5], k[:5], values)[0]))
    assert_close(*results[0])
    assert_close(*results[1])
    assert error_of(*results[2]) < 0.06


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16], ids=str)
def test_tables_of_three_dimensions(client: attnd.Client, dtype: torch.dtype) -> None:
    spec = client.upload_table(torch.ones(4, 3, 2, dtype=dtype).mT).spec
    names = {torch.float32: "F32", torch.float16: "F16", torch.bfloat16: "BF16"}
    assert spec.table and spec.shape == [4, 2, 3]
    assert pb.DataType.Name(spec.dtype) == f"DATA_TYPE_{names[dtype]}"

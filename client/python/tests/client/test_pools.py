"""Pools, sequences, pages and steps."""

import asyncio
import gc
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
import pytest
import torch
from servers import Server, eventually
from support import CAUSAL, assert_close, assert_matches, group, normal, reference, step, tokens

import attnd
from attnd import StepSequence, Tables


def test_fork_truncate_and_release(client: attnd.Client) -> None:
    first = tokens(0, 12)
    second = [np.concatenate([a[:6], b[6:]]) for a, b in zip(first, tokens(1, 12), strict=True)]
    with client.create_pool([group()], np.float32) as pool:
        with pool.create_sequences(1) as (parent,):
            step(pool, parent, first, 0, 6)
            with pool.fork([parent]) as (child,):
                step(pool, child, second, 6, 7)
                step(pool, parent, first, 6, 12)
                step(pool, child, second, 7, 12)
                pool.truncate([parent], [6])
                step(pool, parent, second, 6, 9)
                states = pool.inspect_sequences([parent, child])
                assert [list(state.lengths) for state in states] == [[9], [12]]
            assert pool.inspect().sequences == 1
        assert pool.inspect().free_pages == [64]
        with pytest.raises(attnd.CacheLost, match="cache lost"):
            step(pool, parent, first, 9, 10)


def test_a_batch_crosses_the_wire_once(client: attnd.Client, server: Server) -> None:
    q, k, v = tokens(2, 1)
    table = np.zeros((1, 50_000), np.int32)
    with client.create_pool([group(layers=8)], "f32", owner="caller") as pool:
        batch = pool.batch([StepSequence(1, keys=1)], {0: Tables(table, np.array([0]))})
        before = server.received("Step")
        for layer in range(8):
            assert_close(pool.step(batch, layer, q, k, v).out, reference(q, k, v)[0])
        assert table.nbytes < server.received("Step") - before < 1.1 * table.nbytes


def test_append_then_attend_into_a_given_tensor(client: attnd.Client) -> None:
    q, k, _ = (torch.from_numpy(t).bfloat16() for t in tokens(3, 9))
    mla = group(value_dim=8, v_in_k=True)
    with client.create_pool([mla], torch.bfloat16) as pool, pool.create_sequences(1) as (one,):
        pool.append(pool.batch([StepSequence(0, sequence=one, appended=9)]), 0, k)
        mask = torch.eye(3, dtype=torch.bool)
        batch = pool.batch([StepSequence(3, sequence=one, position=9, appended=0, mask=mask)])
        out = torch.zeros(3, 4, 16, dtype=torch.bfloat16)[:, :, ::2]
        result = pool.step(batch, 0, q[:3], out=out)
        assert result.out is out
        assert_close(out, reference(q[:3], k, k[:, :, :8], mask=mask)[0])
        with pytest.raises(attnd.FailedPrecondition, match="want_lse"):
            _ = result.lse
        with pytest.raises(attnd.InvalidArgument, match="out is"):
            pool.step(batch, 0, q[:3], out=out[:2])


@pytest.mark.parametrize("library", [np.asarray, torch.from_numpy], ids=["numpy", "torch"])
def test_buffers_are_used_in_place(client: attnd.Client, library: Any) -> None:
    q, k, v = map(library, tokens(10, 3))
    with client.create_pool([group()], "f32") as pool, pool.create_sequences(1) as (one,):
        with pool.buffers(0, q[:1], k[:1], v[:1]) as own:
            assert own.v is not None
            for i in range(2):
                own.q[:], own.k[:], own.v[:] = q[i], k[i], v[i]
                batch = pool.batch([StepSequence(1, sequence=one, position=i)])
                pool.step(batch, 0, own.q, own.k, own.v, out=own.out)
                assert_close(own.out, reference(q[i : i + 1], k[: i + 1], v[: i + 1])[0])
        own.q[:], own.k[:], own.v[:] = q[2], k[2], v[2]
        batch = pool.batch([StepSequence(1, sequence=one, position=2)])
        pool.step(batch, 0, own.q, own.k, own.v, out=own.out)
        assert_close(own.out, reference(q[2:], k, v)[0])


def test_513_token_prefill_passes_grpcs_default_limit(client: attnd.Client) -> None:
    q, k, v = (torch.from_numpy(t).bfloat16() for t in normal(4, *[(513, 32, 128)] * 3))
    wide = group(pages=129, dim=128, kv_heads=32)
    with client.create_pool([wide], "bf16") as pool, pool.create_sequences(1) as (one,):
        out = pool.step(pool.batch([StepSequence(513, sequence=one)]), 0, q, k, v, CAUSAL).out
    assert_close(out[-3:], reference(q[-3:], k, v, CAUSAL)[0])


@pytest.mark.parametrize("window", [None, 50])
def test_splits_a_step_on_sequences(small_client: attnd.Client, window: int | None) -> None:
    lengths = [3, 2100, 0, 400, 400]
    parts = [tokens(seed, count + 1, 64) for seed, count in enumerate(lengths)]
    masks = [normal(5, (count, count // 2))[0] > -1 for count in lengths]
    options = attnd.AttentionOptions(causal=True, window_left=window)
    spec = group(layers=2, pages=800, dim=64, window_left=window)
    with small_client.create_pool([spec], "f32") as pool, pool.create_sequences(5) as handles:
        rows = zip(lengths, handles, masks, strict=True)
        batch = pool.batch(StepSequence(n, sequence=s, mask=mask) for n, s, mask in rows)
        q, k, v = (np.concatenate([part[i][:-1] for part in parts]) for i in range(3))
        expected = [
            reference(a[:-1], b[:-1], c[:-1], options, mask)
            for (a, b, c), mask in zip(parts, masks, strict=True)
        ]
        for layer in range(2):
            assert_matches(pool.step(batch, layer, q, k, v, options, want_lse=True), expected)

        pairs = zip(lengths, handles, strict=True)
        batch = pool.batch(StepSequence(1, sequence=s, position=n) for n, s in pairs)
        q, k, v = (np.concatenate([part[i][-1:] for part in parts]) for i in range(3))
        result = pool.step(batch, 0, q, k, v, options, want_lse=True)
        assert_matches(result, [reference(a[-1:], b, c, options) for a, b, c in parts])


def test_out_may_be_an_input_of_a_split_step(small_client: attnd.Client) -> None:
    q, k, v = tokens(11, 1500, 64)
    expected = reference(q, k, v)[0]
    with small_client.create_pool([group(pages=400, dim=64)], "f32") as pool:
        batch = pool.batch([StepSequence(1500, sequence=pool.create_sequences(1)[0])])
        assert_close(pool.step(batch, 0, q, k, v, out=q[::-1]).out, expected)


def test_splits_a_step_on_tables(small_client: attnd.Client) -> None:
    """The first sequence reads what the second writes, as when both share a prefix."""
    q, k, v = tokens(6, 2400, 64)
    table = np.random.default_rng(0).permutation(600)
    slots = (table[:, None] * 4 + np.arange(4)).ravel()
    with small_client.create_pool([group(pages=600, dim=64)], "f32", owner="caller") as pool:
        sequences = [StepSequence(5, keys=2000), StepSequence(2395, keys=2400)]
        batch = pool.batch(sequences, {0: Tables(np.stack([table, table]), slots)})
        result = pool.step(batch, 0, q, k, v, CAUSAL, want_lse=True)
    expected = [reference(q[:5], k[:2000], v[:2000], CAUSAL), reference(q[5:], k, v, CAUSAL)]
    assert_matches(result, expected)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float8_e4m3fn], ids=str)
def test_pages_move_between_servers(
    client: attnd.Client, small_client: attnd.Client, dtype: torch.dtype
) -> None:
    q, k, v = map(torch.from_numpy, tokens(7, 8000, 64))
    q, k, v = q[:1].to(torch.float32 if dtype.itemsize == 1 else dtype), k.to(dtype), v.to(dtype)
    ones = [1, 1] if dtype.itemsize == 1 else []
    spec = [group(pages=4000, dim=64, key_scales=ones, value_scales=ones)]
    with (
        small_client.create_pool(spec, dtype, owner="caller") as source,
        client.create_pool(spec, dtype, owner="caller") as target,
    ):
        source.write_pages(0, range(2000), k, v)
        source.copy_pages(range(2000), range(2000, 4000))
        target.write_pages(0, range(2000), *source.read_pages(0, range(2000, 4000)))
        batch = target.batch([StepSequence(1, keys=8000)], {0: Tables(torch.arange(2000)[None])})
        assert_close(target.step(batch, 0, q).out, reference(q, k, v)[0])


def test_a_refused_step_changes_nothing(client: attnd.Client) -> None:
    tensors = tokens(8, 20)
    with client.create_pool([group(pages=4)], "f32") as pool, pool.create_sequences(1) as (one,):
        step(pool, one, tensors, 0, 5)
        with pytest.raises(attnd.FailedPrecondition, match="position"):
            step(pool, one, tensors, 6, 7)
        with pytest.raises(attnd.ResourceExhausted):
            step(pool, one, tensors, 5, 20)
        with pytest.raises(attnd.InvalidArgument, match=r"layer is 3, but .* \[0\]"):
            pool.step(pool.batch([]), 3, tensors[0])
        step(pool, one, tensors, 5, 16)


def test_another_client_takes_a_sequence_over(client: attnd.Client, server: Server) -> None:
    tensors = tokens(9, 8)
    with client.create_pool([group()], "f32") as pool, pool.create_sequences(1) as (one,):
        for position in range(4):
            step(pool, one, tensors, position, position + 1)
        with attnd.Client(server.address) as other, other.open_pool(pool.handle) as same:
            with pytest.raises(attnd.Aborted):
                step(same, one, tensors, 4, 5)
            same.inspect_sequences([one])
            step(same, one, tensors, 4, 8)
        assert pool.inspect_sequences([one])[0].lengths == [8]


def test_pools_are_freed(own_server: Server) -> None:
    with attnd.Client(own_server.address) as client:
        closed, deleted, dropped, kept = (client.create_pool([group()], "f32") for _ in range(4))
        size = kept.inspect().bytes
        closed.close()
        client.open_pool(deleted.handle).delete()
        assert own_server.pool_bytes() == 2 * size
        del dropped
        gc.collect()
        eventually(lambda: own_server.pool_bytes() == size)
    assert own_server.pool_bytes() == 0
    with pytest.raises(attnd.CacheLost, match="closed"):
        kept.inspect()


def test_threads_share_a_pool(client: attnd.Client) -> None:
    def decode(seed: int) -> None:
        tensors = tokens(seed, 30)
        with pool.create_sequences(1) as (one,):
            for position in range(30):
                step(pool, one, tensors, position, position + 1)

    with client.create_pool([group()], "f32") as pool, ThreadPoolExecutor(4) as threads:
        list(threads.map(decode, range(8)))


def test_asyncio(small_server: Server, regions: bool) -> None:
    async def decode(pool: attnd.aio.Pool, seed: int) -> None:
        q, k, v = tokens(seed, 1203, 64)
        async with await pool.create_sequences(1) as (one,):
            for a, b in ((0, 1200), (1200, 1201), (1201, 1203)):
                batch = pool.batch([StepSequence(b - a, sequence=one, position=a)])
                result = await pool.step(batch, 0, q[a:b], k[a:b], v[a:b], CAUSAL, want_lse=True)
                assert_matches(result, [reference(q[a:b], k[:b], v[:b], CAUSAL)])

    async def main() -> None:
        async with attnd.aio.Client(small_server.address, regions=regions) as client:
            q, k, v = tokens(0, 700, 64)
            for result in await asyncio.gather(*(client.attend(q, k, v) for _ in range(3))):
                assert_matches(result, [reference(q, k, v)])
            async with await client.create_pool([group(pages=1000, dim=64)], "f32") as pool:
                await asyncio.gather(*(decode(pool, seed) for seed in range(3)))
                assert (await pool.inspect()).free_pages == [1000]

    asyncio.run(main())


def test_the_blocking_classes_have_every_method() -> None:
    for kind in ("Client", "Pool", "ShardedPool"):
        blocking, core = getattr(attnd, kind), getattr(attnd.aio, kind)
        public = {name for name in vars(core) if not name.startswith("_")}
        assert public - set(vars(blocking)) <= {"batch"}

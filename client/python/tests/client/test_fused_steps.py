"""Fused steps, whole and split, against a plain model of the layer."""

import asyncio
import dataclasses
from typing import Any

import numpy as np
import pytest
from layers import POSITIONS, Layer
from servers import Server
from support import CAUSAL, assert_close, group, normal

import attnd
from attnd import StepSequence, Tables


@pytest.mark.parametrize("pairs", [False, True])
def test_a_prefill_and_then_steps_in_buffers(client: attnd.Client, pairs: bool) -> None:
    layer = Layer(0, pairs=pairs)
    weights, hidden = layer.upload(client), layer.hidden(12)
    expected = layer.reference(hidden)
    with client.create_pool([group()], "f32") as pool, pool.create_sequences(1) as (one,):
        batch = pool.batch([StepSequence(9, sequence=one)])
        result = pool.fused_step(batch, 0, hidden[:9], weights, CAUSAL)
        assert_close(result.out, expected[:9])
        assert len(result.execution.projections) == 2
        with pool.fused_buffers(hidden[:1], weights) as own:
            for position in range(9, 12):
                own.hidden[0] = hidden[position]
                batch = pool.batch([StepSequence(1, sequence=one, position=position)])
                pool.fused_step(batch, 0, own.hidden, weights, CAUSAL, out=own.out)
                assert_close(own.out[0], expected[position])


@pytest.mark.parametrize("callers", [False, True])
@pytest.mark.parametrize(("inputs", "outputs"), [(1000, 8), (8, 1000)])
@pytest.mark.parametrize("plain", [False, True])
def test_large_steps_are_split(
    small_client: attnd.Client, callers: bool, inputs: int, outputs: int, plain: bool
) -> None:
    """Only a caller's pool can split a sequence whose tokens see later ones."""
    layer, lengths = Layer(1, inputs, outputs), [3, 600, 0, 150, 151]
    options = None if callers else CAUSAL
    hidden = [layer.hidden(length) for length in lengths]
    positions = [None if plain else np.arange(length) * 7 % POSITIONS for length in lengths]
    masks = [None if plain else normal(n, (n, n // 2))[0] > 0 for n in lengths]
    owner: Any = "caller" if callers else "server"
    with small_client.create_pool([group(pages=750)], "f32", owner=owner) as pool:
        sequences = [StepSequence(n, mask=mask) for n, mask in zip(lengths, masks, strict=True)]
        tables = {}
        if callers:
            table = np.arange(750)[::-1].reshape(5, 150)
            slots = (table[..., None] * 4 + np.arange(4)).reshape(5, 600)
            tables[0] = Tables(table, slots[np.arange(600) < np.array(lengths)[:, None]])
            for sequence in sequences:
                sequence.keys = sequence.queries
        else:
            for sequence, handle in zip(sequences, pool.create_sequences(5), strict=True):
                sequence.sequence = handle
        rows = None if plain else np.concatenate([p for p in positions if p is not None])
        batch = pool.batch(sequences, tables, positions=rows)
        weights = layer.upload(small_client)
        result = pool.fused_step(batch, 0, np.concatenate(hidden), weights, options)
    each = zip(hidden, positions, masks, strict=True)
    assert_close(
        result.out, np.concatenate([layer.reference(h, options, p, m) for h, p, m in each])
    )


def test_a_refused_step_changes_nothing(small_client: attnd.Client) -> None:
    layer = Layer(2, inputs=1000)
    weights, hidden = layer.upload(small_client), layer.hidden(400)
    with small_client.create_pool([group(pages=100)], "f32") as pool:
        short, long = pool.create_sequences(2)
        batch = pool.batch([StepSequence(5, sequence=short), StepSequence(395, sequence=long)])
        with pytest.raises(attnd.ResourceExhausted, match="no token sees a later one"):
            pool.fused_step(batch, 0, hidden, weights)
        with pytest.raises(attnd.InvalidArgument, match="400 rows of hidden"):
            pool.fused_step(batch, 0, hidden[1:], weights, CAUSAL)
        batch = pool.batch([StepSequence(1, sequence=short)], positions=np.array([POSITIONS]))
        with pytest.raises(attnd.InvalidArgument, match=f"position {POSITIONS}"):
            pool.fused_step(batch, 0, hidden[:1], weights)
        batch = pool.batch([StepSequence(1, sequence=short)])
        with pytest.raises(attnd.InvalidArgument, match="q_norm"):
            pool.fused_step(batch, 0, hidden[:1], dataclasses.replace(weights, q_norm=weights.out))
        assert [state.lengths for state in pool.inspect_sequences([short, long])] == [[0], [0]]


def test_asyncio(server: Server, client: attnd.Client, regions: bool) -> None:
    layer = Layer(3)
    weights = layer.upload(client)

    async def prefill(pool: attnd.aio.Pool, tokens: int) -> None:
        hidden = layer.hidden(tokens)
        batch = pool.batch([StepSequence(tokens, sequence=(await pool.create_sequences(1))[0])])
        async with await pool.fused_buffers(hidden, weights) as own:
            await pool.fused_step(batch, 0, own.hidden, weights, CAUSAL, out=own.out)
            assert_close(own.out, layer.reference(hidden))

    async def main() -> None:
        async with attnd.aio.Client(server.address, regions=regions) as other:
            pool = await other.create_pool([group()], "f32")
            await asyncio.gather(*(prefill(pool, tokens) for tokens in range(1, 7)))

    asyncio.run(main())

"""Forks with live clients, away from pytest, so that the children can exit as programs do."""

import asyncio
import contextlib
import gc
import os
import signal
import sys
import threading
from collections.abc import Callable
from typing import Any

import pytest
from support import CAUSAL, assert_close, group, reference, step, tokens

import attnd

TENSORS = Q, K, V = tokens(0, 4)


def in_children(*works: Callable[[], None]) -> None:
    children = []
    for work in works:
        if not (child := os.fork()):
            signal.alarm(60)
            work()
            gc.collect()
            sys.exit()
        children.append(child)
    assert [os.waitpid(child, 0)[1] for child in children] == [0] * len(works)


def refused() -> Any:
    return pytest.raises(attnd.Error, match="forked process")


def use_a_new_client(address: str) -> None:
    with attnd.Client(address) as client:
        pool = client.create_pool([group()], "f32")
        step(pool, pool.create_sequences(1)[0], tokens(os.getpid(), 4), 0, 4)


def blocking(address: str, sharded: bool) -> None:
    client = attnd.Client(address)
    plain, weight = client.create_pool([group()], "f32"), client.upload_weight(K[0])
    pool: Any = attnd.shard_by_keys([client] * 2, [group()], "f32", 1) if sharded else plain
    sequences, own = pool.create_sequences(1), plain.buffers(0, Q, K, V)
    step(pool, sequences[0], TENSORS, 0, 2)
    done = threading.Event()

    def keep_calling() -> None:
        while not done.is_set():
            client.status()

    def use() -> None:
        own.q[:] = 0
        with refused():
            step(pool, sequences[0], TENSORS, 2, 3)
        with refused():
            client.project(Q, weight)
        with refused():
            pool.release(sequences)
        use_a_new_client(address)

    def close() -> None:
        with client, weight, pool, own, sequences:
            use_a_new_client(address)

    threading.Thread(target=keep_calling, daemon=True).start()
    in_children(use, use, close, lambda: None)
    done.set()
    step(pool, sequences[0], TENSORS, 2, 4)
    assert_close(client.project(Q, weight).out, Q @ K[0].T)
    batch = plain.batch([attnd.StepSequence(4, sequence=plain.create_sequences(1)[0])])
    plain.step(batch, 0, own.q, own.k, own.v, CAUSAL, out=own.out)
    assert_close(own.out, reference(Q, K, V, CAUSAL)[0])


def buffers(address: str) -> None:
    """The parent overwrites its buffers before the child reads them."""
    pool = attnd.Client(address).create_pool([group()], "f32")
    own = pool.buffers(0, Q, K, V)
    own.out[:] = 1
    wait, wake = os.pipe()
    if not (child := os.fork()):
        signal.alarm(60)
        os.read(wait, 1)
        sys.exit(bool((own.out != 1).any()))
    own.out[:] = 2
    os.write(wake, b"!")
    assert os.waitpid(child, 0)[1] == 0


def with_asyncio(address: str) -> None:
    client, loop = attnd.aio.Client(address), asyncio.new_event_loop()
    pool = loop.run_until_complete(client.create_pool([group()], "f32"))
    (one,) = loop.run_until_complete(pool.create_sequences(1))

    async def check(position: int) -> None:
        batch = pool.batch([attnd.StepSequence(1, sequence=one, position=position)])
        q, k, v = (tensor[position : position + 1] for tensor in TENSORS)
        expected = reference(q, K[: position + 1], V[: position + 1])[0]
        assert_close((await pool.step(batch, 0, q, k, v)).out, expected)

    async def child() -> None:
        with refused():
            await check(1)
        with contextlib.suppress(attnd.Error):
            await client.close()
        async with attnd.aio.Client(address) as new:
            assert_close((await new.attend(Q, K, V)).out, reference(Q, K, V)[0])

    loop.run_until_complete(check(0))
    in_children(*[lambda: asyncio.run(child())] * 2)
    loop.run_until_complete(check(1))


if __name__ == "__main__":
    if sys.argv[1] == "asyncio":
        with_asyncio(sys.argv[2])
    elif sys.argv[1] == "buffers":
        buffers(sys.argv[2])
    else:
        blocking(sys.argv[2], sharded=sys.argv[1] == "sharded")

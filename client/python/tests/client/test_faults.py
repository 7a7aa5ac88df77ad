"""Lost replies, missed deadlines, full queues and servers that stop."""

import asyncio
import ctypes
import gc
import os
import re
import signal
import time
from concurrent.futures import ThreadPoolExecutor

import hpack
import numpy as np
import pytest
from relay import frame, relay
from servers import Server, eventually, serve
from support import CAUSAL, assert_matches, group, normal, reference, step, tokens

import attnd
from attnd import StepSequence
from attnd.v1 import attnd_pb2 as pb


def test_a_lost_reply_is_retried_and_lands_once(server: Server, regions: bool) -> None:
    tensors = tokens(0, 6)
    with relay(server.address) as lossy:
        client = attnd.Client(lossy.address, regions=regions, reconnect_seconds=60)
        with client, client.create_pool([group()], "f32") as pool:
            (one,) = pool.create_sequences(1)
            for position in range(6):
                lossy.lose = b"cpu"  # Each response names its device.
                step(pool, one, tensors, position, position + 1)
                assert lossy.lose is None
            lossy.lose = b""  # Whatever comes next.
            pool.fork([one])
            assert lossy.lose is None
            assert pool.inspect().sequences == 2
            assert pool.inspect_sequences([one])[0].lengths == [6]


def test_frames_may_arrive_in_any_pieces(server: Server) -> None:
    tensors = tokens(1, 40)
    with relay(server.address) as slow, attnd.Client(slow.address, regions=False) as client:
        slow.piece = 7
        with client.create_pool([group()], "f32") as pool, pool.create_sequences(1) as (one,):
            step(pool, one, tensors, 0, 30)
            with pytest.raises(attnd.FailedPrecondition, match="position is 31"):
                step(pool, one, tensors, 31, 40)
            step(pool, one, tensors, 30, 40)


def test_a_late_step_cannot_land_after_a_truncate(own_server: Server, regions: bool) -> None:
    late, (q, k, v) = tokens(2, 1), tokens(3, 6)
    with attnd.Client(own_server.address, regions=regions) as client:
        pool = client.create_pool([group()], "f32")
        (one,) = pool.create_sequences(1)
        step(pool, one, [q, k, v], 0, 4)
        batch = pool.batch([StepSequence(1, sequence=one, position=4)])
        with own_server.frozen(), pytest.raises(attnd.DeadlineExceeded, match=own_server.address):
            pool.step(batch, 0, late[0], late[1], late[2], timeout=0.2)
        pool.truncate([one], [4])
        step(pool, one, [q, k, v], 4, 5)
        step(pool, one, [q, k, v], 5, 6)
        assert own_server.metric("attnd_calls_total", "FenceRegion") == regions


@pytest.mark.parametrize("same_client", [True, False], ids=["one client", "two clients"])
def test_a_write_in_doubt_cannot_land_after_the_next(own_server: Server, same_client: bool) -> None:
    _, k, v = tokens(10, 12)
    with (
        relay(own_server.address) as link,
        attnd.Client(link.address) as client,
        attnd.Client(own_server.address) as other,
        ThreadPoolExecutor() as threads,
    ):
        pool = client.create_pool([group()], "f32", owner="caller")
        second = pool if same_client else other.open_pool(pool.handle)
        pool.write_pages(0, [0, 1, 2], k, v)
        link.hold = b"\x1a\x01\x00\x22\x01\x02"  # From page 0 to page 2.
        late = threads.submit(pool.copy_pages, [0], [2], timeout=1)
        assert link.holding.wait(60)
        with own_server.frozen():  # Another thread's write then ends after it.
            beside = threads.submit(second.copy_pages, [0], [3])
            assert isinstance(late.exception(), attnd.DeadlineExceeded)
            link.cut()
        beside.result()
        second.copy_pages([1], [2])
        calls = own_server.metric("attnd_calls_total", "CopyPages")
        link.deliver.set()
        eventually(lambda: own_server.metric("attnd_calls_total", "CopyPages") > calls)
        np.testing.assert_array_equal(other.open_pool(pool.handle).read_pages(0, [2])[0], k[4:8])


def test_another_clients_write_does_not_pass_for_a_retry(server: Server) -> None:
    with attnd.Client(server.address) as client, client.create_pool([group()], "f32") as pool:
        (one,) = pool.create_sequences(1)
        step(pool, one, tokens(11, 3), 0, 3)
        with pytest.raises((attnd.Aborted, attnd.FailedPrecondition)):
            step(client.open_pool(pool.handle), one, tokens(12, 3), 0, 3)


_BUSY = [
    (":status", "200"),
    ("content-type", "application/grpc"),
    ("grpc-status", "8"),
    ("attnd-busy", "1"),
]
_TURNED_AWAY = {
    "REFUSED_STREAM": frame(3, 0, 1, (7).to_bytes(4)),
    "CANCEL": frame(3, 0, 1, (8).to_bytes(4)),
    "ENHANCE_YOUR_CALM": frame(3, 0, 1, (11).to_bytes(4)),
    "GOAWAY": frame(7, 0, 0, bytes(8)),
    "early busy": frame(1, 5, 1, hpack.Encoder().encode(_BUSY)) + frame(3, 0, 1, bytes(4)),
}


@pytest.mark.parametrize("answer", _TURNED_AWAY)
def test_a_call_that_is_turned_away_is_sent_again(server: Server, answer: str) -> None:
    tensors, frames = tokens(13, 200, 128), _TURNED_AWAY[answer]

    async def attend() -> None:
        async with attnd.aio.Client(link.address, regions=False, reconnect_seconds=0) as client:
            assert_matches(await client.attend(*tensors), [reference(*tensors)])

    with relay(server.address) as link:
        link.answers = [frames] * 2
        asyncio.run(attend())
        assert not link.answers
        with attnd.Client(link.address, regions=False, reconnect_seconds=0) as client:
            pool = client.create_pool([group(dim=128)], "f32")
            (one,) = pool.create_sequences(1)
            link.answers = [frames] * 2
            step(pool, one, tensors, 0, 200)
            assert not link.answers


@pytest.mark.parametrize(
    ("status", "kind"), [("502", attnd.Unavailable), ("413", attnd.ResourceExhausted)]
)
def test_a_proxys_answer_is_an_error_at_once(server: Server, status: str, kind: type) -> None:
    """Its body never ends, and a second attempt would reach the server."""
    headers = hpack.Encoder().encode([(":status", status), ("content-type", "text/html")])
    tensors = tokens(13, 200, 128)
    with (
        relay(server.address) as link,
        attnd.Client(link.address, regions=False, reconnect_seconds=60) as client,
    ):
        link.answers = [frame(1, 4, 1, headers) + frame(0, 0, 1, b"<html>")]
        with pytest.raises(kind, match=f"HTTP status {status}"):
            client.attend(*tensors)
        pool = client.create_pool([group(dim=128)], "f32")
        (one,) = pool.create_sequences(1)
        link.answers = [frame(1, 4, 1, headers) + frame(0, 0, 1, b"<html>")]
        with pytest.raises(kind, match=f"HTTP status {status}"):
            step(pool, one, tensors, 0, 200)
        step(pool, one, tensors, 0, 200)


def test_a_pool_is_renewed_while_python_holds_the_gil(server: Server) -> None:
    with attnd.Client(server.address, lease_seconds=1) as client:
        pool = client.create_pool([group()], "f32")
        ctypes.PyDLL(None).sleep(3)  # Such a library is called with the GIL.
        assert pool.inspect().free_pages == [64]


def test_a_step_after_a_graceful_restart_has_lost_its_cache() -> None:
    with serve("--shutdown-grace-seconds", "0.1") as server, attnd.Client(server.address) as client:
        pool, tensors = client.create_pool([group()], "f32"), tokens(14, 2)
        (one,) = pool.create_sequences(1)
        step(pool, one, tensors, 0, 1)
        server.process.send_signal(signal.SIGTERM)
        server.process.wait()
        server.start()
        with pytest.raises(attnd.CacheLost):
            step(pool, one, tensors, 1, 2)


def test_what_is_dropped_is_freed_without_a_collection_or_another_call(own_server: Server) -> None:
    tensors = tokens(15, 2)

    def held() -> tuple[int, int]:
        device = observer.status().devices[0]
        return device.pool_bytes, device.weight_bytes

    with (
        relay(own_server.address) as link,
        attnd.Client(link.address, reconnect_seconds=60) as client,
        attnd.Client(own_server.address) as observer,
    ):
        pool, weight = client.create_pool([group()], "f32"), client.upload_weight(tensors[0][0])
        handle = pool.handle
        gc.disable()
        try:
            pool.buffers(0, *tensors)
            eventually(lambda: own_server.metric("attnd_calls_total", "UnregisterRegion") == 1)
            with pool.create_sequences(1) as (one,):
                link.lose = b"cpu"  # The exception of a retry must not keep the pool.
                step(pool, one, tensors, 0, 2)
                link.hold = pb.ReleaseSequencesRequest(sequences=[one]).SerializeToString()
            eventually(lambda: observer.open_pool(handle).inspect().sequences == 0)
            del pool, weight
            eventually(lambda: held() == (0, 0))
        finally:
            gc.enable()
            link.deliver.set()


def test_a_cancelled_task_leaves_the_pool_usable(own_server: Server, regions: bool) -> None:
    q, k, v = tokens(4, 3)

    async def main() -> None:
        async with attnd.aio.Client(own_server.address, regions=regions) as client:
            pool = await client.create_pool([group()], "f32")
            (one,) = await pool.create_sequences(1)
            batch = pool.batch([StepSequence(3, sequence=one)])
            await pool.step(batch, 0, q, k, v)
            await pool.truncate([one], [0])
            with own_server.frozen():
                with pytest.raises(TimeoutError):
                    await asyncio.wait_for(pool.step(batch, 0, q, v, k), 0.1)
                with pytest.raises(attnd.DeadlineExceeded):
                    await pool.step(batch, 0, q, v, k, timeout=0.1)
            await pool.truncate([one], [0])
            result = await pool.step(batch, 0, q, k, v, CAUSAL, want_lse=True)
            assert_matches(result, [reference(q, k, v, CAUSAL)])
            late = asyncio.gather(pool.step(batch, 0, q, k, v), return_exceptions=True)
            await asyncio.sleep(0)
            await pool.close()
            assert own_server.pool_bytes() == 0
            await late

    asyncio.run(main())


def test_a_dead_server_is_unavailable_and_then_has_lost_the_cache(
    own_server: Server, regions: bool
) -> None:
    tensors = q, k, v = tokens(5, 4)
    with attnd.Client(own_server.address, regions=regions) as client:
        pool = client.create_pool([group()], "f32")
        (one,) = pool.create_sequences(1)
        step(pool, one, tensors, 0, 2)
        client.attend(q, k, v)
        own_server.kill()
        with pytest.raises(attnd.Unavailable, match=f"attnd at {own_server.address} is unavail"):
            step(pool, one, tensors, 2, 3)
        own_server.start()
        with pytest.raises(attnd.CacheLost, match="cache lost"):
            step(pool, one, tensors, 2, 3)
        assert_matches(client.attend(q, k, v), [reference(q, k, v)])
        pool = client.create_pool([group()], "f32")
        step(pool, pool.create_sequences(1)[0], tensors, 0, 4)


def test_asyncio_finds_a_restarted_server(own_server: Server) -> None:
    async def main() -> None:
        async with attnd.aio.Client(own_server.address, reconnect_seconds=0.2) as client:
            epoch = (await client.status()).epoch
            own_server.kill()
            with pytest.raises(attnd.Unavailable):
                await client.status()
            own_server.start()
            assert (await client.status()).epoch != epoch

    asyncio.run(main())


def test_an_idle_stream_does_not_hold_up_shutdown() -> None:
    with (
        serve("--shutdown-grace-seconds", "3600") as server,
        attnd.Client(server.address) as client,
    ):
        pool = client.create_pool([group()], "f32")
        sequences = pool.create_sequences(1)
        step(pool, sequences[0], tokens(6, 2), 0, 2)
        server.process.send_signal(signal.SIGTERM)
        pool.release(sequences)
        assert server.process.wait(timeout=120) == 0


def test_an_idle_pool_is_renewed(server: Server) -> None:
    with attnd.Client(server.address, lease_seconds=2) as client:
        pool = client.create_pool([group()], "f32")
        time.sleep(3)
        assert pool.inspect().free_pages == [64]


def test_a_full_queue_is_waited_out() -> None:
    # A larger request would wait in the server, and not be refused.
    q, k = normal(7, (680, 1, 32), (680, 1, 32))
    with (
        serve("--max-message-bytes", "1MiB", "--max-queue-bytes", "1500KiB") as server,
        attnd.Client(server.address, regions=False) as client,
        ThreadPoolExecutor(16) as threads,
    ):
        results = list(threads.map(lambda _: client.attend(q, k, k).out, range(64)))
        assert server.metric("attnd_errors_total", "RESOURCE_EXHAUSTED") > 0
    assert all(np.array_equal(out, results[0]) for out in results)


def test_stateless_calls_share_memory_again_after_a_restart(own_server: Server) -> None:
    q, k = normal(8, (1, 1, 64), (20_000, 1, 64))
    with attnd.Client(own_server.address) as client:
        client.attend(q, q, q)
        own_server.kill()
        own_server.start()
        assert_matches(client.attend(q, k, k), [reference(q, k, k)])  # It needs a larger region.
    assert own_server.received("Attend") < 1000


def test_a_region_socket_out_of_reach_leaves_tensors_inline(own_server: Server) -> None:
    """As for a server on another machine."""
    with attnd.Client(own_server.address) as client:
        os.unlink(client.status().regions.socket)
        tensors = tokens(9, 20)
        pool = client.create_pool([group()], "f32")
        step(pool, pool.create_sequences(1)[0], tensors, 0, 20)
    assert own_server.received("Step") > sum(tensor.nbytes for tensor in tensors)


def test_another_servers_socket_at_the_same_path_is_not_a_lost_cache(own_server: Server) -> None:
    q, k, v = tokens(9, 20)
    with attnd.Client(own_server.address) as client:
        path = client.status().regions.socket
        os.unlink(path)
        with serve("--region-socket", path, regions=False):
            assert_matches(client.attend(q, k, v), [reference(q, k, v)])
            pool = client.create_pool([group()], "f32")
            step(pool, pool.create_sequences(1)[0], [q, k, v], 0, 20)


def test_idle_regions_make_way_for_a_pool() -> None:
    q, k = normal(0, (16, 4, 128), (6000, 1, 128))
    with serve("--max-identity-bytes", "32MiB") as server:
        client = attnd.Client(server.address.replace("127.0.0.1", "localhost"))
        client.attend(q, k, k)
        assert server.received("Attend") < 1000
        client.create_pool([group(pages=28 * 1024)], "f32")


def test_a_call_queued_behind_stuck_ones_ends_at_its_timeout(own_server: Server) -> None:
    async def main() -> None:
        async with attnd.aio.Client(own_server.address) as client:
            with own_server.frozen():
                stuck = [asyncio.create_task(client.status()) for _ in range(260)]
                await asyncio.sleep(0)
                with pytest.raises(attnd.DeadlineExceeded):
                    await client.status(timeout=0.1)
                assert not any(task.done() for task in stuck)
            await asyncio.gather(*stuck)

    asyncio.run(main())


def test_closing_a_client_ends_its_calls(own_server: Server) -> None:
    client = attnd.Client(own_server.address)
    with own_server.frozen(), ThreadPoolExecutor() as threads:
        running = threads.submit(client.status)
        time.sleep(0.2)
        client.close()
        assert re.search("cancelled|closed", str(running.exception()))

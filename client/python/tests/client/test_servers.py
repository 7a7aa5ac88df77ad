"""Targets of several servers, and servers that drain or die."""

import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from relay import relay
from servers import Cluster, Server, eventually, serve
from support import assert_matches, assert_projects, group, normal, reference, step, tokens

import attnd

TENSORS = tokens(0, 8)


def count_answering(client: attnd.Client) -> int:
    return len({client.status().epoch for _ in range(12)})


def start_cache(client: attnd.Client) -> tuple[attnd.Pool, int]:
    pool = client.create_pool([group()], "f32")
    (one,) = pool.create_sequences(1)
    step(pool, one, TENSORS, 0, 2)
    return pool, one


@pytest.mark.parametrize(
    "text", ["ipv4:", "ipv4:attnd.test:1", "ipv6:127.0.0.1:1", "dns://127.0.0.1/a:1", "a:1,b:1"]
)
def test_refuses_a_target_that_it_cannot_follow(text: str) -> None:
    with pytest.raises(attnd.InvalidArgument, match="dns:///HOST:PORT"):
        attnd.Client(text)


def test_state_stays_where_it_was_made_and_is_lost_with_its_server(own_cluster: Cluster) -> None:
    q, k, v = TENSORS
    with attnd.Client(own_cluster.target, reconnect_seconds=0.3) as client:
        eventually(lambda: count_answering(client) == 3)
        caches = [start_cache(client) for _ in range(3)]
        assert len({pool.address for pool, _ in caches}) == 3
        with attnd.Client(own_cluster.target) as stranger:
            assert all(stranger.open_pool(p.handle).address == p.address for p, _ in caches)

        own_cluster.at(caches[0][0].address).kill()
        for _ in range(6):
            assert_matches(client.attend(q, k, v), [reference(q, k, v)])
        with pytest.raises(attnd.CacheLost, match=r"^cache lost"):
            step(*caches[0], TENSORS, 2, 3)
        with pytest.raises(attnd.CacheLost):
            caches[0][0].inspect()
        step(*caches[1], TENSORS, 2, 3)
        assert len({start_cache(client)[0].address for _ in range(2)}) == len(client.servers()) == 2


def test_weights_and_pools_go_together(own_cluster: Cluster) -> None:
    x, matrix = normal(1, (3, 8), (5, 8))
    with attnd.Client(own_cluster.target, reconnect_seconds=0.3) as client:
        pool, _ = start_cache(client)
        weight = client.upload_weight(matrix)
        assert pool.address == weight.address == start_cache(client)[0].address
        with attnd.Client(own_cluster.target) as stranger:
            borrowed = attnd.WeightHandle(weight.handle, weight.spec)
            for user, handle in [(client, weight), (stranger, borrowed)] * 3:
                assert_projects(user.project(x, handle).out, x, matrix)
        own_cluster.at(weight.address).kill()
        with pytest.raises(attnd.CacheLost):
            client.project(x, weight)
        assert_projects(client.project(x, client.upload_weight(matrix)).out, x, matrix)


def test_a_draining_server_keeps_its_caches_and_gets_nothing_new(own_cluster: Cluster) -> None:
    with attnd.Client(own_cluster.target) as client:
        pool, one = start_cache(client)
        own_cluster.drain(pool.address)
        assert all(start_cache(client)[0].address != pool.address for _ in range(3))
        eventually(lambda: count_answering(client) == 2)
        assert [len(client.servers(draining=flag)) for flag in (False, True)] == [2, 3]
        step(pool, pool.fork([one])[0], TENSORS, 2, 4)
        with pytest.raises(attnd.Draining, match=pool.address):
            pool.create_sequences(1)
        with attnd.Client(pool.address, reconnect_seconds=0) as direct:
            assert_matches(direct.attend(*TENSORS), [reference(*TENSORS)])
            with pytest.raises(attnd.Draining):
                direct.create_pool([group()], "f32")
        pool.close()
        assert own_cluster.at(pool.address).process.wait(timeout=120) == 0


def test_a_new_pool_waits_for_a_draining_servers_successor() -> None:
    with (
        serve("--shutdown-grace-seconds", "600") as server,
        attnd.Client(server.address, reconnect_seconds=120) as client,
        ThreadPoolExecutor() as threads,
    ):
        old, _ = start_cache(client)
        Cluster([server]).drain(server.address)
        asked = server.metric("attnd_calls_total", "GetStatus")
        new = threads.submit(start_cache, client)
        eventually(lambda: server.metric("attnd_calls_total", "GetStatus") > asked)
        server.kill()
        server.start()
        step(*new.result(), TENSORS, 2, 3)
        with pytest.raises(attnd.CacheLost):
            old.inspect()


def test_a_new_pool_passes_over_a_full_server(server: Server) -> None:
    large = [group(pages=2048)]
    with serve("--max-pool-bytes", "1MiB") as full:
        with attnd.Client(Cluster([full, server]).target) as client:
            assert {client.create_pool(large, "f32").address for _ in range(3)} == {server.address}
        with attnd.Client(full.address) as client, pytest.raises(attnd.ResourceExhausted):
            client.create_pool(large, "f32")


def test_a_name_with_one_server_shares_memory(own_server: Server) -> None:
    q, k = normal(2, (1, 1, 64), (2000, 1, 64))
    with attnd.Client(own_server.address.replace("127.0.0.1", "localhost")) as client:
        assert_matches(client.attend(q, k, k), [reference(q, k, k)])
        assert start_cache(client)[0].address == own_server.address
    assert own_server.received("Attend") < 1000


def test_a_cache_outlasts_an_outage_longer_than_its_lease(server: Server) -> None:
    """Another client's calls keep the lease alive meanwhile."""
    with relay(server.address) as link, attnd.Client(server.address) as other:
        client = attnd.Client(link.address, lease_seconds=2, reconnect_seconds=0, regions=False)
        with client:
            pool, one = start_cache(client)
            same = other.open_pool(pool.handle)
            link.lose, link.once = b"", False
            end = time.monotonic() + 3
            while time.monotonic() < end:
                with pytest.raises(attnd.Unavailable) as raised:
                    pool.inspect()
                assert not isinstance(raised.value, attnd.CacheLost)
                same.inspect()
                time.sleep(0.1)
            link.lose = None
            renewals = server.metric("attnd_calls_total", "RenewLease")
            step(pool, one, TENSORS, 2, 3)
            eventually(lambda: server.metric("attnd_calls_total", "RenewLease") > renewals)


def test_an_unreachable_server_may_still_hold_another_clients_handle(
    server: Server, own_server: Server
) -> None:
    with attnd.Client(own_server.address, reconnect_seconds=0) as owner:
        pool, _ = start_cache(owner)
        with relay(own_server.address) as link:
            link.lose, link.once = b"", False
            target = f"ipv4:{server.address},{link.address}"
            with attnd.Client(target, reconnect_seconds=0) as stranger:
                with pytest.raises(attnd.Unavailable) as raised:
                    stranger.open_pool(pool.handle)
                assert raised.type is attnd.Unavailable
            link.lose = None
            with attnd.Client(target) as stranger:
                assert stranger.open_pool(pool.handle).address == link.address
        with attnd.Client(target) as stranger, pytest.raises(attnd.CacheLost):
            stranger.open_pool(pool.handle)

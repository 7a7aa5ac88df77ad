"""Where ranks keep their pools, and the releases that are checked. These need no vLLM."""

import numpy as np
import pytest
from servers import Cluster, Server, serve
from support import group

import attnd
from attnd._ranks import Rank, targets_in
from attnd.v1 import attnd_pb2 as pb
from attnd.vllm._settings import caveat


@pytest.mark.usefixtures("good_variables")
@pytest.mark.parametrize("prefix", ["ipv4:", ""])
def test_ranks_take_the_servers_in_turn_and_share_a_quota(
    secured_cluster: Cluster, prefix: str, monkeypatch: pytest.MonkeyPatch
) -> None:
    addresses = [server.address for server in secured_cluster.servers]
    monkeypatch.setenv("ATTND_VLLM_SERVER", prefix + ",".join(addresses))
    for number in range(4):
        rank = Rank(targets_in("ATTND_VLLM_SERVER"), number, 4)
        assert rank.default_pool_bytes() == pytest.approx(0.9 * 2**30 / 2, rel=0.01)
        assert rank.client.create_pool([group()], "f32").address == addresses[number % 3]
        rank.close()


def test_a_default_pool_leaves_room_for_resident_weights() -> None:
    with serve() as server, attnd.Client(server.address) as client:
        rank = Rank([server.address], 0, 1)
        before = rank.default_pool_bytes()
        with client.upload_weight(np.ones((512, 512), np.float32)):
            held = client.status().devices[0].weight_bytes
            assert before - rank.default_pool_bytes() == pytest.approx(0.9 * held, abs=1)
        rank.close()


def test_a_rank_takes_what_is_free_of_its_own_gpu(
    server: Server, monkeypatch: pytest.MonkeyPatch
) -> None:
    gpus = [pb.Device(name=f"cuda:{n}", uuid=f"{n}a" * 16, max_pool_bytes=1000) for n in range(2)]
    monkeypatch.setattr(attnd.Client, "status", lambda _: pb.GetStatusResponse(devices=gpus))
    near = Rank([server.address], 0, 4, "GPU-1A1A1A1A-1a1a-1a1a-1a1a-1a1a1a1a1a1a")
    far = Rank([server.address], 0, 4, "f" * 32)
    assert (near.device(), far.device()) == ("cuda:1", "")
    assert [near.default_pool_bytes(free) for free in (-5, 200, 5000)] == [0, 180, 900]
    assert far.default_pool_bytes(200) == 450
    near.close()
    far.close()


def test_an_unchecked_release_has_a_caveat() -> None:
    assert [caveat(version) for version in ("0.32.0+cpu", "0.36.1")] == [None, None]
    for version in ("0.3.2", "0.31.0", "0.37.0.dev1", "dev"):
        assert f"0.32 to 0.36, but this is {version}." in str(caveat(version))

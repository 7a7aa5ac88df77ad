"""The part of the vLLM plugin that needs no vLLM."""

import numpy as np
import pytest
from servers import Cluster, serve
from support import group

import attnd
from attnd.vllm._ranks import Rank


@pytest.mark.usefixtures("good_variables")
@pytest.mark.parametrize("prefix", ["ipv4:", ""])
def test_ranks_take_the_servers_in_turn_and_share_a_quota(
    secured_cluster: Cluster, prefix: str, monkeypatch: pytest.MonkeyPatch
) -> None:
    addresses = [server.address for server in secured_cluster.servers]
    monkeypatch.setenv("ATTND_VLLM_SERVER", prefix + ",".join(addresses))
    for number in range(4):
        rank = Rank(number, 4)
        assert rank.default_pool_bytes() == pytest.approx(0.9 * 2**30 / 2, rel=0.01)
        assert rank.client.create_pool([group()], "f32").address == addresses[number % 3]
        rank.close()


def test_a_default_pool_leaves_room_for_resident_weights(monkeypatch: pytest.MonkeyPatch) -> None:
    with serve() as server, attnd.Client(server.address) as client:
        monkeypatch.setenv("ATTND_VLLM_SERVER", server.address)
        rank = Rank(0, 1)
        before = rank.default_pool_bytes()
        with client.upload_weight(np.ones((512, 512), np.float32)):
            held = client.status().devices[0].weight_bytes
            assert before - rank.default_pool_bytes() == pytest.approx(0.9 * held, abs=1)
        rank.close()

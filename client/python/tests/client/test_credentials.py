"""TLS, mutual TLS and tokens, on unary calls and on the step stream."""

import asyncio
from pathlib import Path
from typing import Any

import pytest
from credentials import TOKEN
from servers import Cluster, Server, eventually, serve
from support import CAUSAL, assert_close, group, reference, step, tokens

import attnd


@pytest.mark.usefixtures("good_variables")
def test_a_pinned_address_verifies_the_targets_name(
    secured_cluster: Cluster, regions: bool, monkeypatch: pytest.MonkeyPatch
) -> None:
    monkeypatch.delenv("ATTND_CLIENT_SERVER_NAME")
    secured = secured_cluster.servers[0]
    tensors, before = tokens(0, 300, 512), secured.received("Step")
    with attnd.Client(secured.address.replace("127.0.0.1", "localhost"), regions=regions) as client:
        assert client.status().identity.name == "alice"
        pool = client.servers()[0].create_pool([group(pages=80, dim=512)], "f32")
        (one,) = pool.create_sequences(1)
        step(pool, one, tensors, 0, 299)
        step(pool, one, tensors, 299, 300)
    assert (secured.received("Step") - before < 10_000) == regions


def test_asyncio_over_three_servers(secured_cluster: Cluster, good: dict[str, Any]) -> None:
    q, k, v = tokens(1, 12)

    async def main(target: str) -> None:
        async with attnd.aio.Client(target, regions=False, **good) as client:
            pool = await attnd.aio.shard_by_keys(await client.servers(), [group()], "f32", 4)
            (one,) = await pool.create_sequences(1)
            batch = pool.batch([attnd.StepSequence(12, sequence=one)])
            for result in (
                await pool.step(batch, 0, q, k, v, CAUSAL),
                await client.attend(q, k, v, CAUSAL),
            ):
                assert_close(result.out, reference(q, k, v, CAUSAL)[0])

    asyncio.run(main(secured_cluster.target))


def test_errors_say_what_is_wrong_and_hold_no_token(
    secured_cluster: Cluster, server: Server, files: Path, good: dict[str, Any]
) -> None:
    secured = secured_cluster.servers[0]
    other = {"cert": files / "other.crt", "key": files / "other.key"}
    cases: list[tuple[dict[str, Any], type[attnd.Error], str]] = [
        (dict.fromkeys(good, ""), attnd.Unavailable, "if it uses TLS"),
        (dict.fromkeys(good, "") | {"address": secured_cluster.target}, attnd.Unavailable, "TLS"),
        ({"address": server.address}, attnd.Unavailable, "not use TLS"),
        ({"ca": other["cert"]}, attnd.Unavailable, "not signed by the CA"),
        ({"server_name": ""}, attnd.Unavailable, "ATTND_CLIENT_SERVER_NAME"),
        (other, attnd.Unavailable, "does not accept the certificate"),
        ({"cert": "", "key": ""}, attnd.Unauthenticated, "certificate"),
        ({"token_file": None}, attnd.Unauthenticated, "token"),
        ({"token_file": None, "token": "a-wrong-secret"}, attnd.Unauthenticated, "token"),
        ({"token_file": None, "token": "two\nsecret lines"}, attnd.InvalidArgument, "one token"),
        ({"token_file": files / "tokens"}, attnd.InvalidArgument, "one token"),
        ({"token_file": files / "wide"}, attnd.InvalidArgument, "UTF-16"),
        ({"token": TOKEN}, attnd.InvalidArgument, "both given"),
        ({"ca": files / "absent"}, attnd.InvalidArgument, "cannot read the CA file"),
        ({"ca": files / "token"}, attnd.InvalidArgument, "has no CERTIFICATE"),
        ({"key": ""}, attnd.InvalidArgument, "given together"),
        ({"key": other["key"]}, attnd.InvalidArgument, "cannot use the certificate"),
    ]
    for changes, kind, words in cases:
        arguments = good | changes
        arguments.setdefault("address", secured.address)
        arguments["reconnect_seconds"] = 0
        with pytest.raises(kind, match=words) as raised, attnd.Client(**arguments) as client:
            client.status()
        assert "secret" not in str(raised.value)


def test_a_replaced_token_is_taken_up(tmp_path: Path) -> None:
    def accepted() -> bool:
        try:
            return bool(client.status().epoch)
        except attnd.Unauthenticated:
            return False

    theirs, ours, tensors = tmp_path / "theirs", tmp_path / "ours", tokens(2, 2)
    theirs.write_text(f"alice {TOKEN}\n")
    ours.write_text(TOKEN)
    with (
        serve(f"--token-file={theirs}") as server,
        attnd.Client(server.address, token_file=ours) as client,
    ):
        pool = client.create_pool([group()], "f32")
        (one,) = pool.create_sequences(1)
        step(pool, one, tensors, 0, 1)
        theirs.write_text(f"alice {TOKEN}-2\n")
        eventually(lambda: not accepted())
        ours.write_text(f"{TOKEN}-2")
        eventually(accepted)
        step(pool, one, tensors, 1, 2)

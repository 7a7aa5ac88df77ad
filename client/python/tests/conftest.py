from collections.abc import Iterator
from pathlib import Path
from typing import Any

import pytest
from credentials import server_flags, write_credentials
from servers import SMALL_MESSAGES, Cluster, Server, serve, serve_three

import attnd


@pytest.fixture(scope="session")
def server() -> Iterator[Server]:
    with serve() as server:
        yield server


@pytest.fixture(scope="session")
def small_server() -> Iterator[Server]:
    with serve(*SMALL_MESSAGES) as server:
        yield server


@pytest.fixture
def own_server() -> Iterator[Server]:
    """For a test that stops it."""
    with serve() as server:
        yield server


@pytest.fixture(scope="session")
def cluster() -> Iterator[Cluster]:
    """Its servers take messages of 1 MiB."""
    with serve_three(*SMALL_MESSAGES) as cluster:
        yield cluster


@pytest.fixture
def own_cluster() -> Iterator[Cluster]:
    """For a test that stops or drains a server."""
    with serve_three("--shutdown-grace-seconds", "600") as cluster:
        yield cluster


@pytest.fixture(scope="session")
def files(tmp_path_factory: pytest.TempPathFactory) -> Path:
    write_credentials(folder := tmp_path_factory.mktemp("credentials"))
    return folder


@pytest.fixture(scope="session")
def secured_cluster(files: Path) -> Iterator[Cluster]:
    """Its servers want a certificate and a token."""
    with serve_three(*server_flags(files)) as cluster:
        yield cluster


@pytest.fixture
def good(files: Path) -> dict[str, Any]:
    """The arguments of a client that `secured_cluster` accepts."""
    names = {"ca": "ca.crt", "cert": "alice.crt", "key": "alice.key", "token_file": "token"}
    return {option: files / name for option, name in names.items()} | {"server_name": "localhost"}


@pytest.fixture
def good_variables(good: dict[str, Any], monkeypatch: pytest.MonkeyPatch) -> None:
    for option, value in good.items():
        monkeypatch.setenv(f"ATTND_CLIENT_{option.upper()}", str(value))


@pytest.fixture(params=[False, True], ids=["inline", "regions"])
def regions(request: pytest.FixtureRequest) -> bool:
    return bool(request.param)


@pytest.fixture
def client(server: Server, regions: bool) -> Iterator[attnd.Client]:
    with attnd.Client(server.address, regions=regions) as client:
        yield client


@pytest.fixture
def small_client(small_server: Server, regions: bool) -> Iterator[attnd.Client]:
    """Its server takes messages of 1 MiB."""
    with attnd.Client(small_server.address, regions=regions) as client:
        yield client

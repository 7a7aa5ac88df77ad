"""The package as a user gets it.

The server takes minutes to compile, so it comes from build/. scripts/test-wheel compiles it.
"""

import os
import re
import runpy
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from servers import PACKAGE, ROOT, Cluster, Server, serve

BUILD = ROOT / "build"
PIP = sys.executable, "-m", "pip"

# Imports the package with PyTorch out of reach, and attends.
WITHOUT_TORCH = """
import sys
sys.modules["torch"] = None
import numpy, attnd
one = numpy.ones((1, 1, 1), "float32")
with attnd.Client() as client:
    print(attnd.__file__, client.attend(one, one, 2 * one).out.item())
"""

# Loads its arguments in order, and uses the TLS, protobuf or gRPC of each. The extension module is
# loaded as a file, since importing its package could bring in grpc and ssl before it.
BESIDE_OTHERS = """
import ctypes, importlib, os, sys
for name in sys.argv[1:]:
    ctypes.CDLL(name) if name.endswith(".so") else importlib.import_module(name)
import attnd, grpc, ssl, torch
ssl.create_default_context().load_verify_locations(os.environ["ATTND_CLIENT_CA"])
with grpc.insecure_channel(os.environ["PLAIN_SERVER"]) as channel:
    assert channel.unary_unary("/grpc.health.v1.Health/Check")(b"", timeout=60) == b"\\x08\\x01"
one = torch.ones(1, 1, 1)
with attnd.Client() as client:
    assert client.attend(one, one, 2 * one).out.item() == 2
"""


def run(*command: object, cwd: Path, **variables: str) -> str:
    words = list(map(str, command))
    return subprocess.check_output(words, cwd=cwd, env=os.environ | variables, text=True)


def refusal(*command: object, **variables: str) -> str:
    words = list(map(str, command))
    result = subprocess.run(words, env=os.environ | variables, capture_output=True, text=True)
    assert result.returncode != 0
    return result.stdout + result.stderr


def install(folder: Path, *arguments: object, **variables: str) -> Path:
    site = folder / "site"
    options = "--quiet", "--no-deps", "--target", site
    run(*PIP, "install", *options, *arguments, cwd=folder, **variables)
    return site


def assert_attends(site: Path, server: Server) -> None:
    variables = {"PYTHONPATH": str(site), "ATTND_SERVER": server.address}
    printed = run(sys.executable, "-c", WITHOUT_TORCH, cwd=site.parent, **variables)
    assert printed.split() == [str(site / "attnd/__init__.py"), "2.0"]
    assert "cpu" in run(site / "bin/attnctl", "status", cwd=site.parent, **variables)


@pytest.fixture(scope="module")
def repository(tmp_path_factory: pytest.TempPathFactory) -> Path:
    """It holds the working tree, whether or not that is committed, and nothing that was built."""
    folder = tmp_path_factory.mktemp("repository")
    for name in run("git", "ls-files", "-co", "--exclude-standard", cwd=ROOT).splitlines():
        if (ROOT / name).exists():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, folder / name)
    git = "git", "-c", "user.name=test", "-c", "user.email=test@example.com"
    for command in (["init", "--quiet"], ["add", "."], ["commit", "--quiet", "-m", "Test"]):
        run(*git, *command, cwd=folder)
    return folder


@pytest.fixture(scope="module")
def git_url(repository: Path) -> str:
    return f"attnd @ git+file://localhost{repository}#subdirectory=client/python"


@pytest.fixture(scope="module")
def from_wheel(tmp_path_factory: pytest.TempPathFactory) -> Path:
    folder = tmp_path_factory.mktemp("wheel")
    run(ROOT / "scripts/wheel", "--from", BUILD, "dist", cwd=folder)
    (wheel,) = folder.glob("dist/attnd-*-cp311-abi3-manylinux_*.whl")
    assert wheel.stat().st_size < 50_000_000
    return install(folder, wheel)


@pytest.fixture(scope="module")
def from_git(tmp_path_factory: pytest.TempPathFactory, git_url: str) -> Path:
    folder = tmp_path_factory.mktemp("git")
    return install(folder, "--config-settings", f"build-dir={BUILD}", git_url)


@pytest.mark.parametrize("source", ["from_wheel", "from_git"])
def test_installs_serves_and_chats_outside_the_checkout(
    request: pytest.FixtureRequest, monkeypatch: pytest.MonkeyPatch, tmp_path: Path, source: str
) -> None:
    site = request.getfixturevalue(source)
    assert (site / "attnd/py.typed").exists()
    (entry_points,) = site.glob("attnd-*.dist-info/entry_points.txt")
    assert "[vllm.general_plugins]" in entry_points.read_text()

    monkeypatch.setenv("PYTHONPATH", str(site))
    with serve(prefix=site) as server:
        assert Path(f"/proc/{server.process.pid}/exe").resolve() == site / "attnd/bin/attnd"
        assert_attends(site, server)

        example = shutil.copy(PACKAGE / "examples/chat.py", tmp_path)
        turns = "What is the capital of France?", "And of Italy?"
        command = sys.executable, example, "--max-new-tokens", 12, *turns
        before = server.metric("attnd_channel_posts_total")
        chat = run(*command, cwd=tmp_path, ATTND_SERVER=server.address)
        assert re.search(r"Paris.*tokens a second.*Rome.*tokens a second", chat, re.DOTALL), chat
        assert server.metric("attnd_channel_posts_total") > before

        server.process.send_signal(signal.SIGTERM)
        assert server.process.wait() == 0


def test_the_wheel_has_its_libraries_and_their_licenses(from_wheel: Path) -> None:
    package = from_wheel / "attnd"
    cuda = "lib/attnd/libattnd_cuda.so"
    assert (package / cuda).exists() == (BUILD / cuda).exists()
    binaries = [package / "_core.abi3.so", *package.glob("bin/*"), *package.glob(cuda)]
    listing = run("ldd", *binaries, cwd=package)
    outside = {
        name.split(".so")[0]
        for name, path in re.findall(r"(\S+) => (.*)", listing)
        if not path.startswith(str(from_wheel))
    }
    assert outside <= {"libc", "libm", "libresolv", "libstdc++", "libgcc_s", "libz"}
    assert "libgrpc" not in listing

    notices = {file.name for file in from_wheel.glob("attnd-*.dist-info/licenses/*")}
    assert {"LICENSE", "libcli11-dev"} <= notices
    assert any(name.startswith("libudev") for name in notices)  # Only hwloc needs it.


@pytest.mark.parametrize("name", ["attnd", "attnctl"])
def test_a_command_ends_as_its_program_does(from_wheel: Path, name: str) -> None:
    def statuses(program: Path) -> list[int]:
        reader, unread = os.pipe()
        os.close(reader)
        environment = os.environ | {"PYTHONPATH": str(from_wheel)}
        cases = ("--help", subprocess.DEVNULL), ("--no-such-flag", None), ("--help", unread)
        found = [subprocess.call([program, f], stdout=out, env=environment) for f, out in cases]
        os.close(unread)
        return found

    expected = statuses(BUILD / "bin" / name)
    assert expected[0] == 0 < expected[1]
    assert statuses(from_wheel / "bin" / name) == expected


@pytest.mark.parametrize(
    "order", ["./_core.abi3.so torch ssl grpc", "torch ssl grpc ./_core.abi3.so"]
)
@pytest.mark.usefixtures("good_variables")
def test_shares_a_process_in_any_order(
    from_wheel: Path, server: Server, secured_cluster: Cluster, order: str
) -> None:
    variables = {
        "PYTHONPATH": str(from_wheel),
        "ATTND_SERVER": secured_cluster.servers[0].address,
        "PLAIN_SERVER": server.address,
    }
    command = sys.executable, "-P", "-c", BESIDE_OTHERS, *order.split()
    run(*command, cwd=from_wheel / "attnd", **variables)


def test_the_client_alone_compiles_without_the_servers_packages(
    git_url: str, server: Server, tmp_path: Path
) -> None:
    hidden = "gRPC", "spdlog", "prometheus-cpp", "civetweb", "GTest", "CUDAToolkit"
    options = " ".join(f"-DCMAKE_DISABLE_FIND_PACKAGE_{name}=ON" for name in hidden)
    arguments = "--config-settings", "server=false", git_url
    site = install(tmp_path, *arguments, CMAKE_ARGS=f"-DATTND_QUICK=ON {options}")
    for folder in ("bin", "attnd/bin"):
        assert [program.name for program in (site / folder).iterdir()] == ["attnctl"]
    assert not list(site.glob("attnd.libs/libhwloc*"))
    assert_attends(site, server)


@pytest.mark.skipif(not shutil.which("dpkg-query"), reason="needs a Debian")
@pytest.mark.parametrize(
    ("setting", "missing"),
    [("server=true", "cmake libabsl-dev libhwloc-dev"), ("server=false", "cmake libabsl-dev")],
)
def test_one_command_installs_what_is_missing(tmp_path: Path, setting: str, missing: str) -> None:
    # A machine that has no CMake, and whose package database lacks these.
    absent = re.compile(r"Package: (cmake|libabsl-dev|libhwloc-dev|libgrpc\+\+-dev)\n")
    entries = Path("/var/lib/dpkg/status").read_text().split("\n\n")
    (tmp_path / "status").write_text("\n\n".join(e for e in entries if not absent.match(e)))
    (tmp_path / "dpkg-query").symlink_to(shutil.which("dpkg-query"))

    command = *PIP, "wheel", "--no-deps", "-w", tmp_path, "--config-settings", setting, PACKAGE
    printed = refusal(*command, PATH=str(tmp_path), DPKG_ADMINDIR=str(tmp_path))
    assert f"apt-get install --no-install-recommends {missing}\n" in printed


@pytest.mark.parametrize(
    ("settings", "reason"),
    [
        ({"servers": "false"}, "no setting servers"),
        ({"server": "no"}, "must be true or false"),
        ({"server": ["true", "false"]}, "more than once"),
        ({"build-dir": "build"}, "absolute path of a build"),
        ({"build-dir": str(PACKAGE)}, "absolute path of a build"),
    ],
)
def test_bad_settings_are_refused(
    monkeypatch: pytest.MonkeyPatch, settings: dict[str, object], reason: str
) -> None:
    monkeypatch.chdir(ROOT)
    module = runpy.run_path(str(PACKAGE / "backend/attnd_build/settings.py"))
    with pytest.raises(SystemExit, match=reason):
        module["Settings"].parse(settings)


def test_an_editable_install_needs_the_module(repository: Path, tmp_path: Path) -> None:
    package = repository / "client/python"
    command = *PIP, "install", "--no-deps", "--target", tmp_path / "site", "-e", package
    assert "scripts/build attnd_python" in refusal(*command)

    shutil.copy(PACKAGE / "src/attnd/_core.abi3.so", package / "src/attnd")
    site = install(tmp_path, "-e", package)
    (paths,) = site.glob("*.pth")
    assert set(paths.read_text().split()) == {str(package / "src")}

"""attnctl with files that the safetensors library writes and reads."""

import os
import resource
import stat
import subprocess
from pathlib import Path
from typing import Any

import pytest
import torch
from safetensors.torch import load, load_file, save_file
from servers import PREFIX, Server
from support import assert_close, f64, reference

Tensors = dict[str, torch.Tensor]


def attnctl(server: Server, *words: str | Path, **options: Any) -> subprocess.CompletedProcess[str]:
    command = [PREFIX / "bin/attnctl", "--server", server.address, *words]
    return subprocess.run(command, capture_output=True, text=True, check=False, **options)


def run(server: Server, folder: Path, command: str, tensors: Tensors, **metadata: str) -> Tensors:
    save_file(tensors, folder / "in", metadata or None)
    done = attnctl(server, command, folder / "in", "-o", folder / "out")
    assert done.returncode == 0, done.stderr
    return load_file(folder / "out")


def qkv(queries: int, keys: int, dtype: torch.dtype = torch.float32) -> Tensors:
    generator = torch.Generator().manual_seed(0)
    shapes = {"q": (queries, 3, 5), "k": (keys, 1, 5), "v": (keys, 1, 7)}
    return {name: torch.randn(size, generator=generator).to(dtype) for name, size in shapes.items()}


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_extra_tensors_of_any_kind_are_passed_over(
    server: Server, tmp_path: Path, dtype: torch.dtype
) -> None:
    kinds = [torch.bool, torch.uint8, torch.int16, torch.uint64, torch.float8_e4m3fn]
    extra = {str(kind): torch.ones(3).to(kind) for kind in [*kinds, torch.complex64]}
    extra |= {"scalar": torch.tensor(1.0), "empty": torch.ones(2, 0), 'é "\\/\n': torch.ones(1)}
    inputs = qkv(9, 11, dtype)
    outputs = run(server, tmp_path, "attend", inputs | extra, format="pt", q='{"é": [1]}\n')
    out, lse = reference(inputs["q"], inputs["k"], inputs["v"])
    assert outputs["out"].dtype == dtype
    assert_close(outputs["out"], out)
    assert abs(f64(outputs["lse"]) - lse).max() < 1e-2


def test_headers_with_each_amount_of_padding(server: Server, tmp_path: Path) -> None:
    tensors = {"x": torch.ones(3, 9), "weight": torch.ones(5, 9), "bias": torch.arange(5.0)}
    paddings = set()
    for length in range(8):
        y = run(server, tmp_path, "project", tensors, note="x" * length)["y"]
        assert y.tolist() == [[9, 10, 11, 12, 13]] * 3
        data = (tmp_path / "in").read_bytes()
        header = data[8 : 8 + int.from_bytes(data[:8], "little")]
        paddings.add(len(header) - len(header.rstrip()))
    assert paddings == set(range(8))


@pytest.mark.parametrize("dense", [False, True])
@pytest.mark.parametrize(("queries", "keys"), [(0, 4), (4, 0), (0, 0)])
def test_empty_tensors(
    server: Server, tmp_path: Path, queries: int, keys: int, dense: bool
) -> None:
    def laid_out(tensor: torch.Tensor) -> torch.Tensor:
        return tensor.transpose(0, 1)[None].contiguous() if dense else tensor

    inputs = {name: laid_out(tensor) for name, tensor in qkv(queries, keys).items()}
    outputs = run(server, tmp_path, "attend", inputs)
    assert torch.equal(outputs["out"], laid_out(torch.zeros(queries, 3, 7)))
    assert torch.equal(outputs["lse"], laid_out(torch.full((queries, 3), -torch.inf)))


def test_513_token_prefill_passes_grpcs_default_limit(server: Server, tmp_path: Path) -> None:
    zeros = torch.zeros(513, 32, 128, dtype=torch.bfloat16)
    tensors = {"q": zeros, "k": zeros + 1, "v": zeros + 7}
    assert torch.equal(run(server, tmp_path, "attend", tensors)["out"], tensors["v"])


def test_a_projection_of_no_tokens(server: Server, tmp_path: Path) -> None:
    tensors = {"x": torch.ones(0, 9), "weight": torch.ones(5, 9)}
    assert run(server, tmp_path, "project", tensors)["y"].shape == (0, 5)


@pytest.fixture
def source(tmp_path: Path) -> Path:
    save_file(qkv(100, 3), tmp_path / "in")
    return tmp_path / "in"


@pytest.mark.parametrize("exists", [False, True])
def test_a_write_that_fails_halfway_changes_nothing(
    server: Server, tmp_path: Path, source: Path, exists: bool
) -> None:
    def limit_files() -> None:
        resource.setrlimit(resource.RLIMIT_FSIZE, (4096, 4096))

    target = tmp_path / "out"
    if exists:
        target.write_text("earlier")
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    done = attnctl(server, "attend", source, "-o", target, preexec_fn=limit_files)
    assert done.returncode == 1
    assert done.stderr == f"attnctl: cannot write {target}: File too large\n"
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before


def test_links_modes_and_long_names_are_kept(server: Server, tmp_path: Path, source: Path) -> None:
    target, link = tmp_path / ("n" * 255), tmp_path / "link"
    link.symlink_to(target.name)
    assert attnctl(server, "attend", source, "-o", "link", cwd=tmp_path).returncode == 0
    target.chmod(0o660)
    assert attnctl(server, "attend", source, "-o", link).returncode == 0
    assert link.is_symlink()
    assert stat.S_IMODE(target.stat().st_mode) == 0o660
    assert load_file(target)["out"].shape == (100, 3, 7)
    assert set(tmp_path.iterdir()) == {source, target, link}


def test_a_file_is_written_without_proc(server: Server, tmp_path: Path, source: Path) -> None:
    hide = ["unshare", "-rm", "sh", "-c", 'mount -t tmpfs none /proc && exec "$@"', "sh"]
    if subprocess.run([*hide, "true"], capture_output=True, check=False).returncode:
        pytest.skip("this user can have no mounts of its own")
    command: list[str | Path] = [PREFIX / "bin/attnctl", "--server", server.address, "attend"]
    # The loader would find a bundle's libraries through /proc too.
    libraries = os.environ | {"LD_LIBRARY_PATH": str(PREFIX / "lib")}
    subprocess.run([*hide, *command, source, "-o", tmp_path / "out"], env=libraries, check=True)
    assert load_file(tmp_path / "out")["out"].shape == (100, 3, 7)
    assert set(tmp_path.iterdir()) == {source, tmp_path / "out"}


def test_a_pipe_is_written_in_place(server: Server, tmp_path: Path, source: Path) -> None:
    os.mkfifo(tmp_path / "pipe")
    with open(os.open(tmp_path / "pipe", os.O_RDONLY | os.O_NONBLOCK), "rb") as pipe:
        assert attnctl(server, "attend", source, "-o", tmp_path / "pipe").returncode == 0
        assert load(pipe.read())["out"].shape == (100, 3, 7)

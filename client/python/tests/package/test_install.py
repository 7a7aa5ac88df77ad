"""The package as a user gets it."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from support import PACKAGE, Server

# Imports the package with PyTorch out of reach, and attends.
WITHOUT_TORCH = """
import sys
sys.modules["torch"] = None
import numpy, attnd
one = numpy.ones((1, 1, 1), "float32")
with attnd.Client() as client:
    print(attnd.__file__, client.attend(one, one, 2 * one).out.item())
"""


def run(*command: object, cwd: Path, **variables: str) -> str:
    words = list(map(str, command))
    environment = os.environ | variables
    return subprocess.check_output(words, cwd=cwd, env=environment, text=True)


def wheel(folder: Path) -> str:
    run(sys.executable, "-m", "pip", "wheel", "--quiet", "--no-deps", PACKAGE, cwd=folder)
    return str(next(folder.glob("attnd-*-py3-none-any.whl")))


def git_url(folder: Path) -> str:
    """Of a repository that holds the working tree's package, whether or not that is committed."""
    repository = folder / "repository"
    shutil.copytree(PACKAGE, repository / "client/python")
    git = "git", "-c", "user.name=test", "-c", "user.email=test@example.com"
    for command in (["init", "--quiet"], ["add", "."], ["commit", "--quiet", "-m", "Test"]):
        run(*git, *command, cwd=repository)
    return f"git+{repository.as_uri()}#subdirectory=client/python"


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_installs_and_chats_outside_the_checkout(
    server: Server, tmp_path: Path, source: str
) -> None:
    site = tmp_path / "site"
    requirement = wheel(tmp_path) if source == "wheel" else git_url(tmp_path)
    install = "-m", "pip", "install", "--quiet", "--no-deps", "--target", site, requirement
    run(sys.executable, *install, cwd=tmp_path)
    assert (site / "attnd/py.typed").exists()
    (entry_points,) = site.glob("attnd-*.dist-info/entry_points.txt")
    assert "[vllm.general_plugins]" in entry_points.read_text()

    variables = {"PYTHONPATH": str(site), "ATTND_SERVER": server.address}
    printed = run(sys.executable, "-c", WITHOUT_TORCH, cwd=tmp_path, **variables)
    assert printed.split() == [str(site / "attnd/__init__.py"), "2.0"]

    example = shutil.copy(PACKAGE / "examples/chat.py", tmp_path)
    turns = "What is the capital of France?", "And of Italy?"
    before = server.received("Step")
    chat = run(sys.executable, example, "--max-new-tokens", 12, *turns, cwd=tmp_path, **variables)
    assert re.search(r"Paris.*tokens a second.*Rome.*tokens a second", chat, re.DOTALL), chat
    assert server.received("Step") > before

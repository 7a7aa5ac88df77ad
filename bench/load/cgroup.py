"""A cgroup in which the kernel enforces a limit on memory, as it does in a container."""

import contextlib
import os
import re
import tempfile
from collections.abc import Iterator
from pathlib import Path


def _own_memory_group() -> Path | None:
    """This process's memory cgroup, under cgroup v1."""
    line = re.search(r"^\d+:memory:/(.*)$", Path("/proc/self/cgroup").read_text(), re.MULTILINE)
    return Path("/sys/fs/cgroup/memory", line[1]) if line else None


def can_limit_memory() -> bool:
    parent = _own_memory_group()
    return os.access(parent, os.W_OK) if parent else Path("/run/systemd/system").is_dir()


@contextlib.contextmanager
def memory_limit(size: int) -> Iterator[list[str]]:
    """Yields a command prefix. The command is killed if it uses over `size` bytes."""
    parent = _own_memory_group()
    if parent is None:
        # Under cgroup v2 a group that has processes can have no limited children.
        scope = ["systemd-run", "--scope", "--quiet", *["--user"] * (os.geteuid() != 0)]
        yield [*scope, f"--property=MemoryMax={size}", "--property=MemorySwapMax=0"]
        return
    group = Path(tempfile.mkdtemp(prefix="attnd-", dir=parent))
    try:
        (group / "memory.limit_in_bytes").write_text(str(size))
        (group / "memory.swappiness").write_text("0")
        yield ["sh", "-c", 'echo $$ >"$0" && exec "$@"', str(group / "cgroup.procs")]
    finally:
        group.rmdir()

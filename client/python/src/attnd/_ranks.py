"""Where a rank of a serving engine keeps its cache, and how large that may be."""

import functools
import os

import attnd
from attnd.v1 import attnd_pb2 as pb

# The part of a server's free pool memory that an engine takes when it is given no size.
_DEFAULT_SHARE = 0.9
# An engine compiles and tunes its kernels while a step is open. It has its own watch for stalls.
_TIMEOUT_SECONDS = 1800


def targets_in(variable: str) -> list[str]:
    """An environment variable's addresses, or its one target that may have several servers."""
    text = os.environ.get(variable, "").strip()
    if text.startswith(("ipv4:", "ipv6:")):
        return [text]
    return [name.strip() for name in text.split(",") if name.strip()]


class Rank:
    """The ranks of all engines take the targets in turn, and then each target's servers."""

    def __init__(self, targets: list[str], number: int, count: int, gpu_uuid: str = "") -> None:
        self._number, self._count = number, count
        self._uuid = gpu_uuid.removeprefix("GPU-").removeprefix("MIG-").replace("-", "").lower()
        self._targets = targets
        self._target = attnd.Client(targets[number % len(targets)], timeout=_TIMEOUT_SECONDS)

    @functools.cached_property
    def _choices(self) -> list[attnd.Client]:
        return self._target.servers()

    @property
    def client(self) -> attnd.Client:
        """Of its own server alone."""
        return self._choices[self._number // len(self._targets) % len(self._choices)]

    def device(self) -> str:
        """The server's name for the rank's own GPU. It is empty if the server lacks that GPU."""
        own = self._own(self.client.status())
        return own.name if own else ""

    def default_pool_bytes(self, free_on_gpu: int = 0) -> int:
        """`free_on_gpu` is what the model leaves of the rank's GPU, which the server cannot see."""
        status = self.client.status()
        free = [_room(d) for d in status.devices if d.model == status.devices[0].model]
        ranks_each = -(-self._count // (len(self._targets) * len(self._choices)))
        if own := self._own(status):
            room: float = min(_room(own), free_on_gpu)
        else:
            room = min(free) / -(-ranks_each // len(free))
        if status.identity.max_bytes:
            room = min(room, (status.identity.max_bytes - status.identity.bytes) / ranks_each)
        return max(int(_DEFAULT_SHARE * room), 0)

    def close(self) -> None:
        self._target.close()

    def _own(self, status: pb.GetStatusResponse) -> pb.Device | None:
        return next((d for d in status.devices if d.uuid and d.uuid == self._uuid), None)


def _room(device: pb.Device) -> int:
    """Pools and weights also have a joint limit, which is at least the larger of their own."""
    joint = max(device.max_pool_bytes, device.max_weight_bytes)
    return min(device.max_pool_bytes, joint - device.weight_bytes) - device.pool_bytes

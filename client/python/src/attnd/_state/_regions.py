"""Memory shared with a server on this machine, so that tensors skip the socket."""

import contextlib
import ctypes
import fcntl
import logging
import mmap
import os
import socket
import threading
import time
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from attnd import errors
from attnd._data import _tensors
from attnd._data._payload import Payload
from attnd._state._lease import Lease
from attnd._transport._connection import Connection, request_id
from attnd.v1 import attnd_pb2 as pb

_log = logging.getLogger("attnd")

# The driver packs smaller GPU allocations together, and an IPC handle would expose all of them.
_SMALLEST = 2 << 20
_COARSEST = 64 << 20
_MOST_LAYOUTS = 64
_SOCKET_SECONDS = 5.0
# Linux's. Builds of Python for old C libraries, such as conda's, lack these and os.memfd_create.
_MFD_CLOEXEC, _MFD_ALLOW_SEALING, _F_ADD_SEALS, _F_SEAL_SHRINK = 1, 2, 1033, 2
_MAP_FIXED = 0x10

# The host regions in which callers hold tensors, each with its address.
_exposed: weakref.WeakKeyDictionary[mmap.mmap, int] = weakref.WeakKeyDictionary()
# Their contents at the moment of a fork, by forking thread.
_forking = threading.local()


def _copy_exposed() -> None:
    _forking.copies = [(memory, address, memory[:]) for memory, address in list(_exposed.items())]


def _drop_copies() -> None:
    _forking.copies = []


def _privatize() -> None:
    """Gives a forked process its own buffers, so that neither process sees the other's writes."""
    access, flags = mmap.PROT_READ | mmap.PROT_WRITE, mmap.MAP_PRIVATE | mmap.MAP_ANON | _MAP_FIXED
    for memory, address, contents in _forking.copies:
        place, size = ctypes.c_void_p(address), ctypes.c_size_t(len(memory))
        ctypes.CDLL(None).mmap(place, size, access, flags, -1, ctypes.c_long(0))
        memory[:] = contents
    _drop_copies()
    _exposed.clear()


os.register_at_fork(before=_copy_exposed, after_in_parent=_drop_copies, after_in_child=_privatize)


@dataclass
class Layout:
    """A payload's place in a region."""

    inputs: list[Any]
    outputs: dict[str, Any]
    fields: bytes


class Region:
    """Holds the tensors of one call at a time."""

    def __init__(self, handle: int, memory: Any, gpu: Any = None) -> None:
        self.handle = handle
        self.size = len(memory)
        self.on_gpu = gpu is not None
        # Whether a call was sent and not answered. The server may then still use the memory.
        self.busy = False
        self._memory = memory
        self._gpu = gpu
        self._generation = 0
        self._layouts: dict[Payload, Layout] = {}
        self._reader: Any = None  # The CUDA stream on which the last outputs were read.

    def load(self, payload: Payload, tensors: list[Any]) -> Layout:
        """Copies the inputs in, and returns once they are there."""
        layout = self._layouts.get(payload) or self._lay_out(payload)
        stream: Any = _tensors.torch().cuda.current_stream(self._gpu) if self.on_gpu else None
        if self._reader is not None and self._reader.cuda_stream != stream.cuda_stream:
            self._reader.synchronize()
        for view, tensor in zip(layout.inputs, tensors, strict=True):
            _tensors.assign(view, tensor)
        if stream is not None:
            stream.synchronize()
        self._reader = stream
        return layout

    def expose(self) -> None:
        """Notes that the caller holds tensors in it, which a forked process then gets a copy of."""
        if not self.on_gpu:
            _exposed[self._memory.base.obj] = self._memory.ctypes.data

    async def fence(self, connection: Connection, deadline: float) -> None:
        self._generation += 1
        for payload, layout in self._layouts.items():
            layout.fields = payload.encode_slices(self.handle, self._generation)
        request = pb.FenceRegionRequest(region=self.handle, generation=self._generation)
        await connection.channel.call("FenceRegion", request.SerializeToString(), deadline)
        self.busy = False

    def _lay_out(self, payload: Payload) -> Layout:
        if len(self._layouts) >= _MOST_LAYOUTS:
            self._layouts.clear()
        forms = payload.inputs | payload.outputs
        with _ordinary_tensors(payload.device):
            views = {
                name: form.view(self._memory[offset : offset + form.size])
                for (name, form), offset in zip(forms.items(), payload.offsets, strict=False)
            }
        layout = self._layouts[payload] = Layout(
            [views[name] for name in payload.inputs],
            {name: views[name] for name in payload.outputs},
            payload.encode_slices(self.handle, self._generation),
        )
        return layout


def _ordinary_tensors(device: Any) -> Any:
    """Tensors made in PyTorch's inference mode could not be written outside it."""
    return contextlib.nullcontext() if device is None else _tensors.torch().inference_mode(False)


def _discard(regions: dict[str, Region | None], discard: Callable[[Any], None]) -> None:
    for region in filter(None, regions.values()):
        discard(("UnregisterRegion", pb.UnregisterRegionRequest(region=region.handle)))


class Regions:
    """The regions of one caller: one on the host, and one on each GPU that it shares.

    They are freed when it is closed or dropped.
    """

    def __init__(self, connection: Connection, status: pb.GetStatusResponse, lease: Lease) -> None:
        self._connection = connection
        self._status = status
        self._lease = lease.handle
        self._key = lease.region_key
        # By the server's name for a GPU, or "" for the host. None is one that cannot be had.
        self._regions: dict[str, Region | None] = {}
        weakref.finalize(self, _discard, self._regions, lease.discard)

    async def find(self, payload: Payload, gpu: str, deadline: float) -> Region | None:
        """A free region that holds `payload`: on `gpu` if one is named, or else on the host."""
        size = payload.offsets[-1]
        for name in (gpu, "") if gpu else ("",):
            region = self._regions.get(name)
            if region is not None and region.busy:
                await region.fence(self._connection, deadline)
            if name not in self._regions or (region is not None and region.size < size):
                region = await self._replace(name, payload.device, size, deadline)
            if region is not None:
                return region
        return None

    async def close(self) -> None:
        for gpu in list(self._regions):
            await self._drop(gpu)

    async def _drop(self, gpu: str) -> None:
        if old := self._regions.pop(gpu, None):
            request = pb.UnregisterRegionRequest(region=old.handle)
            await self._connection.try_free("UnregisterRegion", request)

    async def _replace(self, gpu: str, device: Any, size: int, deadline: float) -> Region | None:
        await self._drop(gpu)
        step = min(max(_SMALLEST, 1 << (size - 1).bit_length()), _COARSEST)
        size = max(1, -(-size // step)) * step
        region = None
        try:
            if gpu:
                region = await self._share_gpu(gpu, device, size, deadline)
            elif self._status.regions.socket:
                region = await self._share_host(size, deadline)
        except (errors.Unavailable, errors.DeadlineExceeded):
            raise
        except (errors.Error, OSError) as error:
            # Only a server that is alive and knows the lease has refused for good.
            renewal = pb.RenewLeaseRequest(lease=self._lease).SerializeToString()
            await self._connection.channel.call("RenewLease", renewal, deadline)
            # A socket that is not there only means that the server is on another machine.
            level = logging.DEBUG if isinstance(error, FileNotFoundError) else logging.WARNING
            _log.log(level, "attnd shares no memory on %s: %s", gpu or "the host", error)
        self._regions[gpu] = region
        return region

    async def _share_gpu(self, gpu: str, device: Any, size: int, deadline: float) -> Region:
        from attnd._data import _cuda

        with _ordinary_tensors(device):
            memory, handle = _cuda.allocate(device, size)
        request = pb.RegisterRegionRequest(
            lease=self._lease,
            size=size,
            cuda=pb.CudaIpc(device=gpu, memory_handle=handle),
            request_id=request_id(),
        )
        region = await self._connection.call("RegisterRegion", request, pb.Region, deadline)
        return Region(region.region, memory, device)

    async def _share_host(self, size: int, deadline: float) -> Region:
        request = pb.RegisterRegionRequest(lease=self._lease, size=size, region_key=self._key)
        path = self._status.regions.socket
        return await self._connection.io.offload(lambda: _register(path, request, deadline))


def _create_memfd() -> int:
    create = getattr(ctypes.CDLL(None, use_errno=True), "memfd_create", None)
    if create is None:
        raise OSError("this system has no memfd_create")
    descriptor: int = create(b"attnd", _MFD_CLOEXEC | _MFD_ALLOW_SEALING)
    if descriptor < 0:
        raise OSError(ctypes.get_errno(), "memfd_create failed")
    return descriptor


def _register(path: str, request: pb.RegisterRegionRequest, deadline: float) -> Region:
    with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as link:
        link.settimeout(min(max(deadline - time.monotonic(), 1e-3), _SOCKET_SECONDS))
        try:
            link.connect(path)
            with open(_create_memfd()) as file:
                os.ftruncate(file.fileno(), request.size)
                fcntl.fcntl(file, _F_ADD_SEALS, _F_SEAL_SHRINK)
                memory = mmap.mmap(file.fileno(), request.size)
                socket.send_fds(link, [request.SerializeToString()], [file.fileno()])
            reply = pb.RegionSocketReply.FromString(link.recv(1 << 16))
        except TimeoutError:
            if time.monotonic() < deadline:
                raise
            raise errors.DeadlineExceeded("no answer") from None
    if reply.code or not reply.HasField("region"):
        raise errors.from_status(reply.code, reply.message or "the region socket was closed")
    return Region(reply.region.region, np.frombuffer(memory, np.uint8))


def shared_gpu(status: pb.GetStatusResponse, device: Any, wanted: str) -> str:
    """The server's name for the GPU `device`, if it takes regions and `wanted` allows it."""
    if device is None or device.type != "cuda" or not status.regions.gpu:
        return ""
    if _tensors.torch().version.hip:
        return ""
    from attnd._data import _cuda

    uuids = _cuda.uuids(device.index)
    names = (gpu.name for gpu in status.devices if gpu.uuid.lower() in uuids)
    return next((name for name in names if wanted in ("", name)), "")

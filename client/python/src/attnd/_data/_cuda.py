"""GPU memory that another process can map, through the CUDA driver's C interface.

PyTorch's allocator cannot give it: its blocks share allocations, and expandable segments cannot be
exported at all.
"""

import contextlib
import ctypes
import functools
import weakref
from collections.abc import Iterator
from ctypes import byref, c_char_p, c_int, c_size_t, c_uint64, c_void_p
from typing import Any

import torch

from attnd import errors

_OUT_OF_MEMORY = 2


@functools.cache
def _driver() -> ctypes.CDLL:
    return ctypes.CDLL("libcuda.so.1")


def _call(function: str, *arguments: Any) -> None:
    if result := getattr(_driver(), function)(*arguments):
        name = c_char_p()
        _driver().cuGetErrorName(result, byref(name))
        kind = errors.ResourceExhausted if result == _OUT_OF_MEMORY else errors.Error
        raise kind(f"{function} failed with {name.value.decode() if name.value else result}")


def _device(index: int) -> c_int:
    device = c_int()
    _call("cuInit", 0)
    _call("cuDeviceGet", byref(device), index)
    return device


@contextlib.contextmanager
def _on(index: int) -> Iterator[None]:
    """Makes PyTorch's context on a GPU current, whatever this thread has used so far."""
    device, context = _device(index), c_void_p()
    _call("cuDevicePrimaryCtxRetain", byref(context), device)
    try:
        _call("cuCtxPushCurrent_v2", context)
        try:
            yield
        finally:
            _call("cuCtxPopCurrent_v2", byref(c_void_p()))
    finally:
        _call("cuDevicePrimaryCtxRelease_v2", device)


@functools.cache
def uuids(index: int) -> set[str]:
    """A GPU's UUID, as in `Device.uuid`. A MIG instance also has its parent's."""
    found = set()
    for function in ("cuDeviceGetUuid", "cuDeviceGetUuid_v2"):
        uuid = ctypes.create_string_buffer(16)
        _call(function, uuid, _device(index))
        found.add(uuid.raw.hex())
    return found


def _free(index: int, pointer: c_uint64) -> None:
    with contextlib.suppress(errors.Error), _on(index):
        _call("cuCtxSynchronize")  # A copy out of it may still be queued.
        _call("cuMemFree_v2", pointer)


class _Allocation:
    """Lives for as long as a tensor that PyTorch has made from it."""

    def __init__(self, index: int, size: int) -> None:
        pointer, handle = c_uint64(), ctypes.create_string_buffer(64)
        with _on(index):
            _call("cuMemAlloc_v2", byref(pointer), c_size_t(size))
            finalizer: Any = weakref.finalize(self, _free, index, pointer)
            finalizer.atexit = False  # The driver may be gone by then.
            _call("cuIpcGetMemHandle", handle, pointer)
        self.pointer = pointer.value
        self.handle = handle.raw
        self.__cuda_array_interface__ = {
            "shape": (size,),
            "typestr": "|u1",
            "data": (self.pointer, False),
            "strides": None,
            "version": 2,
        }


def allocate(device: torch.device, size: int) -> tuple[torch.Tensor, bytes]:
    """Returns `size` bytes on a GPU, and their IPC handle."""
    try:
        allocation = _Allocation(device.index, size)
    except errors.ResourceExhausted:
        torch.cuda.empty_cache()
        allocation = _Allocation(device.index, size)
    memory = torch.as_tensor(allocation, device=device)
    if memory.data_ptr() != allocation.pointer:
        raise errors.Error("PyTorch copied the shared buffer instead of wrapping it")
    return memory, allocation.handle

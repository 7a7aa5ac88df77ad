"""NumPy arrays and PyTorch tensors, behind the few operations that the client needs.

PyTorch is imported only once a caller has passed one of its tensors.
"""

import functools
import inspect
import math
import sys
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, Literal, Protocol, TypeVar

import numpy as np

from attnd import errors
from attnd.v1 import attnd_pb2 as pb


class Tensor(Protocol):
    """A NumPy array or a PyTorch tensor."""

    @property
    def shape(self) -> tuple[int, ...]: ...
    @property
    def dtype(self) -> Any: ...
    def __getitem__(self, index: Any, /) -> Any: ...


T = TypeVar("T", bound=Tensor)
CacheType = Literal["f32", "f16", "bf16", "fp8", "int8"]


@dataclass(frozen=True)
class DataType:
    name: str
    code: pb.DataType
    library_name: str  # In NumPy, ml_dtypes and PyTorch alike.
    bits: np.dtype[Any]  # What holds it in plain NumPy.


F32 = DataType("f32", pb.DATA_TYPE_F32, "float32", np.dtype(np.float32))
F16 = DataType("f16", pb.DATA_TYPE_F16, "float16", np.dtype(np.float16))
BF16 = DataType("bf16", pb.DATA_TYPE_BF16, "bfloat16", np.dtype(np.uint16))
FP8 = DataType("fp8", pb.DATA_TYPE_FP8, "float8_e4m3fn", np.dtype(np.uint8))
INT8 = DataType("int8", pb.DATA_TYPE_INT8, "int8", np.dtype(np.int8))
BOOL = DataType("bool", pb.DATA_TYPE_BOOL, "bool", np.dtype(np.bool_))
I32 = DataType("i32", pb.DATA_TYPE_I32, "int32", np.dtype(np.int32))
I64 = DataType("i64", pb.DATA_TYPE_I64, "int64", np.dtype(np.int64))
FLOATS = (F32, F16, BF16)
CACHE_TYPES = (*FLOATS, FP8, INT8)


def data_type(name: str, dtype: Any, allowed: tuple[DataType, ...]) -> DataType:
    """Finds the type that a name of ours, or a NumPy or PyTorch dtype, stands for."""
    text = str(np.dtype(dtype) if isinstance(dtype, type) else dtype).removeprefix("torch.")
    for candidate in allowed:
        if text in (candidate.name, candidate.library_name):
            return candidate
    names = ", ".join(candidate.name for candidate in allowed)
    raise errors.InvalidArgument(f"{name} has type {text}, but must have one of {names}")


@dataclass(frozen=True)
class Form:
    """A tensor without its elements."""

    type: DataType
    shape: tuple[int, ...]
    device: Any  # A torch.device, or None for NumPy.
    dtype: Any  # The library's own.

    @property
    def size(self) -> int:
        return math.prod(self.shape) * self.type.bits.itemsize

    @functools.cached_property
    def gpu(self) -> int:
        """The ordinal of its NVIDIA GPU, or -1."""
        return gpu_of(self.device)

    @functools.cached_property
    def foreign(self) -> bool:
        """Whether it is on a device that the C++ client cannot reach."""
        return self.device is not None and self.device.type != "cpu" and self.gpu < 0

    @property
    def place(self) -> str:
        return "a NumPy array" if self.device is None else f"a PyTorch tensor on {self.device}"

    def reshaped(self, *shape: int) -> "Form":
        return replace(self, shape=shape)

    def retyped(self, kind: DataType) -> "Form":
        own = kind.bits if self.device is None else getattr(torch(), kind.library_name)
        return replace(self, type=kind, dtype=own)

    @functools.cached_property
    def empty(self) -> Callable[[], Any]:
        """Makes one where the C++ client can write it."""
        if self.device is None:
            return functools.partial(np.empty, self.shape, self.dtype)
        device = torch().device("cpu") if self.foreign else self.device
        return functools.partial(torch().empty, *self.shape, dtype=self.dtype, device=device)

    def reachable(self, tensor: Any) -> bool:
        """Whether the C++ client can use a tensor as it is. On a GPU, it copies whole rows."""
        if self.device is None:
            return True
        if self.foreign or tensor.is_neg():
            return False
        return (
            self.gpu < 0
            or tensor.is_contiguous()
            or (len(self.shape) > 1 and tensor.stride(0) and tensor[:1].is_contiguous())
        )

    def export(self, tensor: Any) -> tuple[Any, ...]:
        """As the C++ client takes it. That is a copy only if it is not reachable."""
        if self.device is None:
            return self.type.code, tensor
        if self.gpu < 0:
            if self.foreign or tensor.is_neg():
                tensor = tensor.cpu().resolve_neg()
            return self.type.code, self._native._to_dlpack(tensor)
        if not self.reachable(tensor):
            tensor = tensor.resolve_neg().contiguous()
        return self.type.code, self._native._to_dlpack(tensor), self.stream()

    def stream(self) -> int:
        """PyTorch's current one, or 0. The public way to it takes several microseconds."""
        return 0 if self.gpu < 0 else self._native._cuda_getCurrentRawStream(self.gpu)

    @functools.cached_property
    def _native(self) -> Any:
        return torch()._C

    def at(self, address: int, owner: object) -> Any:
        """A tensor on memory that lasts as long as `owner`."""
        memory = _Memory(address, self.size, owner)
        if self.device is None:
            return np.asarray(memory).view(self.dtype).reshape(self.shape)
        if self.gpu < 0:
            flat = torch().from_numpy(np.asarray(memory))
        else:
            memory.__cuda_array_interface__ = memory.__dict__.pop("__array_interface__")
            flat = torch().as_tensor(memory, device=self.device)
        return flat.view(self.dtype).view(self.shape)


def gpu_of(device: Any) -> int:
    """The ordinal of a device of PyTorch's that is an NVIDIA GPU, and -1 for any other or None."""
    if device is None or (device := torch().device(device)).type != "cuda" or torch().version.hip:
        return -1
    return int(torch().cuda.current_device() if device.index is None else device.index)


class _Memory:
    __cuda_array_interface__: Any

    def __init__(self, address: int, size: int, owner: object) -> None:
        self.owner = owner
        data = address, False
        self.__array_interface__ = {"shape": (size,), "typestr": "|u1", "data": data, "version": 3}


Signature = tuple[Any, tuple[int, ...], Any]


def signature(tensor: Any) -> Signature:
    """What a tensor's form depends on. It is cheap, so that forms can be cached by it."""
    kind: Any = type(tensor)
    if _library(kind) is np:
        return tensor.dtype, tensor.shape, None
    try:
        if tensor.layout is torch().strided and (tensor.data_ptr() or 0 in tensor.shape):
            return tensor.dtype, tensor.shape, tensor.device
    except RuntimeError:
        pass
    raise errors.InvalidArgument(
        "the tensor has no dense elements of its own, as a sparse, nested, meta or vmapped one"
    )


@functools.lru_cache(maxsize=64)
def _library(kind: type[Any]) -> Any:
    """A subclass that overrides its library's operations may mean other than its memory says."""
    if issubclass(kind, np.ndarray):
        hooks = "__array_ufunc__", "__array_function__", "__array_finalize__", "__getitem__"
        library, plain = np, [np.ndarray, np.memmap]
    elif "torch" in sys.modules and issubclass(kind, torch().Tensor):
        hooks = "__torch_function__", "__torch_dispatch__", "data_ptr", "__getitem__"
        library, plain = torch(), [torch().Tensor, torch().nn.Parameter]
    else:
        raise errors.InvalidArgument(
            f"expected a NumPy array or a PyTorch tensor, but got a {kind.__name__}"
        )
    for hook in hooks:
        found = inspect.getattr_static(kind, hook)
        if not any(found is inspect.getattr_static(base, hook) for base in plain):
            raise errors.InvalidArgument(
                f"a {kind.__name__} has its own {hook}, so its memory may not be its value: pass a "
                "plain array or tensor"
            )
    return library


def form_of(name: str, tensor: Signature, rank: int, allowed: tuple[DataType, ...]) -> Form:
    dtype, shape, device = tensor
    if len(shape) != rank:
        raise errors.InvalidArgument(f"{name} has shape {list(shape)}, but must have rank {rank}")
    return Form(data_type(name, dtype, allowed), tuple(shape), device, dtype)


def to_message(name: str, tensor: Any, rank: int, allowed: tuple[DataType, ...]) -> Any:
    """A copy of a mask, a table or positions. None stays None."""
    if tensor is None:
        return None
    form = form_of(name, signature(tensor), rank, allowed)
    array = tensor if form.device is None else tensor.cpu().resolve_neg().numpy()
    return pb.Tensor(dtype=form.type.code, shape=form.shape, data=array.tobytes())


def is_writable(tensor: Any) -> bool:
    """Whether `assign` can give each element a value of its own."""
    if isinstance(tensor, np.ndarray):
        allowed, strides = tensor.flags.writeable, tensor.strides
    else:
        recorded = tensor.requires_grad and torch().is_grad_enabled()
        frozen = tensor.is_inference() and not torch().is_inference_mode_enabled()
        allowed, strides = not (recorded or frozen), tensor.stride()
    repeats = 0 in strides and 0 not in tensor.shape
    return allowed and not (
        repeats and any(n > 1 and not s for n, s in zip(tensor.shape, strides, strict=True))
    )


def assign(target: Any, source: Any) -> None:
    if isinstance(target, np.ndarray):
        target[...] = source
    else:
        target.copy_(source.detach())


@functools.cache
def torch() -> Any:
    import torch

    return torch

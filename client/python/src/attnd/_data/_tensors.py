"""NumPy arrays and PyTorch tensors, behind the few operations that the client needs.

PyTorch is imported only once a caller has passed one of its tensors.
"""

import ctypes
import functools
import inspect
import math
import sys
from dataclasses import dataclass
from typing import Any, Literal, Protocol, TypeVar

import numpy as np
from numpy.typing import NDArray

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

    @functools.cached_property
    def size(self) -> int:
        return math.prod(self.shape) * self.type.bits.itemsize

    def header(self) -> pb.Tensor:
        return pb.Tensor(dtype=self.type.code, shape=self.shape)

    def reshaped(self, *shape: int) -> "Form":
        return Form(self.type, shape, self.device, self.dtype)

    def in_f32(self) -> "Form":
        dtype = F32.bits if self.device is None else torch().float32
        return Form(F32, self.shape, self.device, dtype)

    def empty(self) -> Any:
        if self.device is None:
            return np.empty(self.shape, self.dtype)
        return torch().empty(self.shape, dtype=self.dtype, device=self.device)

    def view(self, memory: Any) -> Any:
        """A tensor on `memory`, which is bytes in NumPy or, for PyTorch's forms, on a GPU."""
        if self.device is None:
            return memory.view(self.dtype).reshape(self.shape)
        if not self.size:
            return self.empty()
        if isinstance(memory, np.ndarray):
            memory = torch().from_numpy(memory)
        return memory.view(self.dtype).view(self.shape)

    def encode(self, tensor: Any) -> memoryview:
        """A tensor's bytes, for as long as the tensor lives."""
        if self._plain and tensor.is_contiguous() and not tensor.is_neg():
            # The way through NumPy takes five calls into PyTorch, a tenth of a small round trip.
            return self._bytes_of(tensor)
        return raw(tensor).data

    def decode(self, data: bytes | memoryview) -> Any:
        if len(data) != self.size:
            raise errors.Error(f"the server sent {len(data)} bytes for a tensor of {self.size}")
        if self._plain:
            tensor = self.empty()
            self._bytes_of(tensor)[:] = data
            return tensor
        tensor = self.view(np.frombuffer(data, np.uint8).copy())
        return tensor if self.device is None else tensor.to(self.device)

    def clone(self, view: Any) -> Any:
        return view.copy() if self.device is None else view.to(self.device, copy=True)

    @functools.cached_property
    def _plain(self) -> bool:
        return self.size > 0 and self.device is not None and self.device.type == "cpu"

    @functools.cached_property
    def _array(self) -> Any:
        return ctypes.c_ubyte * self.size

    def _bytes_of(self, tensor: Any) -> memoryview:
        return memoryview(self._array.from_address(tensor.data_ptr())).cast("B")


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


def raw(tensor: Any) -> NDArray[np.uint8]:
    """A tensor's bytes in row-major order. It copies only those that are not so already."""
    if isinstance(tensor, np.ndarray):
        return np.ascontiguousarray(tensor).reshape(-1).view(np.uint8)
    tensor = tensor.detach().cpu().resolve_neg().contiguous()
    # as_strided, because a "contiguous" dimension of size 1 or 0 may have any stride.
    flat = tensor.as_strided((tensor.numel(),), (1,))
    array: NDArray[np.uint8] = flat.view(torch().uint8).numpy()
    return array


def to_message(name: str, tensor: Tensor, rank: int, allowed: tuple[DataType, ...]) -> pb.Tensor:
    message = form_of(name, signature(tensor), rank, allowed).header()
    message.data = raw(tensor).tobytes()
    return message


def from_message(message: pb.Tensor, allowed: tuple[DataType, ...]) -> NDArray[Any]:
    """In plain NumPy, so bf16 and fp8 come as their bits."""
    bits = next(candidate.bits for candidate in allowed if candidate.code == message.dtype)
    return np.frombuffer(message.data, bits).reshape(tuple(message.shape))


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
    if target is source:
        return
    if isinstance(target, np.ndarray):
        target[...] = source
    else:
        target.copy_(source.detach() if source.requires_grad else source)


def to_f64(tensor: Any) -> NDArray[np.float64]:
    on_host = signature(tensor)[2] is None
    host = tensor if on_host else tensor.detach().cpu().double().resolve_neg().numpy()
    return np.asarray(host, np.float64)


def from_f64(values: NDArray[np.float64], like: Any) -> Any:
    if isinstance(like, np.ndarray):
        return values.astype(like.dtype)
    return torch().from_numpy(values).to(like.device, like.dtype)


@functools.cache
def torch() -> Any:
    import torch

    return torch

"""Tells whether a tensor has changed, without reading its elements.

A tensor's own version counter misses writes through `.data`, which is how adapters are merged. So
its storage is marked copy-on-write instead. PyTorch removes that mark before it lets any alias
write, and copies nothing, because no other storage shares the memory.
"""

import itertools
import warnings
import zlib

import torch
from torch import Tensor

_GENERATION = "_attnd_generation"
_generations = itertools.count()


def version_of(tensor: Tensor | None) -> object:
    """A value that differs from an earlier one if the tensor may have changed in between."""
    if tensor is None:
        return None
    # The generation is the storage's, so that all who watch a tied weight learn of a write.
    generation = getattr(tensor.untyped_storage(), _GENERATION, None)
    if generation is None or not torch._C._is_cow_tensor(tensor):  # type: ignore[attr-defined]
        generation = _watch(tensor)
    return generation, tensor.dtype, tensor.shape, tensor.stride(), tensor.storage_offset()


def _watch(tensor: Tensor) -> object:
    if not _mark(tensor) and not tensor.is_shared() and not _has_aliases(tensor):
        # It is mapped from a file, as after `from_pretrained`. PyTorch marks only its own memory.
        with torch.inference_mode(tensor.is_inference()):
            tensor.data = tensor.detach().clone()
    storage = tensor.untyped_storage()
    if storage.resizable() and _mark(tensor):
        setattr(storage, _GENERATION, generation := next(_generations))
        return generation
    warnings.warn(
        "a weight shares its memory with NumPy, another process or a tensor of its file, such as "
        "one in a state_dict, so attnd must read all of it at every call to notice a change",
        stacklevel=1,
    )
    setattr(storage, _GENERATION, None)
    elements = tensor.detach().cpu().contiguous().view(torch.uint8)
    return "crc32", zlib.crc32(elements.numpy().data)


def _has_aliases(tensor: Tensor) -> bool:
    """Whether other tensors would stop sharing its memory, were it moved."""
    # The tensor and this Python object each hold the storage.
    return torch._C._storage_Use_Count(tensor.untyped_storage()._cdata) > 2


def _mark(tensor: Tensor) -> bool:
    try:
        torch._lazy_clone(tensor.detach())
    except RuntimeError:
        return False
    return True

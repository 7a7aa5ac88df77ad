"""What a call may have beside q, k and v: index lists, a bias, and the choice of keys."""

import enum
import functools
import operator
from typing import Any, Final

import numpy as np

from attnd import _tensors, errors
from attnd._tensors import F32, I32, I64, DataType, Form, Signature, Tensor, form_of, signature
from attnd.v1 import attnd_pb2 as pb


class Selection(enum.Enum):
    SELECTION = enum.auto()


#: As `indices` on a channel: the lists that the step's last `select` has kept.
SELECTION: Final = Selection.SELECTION
Indices = Tensor | Selection | None

_USE_SELECTION = pb.StepRequest(use_selection=True).SerializeToString()
_MOST = 2**31 - 1


def export_extras(
    q: Form | None, indices: Any, bias: Any, weights: Any = None
) -> tuple[bytes, tuple[Any, ...]]:
    """The fields that these add to a `StepRequest`, and the C++ client's last three tensors."""
    fields = _USE_SELECTION if indices is SELECTION else b""
    if q is None:
        raise errors.InvalidArgument(f"{'indices' if bias is None else 'bias'} is given without q")
    exported: list[Any] = [None] * 3
    if indices is not None and not fields:
        if _form("indices", signature(indices), 2, 3, (I32, I64), q.device).type is I64:
            indices = _narrowed(indices)
        exported[0] = _form("indices", signature(indices), 2, 3, (I32,), q.device).export(indices)
    if bias is not None:
        types = (F32,) if q.type is F32 else (F32, q.type)
        bias = bias if signature(bias)[1] else bias.reshape(1)
        exported[1] = _form("bias", signature(bias), 1, 4, types, q.device).export(bias)
    if weights is not None:
        exported[2] = _form("weights", signature(weights), 2, 2, (F32,), q.device).export(weights)
    return fields, tuple(exported)


@functools.lru_cache(maxsize=256)
def _form(
    name: str, tensor: Signature, least: int, most: int, types: tuple[DataType, ...], device: Any
) -> Form:
    if not least <= (rank := len(tensor[1])) <= most:
        ranks = most if least == most else f"{least} to {most}"
        raise errors.InvalidArgument(
            f"{name} has shape {list(tensor[1])}, but must have rank {ranks}"
        )
    form = form_of(name, tensor, rank, types)
    if form.device != device:
        raise errors.InvalidArgument(f"{name} is {form.place}, but must be where q is")
    return form


def _narrowed(indices: Any) -> Any:
    """In i32. A GPU is not waited for, so there an entry that does not fit becomes -2."""
    if isinstance(indices, np.ndarray):
        narrow = indices.astype(np.int32)
    else:
        narrow = indices.int()
        if indices.is_cuda:
            return _tensors.torch().where(narrow == indices, narrow, -2)
    if (wrapped := narrow != indices).any():
        raise errors.InvalidArgument(
            f"indices has {int(indices[wrapped][0])}, but each entry must be -1 or name a key of "
            "its sequence"
        )
    return narrow


@functools.lru_cache(maxsize=64, typed=True)
def select_fields(count: int, block: int, local_blocks: int, keep: bool) -> bytes:
    """Those of a `StepRequest` that selects."""
    for name, value, least in (
        ("count", count, 1),
        ("block", block, 0),
        ("local_blocks", local_blocks, 0),
    ):
        if not least <= operator.index(value) <= _MOST:
            raise errors.InvalidArgument(f"{name} is {value}, but must be {least} to {_MOST}")
    select = pb.Select(count=count, block=block, local_blocks=local_blocks, keep=keep)
    return pb.StepRequest(select=select).SerializeToString()

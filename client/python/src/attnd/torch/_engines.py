"""What the plugins for vLLM and SGLang both ask of PyTorch and of their engine."""

from collections.abc import Iterable, Mapping

import torch
from torch import Tensor

import attnd
from attnd._pool import MLA_RECORD_BYTES
from attnd.v1 import attnd_pb2 as pb

_SCALE_BYTES = 4


def gpu_uuid(device: torch.device) -> str:
    """Empty if the device is no GPU."""
    return str(torch.cuda.get_device_properties(device).uuid) if device.type == "cuda" else ""


def is_capturing(tensor: Tensor) -> bool:
    return tensor.is_cuda and torch.cuda.is_current_stream_capturing()


def refuse_unknown(arguments: Mapping[str, object]) -> None:
    if given := [name for name, value in arguments.items() if value is not None]:
        raise attnd.Unsupported(f"attnd's back end does not know how to honour {given[0]}")


def calibrated(scales: Iterable[float]) -> bool:
    """Both engines take 1 for an fp8 scale that the checkpoint lacks."""
    return any(scale != 1 for scale in scales)


def token_bytes(group: attnd.LayerGroup, model_dtype: torch.dtype) -> int:
    """What a token takes in all the layers of a group, in a pool of the model's type."""
    dims = [group.key_dim] if group.v_in_k else [group.key_dim, group.value_dim]
    if group.mla_record:
        head = MLA_RECORD_BYTES
    elif group.dtype in (pb.DATA_TYPE_FP8, pb.DATA_TYPE_INT8):
        head = sum(dims) + (0 if group.key_scales else _SCALE_BYTES * len(dims))
    else:
        head = sum(dims) * model_dtype.itemsize
    return len(group.layers) * group.kv_heads * head

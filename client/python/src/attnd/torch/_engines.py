"""What the plugins for vLLM and SGLang both ask of PyTorch and of their engine."""

from collections.abc import Mapping

import torch
from torch import Tensor

import attnd


def gpu_uuid(device: torch.device) -> str:
    """Empty if the device is no GPU."""
    return str(torch.cuda.get_device_properties(device).uuid) if device.type == "cuda" else ""


def is_capturing(tensor: Tensor) -> bool:
    return tensor.is_cuda and torch.cuda.is_current_stream_capturing()


def refuse_unknown(arguments: Mapping[str, object]) -> None:
    if given := [name for name, value in arguments.items() if value is not None]:
        raise attnd.Unsupported(f"attnd's back end does not know how to honour {given[0]}")

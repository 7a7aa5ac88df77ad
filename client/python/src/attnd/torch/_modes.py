"""Makes a remote result follow PyTorch's autocast and gradient modes."""

from typing import Any

import torch
from torch import Tensor

import attnd
from attnd.torch._ops import no_gradient


def autocast_type(tensor: Tensor) -> torch.dtype:
    """The type in which PyTorch's attention and matrix products would take `tensor` now."""
    device = tensor.device.type
    eligible = tensor.is_floating_point() and tensor.dtype != torch.float64
    if eligible and torch.is_autocast_enabled(device):
        return torch.get_autocast_dtype(device)
    return tensor.dtype


def autocast(tensor: Tensor) -> Tensor:
    dtype = autocast_type(tensor)
    return tensor if dtype == tensor.dtype else tensor.to(dtype)


def for_weights(name: str, x: Tensor, dtype: torch.dtype) -> Tensor:
    """The input of a projection, in the type of its resident weights."""
    if x.dtype == dtype:
        return x
    if autocast_type(x) != autocast_type(x.new_empty(0, dtype=dtype)):
        raise attnd.InvalidArgument(f"{name} has type {x.dtype}, but the weights have {dtype}")
    return x.to(dtype)


class _NoBackward(torch.autograd.Function):
    @staticmethod
    def forward(_: Any, result: Tensor, *inputs: Tensor) -> Tensor:
        return result.clone()

    @staticmethod
    def backward(*_: Any) -> Any:
        no_gradient()


def without_gradient(result: Tensor, *inputs: Tensor | None) -> Tensor:
    """Makes a backward pass through `result` fail, where it would silently skip `inputs`."""
    if torch.is_grad_enabled():
        wanting = [tensor for tensor in inputs if tensor is not None and tensor.requires_grad]
        if wanting:
            result = _NoBackward.apply(result, *wanting)  # type: ignore[no-untyped-call]
    return result

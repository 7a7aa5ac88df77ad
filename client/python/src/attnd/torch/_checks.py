"""The tensors and modules whose meaning attnd knows. It refuses all others."""

import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch._C._dynamo.guards import TensorGuards
from torch.autograd import forward_ad
from torch.nn.modules import module as all_modules

import attnd

_PLAIN_TYPES = (Tensor, torch.nn.Parameter)
# The packages whose decorators leave a function's result as it is.
_DECORATORS = ("kernels", "torch", "transformers")


def check_tensor(name: str, tensor: object) -> None:
    """Refuses a tensor that means more, or less, than the elements in its storage."""
    if not isinstance(tensor, Tensor):
        raise attnd.InvalidArgument(f"{name} is a {type(tensor).__name__}, but must be a tensor")
    if problem := _problem_of(tensor):
        raise attnd.Unsupported(f"{name} {problem}, but attnd needs a plain, dense tensor")


def _problem_of(tensor: Tensor) -> str | None:
    if type(tensor) not in _PLAIN_TYPES:
        return f"is a {type(tensor).__name__}"
    if tensor.is_nested:
        return "is nested"
    if tensor.layout is not torch.strided:
        return f"has layout {tensor.layout}"
    if tensor.is_meta:
        return "is on the meta device"
    if tensor.is_quantized:
        return "is quantised"
    if torch._C._functorch.is_functorch_wrapped_tensor(tensor):
        return "is under a torch.func transform"
    if forward_ad._current_level >= 0 and forward_ad.unpack_dual(tensor).tangent is not None:
        return "has a forward-mode gradient"
    if torch._C._is_tracing():
        return "is being traced, which would record the result as a constant"
    return None


def guard_of(*tensors: Tensor) -> Callable[..., bool] | None:
    """A quick test of whether others are like these in all but their addresses and elements.

    That includes PyTorch's modes. None if these need gradients, or a mode may change their meaning.
    """
    if any(t.requires_grad or torch.is_autocast_enabled(t.device.type) for t in tensors):
        return None
    check = TensorGuards(*tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None).check
    return lambda *others: forward_ad._current_level < 0 and check(*others)


def check_module(name: str, module: Any, kind: type[torch.nn.Module]) -> None:
    """Refuses a module that would compute anything but what `kind` does with its parameters."""
    problem = None
    if not isinstance(module, kind) or type(module).forward is not kind.forward:
        problem = f"has type {type(module).__name__} from {type(module).__module__}"
    elif has_hooks(module):
        problem = "has hooks or a forward of its own"
    elif all_modules._global_forward_hooks or all_modules._global_forward_pre_hooks:
        problem = "has hooks that were registered for all modules"
    elif (
        module._parameters.get("weight") is None
        or vars(module).get("bias") is not None
        or "bias" in module._buffers
    ):
        problem = "has a weight or a bias that is not its own parameter"
    elif any(p is not None and _problem_of(p) for p in module._parameters.values()):
        problem = "has quantised, sharded or absent parameters"
    if problem:
        raise attnd.Unsupported(f"{name} {problem}, but attnd needs a plain {kind.__name__}")


def check_function(owner: Any, name: str) -> None:
    """Refuses a function of a class or a Python module if other code has taken its place."""
    home = owner.__name__ if inspect.ismodule(owner) else owner.__module__
    function = getattr(owner, name)
    # With `kernels` installed, transformers makes some of its functions into modules.
    if isinstance(function, torch.nn.Module):
        return
    while hasattr(function, "__wrapped__") and _home_of(function).split(".")[0] in _DECORATORS:
        function = function.__wrapped__
    if _home_of(function) != home:
        raise attnd.Unsupported(
            f"{owner.__name__}.{name} has been replaced, but the server computes the original"
        )


def _home_of(function: object) -> str:
    """`__module__` would not do, since `functools.wraps` copies it."""
    return str(getattr(function, "__globals__", {}).get("__name__"))


def has_hooks(module: torch.nn.Module) -> bool:
    return bool(module._forward_hooks or module._forward_pre_hooks) or is_patched(module)


def is_patched(module: torch.nn.Module) -> bool:
    """Whether `forward` was replaced, other than by accelerate's hook that only moves tensors."""
    forward = vars(module).get("forward")
    if forward is None or getattr(forward, "__func__", None) is type(module).forward:
        return False
    hook = type(vars(module).get("_hf_hook")).__name__
    source = getattr(getattr(forward, "func", None), "__module__", None)
    return (hook, source) != ("AlignDevicesHook", "accelerate.hooks")

"""Declares `torch.ops.attnd`, through which `torch.compile` sees calls to the server."""

from collections.abc import Callable
from typing import Any, NoReturn

import torch
from torch import Tensor

import attnd

# The compiler must not capture them itself, since only a channel's recording can be replayed.
_TAGS = [tag for name, tag in torch.Tag.__members__.items() if name == "cudagraph_unsafe"]


def define(name: str, schema: str, run: Callable[..., Any], fake: Callable[..., Any]) -> None:
    """`fake` takes the same arguments as `run`, and gives an empty tensor like its result."""
    torch.library.define(f"attnd::{name}", schema, tags=_TAGS)
    torch.library.impl(f"attnd::{name}", "default", run)
    torch.library.register_fake(f"attnd::{name}", fake)


def refuse_gradients(name: str) -> None:
    """The compiler traces a backward pass that may never run, so the refusal is an operator too."""

    def keep(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        ctx.forms = [(t.shape, t.dtype) if isinstance(t, Tensor) else None for t in inputs]

    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        return tuple(
            torch.ops.attnd.gradient(gradient, *form) if wanted else None
            for form, wanted in zip(ctx.forms, ctx.needs_input_grad, strict=False)
        )

    torch.library.register_autograd(f"attnd::{name}", backward, setup_context=keep)


def no_gradient(*_: object) -> NoReturn:
    raise attnd.Unsupported("attnd computes no gradients")


define(
    "gradient",
    "(Tensor gradient, SymInt[] shape, ScalarType dtype) -> Tensor",
    no_gradient,
    lambda gradient, shape, dtype: gradient.new_empty(shape, dtype=dtype),
)

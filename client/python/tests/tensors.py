"""Tensors whose meaning is not the elements in their storage."""

from collections.abc import Callable
from typing import Any

import torch


class Doubled(torch.Tensor):
    """It stands for twice what it stores, as a quantised tensor stands for a multiple."""

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in (torch.nn.functional.linear, torch.nn.functional.scaled_dot_product_attention):
            args = [2 * a.as_subclass(torch.Tensor) if isinstance(a, cls) else a for a in args]
        return super().__torch_function__(func, types, args, kwargs)  # type: ignore[no-untyped-call]


#: By a word that the refusal must have.
UNUSUAL: dict[str, Callable[[torch.Tensor], Any]] = {
    "Doubled": lambda t: t.as_subclass(Doubled),
    "MaskedTensor": lambda t: torch.masked.masked_tensor(t, torch.ones_like(t, dtype=torch.bool)),
    "Nested": lambda t: torch.nested.nested_tensor([t, t], layout=torch.jagged),
    "nested": lambda t: torch.nested.nested_tensor([t, t]),
    "sparse": lambda t: t.to_sparse(),
    "meta": lambda t: t.to("meta"),
    "quantised": lambda t: torch.quantize_per_tensor(t, 0.1, 0, torch.qint8),
}

"""Tensors that have a shape but no elements, so that no use of them goes unnoticed.

A model passes its mask, and what its cache returns, to the attention function. attnd needs neither
as elements. A model that computes with its mask gets the real one, and a model that computes with
its cached K or V is refused.
"""

import sys
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Protocol, Self

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

import attnd
from attnd.torch._checks import check_tensor
from attnd.torch._modes import autocast

if TYPE_CHECKING:
    from attnd.transformers._masks import Mask

CHANGES_CACHED = (
    "the model uses another attn_implementation, or changes K or V after caching them, as latent "
    "attention (MLA) does"
)


class _StandIn(Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @classmethod
    def shaped(cls, shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> Self:
        return Tensor._make_wrapper_subclass(cls, shape, dtype=dtype, device=device)

    def __repr__(self, *, tensor_contents: object = None) -> str:  # type: ignore[override]
        return f"{type(self).__name__}({list(self.shape)}, {self.dtype})"

    @classmethod
    def __torch_dispatch__(cls, op: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        # Inference mode also sends these here, though they often return the tensor itself.
        if op.overloadpacket in (torch.ops.aten.to, torch.ops.aten.contiguous):
            return op.decompose(*args, **kwargs or {})
        return cls.compute(op, args, kwargs or {})

    @classmethod
    def compute(cls, op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        raise NotImplementedError


class MaskTensor(_StandIn):
    """The additive mask [batch, 1, queries, keys] that eager attention would get."""

    mask: "Mask"
    make: Callable[[], Tensor]
    #: The elements, once the model has used them. It may then have changed them too.
    elements: Tensor | None = None

    @classmethod
    def compute(cls, op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        source = args[0]
        if (
            op is torch.ops.aten._to_copy.default
            and source.elements is None
            and kwargs.get("dtype") in (None, source.dtype)
        ):  # A model that is spread over devices moves its mask to each.
            moved = cls.shaped(source.shape, source.dtype, kwargs.get("device") or source.device)
            moved.mask, moved.make = source.mask, source.make
            return moved
        args, kwargs = tree_map_only(cls, cls._made, (args, kwargs))
        return op(*args, **kwargs)

    def _made(self) -> Tensor:
        if self.elements is None:
            self.elements = self.make().to(self.device)
        return self.elements


class Attends(Protocol):
    def attend(
        self,
        update: "Update",
        q: Tensor,
        mask: "Mask",
        options: attnd.AttentionOptions,
        kind: Hashable,
    ) -> Tensor:
        """Takes [batch, heads, tokens, D] and gives [batch, tokens, heads, Dv].

        Unless `kind` is None, layers of one kind in a pass have the same mask and options.
        """

    def attend_again(self, update: "Update", q: Tensor, kind: Hashable) -> Tensor | None:
        """The same with few checks, or None unless such a layer has passed them all."""


@dataclass(eq=False, slots=True)
class Update:
    """A layer's new K and V, on their way from the cache to the attention function."""

    cache: Attends
    layer: int
    position: int
    keys: Tensor
    values: Tensor
    stored: bool = False  # Layers that share this one's K and V attend to it again.

    def stand_ins(self, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
        """What the cache returns for all of the layer's K and V, in the types of `k` and `v`."""
        return Cached.of(self, self.keys, k.dtype), Cached.of(self, self.values, v.dtype)


class Cached(_StandIn):
    """All of a layer's K or V, which only the server has."""

    update: Update
    #: The new tokens' K or V.
    carried: Tensor

    @classmethod
    def of(cls, update: Update, new: Tensor, dtype: torch.dtype) -> Self:
        batch, heads, tokens, dim = new.shape
        cached = cls.shaped((batch, heads, update.position + tokens, dim), dtype, new.device)
        cached.update, cached.carried = update, new
        return cached

    @classmethod
    def compute(cls, op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        raise attnd.Unsupported(
            f"{op} was applied to cached K or V, which only the server has: {CHANGES_CACHED}"
        )


class StandInReuse:
    """Gives a pass's next layer the last one's stand-ins, unless the model still holds them.

    Making and freeing a pair takes the host longer than posting the layer.
    """

    def __init__(self) -> None:
        self._pair: tuple[Any, ...] = ()
        self._unheld = -1

    def of(self, update: Update, k: Tensor, v: Tensor, as_last: bool) -> tuple[Tensor, Tensor]:
        """As `Update.stand_ins`. `as_last` is whether the shapes and types are the last layer's."""
        if not as_last or self._holders() != self._unheld:
            self._pair = update.stand_ins(k, v)
            self._unheld = self._holders()
        keys, values = self._pair
        keys.update = values.update = update
        keys.carried, values.carried = update.keys, update.values
        return keys, values

    def _holders(self) -> int:
        return sum(map(sys.getrefcount, self._pair))


def as_stored(k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
    """K and V in the one type in which attention takes them."""
    check_tensor("K", k)
    check_tensor("V", v)
    if k.dim() != 4 or k.shape[:3] != v.shape[:3]:
        raise attnd.Unsupported(
            f"the model caches tensors of shapes {list(k.shape)} and {list(v.shape)}, but attnd "
            "needs K and V of [batch, heads, tokens, D]"
        )
    return autocast(k), autocast(v)

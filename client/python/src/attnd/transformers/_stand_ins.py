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
    from attnd.transformers._extras import Extras
    from attnd.transformers._masks import Mask

CHANGES_CACHED = "the model uses another attn_implementation, or changes K or V after caching them"


class StandIn(Tensor):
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


class MaskTensor(StandIn):
    """The additive mask [batch, 1, queries, keys] that eager attention would get."""

    mask: "Mask"
    make: Callable[[], Tensor]
    #: The elements, once the model has used them. It may then have changed them too.
    elements: Tensor | None = None
    #: The mask that this is a view of.
    viewed: "MaskTensor | None" = None

    def is_described(self) -> bool:
        """Whether `mask` says all, since nothing has used the elements."""
        return type(self) is MaskTensor and self._is_unused()

    @classmethod
    def compute(cls, op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        source = args[0]
        if isinstance(source, MaskTensor) and source.is_described():
            made = source._moved(op, kwargs) if kwargs else source._view(op, *args[1:])
            if made is not None:
                return made
        args, kwargs = tree_map_only(MaskTensor, MaskTensor.made, (args, kwargs))
        return op(*args, **kwargs)

    def _is_unused(self) -> bool:
        return self.elements is None and (self.viewed is None or self.viewed._is_unused())

    def _moved(self, op: Any, kwargs: dict[str, Any]) -> Self | None:
        """A model that is spread over devices moves its mask to each."""
        if op is not torch.ops.aten._to_copy.default or kwargs.get("dtype") not in (
            None,
            self.dtype,
        ):
            return None
        moved = self.shaped(self.shape, self.dtype, kwargs.get("device") or self.device)
        moved.mask, moved.make = self.mask, self.make
        return moved

    def _view(self, op: Any, *args: Any) -> Self | None:
        """The whole mask, with or without its dimension of heads, or its last queries."""
        shape, mask = list(self.shape), self.mask
        if op is torch.ops.aten.select.int and args == (1, 0) and self.dim() == 4:
            del shape[1]
        elif op is torch.ops.aten.slice.Tensor and len(args) == 3:
            dim = args[0] % self.dim()
            kept = range(shape[dim])[args[1] : args[2]]
            if len(kept) < shape[dim]:
                if dim != self.dim() - 2 or kept.stop != shape[dim] or not kept:
                    return None
                shape[dim], mask = len(kept), mask.without_queries(kept.start)
        elif op is not torch.ops.aten.alias.default:
            return None
        view = self.shaped(shape, self.dtype, self.device)
        view.mask, view.viewed, view.make = mask, self, lambda: op(self.made(), *args)
        return view

    def made(self) -> Tensor:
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
        extras: "Extras",
        kind: Hashable = None,
    ) -> Tensor:
        """Takes [batch, heads, tokens, D] and gives [batch, tokens, heads, Dv].

        Unless `kind` is None, layers of one kind in a pass have the same mask and options.
        """

    def attend_again(self, update: "Update", q: Tensor, kind: Hashable) -> Tensor | None:
        """The same with few checks, or None unless such a layer has passed them all."""

    def append(self, update: "Update", mask: "Mask") -> None:
        """Stores the new tokens, and attends to nothing."""


@dataclass(eq=False, slots=True)
class Update:
    """A layer's new K and V, on their way from the cache to the attention function."""

    cache: Attends
    layer: int
    position: int
    keys: Tensor
    values: Tensor
    latent: bool = False  # `keys` is MLA's latent, and `values` its rotary part.
    stored: bool = False  # Layers that share this one's K and V attend to it again.

    def new(self) -> list[Tensor]:
        """What the pool stores."""
        if self.latent:
            return [torch.cat([self.keys, self.values], dim=3)]
        return [self.keys, self.values]

    def stand_ins(self, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
        """What the cache returns for all of the layer's K and V, in the types of `k` and `v`."""
        return Cached.of(self, self.keys, k.dtype), Cached.of(self, self.values, v.dtype)


class Cached(StandIn):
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
        source = args[0]
        is_repeated = op is torch.ops.aten.repeat.default and type(source) is Cached
        if is_repeated and [args[1][0], *args[1][2:]] == [1, 1, 1]:
            batch, heads, *rest = source.shape
            tiled = Tiled.shaped((batch, heads * args[1][1], *rest), source.dtype, source.device)
            tiled.update, tiled.carried = source.update, source.carried
            return tiled
        raise attnd.Unsupported(
            f"{op} was applied to cached K or V, which only the server has: {CHANGES_CACHED}"
        )


class Tiled(Cached):
    """The same, with all of its heads repeated in turn."""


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


def update_of(key: Tensor, value: Tensor) -> Update | None:
    """Gives None if K and V are here, and not on the server."""
    if isinstance(key, Cached) and isinstance(value, Cached):
        update = key.update
        if (
            key.carried is update.keys
            and value.carried is update.values
            and type(key) is type(value)
        ):
            return update
    elif not isinstance(key, Cached) and not isinstance(value, Cached):
        check_tensor("K", key)
        check_tensor("V", value)
        return None
    raise attnd.Unsupported(f"attention was given other K or V than were cached: {CHANGES_CACHED}")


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

"""Latent attention (MLA): the server keeps only the latent, and the queries move into it.

Such a module's `expand_kv` makes K and V from the latent c and its rotary part r. Each head's key
must be [k_up c, r], and its value v_up c, which is checked before anything relies on it.
"""

import contextlib
import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

import attnd
from attnd.torch._checks import has_hooks
from attnd.torch._modes import autocast
from attnd.transformers._patches import replacing
from attnd.transformers._stand_ins import Cached, Update, as_stored, update_of

_EXPANSION = "_attnd_expansion"
_WIDEST = 576  # Of a key on the server.
_LEAST_TOLERANCE = 2e-3  # A GPU may multiply f32 with ten bits of fraction.


class Expanded(Cached):
    """All of a layer's K or V, as `latent` would make them."""

    latent: "Latent"


class Latent:
    """The up-projections of one attention module. They are read anew for each call."""

    def __init__(self, name: str, module: Any) -> None:
        self._name, self._module = name, module
        #: The module's own `expand_kv`.
        self.expand = module.expand_kv
        self._checked: object = None  # What the module was made of, when it was last checked.
        self._sizes = 0, 0, 0  # The heads, and each one's elements from k_up and from v_up.
        self._linear: str | None = None  # The child whose weight is k_up and v_up, head by head.

    @torch.compiler.disable  # type: ignore[misc]
    def expand_kv(self, latent: Tensor, rotary: Tensor) -> tuple[Tensor, Tensor]:
        if update := update_of(latent, rotary):
            if update.latent:
                return self.stand_ins(latent.dtype, update)
            if getattr(latent, "latent", None) is not self:
                raise attnd.Unsupported(f"{self._name} shares a latent that is too wide to cache")
            return update.stand_ins(latent, rotary)
        k, v = self.expand(latent, rotary)
        setattr(k, _EXPANSION, Expansion(self, latent, rotary, v, _versions(k, v)))
        return k, v

    def to_store(
        self, k: Tensor, v: Tensor
    ) -> tuple[Tensor, Tensor, bool, Callable[[Update], tuple[Tensor, Tensor]]]:
        """What to store, whether a cache was given the latent and its rotary part or their K and V.

        That is the former unless it is too wide, as the flag says. The function makes what the
        cache returns.
        """
        if made := Expansion.of(k, v):
            if not fits(made.latent, made.rotary):
                return *as_stored(k, v), False, lambda update: update.stand_ins(k, v)
            stand_ins = functools.partial(self.stand_ins, k.dtype)
            return *as_stored(made.latent, made.rotary), True, stand_ins
        if fits(k, v):
            return *as_stored(k, v), True, lambda update: update.stand_ins(k, v)
        self.check(k, v)
        stand_ins = functools.partial(self._stand_ins, k.dtype, 1, k.shape[3], v.shape[3])
        return *as_stored(*self.expand(k, v)), False, stand_ins

    def stand_ins(self, dtype: torch.dtype, update: Update) -> tuple[Tensor, Tensor]:
        self.check(update.keys, update.values)
        heads, key_dim, value_dim = self._sizes
        return self._stand_ins(dtype, heads, key_dim + update.values.shape[3], value_dim, update)

    def attend(self, q: Tensor, latent: Tensor, attend: Callable[[Tensor], Tensor]) -> Tensor:
        """Has `attend` take q [batch, heads, tokens, D] in the latent, and expands its result."""
        k_up, v_up = self._from_weight() or self._from_calls(latent, q.shape[3] - self._sizes[1])
        plain, rotary = q.detach().transpose(1, 2).tensor_split([k_up.shape[1]], dim=3)
        absorbed = torch.einsum("bthn,hnc->bthc", plain, k_up.to(q.dtype))
        out = attend(autocast(torch.cat([absorbed, rotary], dim=3)).transpose(1, 2))
        return torch.einsum("bthc,hvc->bthv", out, v_up.to(out.dtype)).contiguous()

    @torch.no_grad()
    def check(self, latent: Tensor, rotary: Tensor) -> None:
        """Refuses another kind of expansion. It computes only when the module has changed."""
        if self._from_weight():
            return
        made_of = [(type(part), has_hooks(part)) for part in self._module.modules()]
        if made_of == self._checked:
            return
        # Each token has one magnitude, which quantising the token to fp8 or int8 keeps exactly.
        # The first token shows a bias.
        width, generator = latent.shape[3], torch.Generator().manual_seed(0)
        signs = torch.randint(-1, 2, (1, 1, 8, width + rotary.shape[3]), generator=generator)
        drawn = signs * torch.tensor([0, 0.25, 0.5, 0.5, 1, 1, 2, 4])[:, None]
        c, r = drawn.to(latent).tensor_split([width], dim=3)
        k, v = self.expand(c, r)
        k_up, v_up = self._from_calls(latent, r.shape[3])
        key, value = (c.float() @ up.float().mT for up in (k_up, v_up))
        key = torch.cat([key, r.float().expand(-1, len(k_up), -1, -1)], dim=3)
        has_bias = k[:, :, 0].any() or v[:, :, 0].any()
        if latent.shape[1] != 1 or has_bias or not (_is_near(k, key) and _is_near(v, value)):
            raise attnd.Unsupported(
                f"{self._name}.expand_kv is not a linear map of the latent, followed in each key "
                "by the rotary part, so attnd cannot cache only the latent"
            )
        self._checked, self._sizes = made_of, (len(k_up), k_up.shape[1], v_up.shape[1])
        both = torch.cat([k_up, v_up], dim=1).flatten(0, 1)
        weights = ((name, _weight_of(child)) for name, child in self._module.named_children())
        self._linear = next((name for name, w in weights if _is_near(w, both)), None)

    def _stand_ins(
        self, dtype: torch.dtype, heads: int, key_dim: int, value_dim: int, update: Update
    ) -> tuple[Tensor, Tensor]:
        def stand_in(carried: Tensor, dim: int) -> Tensor:
            shape = len(carried), heads, update.position + carried.shape[2], dim
            made = Expanded.shaped(shape, dtype, carried.device)
            made.update, made.carried, made.latent = update, carried, self
            return made

        return stand_in(update.keys, key_dim), stand_in(update.values, value_dim)

    def _from_weight(self) -> tuple[Tensor, ...] | None:
        weight = _weight_of(self._module._modules.get(self._linear))
        heads, key_dim, value_dim = self._sizes
        if weight is None or len(weight) != heads * (key_dim + value_dim):
            return None
        return tuple(weight.unflatten(0, (heads, -1)).tensor_split([key_dim], dim=1))

    @torch.no_grad()
    def _from_calls(self, latent: Tensor, rotary: int) -> tuple[Tensor, Tensor]:
        """For quantised layers and adapters: what the module makes of each unit vector."""
        width = latent.shape[3]
        units = torch.eye(width, dtype=latent.dtype, device=latent.device)[None, None]
        k, v = self.expand(units, latent.new_zeros(1, 1, width, rotary))
        return k[0, :, :, : k.shape[3] - rotary].mT, v[0].mT


@dataclass(frozen=True)
class Expansion:
    """What a K that has its elements was made from."""

    maker: Latent
    latent: Tensor
    rotary: Tensor
    values: Tensor
    versions: list[int]

    @staticmethod
    def of(k: Tensor, v: Tensor) -> "Expansion | None":
        made: Expansion | None = vars(k).get(_EXPANSION)
        if made and (made.values is not v or made.versions != _versions(k, v)):
            raise attnd.Unsupported("the model changes K or V after making them from its latent")
        return made


def fits(latent: Tensor, rotary: Tensor) -> bool:
    return latent.shape[3] + rotary.shape[3] <= _WIDEST


def take_over_latents(model: torch.nn.Module, undo: contextlib.ExitStack) -> dict[int, Latent]:
    """Gives them by layer."""
    latents = {}
    for name, module in model.named_modules():
        if hasattr(type(module), "expand_kv") and hasattr(module, "layer_idx"):
            latent = latents[module.layer_idx] = Latent(name, module)
            undo.enter_context(replacing(module, "expand_kv", latent.expand_kv))
    return latents


def _weight_of(module: Any) -> Tensor | None:
    """Only if the module is no more than a product with it."""
    if type(module) is not torch.nn.Linear or module.bias is not None or has_hooks(module):
        return None
    weight = module.weight
    return weight.detach() if type(weight) is torch.nn.Parameter and not weight.is_meta else None


def _is_near(tensor: Tensor | None, expected: Tensor) -> bool:
    if tensor is None or tensor.shape != expected.shape:
        return False
    rounding = max(torch.finfo(t.dtype).eps for t in (tensor, expected))
    error = (tensor.float() - expected.float()).norm()
    return bool(error <= max(2 * rounding, _LEAST_TOLERANCE) * expected.float().norm())


def _versions(*tensors: Tensor) -> list[int]:
    return [0 if tensor.is_inference() else tensor._version for tensor in tensors]

"""Checks that a fused MLA step computes what an attention module's own code does.

A copy of the module runs on a few tokens, in f32 on the host, and attends to nothing. What it gives
attention, and what it makes of the result, must be what the server would compute.
"""

import copy
import enum
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

import attnd
from attnd.transformers._attention import options_of, routing
from attnd.transformers._fused.rotary import embed, rows_of
from attnd.transformers._latent import fits
from attnd.transformers._masks import Rules
from attnd.transformers._registration import NAME

# Of each token's hidden state. Small ones show a norm's epsilon, and large ones a clamp.
_MAGNITUDES = (1, 1e-3, 1, 30, 1e-2, 1)
_TOLERANCE = 1e-4  # Both sides are in f32, and differ only in the order of their sums.


class Pairing(enum.Enum):
    """Where the two elements of a rotary pair lie."""

    HALVES = enum.auto()
    INTERLEAVED = enum.auto()
    #: Interleaved in the projection, and in halves after the rotation.
    SEPARATED = enum.auto()

    def order(self, width: int) -> Tensor:
        """The projection's rotary outputs, in the order in which the server must have them."""
        places = torch.arange(width)
        return torch.cat([places[::2], places[1::2]]) if self is Pairing.SEPARATED else places


@dataclass(frozen=True)
class Form:
    """What the shapes of the weights do not say."""

    heads: int
    plain_dim: int
    pairing: Pairing


def epsilon_of(norm: Any) -> float:
    return float(getattr(norm, "variance_epsilon", None) or getattr(norm, "eps", None) or 0)


def try_latent(name: str, module: Any, rotary: Any) -> Form:
    """`module` has the parts of MLA, and `rotary` is its model's rotary module."""
    try:
        with torch.no_grad(), torch.autocast("cpu", enabled=False):
            return _Trial(_twin_of(module), rotary).form()
    except Exception as error:
        raise attnd.Unsupported(
            f"{name} is not an MLA layer that can be fused, as {error}: attach without fused=True"
        ) from error


def _twin_of(module: Any) -> Any:
    """Reading the module's own weights in a product could count as a change of them."""
    twin = copy.copy(module)
    for name in ("forward", "_hf_hook"):
        vars(twin).pop(name, None)
    twin.training = False
    twin._modules = {name: part and _twin_of(part) for name, part in module._modules.items()}
    twin._parameters = {
        name: None if own is None else own.detach().to("cpu", torch.float32, copy=True)
        for name, own in module._parameters.items()
    }
    return twin


class _Trial:
    def __init__(self, twin: Any, rotary: Any) -> None:
        self._twin, self._random = twin, torch.Generator().manual_seed(0)
        tokens, width = len(_MAGNITUDES), twin.kv_a_proj_with_mqa.weight.shape[1]
        self._x = self._draw(tokens, width) * torch.tensor(_MAGNITUDES)[:, None]
        # The last shows a layer that treats far positions in another way.
        positions = torch.tensor([*range(1, tokens), twin.config.max_position_embeddings - 1])
        angles = embed(rotary, positions)
        self._cos, self._sin = rows_of(angles)[:, None].chunk(2, dim=2)
        on_host = angles.cpu() if isinstance(angles, Tensor) else tuple(t.cpu() for t in angles)
        twin.config = copy.copy(twin.config)
        twin.config._attn_implementation_internal = NAME
        self._calls: list[tuple[Tensor, ...]] = []
        with routing(twin, self._attend):
            self._y = twin.forward(
                hidden_states=self._x[None],
                position_embeddings=on_host,
                attention_mask=None,
                position_ids=positions[None],
            )[0][0]

    def form(self) -> Form:
        _require(len(self._calls) == 1, "it does not attend once")
        twin, (q, k, v, attended) = self._twin, self._calls[0]
        own = _apply(twin.kv_a_proj_with_mqa, self._x)
        latent, turned = own.tensor_split([twin.kv_b_proj.weight.shape[1]], dim=1)
        _require(fits(latent[None, None], turned[None, None]), "its latent is too wide to cache")
        tokens, heads, dim = q.shape
        plain_dim = dim - turned.shape[1]
        expanded = _normed(twin.kv_a_layernorm, latent) @ twin.kv_b_proj.weight.T
        key, value = expanded.view(tokens, heads, -1).tensor_split([plain_dim], dim=2)
        query = self._query().view(tokens, heads, dim)
        _require(_is_near(q[..., :plain_dim], query[..., :plain_dim]), "its queries differ")
        _require(_is_near(k[..., :plain_dim], key), "its keys differ")
        _require(_is_near(v, value), "its values differ")
        _require(_is_near(self._y, _apply(twin.o_proj, attended.flatten(1))), "its output differs")
        before = torch.cat([query[..., plain_dim:], turned[:, None].expand(-1, heads, -1)], dim=1)
        after = torch.cat([q, k], dim=1)[..., plain_dim:]
        for pairing in Pairing:
            if _is_near(after, self._rotated(before, pairing)):
                return Form(heads, plain_dim, pairing)
        raise ValueError("its rotary embedding differs")

    def _attend(
        self, q: Tensor, k: Tensor, v: Tensor, options: attnd.AttentionOptions, **rest: Any
    ) -> attnd.Result[Tensor]:
        plain = options_of(Rules(True), self._twin.scaling, None, ())
        hides = any(sequence.mask is not None for sequence in rest["sequences"])
        _require(
            options == plain and not hides and rest["indices"] is rest["bias"] is None,
            "its attention is not plain and causal",
        )
        self._calls.append((q, k, v, out := self._draw(*v.shape)))
        return attnd.Result(out, None, b"")

    def _query(self) -> Tensor:
        twin = self._twin
        if getattr(twin, "q_b_proj", None) is None:
            return _apply(twin.q_proj, self._x)
        return _apply(twin.q_b_proj, _normed(twin.q_a_layernorm, _apply(twin.q_a_proj, self._x)))

    def _rotated(self, x: Tensor, pairing: Pairing) -> Tensor:
        x = x[..., pairing.order(x.shape[2])]
        shape, axis = ((-1, 2), 3) if pairing is Pairing.INTERLEAVED else ((2, -1), 2)
        a, b = x.unflatten(2, shape).unbind(axis)
        pairs = a * self._cos - b * self._sin, b * self._cos + a * self._sin
        return torch.stack(pairs, axis).flatten(2)

    def _draw(self, *shape: int) -> Tensor:
        return torch.randn(shape, generator=self._random, dtype=torch.float32, device="cpu")


def _apply(linear: Any, x: Tensor) -> Tensor:
    return functional.linear(x, linear.weight, linear.bias)


def _normed(norm: Any, x: Tensor) -> Tensor:
    return functional.rms_norm(x, x.shape[1:], norm.weight, epsilon_of(norm))


def _is_near(tensor: Tensor, expected: Tensor) -> bool:
    """For each token."""
    if tensor.shape != expected.shape:
        return False
    error, size = (t.flatten(1).norm(dim=1) for t in (tensor - expected, expected))
    return bool((error <= _TOLERANCE * size).all())


def _require(holds: bool, otherwise: str) -> None:
    if not holds:
        raise ValueError(otherwise)

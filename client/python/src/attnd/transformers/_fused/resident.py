"""The server's copy of one attention module, which follows the module as it changes."""

import dataclasses
import threading
from typing import Any

import torch
from torch import Tensor

import attnd
from attnd.torch._checks import has_hooks
from attnd.torch._versions import version_of
from attnd.transformers._fused.families import Dropped, check_parts, parts_of
from attnd.transformers._layout import Heads
from attnd.transformers._store import Store


class ResidentLayer:
    """`name` is the module's, for errors."""

    heads: Heads  # In the type of the weights.
    #: What the layer gives for a token that sees no key.
    out_bias: Tensor | None

    def __init__(self, name: str, module: Any, store: Store) -> None:
        self._name = name
        self._module = module
        self._store = store
        self._weights: list[attnd.Weight] = []
        self._layer: attnd.FusedLayer
        self._uploaded: object = None
        self._lock = threading.Lock()
        self.dropped = False
        self._dropped_with: object = None

    def refresh(self) -> None:
        """Uploads the module if it has changed. Otherwise it reads none of the weights."""
        if self.dropped:
            replaced = any(type(p) is not Dropped or has_hooks(p) for p in self._parts().values())
            if replaced or self._settings() != self._dropped_with:
                raise attnd.FailedPrecondition(
                    f"{self._name} has changed, but attach(drop_weights=True) kept no weights to "
                    "upload with the change: load the model again"
                )
            return
        parts = self._check_parts()
        state = self._settings(), [_state_of(part) for part in parts.values()]
        with self._lock:
            if state != self._uploaded:
                self.close()
                self._upload(parts)
                self._uploaded = state

    def rotated_by(self, table: attnd.Weight) -> attnd.FusedLayer:
        if self._layer.rotary is not table:
            self._layer = dataclasses.replace(self._layer, rotary=table)
        return self._layer

    def drop_weights(self) -> None:
        self.dropped, self._dropped_with = True, self._settings()
        for name in self._parts():
            setattr(self._module, name, Dropped())

    def close(self) -> None:
        """Frees the server's copy, until the next `refresh`."""
        weights, self._weights, self._uploaded = self._weights, [], None
        for weight in weights:
            weight.close()

    def _parts(self) -> dict[str, Any]:
        return parts_of(self._module)

    def _check_parts(self) -> dict[str, Any]:
        return check_parts(self._name, self._module)

    def _settings(self) -> object:
        """What the upload depends on, beside the parts."""
        return self._module.head_dim

    def _upload(self, parts: dict[str, Any]) -> None:
        dim, k = self._module.head_dim, parts["k_proj"].weight
        self.heads = Heads(k.dtype, len(k) // dim, dim, dim)
        self._layer = attnd.FusedLayer(
            self._upload_weight(*joined(parts["q_proj"], parts["k_proj"], parts["v_proj"])),
            self._upload_out(parts["o_proj"]),
        )
        if "q_norm" in parts:
            self._layer = dataclasses.replace(
                self._layer,
                q_norm=self._upload_norm(parts["q_norm"]),
                k_norm=self._upload_norm(parts["k_norm"]),
                norm_epsilon=parts["q_norm"].variance_epsilon,
            )

    def _upload_out(self, linear: Any) -> attnd.Weight:
        weight, self.out_bias = joined(linear)
        return self._upload_weight(weight, self.out_bias)

    def _upload_weight(self, weight: Tensor, bias: Tensor | None) -> attnd.Weight:
        store = self._store
        self._weights.append(store.client.upload_weight(weight, bias, device=store.device))
        # All other weights, and the pool, must be on the first one's device.
        store.device = self._weights[-1].spec.device
        return self._weights[-1]

    def _upload_norm(self, norm: Any) -> attnd.Weight:
        return self._upload_table(norm.weight, torch.float32)

    def _upload_table(self, values: Tensor, dtype: torch.dtype) -> attnd.Weight:
        # It sends a copy, since reading through NumPy would keep PyTorch from reporting writes.
        table = values.detach().to(dtype, copy=True, memory_format=torch.contiguous_format)
        self._weights.append(self._store.client.upload_table(table, device=self._store.device))
        return self._weights[-1]


def joined(*linears: Any) -> tuple[Tensor, Tensor | None]:
    """Copies of the weight and the bias that give all their outputs."""
    bias = None
    if any(linear.bias is not None for linear in linears):
        bias = torch.cat([_bias_of(linear) for linear in linears])
    return torch.cat([linear.weight.detach() for linear in linears]), bias


def _state_of(part: Any) -> object:
    versions = [version_of(parameter) for parameter in part._parameters.values()]
    return versions, type(part).forward, vars(part).get("variance_epsilon"), vars(part).get("eps")


def _bias_of(linear: Any) -> Tensor:
    bias: Tensor = (
        linear.weight.new_zeros(len(linear.weight)) if linear.bias is None else linear.bias
    )
    return bias.detach()

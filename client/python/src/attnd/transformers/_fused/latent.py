"""The server's copy of an MLA module, of any model that passes the trial."""

import inspect
from typing import Any

import torch
from torch import Tensor

import attnd
from attnd.transformers._fused.families import check_part
from attnd.transformers._fused.resident import ResidentLayer, joined
from attnd.transformers._fused.trial import Pairing, epsilon_of, try_latent
from attnd.transformers._layout import Heads
from attnd.transformers._store import Store

_QUERY_LATENT = ("q_a_proj", "q_a_layernorm", "q_b_proj")
_OTHERS = ("kv_a_proj_with_mqa", "kv_a_layernorm", "kv_b_proj", "o_proj")
_READ_EACH_CALL = {"attention_dropout", "scaling", "training"}


class ResidentLatent(ResidentLayer):
    """The trial is repeated before every upload, so also when the module's code has changed."""

    def __init__(self, name: str, module: Any, store: Store, rotary: Any) -> None:
        super().__init__(name, module, store)
        self._rotary = rotary

    def _parts(self) -> dict[str, Any]:
        parts = self._module._modules
        query = ("q_proj",) if parts.get("q_b_proj") is None else _QUERY_LATENT
        return {name: parts.get(name) for name in (*query, *_OTHERS)}

    def _check_parts(self) -> dict[str, Any]:
        parts, module = self._parts(), self._module
        for owned in (module._modules, module._parameters):
            if more := [
                key for key, part in owned.items() if part is not None and key not in parts
            ]:
                raise attnd.Unsupported(
                    f"{self._name} has {', '.join(more)}, which a fused layer lacks: attach "
                    "without fused=True"
                )
        for key, part in parts.items():
            kind = type(part) if key.endswith("norm") and part is not None else torch.nn.Linear
            check_part(f"{self._name}.{key}", part, kind)
        if parts["kv_b_proj"].bias is not None:
            raise attnd.Unsupported(f"{self._name}.kv_b_proj has a bias, which a fused layer lacks")
        if len({epsilon_of(part) for key, part in parts.items() if key.endswith("norm")}) > 1:
            raise attnd.Unsupported(
                f"{self._name} has norms of two epsilons, but a fused layer has one"
            )
        return parts

    def _settings(self) -> object:
        """What the module's code names: its attributes, its configuration's, and functions."""
        module, kind = self._module, type(self._module)
        found: list[object] = []
        functions = [kind.forward, kind.expand_kv]
        for function in functions:  # The list grows by those of the same file that they call.
            inner = inspect.unwrap(function)
            names = [name for name in inner.__code__.co_names if name not in _READ_EACH_CALL]
            scopes = vars(module), vars(module.config), inner.__globals__
            named = [scope[name] for scope in scopes for name in names if name in scope]
            called = (f for f in filter(inspect.isfunction, named) if f not in functions)
            functions += [f for f in called if f.__module__ == inner.__module__]
            found += function, *named
        # A comparison of tensors would not give one answer.
        return [id(each) if isinstance(each, Tensor) else each for each in found]

    def _upload(self, parts: dict[str, Any]) -> None:
        form = try_latent(self._name, self._module, self._rotary)
        up = parts["kv_b_proj"].weight.detach().unflatten(0, (form.heads, -1))
        k_up, v_up = up.tensor_split([form.plain_dim], dim=1)
        latent, key_dim = up.shape[2], len(parts["kv_a_proj_with_mqa"].weight)
        self.heads = Heads(up.dtype, 1, key_dim, latent, True)

        def in_order(heads: int, plain_dim: int) -> Tensor:
            """The outputs of heads that end in a rotary part. The cache then equals the model's."""
            head = torch.cat(
                [torch.arange(plain_dim), plain_dim + form.pairing.order(key_dim - latent)]
            )
            return (len(head) * torch.arange(heads)[:, None] + head).flatten()

        query, key = in_order(form.heads, form.plain_dim), in_order(1, latent)
        has_latent = "q_b_proj" in parts
        first = parts["q_a_proj" if has_latent else "q_proj"]
        width = len(first.weight)
        down = torch.cat([torch.arange(width) if has_latent else query, width + key])
        self._layer = attnd.FusedLayer(
            self._upload_rows(down, first, parts["kv_a_proj_with_mqa"]),
            self._upload_out(parts["o_proj"]),
            q_norm=self._upload_norm(parts["q_a_layernorm"]) if has_latent else None,
            k_norm=self._upload_norm(parts["kv_a_layernorm"]),
            norm_epsilon=epsilon_of(parts["kv_a_layernorm"]),
            interleaved=form.pairing is Pairing.INTERLEAVED,
            latent=attnd.LatentWeights(
                q_weight=self._upload_rows(query, parts["q_b_proj"]) if has_latent else None,
                k_up=self._upload_table(k_up.mT, up.dtype),
                v_up=self._upload_table(v_up, up.dtype),
            ),
        )

    def _upload_rows(self, rows: Tensor, *linears: Any) -> attnd.Weight:
        weight, bias = joined(*linears)
        return self._upload_weight(weight[rows], None if bias is None else bias[rows])

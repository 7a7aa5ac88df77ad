"""The attention modules that a fused step computes exactly."""

import inspect
import sys
from typing import Any

import torch
from transformers import PreTrainedModel

import attnd
from attnd.torch._checks import check_function, check_module, is_patched
from attnd.torch._linear import WithoutWeights

# transformers' folders and class prefixes. Other models have modules of the same names that compute
# something else, such as a norm over all heads or layers without rotation.
_FAMILIES = {
    "llama": "Llama",
    "mistral": "Mistral",
    "mixtral": "Mixtral",
    "qwen2": "Qwen2",
    "qwen3": "Qwen3",
    "qwen3_moe": "Qwen3Moe",
}
_WITH_NORMS = ("Qwen3Attention", "Qwen3MoeAttention")
_PROJECTIONS = ("q_proj", "k_proj", "v_proj", "o_proj")
_NORMS = ("q_norm", "k_norm")


class Dropped(WithoutWeights):
    """Takes the place of a projection or a norm that only the server has."""

    def forward(self, *_: Any, **__: Any) -> Any:
        raise attnd.FailedPrecondition(
            "attach(drop_weights=True) removed this model's attention weights: load the model again"
        )


def find_layers(model: PreTrainedModel) -> tuple[dict[str, Any], Any]:
    """The attention modules by name, and the rotary module."""
    base: Any = model.base_model
    layers = getattr(base, "layers", ())
    attentions: list[Any] = [getattr(layer, "self_attn", None) for layer in layers]
    named = {f"layers.{index}.self_attn": module for index, module in enumerate(attentions)}
    if attentions and all(map(is_latent, attentions)):
        return named, _check_latents(named, getattr(base, "rotary_emb", None))
    found = type(attentions[0] if attentions else base)
    known = (
        (sys.modules[found.__module__], prefix)
        for folder, prefix in _FAMILIES.items()
        if found.__module__ == f"transformers.models.{folder}.modeling_{folder}"
    )
    source, prefix = next(known, (None, ""))
    if source is None or not attentions:
        raise attnd.Unsupported(
            f"the model has {found.__name__} modules, but fused layers need the attention of "
            f"{', '.join(_FAMILIES.values())}, or MLA in every layer: attach without fused=True"
        )

    def check(name: str, module: Any, kind: str) -> None:
        own = type(module) is getattr(source, prefix + kind) and not is_patched(module)
        if not own or inspect.unwrap(type(module).forward).__module__ != source.__name__:
            raise attnd.Unsupported(
                f"{name} is not transformers' own {prefix}{kind}, which fused layers need"
            )

    check("rotary_emb", base.rotary_emb, "RotaryEmbedding")
    for name, module in named.items():
        check(name, module, "Attention")
        check_parts(name, module)
    check_code(found)
    return named, base.rotary_emb


def is_latent(module: Any) -> bool:
    """Whether it may be MLA. Such a module is judged by a trial, whatever its model."""
    return hasattr(module, "kv_a_proj_with_mqa") and hasattr(type(module), "expand_kv")


def _check_latents(named: dict[str, Any], rotary: Any) -> Any:
    if not hasattr(rotary, "rope_type"):
        raise attnd.Unsupported(
            "the model has no rotary_emb of a known kind, which fused layers need"
        )
    for name, module in {"rotary_emb": rotary, **named}.items():
        if is_patched(module):
            raise attnd.Unsupported(
                f"{name} has a forward of its own, which fused layers would skip"
            )
    return rotary


def check_code(attention: type) -> None:
    """Refuses patches of the classes and functions that a fused step stands in for."""
    source = sys.modules[attention.__module__]
    check_function(attention, "forward")
    check_function(torch.nn.Linear, "forward")
    check_function(source, "apply_rotary_pos_emb")
    check_function(source, "rotate_half")
    if attention.__name__ in _WITH_NORMS:
        check_function(_norm_of(attention), "forward")


def _norm_of(attention: type) -> Any:
    name = attention.__name__.replace("Attention", "RMSNorm")
    return getattr(sys.modules[attention.__module__], name)


def parts_of(module: Any) -> dict[str, Any]:
    """The projections and norms that an attention module computes with."""
    names = _PROJECTIONS + _NORMS if type(module).__name__ in _WITH_NORMS else _PROJECTIONS
    return {name: module._modules.get(name) for name in names}


def check_part(name: str, part: Any, kind: type[torch.nn.Module]) -> None:
    if type(part) is Dropped:
        part.forward()
    check_module(name, part, kind)


def check_parts(name: str, module: Any) -> dict[str, Any]:
    """Gives `parts_of(module)`, if they are still transformers' own."""
    parts = parts_of(module)
    for key, part in parts.items():
        kind = _norm_of(type(module)) if key in _NORMS else torch.nn.Linear
        check_part(f"{name}.{key}", part, kind)
    if "q_norm" in parts and parts["q_norm"].variance_epsilon != parts["k_norm"].variance_epsilon:
        raise attnd.Unsupported(f"{name} has norms of two epsilons, but a fused layer has one")
    return parts

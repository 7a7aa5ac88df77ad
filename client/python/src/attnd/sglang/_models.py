"""Which of SGLang's models attnd can serve."""

from typing import Any

import torch
from sglang.srt.layers.radix_attention import AttentionType, RadixAttention

from attnd.sglang._settings import refuse
from attnd.sglang.pool import AttndPool

# The attributes of a layer that would change its result, with the values that do not.
_PLAIN_LAYER = {
    "attn_type": AttentionType.DECODER,
    "is_cross_attention": False,
    "logit_capping_method": "tanh",
    "out_dtype": None,
    "pos_encoding_mode": "NONE",
    "use_irope": False,
    "window_anchor_at_start": False,
    "xai_temperature_len": -1,
}


def checked_layers(configurator: Any) -> list[Any]:
    """The attention layers of this rank."""
    model, config = configurator.model, configurator.model_config
    if configurator.use_mla_backend:
        refuse("MLA")
    if configurator.mambaish_config is not None:
        refuse("Mamba or linear-attention layers")
    if config.is_encoder_decoder:
        refuse("an encoder-decoder model")
    if configurator.is_hybrid_swa:
        refuse("a pool of their own for sliding-window layers")
    if config.is_multimodal and hasattr(model, "prepare_attn_masks"):
        refuse("bidirectional attention among an image's tokens")
    layers = [module for module in model.modules() if isinstance(module, RadixAttention)]
    if not layers:
        refuse("a model with no RadixAttention layer")
    for layer in layers:
        for name, plain in _PLAIN_LAYER.items():
            if (value := getattr(layer, name, plain)) != plain:
                refuse(f"{name}={value}, which layer {layer.layer_id} has")
    if len({layer.layer_id for layer in layers}) < len(layers):
        refuse("layers that share K and V")
    if len({(each.tp_k_head_num, each.qk_head_dim, each.v_head_dim) for each in layers}) > 1:
        refuse("layers that differ in their KV heads or head sizes")
    return layers


def check_pool(pool: Any, model_dtype: torch.dtype) -> None:
    if not isinstance(pool, AttndPool):
        refuse(f"this model's {type(pool).__name__}")
    if pool.dtype not in (model_dtype, torch.float8_e4m3fn):
        refuse(f"a cache of {pool.dtype} in a model of {model_dtype}")

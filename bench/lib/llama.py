"""A random-weight transformers model of Llama-3-8B's shape."""

from collections.abc import Generator, Iterator
from typing import Any

import torch
import transformers
from torch import Tensor
from transformers.models.llama.modeling_llama import apply_rotary_pos_emb

LLAMA_3_8B = {
    "vocab_size": 128256,
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "max_position_embeddings": 8192,
}
TINY = LLAMA_3_8B | {
    "vocab_size": 512,
    "hidden_size": 512,
    "intermediate_size": 512,
    "num_hidden_layers": 4,
    "num_attention_heads": 4,
    "num_key_value_heads": 1,
}
# It applies to the logits after 32 layers in bf16, where local kernels differ too.
TOLERANCE = 5e-2

#: Yields each layer's q, k and v as [batch, heads, D], is sent its result, and gives the logits.
Pass = Generator[tuple[Tensor, Tensor, Tensor], Tensor, Tensor]


def make_model(device: str, tiny: bool = False) -> Any:
    config = transformers.LlamaConfig(**(TINY if tiny else LLAMA_3_8B))
    torch.manual_seed(0)
    with torch.device(device):
        return transformers.AutoModelForCausalLM.from_config(
            config, dtype=torch.bfloat16, attn_implementation="sdpa"
        ).eval()


def history(model: Any, batch: int, tokens: int) -> Iterator[tuple[Tensor, Tensor]]:
    """Each layer's random K and V [batch, heads, tokens, D], the same at every call."""
    config, device = model.config, model.device
    random = torch.Generator(device).manual_seed(1)
    shape = 2, batch, config.num_key_value_heads, tokens, config.head_dim
    for _ in range(config.num_hidden_layers):
        k, v = torch.randn(shape, generator=random, device=device, dtype=torch.bfloat16)
        yield k, v


def decode_pass(model: Any, tokens: Tensor, positions: Tensor) -> Pass:
    """The model's forward pass on one token of each row, [batch, 1], without its attention."""
    hidden = model.model.embed_tokens(tokens)
    angles = model.model.rotary_emb(hidden, positions)
    for layer in model.model.layers:
        block, normed = layer.self_attn, layer.input_layernorm(hidden)
        q, k, v = (
            project(normed).view(len(tokens), -1, 1, block.head_dim)
            for project in (block.q_proj, block.k_proj, block.v_proj)
        )
        q, k = apply_rotary_pos_emb(q, k, *angles)
        out = yield q[:, :, 0], k[:, :, 0], v[:, :, 0]
        hidden = hidden + block.o_proj(out.view(len(tokens), 1, -1))
        hidden = hidden + layer.mlp(layer.post_attention_layernorm(hidden))
    logits: Tensor = model.lm_head(model.model.norm(hidden))
    return logits

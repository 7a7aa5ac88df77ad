"""Tiny random-weight models, and comparisons of a model with and without attnd."""

from typing import Any

import torch
import transformers

WINDOW = 8
_TINY = {
    "vocab_size": 128,
    "hidden_size": 64,
    "intermediate_size": 64,
    "num_hidden_layers": 4,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
    # Large enough that attention decides the logits.
    "initializer_range": 0.2,
    "tie_word_embeddings": False,
    "pad_token_id": 0,
    "bos_token_id": None,
    "eos_token_id": None,
}
_KINDS: dict[str, dict[str, Any]] = {
    "llama": {},
    "mistral": {"sliding_window": WINDOW},
    "mixtral": {"num_local_experts": 2},
    "qwen2": {"use_sliding_window": True, "sliding_window": WINDOW, "max_window_layers": 2},
    "qwen3": {"head_dim": 24, "rms_norm_eps": 0.1},
    "qwen3_moe": {"num_experts": 2, "num_experts_per_tok": 1, "moe_intermediate_size": 16},
    "olmo2": {},
    "gemma2": {"sliding_window": WINDOW, "attn_logit_softcapping": 0.5},
    "gpt_oss": {"sliding_window": WINDOW, "num_local_experts": 4, "num_experts_per_tok": 2},
    "llama4_text": {
        "attention_chunk_size": WINDOW,
        "intermediate_size_mlp": 64,
        "num_local_experts": 2,
    },
}


def tiny(kind: str, seed: int = 0, **changes: Any) -> Any:
    """Its own attention is the eager one, the only one with softcap and sinks."""
    torch.manual_seed(seed)
    config = transformers.AutoConfig.for_model(kind, **_TINY | _KINDS[kind] | changes)
    model = transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager")
    for name, parameter in model.named_parameters():
        if name.endswith("sinks"):
            torch.nn.init.normal_(parameter, mean=2)
        elif name.endswith(("_proj.bias", "q_norm.weight", "k_norm.weight")):
            torch.nn.init.normal_(parameter)  # At their zeros and ones, losing them would not show.
    return model.eval()


def left_padded(*lengths: int) -> dict[str, torch.Tensor]:
    longest = max(lengths)
    mask = torch.arange(longest) >= longest - torch.tensor(lengths)[:, None]
    ids = torch.randint(1, 128, mask.shape, generator=torch.Generator().manual_seed(longest))
    return {"input_ids": ids * mask, "attention_mask": mask.long()}


def generate(model: Any, inputs: Any, tokens: int, **options: Any) -> Any:
    return model.generate(
        **inputs,
        min_new_tokens=tokens,
        max_new_tokens=tokens,
        do_sample=False,
        output_logits=True,
        return_dict_in_generate=True,
        **options,
    )


def assert_logits_close(logits: torch.Tensor, expected: torch.Tensor) -> None:
    torch.testing.assert_close(logits, expected, rtol=0, atol=1e-3)


def assert_same(output: Any, expected: Any) -> None:
    assert output.sequences.tolist() == expected.sequences.tolist()
    assert_logits_close(torch.stack(output.logits).cpu(), torch.stack(expected.logits).cpu())

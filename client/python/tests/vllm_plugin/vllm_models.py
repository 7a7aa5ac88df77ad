"""Tiny random models of the kinds whose cache is more than plain K and V."""

from pathlib import Path
from typing import Any

import tokenizers
import torch
import transformers
from models import WINDOW

_SIZES = {
    "vocab_size": 128,
    "hidden_size": 128,
    "intermediate_size": 64,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "initializer_range": 0.1,
    "pad_token_id": 0,
    "bos_token_id": None,
    "eos_token_id": None,
}
_KINDS: dict[str, dict[str, Any]] = {
    # It has DeepSeek's latent, and no experts. Without YaRN, vLLM's CPU build and transformers
    # disagree even with the plugin off.
    "deepseek_v3": {
        "num_hidden_layers": 2,
        "first_k_dense_replace": 2,
        "num_key_value_heads": 4,
        "q_lora_rank": 32,
        "qk_nope_head_dim": 32,
        "v_head_dim": 48,
        "rope_parameters": {
            "rope_type": "yarn",
            "factor": 4.0,
            "original_max_position_embeddings": 1024,
            "mscale": 1.0,
            "mscale_all_dim": 1.0,
        },
    },
    "nemotron_h": {
        "hybrid_override_pattern": "M*MM*M",
        "head_dim": 32,
        "mamba_num_heads": 4,
        "mamba_head_dim": 32,
        "ssm_state_size": 16,
        "n_groups": 1,
        "chunk_size": 16,
    },
    "qwen3_5_text": {
        "num_hidden_layers": 4,
        "layer_types": ["linear_attention", "full_attention"] * 2,
        "head_dim": 64,
        "linear_num_key_heads": 1,
        "linear_num_value_heads": 2,
        "linear_key_head_dim": 64,
        "linear_value_head_dim": 64,
    },
}
IMAGE, IMAGE_TOKENS = 124, 70
_SPECIAL = {"image": IMAGE, "boi": 125, "eoi": 126, "audio": 121, "boa": 122, "eoa": 123}


def text_model(folder: Path, kind: str) -> Any:
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, **_SIZES | _KINDS[kind])
    model = transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager")
    model.lm_head.weight.data[8:] /= 4  # It then repeats itself, so that some drafts are right.
    model.save_pretrained(folder)
    for module in model.modules():
        if hasattr(module, "time_step_limit"):  # vLLM has no lower limit.
            module.time_step_limit = (0.0, float("inf"))
    return model.eval()


def gemma4(folder: Path) -> tuple[Any, Any]:
    """With its processor. Its layers have two shapes, and the last two store nothing."""
    torch.manual_seed(0)
    text = _SIZES | {
        "num_hidden_layers": 6,
        "layer_types": ["sliding_attention", "full_attention"] * 3,
        "num_kv_shared_layers": 2,
        "sliding_window": 4 * WINDOW,  # Shorter than an image.
        "head_dim": 32,
        "global_head_dim": 64,
        "attention_k_eq_v": True,
        "num_global_key_value_heads": 1,
        "hidden_size_per_layer_input": 0,
        "use_bidirectional_attention": "vision",
    }
    vision = {
        "hidden_size": 32,
        "intermediate_size": 32,
        "num_hidden_layers": 1,
        "num_attention_heads": 1,
        "num_key_value_heads": 1,
        "head_dim": 32,
        "position_embedding_size": 64,
        "default_output_length": IMAGE_TOKENS,
    }
    tokens = {f"{name}_token_id": number for name, number in _SPECIAL.items()}
    config = transformers.Gemma4Config(
        text_config=text, vision_config=vision, video_token_id=127, **tokens
    )
    model = transformers.Gemma4ForConditionalGeneration._from_config(
        config, attn_implementation="eager"
    )
    for name, parameter in model.model.language_model.named_parameters():
        if name.endswith("q_norm.weight"):
            parameter.data /= 4  # Its scores have no other scale, and one key would take all.
    model.save_pretrained(folder)
    vocabulary = {f"<{number}>": number for number in range(127)} | {"<|video|>": 127}
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, "<0>"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=words,
        pad_token="<0>",
        extra_special_tokens={f"{name}_token": f"<{n}>" for name, n in _SPECIAL.items()},
    )
    processor = transformers.Gemma4Processor(
        transformers.Gemma4AudioFeatureExtractor(),
        transformers.Gemma4ImageProcessor(max_soft_tokens=IMAGE_TOKENS),
        tokenizer,
        transformers.Gemma4VideoProcessor(),
    )
    processor.save_pretrained(folder)
    return model.eval(), processor

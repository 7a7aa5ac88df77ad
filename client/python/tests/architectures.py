"""Any causal-LM architecture of transformers, shrunk from its default configuration."""

import copy
import dataclasses
from typing import Any

import torch
import transformers
from models import WINDOW, left_padded
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

NAMES = sorted(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES)
VOCABULARY = 160
_MOST_PARAMETERS = 100_000_000

# A size, and the names that it goes by. A field is set only if its default is an integer.
_SIZES = [
    (
        VOCABULARY,
        """vocab_size unpadded_vocab_size vocab_size_per_layer_input
        encoder_hash_byte_group_vocab""",
    ),
    (
        64,
        """hidden_size d_model n_embd n_embed emb_dim embedding_size embedding_dim lru_width
        word_embed_proj_dim input_embedding_size output_embedding_size hidden_size_global
        adapter_in_dim adapter_out_dim adapter_input_size downsample_hidden_size""",
    ),
    (
        32,
        """intermediate_size intermediate_size_mlp moe_intermediate_size ffn_dim ffn_hidden_size
        d_inner dff d_ff n_inner decoder_ffn_dim encoder_ffn_dim shared_intermediate_size dim_ff
        shared_expert_intermediate_size moe_shared_expert_intermediate_size expert_ffn_hidden_size
        dense_intermediate_size prefix_dense_intermediate_size q_lora_rank kv_lora_rank o_lora_rank
        global_head_dim shared_experts_intermediate_size""",
    ),
    (
        16,
        """head_dim d_head d_kv dim_head kv_channels v_head_dim index_head_dim linear_key_head_dim
        swa_head_dim linear_value_head_dim linear_head_dim hidden_size_per_layer_input mamba_d_state
        state_size ssm_state_size mamba_chunk_size chunk_size mamba_d_head index_n_heads""",
    ),
    (
        8,
        """qk_rope_head_dim qk_nope_head_dim rotary_dim laurel_rank num_experts num_local_experts
        n_routed_experts moe_num_experts zero_expert_num mamba_n_heads""",
    ),
    (
        4,
        """num_attention_heads n_head n_heads num_heads attention_heads decoder_attention_heads
        encoder_attention_heads linear_num_value_heads linear_num_key_heads
        linear_num_heads swa_num_attention_heads""",
    ),
    (
        2,
        """num_key_value_heads swa_num_key_value_heads num_experts_per_tok moe_topk moe_k
        top_k_experts index_topk_blocks o_groups index_num_heads max_window_layers""",
    ),
    (1, "n_group topk_group n_groups first_k_dense_replace"),
    (
        WINDOW,
        """sliding_window sliding_window_size attention_chunk_size window_size
        attention_window_size index_topk keep_window_size local_attention_window_len""",
    ),
]
_SIZE_OF = {name: size for size, names in _SIZES for name in names.split()}
_DEPTHS = (
    "num_hidden_layers",
    "n_layer",
    "n_layers",
    "num_layers",
    "decoder_layers",
    "num_decoder_layers",
    "encoder_layers",
    "depth",
)

# What is off by default.
_OPTIONAL = {"is_decoder": True, "sliding_window": WINDOW, "use_sliding_window": True}

# What the rules above do not get right. The keys are those of configurations, nested ones included.
_HYBRID = ["linear_attention", "full_attention"] * 2
_ROPE: dict[str, Any] = {"rope_type": "default", "rope_theta": 1e4}
_CHANGES: dict[str, dict[str, Any]] = {
    "bamba": {"attn_layer_indices": [1, 3]},
    "cohere_compass_text": {
        "rope_parameters": {"full_attention": _ROPE | {"mrope_section": [2, 2, 4]}}
    },
    "dbrx": {"attn_config": {"kv_n_heads": 2, "rope_theta": 1e4, "clip_qkv": 8.0}},
    "deepseek_v2": {"num_experts_per_tok": 2},
    "dory": {"n_input_layers": 1, "n_recurrent_layers": 2, "n_output_layers": 1},
    "dots1": {"n_routed_experts": 8, "n_shared_experts": 1, "num_experts_per_tok": 2},
    "falcon_h1": {"mamba_d_ssm": 128},
    "gemma3n_text": {
        "num_kv_shared_layers": 2,
        "num_hidden_layers": 7,
        "layer_types": None,
        "intermediate_size": 32,
        "activation_sparsity_pattern": None,
    },
    "gemma4_text": {
        "num_hidden_layers": 6,
        "layer_types": ["sliding_attention", "full_attention"] * 3,
        "num_kv_shared_layers": 2,
        "attention_k_eq_v": True,
        "num_global_key_value_heads": 1,
        "global_head_dim": 32,
        "use_bidirectional_attention": "vision",
    },
    "glm_moe_dsa": {"indexer_types": ["full", "shared"] * 2},
    "gpt_neo": {"attention_types": [[["global", "local"], 2]]},
    "granitemoehybrid": {"layer_types": _HYBRID},
    "hunyuan_v1_dense": {"head_dim": 16},
    "hunyuan_v1_moe": {"head_dim": 16},
    "kolibri1_1": {"index_layers": [4]},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"] * 2},
    "mamba2": {"num_heads": 8},
    "minimax_m3_vl_text": {
        "layer_types": ["full_attention", "minimax_m3_sparse"] * 2,
        "index_block_size": 4,
        "index_n_heads": 2,
    },
    "ministral": {"head_dim": 16},
    "musicgen_decoder": {"num_codebooks": 1},
    "musicgen_melody_decoder": {"num_codebooks": 1},
    "nemotron": {"num_key_value_heads": 2},
    "qwen4_exp_text": {
        "indexer_n_heads": 2,
        "indexer_kv_heads": 1,
        "indexer_head_dim": 16,
        "indexer_budget": 8,
        "indexer_compress_ratio": 2,
    },
    "reformer": {"axial_pos_embds_dim": (32, 32), "attn_layers": ["local"] * 2},
    "xlstm": {"hidden_size": 256, "embedding_dim": 256, "num_blocks": 4},
    "xmod": {"default_language": "en_XX"},
    "zamba": {"layers_block_type": ["linear_attention", "hybrid"] * 2, "attention_head_dim": 32},
    "zaya": {"num_experts_per_tok": 1},
}


def shrunk_config(name: str) -> Any:
    if name.startswith("musicgen"):  # Its causal model takes only the decoder's configuration.
        return _shrink(_model_class(name).config_class())
    return _shrink(transformers.AutoConfig.for_model(name))


def build(name: str, config: Any, implementation: str) -> Any:
    """Its weights depend on `config` alone, and are large enough for attention to show."""

    def make() -> Any:
        options = {"attn_implementation": implementation, "dtype": torch.float32}
        if name.startswith("musicgen"):
            return _model_class(name)._from_config(copy.deepcopy(config), **options)
        return transformers.AutoModelForCausalLM.from_config(copy.deepcopy(config), **options)

    with torch.device("meta"):
        if (count := make().num_parameters()) > _MOST_PARAMETERS:
            raise MemoryError(f"it still has {count} parameters")
    torch.manual_seed(0)
    return _stirred(make())


def shrunk(name: str) -> Any:
    return build(name, shrunk_config(name), "eager")


def encoder_decoder(name: str) -> Any:
    config = shrunk_config(name)
    config.decoder_start_token_id = 1
    torch.manual_seed(0)
    return _stirred(
        transformers.AutoModelForSeq2SeqLM.from_config(config, attn_implementation="eager")
    )


def gemma4_with_images() -> tuple[Any, dict[str, torch.Tensor]]:
    """A model, and a padded batch whose rows each have an image of six tokens."""
    vision = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "head_dim": 16}
    vision |= {"num_attention_heads": 2, "num_key_value_heads": 2, "position_embedding_size": 8}
    config = transformers.AutoConfig.for_model(
        "gemma4",
        text_config=shrunk_config("gemma4_text"),
        vision_config=vision | {"patch_size": 2, "pooling_kernel_size": 2},
        image_token_id=150,
    )
    torch.manual_seed(0)
    model = transformers.AutoModelForImageTextToText.from_config(
        config, attn_implementation="eager"
    )
    inputs = left_padded(3 * WINDOW + 1, 2 * WINDOW)
    inputs["input_ids"][0, 3:9] = inputs["input_ids"][1, 17:23] = 150
    patches = torch.cartesian_prod(torch.arange(6), torch.arange(4))
    return _stirred(model), inputs | {
        "mm_token_type_ids": (inputs["input_ids"] == 150).long(),
        "pixel_values": torch.rand(2, len(patches), 12),
        "image_position_ids": patches.expand(2, -1, -1),
    }


def _stirred(model: Any) -> Any:
    for parameter in model.parameters():
        # A gate or a bias that starts at zero would hide what it guards.
        size = float(parameter.data.abs().mean()) or 1
        deviation = parameter.shape[-1] ** -0.5 if parameter.dim() > 1 else 0.2 * size
        parameter.data += deviation * torch.randn_like(parameter)
    return model.eval()


def _model_class(name: str) -> Any:
    return getattr(transformers, MODEL_FOR_CAUSAL_LM_MAPPING_NAMES[name])


def _shrink(default: Any) -> Any:
    fields = {field.name for field in dataclasses.fields(default)}
    values = {name: vars(default).get(name) for name in sorted(fields)}
    before = next((values[name] for name in _DEPTHS if isinstance(values.get(name), int)), 0)
    depth = _depth(default, before)
    changes: dict[str, Any] = {}
    for name, value in values.items():
        if isinstance(value, transformers.PreTrainedConfig):
            changes[name] = _shrink(value)
        elif name in _DEPTHS and isinstance(value, int):
            changes[name] = depth
        elif name in _SIZE_OF and type(value) is int and value > 0:
            changes[name] = _SIZE_OF[name]
        elif isinstance(value, list | tuple) and len(value) == before > 0:
            changes[name] = [_SIZE_OF.get(name, each) for each in value[:depth]]
        elif name.endswith(("_token_id", "_token_index")) and isinstance(value, int):
            changes[name] = 0 if name == "pad_token_id" else VOCABULARY - 1 - value % 31
    if "kv_lora_rank" in changes:
        changes |= {"num_key_value_heads": 4} | ({"head_dim": 8} if "head_dim" in changes else {})
    changes |= {name: value for name, value in _OPTIONAL.items() if name in fields}
    return type(default)(**changes | _CHANGES.get(default.model_type, {}))


def _depth(default: Any, before: int) -> int:
    """Enough layers to have one of each type."""
    types = list(getattr(default, "layer_types", None) or [None])
    return min(before, max(4, *(types.index(kind) + 1 for kind in types)))

"""Tiny models of the families that `patch` serves."""

import re

import torch
import transformers

ATTENTION = {"intermediate_size": 48, "num_attention_heads": 4, "num_key_value_heads": 2}


SCAN = {
    "mamba_n_heads": 4,
    "mamba_d_head": 16,
    "mamba_d_state": 8,
    "mamba_n_groups": 1,
    "mamba_chunk_size": 8,
}


DELTA = ATTENTION | {
    "head_dim": 8,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 8,
    "linear_value_head_dim": 8,
    "layer_types": ["linear_attention", "full_attention"],
}


FAMILIES = {
    "Mamba": {"state_size": 8},
    "FalconMamba": {"state_size": 8},
    "Mamba2": {"state_size": 8, "num_heads": 4, "head_dim": 16, "n_groups": 1, "chunk_size": 8},
    "Jamba": ATTENTION
    | {
        "attn_layer_period": 2,
        "attn_layer_offset": 1,
        "num_experts": 2,
        "num_experts_per_tok": 1,
        "mamba_d_state": 8,
    },
    "Bamba": ATTENTION | SCAN | {"attn_layer_indices": [1]},
    "GraniteMoeHybrid": ATTENTION
    | SCAN
    | {
        "layer_types": ["mamba", "attention"],
        "num_local_experts": 2,
        "num_experts_per_tok": 1,
        "shared_intermediate_size": 48,
    },
    "NemotronH": ATTENTION
    | {
        "head_dim": 8,
        "layers_block_type": ["mamba", "attention"],
        "mamba_num_heads": 4,
        "mamba_head_dim": 16,
        "ssm_state_size": 8,
        "n_groups": 1,
        "chunk_size": 8,
    },
    "Zamba2": ATTENTION
    | {
        "layers_block_type": ["mamba", "hybrid"],
        "n_mamba_heads": 4,
        "mamba_d_state": 8,
        "chunk_size": 8,
    },
    "Lfm2": ATTENTION | {"layer_types": ["conv", "full_attention"]},
    "Qwen3Next": DELTA
    | {
        "num_experts": 2,
        "num_experts_per_tok": 1,
        "moe_intermediate_size": 16,
        "shared_expert_intermediate_size": 16,
    },
    "Qwen3_5": DELTA,
}


EXPERTS = {"num_experts": 2, "num_experts_per_tok": 1, "moe_intermediate_size": 16}
SHARED_EXPERT = EXPERTS | {"shared_expert_intermediate_size": 16}
LATENT = ATTENTION | {
    "num_key_value_heads": 4,
    "moe_intermediate_size": 16,
    "kv_lora_rank": 8,
    "linear_head_dim": 8,
    "linear_num_heads": 2,
    "layer_types": ["linear_attention", "full_attention"],
    "mlp_layer_types": ["dense", "dense"],
}
INKLING = {
    **dict.fromkeys(("num_attention_heads", "swa_num_attention_heads", "n_routed_experts"), 4),
    **dict.fromkeys(("num_key_value_heads", "swa_num_key_value_heads", "num_experts_per_tok"), 2),
    **dict.fromkeys(("head_dim", "swa_head_dim", "moe_intermediate_size"), 8),
    "unpadded_vocab_size": 64,
    "layer_types": ["hybrid_sliding", "hybrid"],
}
QWEN4 = DELTA | {
    "layer_types": ["linear_attention", "indexed_attention"],
    "hc_lowrank": 8,
    "indexer_n_heads": 2,
    "indexer_kv_heads": 1,
    "indexer_head_dim": 8,
    "indexer_budget": 64,
    "indexer_compress_ratio": 4,
}
# Its per-layer embedding has a dilated convolution.
NGRAMS = {"ple_layer_ids": [1], "ple_embed_dim": 16, "ngram_vocab_size_base": 64}
NGRAMS |= {"split_ngram_parts": 1, "eos_token_id": 1}

# With FAMILIES, every language model whose layers call transformers' causal_conv1d_fn.
MORE_FAMILIES = {
    "BailingHybrid": LATENT,
    "FalconH1": ATTENTION | SCAN | {"mamba_d_ssm": 64},
    "Glm5Next": LATENT
    | {"q_lora_rank": 8, "layer_types": ["linear_attention", "indexed_attention"]},
    "Inkling": INKLING | {"intermediate_size": 48},
    "Inkling2": INKLING,
    "Inkling2Loop": INKLING
    | {"num_hidden_layers": 3, "layer_types": ["hybrid_sliding", "hybrid", "hybrid"]}
    | {"loop_layer_index_start": 1, "loop_layer_index_end": 2, "n_layers_per_attn_res_block": 1},
    "KimiLinear": LATENT,
    "LaraMini": DELTA | SHARED_EXPERT,
    "Lfm2Moe": FAMILIES["Lfm2"] | EXPERTS,
    "Lfm3": FAMILIES["Lfm2"] | {"head_dim": 8, "conv_L_cache": 4},
    "OlmoHybrid": DELTA,
    "Qwen3_5Moe": DELTA | SHARED_EXPERT,
    "Qwen4": QWEN4,
    "Qwen4Exp": QWEN4 | SHARED_EXPERT | NGRAMS,
    "Qwen4Moe": QWEN4 | SHARED_EXPERT | NGRAMS,
    "Zamba": ATTENTION
    | {"num_hidden_layers": 3, "layers_block_type": ["linear_attention", "hybrid", "hybrid"]},
}
ALL_FAMILIES = FAMILIES | MORE_FAMILIES


def convolutions(model):
    return [module for module in model.modules() if isinstance(module, torch.nn.Conv1d)]


def make(family, **changes):
    config = getattr(transformers, f"{family}TextConfig", None)
    config = config or getattr(transformers, f"{family}Config")
    sizes = {"vocab_size": 64, "hidden_size": 32, "num_hidden_layers": 2, "pad_token_id": 0}
    kind = getattr(transformers, f"{family}ForCausalLM", None)
    kind = kind or getattr(transformers, f"{family}TextModel")
    model = kind(config(**sizes | ALL_FAMILIES[family] | changes))
    # The default weights are so small that even reversed taps would hardly move the logits.
    for name, parameter in model.named_parameters():
        if re.search(r"conv(1d)?\.(weight|bias)$|static_weight", name):
            torch.nn.init.normal_(parameter)
    return model.eval()


def generate(model, tokens, mask=None):
    options = {
        "do_sample": False,
        "output_logits": True,
        "return_dict_in_generate": True,
        "pad_token_id": 0,
    }
    output = model.generate(
        tokens, attention_mask=mask, max_new_tokens=4, min_new_tokens=4, **options
    )
    return output.sequences, torch.stack(output.logits)


def depthwise(width=3, **options):
    return torch.nn.Conv1d(16, 16, width, groups=16, **options)

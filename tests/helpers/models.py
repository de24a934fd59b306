"""Tiny models of the families that `patch` serves."""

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


def convolutions(model):
    return [module for module in model.modules() if isinstance(module, torch.nn.Conv1d)]


def make(family, **changes):
    config = getattr(
        transformers, "Qwen3_5TextConfig" if family == "Qwen3_5" else f"{family}Config"
    )
    sizes = {"vocab_size": 64, "hidden_size": 32, "num_hidden_layers": 2}
    model = getattr(transformers, f"{family}ForCausalLM")(
        config(**sizes | FAMILIES[family] | changes)
    )
    # The default weights are so small that even reversed taps would hardly move the logits.
    for parameter in (p for conv in convolutions(model) for p in conv.parameters()):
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

"""Check that an installed engine's own plugin loader routes its convolution to convsmith.

    CONVSMITH_ENGINES=1 python examples/check_engine.py vllm|sglang

The calls are on CPU tensors, which the engines' GPU kernels could not take.
"""

import sys

import torch
import torch.nn.functional as F


def vllm_functions():
    from vllm.plugins import load_general_plugins

    load_general_plugins()
    from vllm.model_executor.layers.mamba import mamba_mixer2, short_conv

    yield mamba_mixer2.causal_conv1d_fn, mamba_mixer2.causal_conv1d_update, {}
    yield short_conv.causal_conv1d_fn, short_conv.causal_conv1d_update, {}
    from vllm.platforms import current_platform

    if current_platform.is_cpu():
        from vllm.model_executor.layers.mamba.ops.cpu import gdn_attention

        yield gdn_attention.causal_conv1d_torch, gdn_attention.causal_conv1d_update_cpu, {}


def sglang_functions():
    from sglang.srt.plugins import load_plugins

    load_plugins()
    from sglang.srt.layers.attention.mamba import causal_conv1d as wrapper

    yield wrapper.causal_conv1d_fn, wrapper.causal_conv1d_update, {"seq_lens_cpu": [9]}


def check(prefill, decode, extra):
    """A prompt of nine tokens and one more step give what PyTorch does for all ten."""
    x, weight, bias = torch.randn(10, 32).T, torch.randn(32, 4), torch.randn(32)
    want = F.silu(F.conv1d(F.pad(x, (3, 0)), weight[:, None], bias, groups=32))
    pool, slots = torch.zeros(3, 3, 32).mT, torch.tensor([2], dtype=torch.int32)
    prompt = prefill(
        x[:, :9],
        weight,
        bias,
        conv_states=pool,
        query_start_loc=torch.tensor([0, 9], dtype=torch.int32),
        cache_indices=slots,
        has_initial_state=torch.tensor([False]),
        activation="silu",
        **extra,
    )
    step = decode(x[None, :, 9].clone(), pool, weight, bias, "silu", conv_state_indices=slots)
    torch.testing.assert_close(torch.cat([prompt, step.T], 1), want)


def main(engine):
    for functions in {"vllm": vllm_functions, "sglang": sglang_functions}[engine]():
        with torch.profiler.profile() as profile:
            check(*functions)
        if not any("convsmith" in event.name for event in profile.events()):
            sys.exit(f"{engine} ran {functions[0].__name__} itself. Is CONVSMITH_ENGINES=1 set?")
    print(f"{engine}'s convolution runs in convsmith, and gives the right numbers.")


if __name__ == "__main__":
    main(sys.argv[1])
